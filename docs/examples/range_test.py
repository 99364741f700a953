"""Find a learning rate by raising it until the loss blows up, and leave no trace on the model."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from statecache import rollback

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


def step():
    batch = torch.randint(1500, (128,))
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(pixels[batch]), labels[batch])
    loss.backward()
    optimizer.step()
    return loss.item()


before = [parameter.detach().clone() for parameter in model.parameters()]
losses = {}
with rollback(model, optimizer):
    for rate in torch.logspace(-4, 2, 120).tolist():
        optimizer.param_groups[0]["lr"] = rate
        losses[rate] = step()
        if not losses[rate] < 4 * min(losses.values()):
            break
print("weights unchanged:", all(map(torch.equal, before, model.parameters())))

rate = min(losses, key=losses.get) / 10
optimizer.param_groups[0]["lr"] = rate
for _ in range(200):
    step()
accuracy = (model.eval()(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
print(f"rate {rate:.3f}, held-out accuracy {accuracy:.1%}")

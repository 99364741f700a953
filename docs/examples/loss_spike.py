"""Go back to a recent snapshot when the loss spikes, and carry on with other batches."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from statecache import StateCacher

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
cacher, parts, usual = StateCacher(), {"model": model, "optimizer": optimizer}, 3.0

for step in range(200):
    batch = torch.randint(1500, (128,))
    inputs = pixels[batch] * (1000 if step == 125 else 1)  # One batch arrives unscaled.
    optimizer.zero_grad()
    (loss := nn.functional.cross_entropy(model(inputs), labels[batch])).backward()
    if step % 10 == 0 and loss < 2 * usual:
        for name, part in parts.items():
            cacher.store(name, part.state_dict())
    optimizer.step()
    if loss < 10 * usual:
        usual = 0.9 * usual + 0.1 * loss.item()
    else:
        print(f"step {step}: loss {loss:.1f}, rolling back")
        for name, part in parts.items():
            cacher.restore(name, part)

accuracy = (model(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
print(f"held-out accuracy {accuracy:.1%}")

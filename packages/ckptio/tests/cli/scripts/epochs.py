"""A correct script that saves after each epoch, with its state in locals and a closure."""

import torch
from torch.utils.data import DataLoader, TensorDataset

import ckptio


def averager(model):
    average = [parameter.detach().clone() for parameter in model.parameters()]

    def update():
        for mean, parameter in zip(average, model.parameters(), strict=True):
            mean.lerp_(parameter.detach(), 0.1)

    return update, {f"average{index}": mean for index, mean in enumerate(average)}


def main():
    torch.manual_seed(0)
    order = torch.Generator().manual_seed(1)
    data = TensorDataset(torch.randn(16, 4), torch.randn(16, 1))
    loader = DataLoader(data, batch_size=4, shuffle=True, generator=order)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    state = {"model": model, "optimizer": optimizer, "rng": ckptio.RNGState(order)}
    update_average, averages = averager(model)
    state |= averages
    with ckptio.CheckpointManager("run") as manager:
        done = manager.restore(state) or 0
        for epoch in range(done + 1, 5):
            model.train()
            for inputs, targets in loader:
                (model(inputs) - targets).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                update_average()
            model.eval()
            error = model(torch.randn(8, 4)).abs().mean()
            manager.save(epoch, state, {"error": error})


if __name__ == "__main__":
    main()

"""A correct script with a trainer object, gradient accumulation, and saves inside epochs."""

import torch
from torch.utils.data import DataLoader, Dataset

import ckptio


class Augmented(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(4) + index / 16


class Annealed(torch.nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) / (1 + self.calls / 10)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = Annealed(4, 2)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.loader = DataLoader(Augmented(), batch_size=2, shuffle=True, num_workers=0)
        self.loader = ckptio.ResumableLoader(self.loader)
        self.state = {"model": self.model, "optimizer": self.optimizer, "rng": ckptio.RNGState()}
        self.state["loader"] = self.loader
        self.manager = ckptio.CheckpointManager("run")
        self.step = self.manager.restore(self.state) or 0
        self.losses = []

    def fit(self):
        while True:
            for batch in self.loader:
                loss = self.model(batch).square().mean()
                loss.backward()
                self.losses.append(loss.item())
                self.step += 1
                if self.step % 2 == 0:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                if self.step % 4 == 0:
                    self.manager.save(self.step, self.state)


if __name__ == "__main__":
    Trainer().fit()

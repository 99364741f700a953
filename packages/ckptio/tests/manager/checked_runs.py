"""Two DDP ranks resume, and then one of them gets other data. test_resume_check.py runs it."""

import sys
import warnings

import torch
import torch._dynamo  # Or each forked rank would import it.

import ckptio
from testkit.kill import fork_ranks


def train(rank, folder, is_changed):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = torch.randn(16, 4) + rank * (1 + is_changed)
    loader = ckptio.ResumableLoader(torch.utils.data.DataLoader(data, 2))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with (
        warnings.catch_warnings(record=True) as caught,
        ckptio.CheckpointManager(folder) as manager,
    ):
        warnings.simplefilter("always")
        manager.restore(state)
        for batch in loader:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.position == 2:
                manager.save(2, state)
    return manager.stats()["resume"], " ".join(str(each.message) for each in caught)


if __name__ == "__main__":
    first, same, changed = (fork_ranks(2, train, sys.argv[1], each) for each in (0, 0, 1))
    assert first == [(None, "")] * 2
    assert same == [("identical", "")] * 2
    assert [verdict for verdict, _ in changed] == ["different"] * 2
    print(changed[1][1])

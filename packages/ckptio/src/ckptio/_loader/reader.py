"""What runs in each worker, or in the main process if there are no workers."""

import dataclasses
from typing import Any

from torch.utils.data import DataLoader, Dataset

from ckptio._loader import compat, layout
from ckptio._loader.generators import Search, States, all_states, set_all_states


@dataclasses.dataclass
class Report:
    """What comes with each batch. `pin_memory` does not look into it.

    Attributes:
        changes: New values for this reader's part of the loop's record.
        position: The loop's position after this batch, if the reader knows it.
    """

    has_batch: bool = False
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    position: int = 0
    worker: int = 0
    error: Any = None


# A task is the name of a reader's method, and its arguments. The method returns the answer.
Task = tuple[Any, ...]
Answer = tuple[Any, Report]
PASS: Task = ("pass_turn",)


class Reader(Dataset[Answer]):
    """Does tasks on this process's copy of the dataset.

    Its memory is what loading changes in that copy, and in this process's global generators.
    """

    def __init__(self, loader: DataLoader[Any], search: Search) -> None:
        self.dataset: Any = loader.dataset
        self.search = search
        self.worker: int | None = None
        self._init_fn = loader.worker_init_fn

    def init_worker(self, worker: int) -> None:
        self.worker = worker
        if self._init_fn is not None:
            self._init_fn(worker)

    def __getitem__(self, task: Task) -> Answer:
        name, *arguments = task
        answer: Answer
        try:
            answer = getattr(self, name)(*arguments)
        except Exception:
            if self.worker is None:
                raise
            # So an error from torch's iterator always means that a worker is lost.
            answer = None, Report(error=compat.portable_error(self.worker))
        answer[1].worker = self.worker or 0
        return answer

    def memory(self) -> Any:
        return all_states(self.search)

    def pass_turn(self) -> Answer:
        return None, Report()

    def recall(self, memory: Any) -> Answer:
        if memory:
            set_all_states(self.search, memory)
        return self.pass_turn()

    def set_epoch(self, epoch: int, states_in_main: States) -> Answer:
        """Tell a persistent worker's dataset. It draws the numbers that the main process's drew."""
        own = all_states(self.search)
        self.search.current().with_globals().set_states(states_in_main)
        layout.set_epoch(self.dataset, epoch)
        self.search.forget()
        before = own | dict(states_in_main)
        moved = {name: now for name, now in self.search.states().items() if now != before.get(name)}
        set_all_states(self.search, own | moved)
        return None, Report(changes={"memory": self.memory()})

    def end(self) -> Answer:
        """Report what a persistent worker takes into the next loop."""
        return None, Report(changes={"memory_at_end": self.memory()})

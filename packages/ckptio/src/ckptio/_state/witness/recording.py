"""`Recorder`: watch a run's optimizers and loaders, and note each of their next steps."""

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ckptio._loader import ResumableLoader, control
from ckptio._loader.checksum import checksum
from ckptio._state.optimizer_keys import parameters_of
from ckptio._state.run.tracking import tracker_of
from ckptio._state.witness import facts
from ckptio._state.witness.samples import Sample, Sampler

VERSION = 1
STEPS = 3
_MOST_BATCHES = 64

_logger = logging.getLogger("ckptio")


class Subject:
    """What a witness is taken of. It keeps no optimizer or loader alive.

    Attributes:
        parameters: Returns them by name. Only a message asks for that.
        schedule: Any further settings on which the rates depend.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        loaders: Sequence[Any],
        parameters: Callable[[], Mapping[str, torch.Tensor]],
        schedule: object = None,
    ) -> None:
        self._optimizers = list(map(weakref.ref, optimizers))
        self._loaders = [weakref.ref(x) for x in loaders if isinstance(x, ResumableLoader)]
        self.choices = facts.choices(loaders)
        self.parameters = parameters
        self.schedule = schedule

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each for ref in self._optimizers if (each := ref()) is not None]

    @property
    def loaders(self) -> list[ResumableLoader]:
        return [each for ref in self._loaders if (each := ref()) is not None]


@dataclasses.dataclass
class Step:
    """One optimizer step. `facts` are its discrete parts."""

    facts: dict[str, Any]
    sampler: Sampler
    after: Sample
    gradient: Sample

    def as_data(self, first: Sample) -> dict[str, Any]:
        """These keys are part of the stored format. It waits for the GPU, if there is one."""
        after = self.after.on_host
        gradient = self.gradient.on_host
        return self.facts | {
            "bits": [facts.digest_of_tensor(gradient), facts.digest_of_tensor(after)],
            "gradient": gradient.float(),
            "update": (after - first.on_host).float(),
        }


class Witness:
    """The steps so far after one save or resume.

    Attributes:
        header: What is known of the run apart from those steps.
        first: Each sampler's weights before its first step. An update counts from there.
        on_step: Called after each, in the training thread.
    """

    def __init__(self, subject: Subject, on_step: Callable[["Witness"], None]) -> None:
        self.subject = subject
        self.on_step = on_step
        self.steps: list[Step] = []
        self.first: dict[Sampler, Sample] = {}
        # One that is imported only later was not saved, so it has no state to be restored to.
        self.header: dict[str, Any] = {"version": VERSION, "generators": list(facts.random_state())}

    def as_data(self) -> dict[str, Any]:
        steps = [each.as_data(self.first[each.sampler]) for each in list(self.steps)]
        return self.header | {"steps": steps}


class Recorder:
    """It costs nothing while no witness is open. Optimizers and loaders hold it only weakly."""

    def __init__(self) -> None:
        self._open: list[Witness] = []
        self._subject: Subject | None = None
        self._samplers: dict[int, Sampler] = {}
        self._owners: list[object] = []  # Weak references, which end a witness with its optimizer.
        self._begun: int | None = None  # The id of the optimizer that is stepping.
        self._batches: dict[str, int] = {}

    def start(self, witness: Witness) -> None:
        """Earlier ones that have no step yet are dropped, since a newer save has replaced them."""
        others = [each for each in self._open if each.steps]
        if self._subject is not None:
            self._listen(self._subject, is_on=False)
        self._open = [*others, witness]
        self._begun = None  # A signal's handler may save in the middle of a step.
        self._subject = witness.subject
        self._listen(witness.subject, is_on=True)

    def stop(self) -> None:
        if self._subject is not None:
            self._listen(self._subject, is_on=False)
        self._open = []
        self._subject = None
        for sampler in self._samplers.values():
            sampler.release()
        self._samplers = {}
        self._owners = []
        self._begun = None
        self._batches = {}

    def on_batch(self, loader: ResumableLoader, batch: Any) -> None:
        if self._subject and len(self._batches) < _MOST_BATCHES:
            with contextlib.suppress(Exception):  # A batch may be any object.
                number = list(map(id, self._subject.loaders)).index(id(loader))
                place = f"batch {loader.position} of epoch {loader.epoch}"
                name = f"{place} of loader {number}" if number else place
                self._batches[name] = checksum(batch, reads_devices=False)

    def before_step(self, optimizer: Optimizer) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.stop()  # The graph's replays will call no hook.
            return
        with self._giving_up_on_errors():
            sampler = self._sampler_of(optimizer)
            for witness in self._open:
                if sampler not in witness.first:
                    witness.first[sampler] = sampler.weights()
            self._begun = id(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        """The gradients are read only now, since a closure computes them inside the step."""
        if self._subject is None or self._begun != id(optimizer):
            return
        sampler = self._samplers[id(optimizer)]
        self._begun = None
        with self._giving_up_on_errors():
            noted = self._facts(self._subject, optimizer)
            step = Step(noted, sampler, sampler.weights(), sampler.gradients())
            for witness in self._open:
                if not witness.steps:
                    witness.header |= _header(witness.subject, sampler)
                witness.steps.append(step)
        witnesses = self._open
        self._open = [each for each in witnesses if len(each.steps) < STEPS]
        if not self._open:
            self.stop()
        for witness in witnesses:
            witness.on_step(witness)

    def _sampler_of(self, optimizer: Optimizer) -> Sampler:
        """Keep its sampler until its parameters change, as by `add_param_group`."""
        trained = parameters_of(optimizer)
        old = self._samplers.get(id(optimizer))
        if old is None:
            self._owners.append(weakref.ref(optimizer, lambda _: self.stop()))
        elif old.is_of(trained):
            return old
        else:
            old.release()
        self._samplers[id(optimizer)] = Sampler(trained)
        return self._samplers[id(optimizer)]

    def _facts(self, subject: Subject, optimizer: Optimizer) -> dict[str, Any]:
        batches = self._batches
        self._batches = {}
        return {
            "optimizer": list(map(id, subject.optimizers)).index(id(optimizer)),
            "places": [[each.epoch, each.position] for each in subject.loaders],
            "batches": batches,
            "random": facts.random_state(),
            "rates": facts.rates(optimizer),
        }

    def _listen(self, subject: Subject, *, is_on: bool) -> None:
        trackers = (tracker_of(each).listeners for each in subject.optimizers)
        for listeners in *trackers, *map(control.listeners_of, subject.loaders):
            (listeners.add if is_on else listeners.discard)(self)

    @contextlib.contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """The check must never end a run, whatever its tensors are."""
        try:
            with torch.no_grad():
                yield
        except Exception:
            _logger.debug("These steps can't be witnessed.", exc_info=True)
            self.stop()


def _header(subject: Subject, sampler: Sampler) -> dict[str, Any]:
    return {
        "environment": facts.environment(next(iter(sampler.parameters), None)),
        "choices": subject.choices,
        "schedule": [facts.digest_of_text(subject.schedule), facts.schedules(subject.optimizers)],
    }

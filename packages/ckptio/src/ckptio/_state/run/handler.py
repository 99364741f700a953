"""`RunHandler`: all that a run's steps hold beside the user's entries, as one hidden entry."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ckptio._base.generators import get_state, set_state
from ckptio._base.trees import KeyPath, label
from ckptio._state.ddp import progress as ddp
from ckptio._state.entries import RUN, Context, Handler, State
from ckptio._state.foreign.loader import generator_mismatch
from ckptio._state.optimizer_keys import parameters_of
from ckptio._state.plan import Plan, refused
from ckptio._state.rng import RNGState
from ckptio._state.run import companions, gradients, modes, pipelines
from ckptio._state.run.tracking import track
from ckptio._state.witness.recording import Subject
from ckptio._state.wrappers import unwrapped

_VERSION = 1


def with_run(state: State, *, is_restoring: bool) -> State:
    """Add the hidden entries if the state has an optimizer or a loader."""
    optimizers = _optimizers_in(state)
    if not (optimizers or state.with_noun("loader")):
        return state
    run = RunHandler(state, optimizers, is_restoring=is_restoring)
    handlers = [*state, run, gradients.GradientsHandler(run.named, run.gradients)]
    return State(state.mapping, handlers, state.values)


class RunHandler(Handler):
    """Its value is the rest of the state.

    Attributes:
        named: The parameters of the state's modules and optimizers.
    """

    is_per_rank = True
    follows_rank_0 = True
    is_random_state = True

    def __init__(
        self, state: State, optimizers: dict[str, tuple[KeyPath, Optimizer]], *, is_restoring: bool
    ) -> None:
        super().__init__((RUN,), state)
        self._optimizers = [optimizer for _, optimizer in optimizers.values()]
        self._listed = {id(each.value): each.path for each in state}
        listed = [each.value for each in state.with_noun("scheduler", "scaler")]
        self._trackers = track(self._optimizers, listed, is_restoring=is_restoring)
        self._companions = {
            key: companions.Companions(label(path), optimizer, tracker, self._listed)
            for (key, (path, optimizer)), tracker in zip(
                optimizers.items(), self._trackers, strict=True
            )
        }
        self._modules = {str(each.name): each.value for each in state.with_noun("module")}
        self._rngs = [each for each in state if each.is_random_state]
        self._generators = [g for each in state for g in each.loader_generators() or ()]
        self.named = _named_parameters(state, optimizers)
        self.gradients = functools.cache(
            functools.partial(gradients.Gradients, self.named, self._trackers)
        )
        if is_restoring:
            for module in self._modules.values():
                modes.note_as_built(module)

    def capture(self) -> Any:
        return {
            "version": _VERSION,
            "optimizers": {key: each.capture() for key, each in self._companions.items()},
            "scaler": companions.capture_scaler(self._trackers, self._listed),
            "flags": {
                n: modes.changed(each, self._optimizers) for n, each in self._modules.items()
            },
            "gradients": self.gradients().own,
            "random": None if self._rngs else RNGState().state_dict(),
            "generators": list(map(get_state, self._generators)),
            "ddp": self._capture_ddp(),
            "pipeline": pipelines.have_shapes(self._optimizers, self.named.values()),
        }

    def peek(self) -> None:
        """It has no tensors that a saved one could be placed like."""

    def parts_kept_as_loaded(self, saved: Any) -> list[KeyPath]:
        return []

    def plan(self, saved: Any, context: Context) -> Plan:
        """A step without this entry is from 0.2.0 or earlier, or of a state that was no run."""
        record = saved or {}
        if record.get("version", _VERSION) > _VERSION:
            raise ValueError(f"{context.saved.name} is from a later release. Upgrade ckptio.")
        at_restore: list[object] = []

        def has_begun() -> bool:
            return self._progress() != at_restore

        plans = [companions.plan_scaler(record.get("scaler"), self._trackers, context)]
        for key, each in self._companions.items():
            if key in record.get("optimizers", ()):
                plans += each.plan(record["optimizers"][key], context, has_begun)
        for name, module in self._modules.items():
            if name in record.get("flags", ()):
                plans.append(Plan(functools.partial(modes.restore, module, record["flags"][name])))
        own = record.get("gradients", {})
        plans.append(Plan(functools.partial(gradients.restore, self.named, own)))
        plans += self._plan_random_state(record, context) if context.saved.is_own else []
        plans.append(Plan(functools.partial(self._restore_ddp, record, context.saved.is_own)))
        plans.append(Plan(functools.partial(self._restore_pipeline, record)))
        plans.append(Plan(lambda: at_restore.extend(self._progress())))
        return Plan(
            functools.partial(_apply_all, [each.apply for each in plans]),
            [text for each in plans for text in each.mismatches],
            stands_in_for=[path for each in plans for path in each.stands_in_for],
        )

    def _plan_random_state(self, record: dict[str, Any], context: Context) -> list[Plan]:
        states = record.get("generators", [])
        foreign = (each for each in self.value if each.loader_generators() is not None)
        loaders = [each.value for each in foreign if record and context.has(each.path)]
        if problem := generator_mismatch(loaders, len(self._generators), len(states)):
            plans = [refused(problem)]
        else:
            pairs = zip(self._generators, states, strict=False)
            plans = [Plan(functools.partial(set_state, *each)) for each in pairs if loaders]
        added = [
            each.path for each in self._rngs if not (context.has(each.path) or each.generators())
        ]
        dropped = companions.dropped_entry(context, "python", "torch", "generators")
        if record.get("random"):
            load = functools.partial(RNGState().load_state_dict, record["random"])
            plans.append(Plan(load, stands_in_for=added))
        elif dropped is not None and not self._rngs:
            saved = context.saved.entries[dropped]
            load = functools.partial(RNGState().load_state_dict, saved | {"generators": []})
            plans.append(Plan(load, stands_in_for=[] if saved["generators"] else [(dropped,)]))
        return plans

    def _capture_ddp(self) -> dict[str, Any]:
        firsts = set(map(id, ddp.first_parameters()))
        return {
            name: ddp.capture(each, self._listed, is_on_all_ranks=self._has_all_ranks())
            for name, each in self.named.items()
            if id(each) in firsts
        }

    def _restore_ddp(self, record: dict[str, Any], is_own: bool) -> None:
        for name, each in record.get("ddp", {}).items():
            if name in self.named:
                own = each if is_own else {"order": each["order"]}
                ddp.restore(self.named[name], own, is_on_all_ranks=self._has_all_ranks())

    def _restore_pipeline(self, record: dict[str, Any]) -> None:
        had_shapes = record.get("pipeline", False)
        pipelines.restore(self._optimizers, self.named.values(), had_shapes=had_shapes)

    def _has_all_ranks(self) -> bool:
        return self.company > 1 and self.company == torch.distributed.get_world_size()

    def _progress(self) -> list[object]:
        """Return what changes once the loop goes on, even if a scaler skips a step."""
        scalers = [scaler for tracker in self._trackers for scaler in tracker.scalers]
        return [
            *(each.progress() for each in self.value),
            *(each.state_dict() for each in scalers),
        ]


def subject_of(state: State) -> Subject:
    """Return what a witness of this state's run is taken of."""
    optimizers = [optimizer for _, optimizer in _optimizers_in(state).values()]
    loaders = [each.value for each in state.with_noun("loader")]
    modules = weakref.WeakValueDictionary(
        {each.name: each.value for each in state.with_noun("module")}
    )

    def parameters() -> dict[str, torch.Tensor]:
        named = (module.named_parameters(str(name)) for name, module in modules.items())
        return {unwrapped(name): each for pairs in named for name, each in pairs}

    return Subject(optimizers, loaders, parameters)


def _optimizers_in(state: State) -> dict[str, tuple[KeyPath, Optimizer]]:
    """Name each optimizer once. One inside a module makes no run, as an evaluator has it too."""
    found = {}
    seen = set()
    holders = (each for each in state if each.noun != "module")
    for holder in sorted(holders, key=lambda each: each.noun != "optimizer"):
        for number, optimizer in enumerate(holder.optimizers()):
            if id(optimizer.param_groups) not in seen:  # A wrapper shares them.
                seen.add(id(optimizer.param_groups))
                found[f"{holder.name}.{number}"] = holder.path, optimizer
    return found


def _named_parameters(
    state: State, optimizers: dict[str, tuple[KeyPath, Optimizer]]
) -> dict[str, torch.Tensor]:
    named = {id(each): (name, each) for name, each in state.parameters().items() if each.is_leaf}
    for key, (_, optimizer) in optimizers.items():
        for number, parameter in enumerate(parameters_of(optimizer)):
            named.setdefault(id(parameter), (f"{key}.{number}", parameter))
    return dict(named.values())


def _apply_all(steps: Sequence[Callable[[], object]]) -> None:
    for step in steps:
        step()

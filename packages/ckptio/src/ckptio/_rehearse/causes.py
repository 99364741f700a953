"""Tell which of the script's values a resume lost, which of them matter, and what to do."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ckptio._rehearse.records import Call, Kind, Value, Values, differing

_SHOWN = 5
_TRAINING_STATE = (Kind.STATE, Kind.WEIGHTS)


class Suspect(NamedTuple):
    """A value that differs in the resumed run.

    Attributes:
        name: Its name in the script.
        value: Its fingerprint in the straight run.
        is_lost: Whether it differed as soon as `restore` returned.
        text: What was seen, and what to do about it.
    """

    name: str
    value: Value
    is_lost: bool
    text: str

    @property
    def subject(self) -> str:
        """The name of what is missing from the checkpoint."""
        return self.name if self.value.is_owner_saved else self.value.owner or self.name

    @property
    def tier(self) -> int:
        """How well it explains a saved state that differs; 0 is best, and 4 is not at all."""
        kind = self.value.kind
        if self.is_lost and kind in (*_TRAINING_STATE, Kind.GENERATOR, Kind.LOADER):
            return 0
        if kind in (Kind.STATE, Kind.GENERATOR) or (self.is_lost and self.value.is_owner_saved):
            return 1
        if kind is Kind.INTEGER or (self.is_lost and kind is Kind.TENSOR):
            return 2
        return 3 if self.is_lost else 4  # Such as `loss`, which differs because the weights do.


class Resume(NamedTuple):
    """The calls around one kill.

    Attributes:
        history: The straight run's saves, up to the one after which the other run was killed.
        restored: The resumed run's restore.
        expected: A later save of the straight run.
        found: That save in the resumed run.
        noise: The variables that differ between straight runs.
    """

    history: Sequence[Call]
    restored: Call
    expected: Call
    found: Call
    noise: Collection[str]

    def likely_causes(self) -> list[Suspect]:
        """Return the best explanations for a saved state that differs."""
        at_kill = self.history[-1].variables
        # These look the same again at the later save, but the harm is done by then.
        interrupted = [n for n in at_kill if at_kill[n].kind is Kind.LOADER]
        suspects = self._suspects([*interrupted, *self._changed()])
        return [each for each in suspects if each.tier == min(suspects[0].tier, 3)]

    def unsaved_training_state(self) -> list[Suspect]:
        """Return what makes a resume wrong even though the saved state is right so far."""
        changed = dict.fromkeys(self._changed())
        in_checkpoints = {
            value
            for call in self.history
            for value in call.variables.values()
            if value.kind is Kind.STATE and value.is_owner_saved and not value.text
        }

        def matters(name: str) -> bool:
            value = self.expected.variables[name]
            # A log of weights has another length, and a model for evaluation is a plain copy.
            is_logged = any(name[:at] in changed for at, char in enumerate(name) if char == "[")
            return value.kind in _TRAINING_STATE and not is_logged and value not in in_checkpoints

        return self._suspects(filter(matters, changed))

    def not_restored(self) -> list[Suspect]:
        """Return all that the restore did not bring back, and the next steps did not either."""
        return self._suspects(self._changed())

    def explain(self, causes: Sequence[Suspect]) -> list[str]:
        """Return the lines that name `causes`, and what else was lost."""
        if not causes:
            return [
                "No variable explains it. Check what the script does between the restore and its "
                "first step, and the data: random workers need `ckptio.ResumableLoader`."
            ]
        shown = causes[:_SHOWN]
        lost = [each for each in self.not_restored() if each.is_lost and each.value.owner]
        owners = {cause.value.owner for cause in shown}
        others = [each.subject for each in lost if each.value.owner not in owners]
        also = [f"Also not restored: {listed(others)}."] if others else []
        return ["Likely cause:", *(f"  {cause.text}" for cause in shown), *also]

    def _suspects(self, names: Iterable[str]) -> list[Suspect]:
        """Return the most telling suspect of each owner, the likeliest first."""
        by_owner: dict[str, Suspect] = {}
        for each in sorted(filter(None, map(self._examine, names)), key=_rank):
            is_global = each.value.kind is Kind.GENERATOR and not each.value.owner
            by_owner.setdefault(each.name if is_global else each.value.owner, each)
        return list(by_owner.values())

    def _changed(self) -> list[str]:
        """Return what still differs at the later save, unlike loop variables and caches."""
        expected = self.expected.variables
        found = self.found.variables
        step = self.restored.step or 0

        def is_start(name: str) -> bool:  # As in `done = manager.restore(state) or 0`.
            is_constant = self.history[-1].variables.get(name) == expected[name]
            return is_constant and found[name].text in (str(step), str(step + 1))

        names = [name for name in differing(expected, found) if name in found]
        return [name for name in names if name not in self.noise and not is_start(name)]

    def _examine(self, name: str) -> Suspect | None:
        killed = self.history[-1]
        after = self.restored.variables
        before = killed.variables.get(name)
        value = before or self.expected.variables[name]
        if value.kind is Kind.SAVED:
            return None
        if value.kind is Kind.LOADER:
            return Suspect(name, value, True, _interruption(name, value, killed.step))
        is_part = value.kind is Kind.STATE or value.is_owner_saved
        existed = name in after or (is_part and value.owner in after)
        if before and existed and before != after.get(name):
            fact = _loss(name, before, after.get(name), killed.step)
            return Suspect(name, value, True, f"{fact} {_advice(name, value)}")
        if not existed:
            advice = f"Create `{value.owner}` before the restore, and add it to the state."
        elif value.kind is Kind.GENERATOR:
            advice = (
                "It was right after the restore, so the resumed run seeds it again or draws other "
                "numbers. Seed before `restore`, and save after any evaluation that draws."
            )
        else:
            return None  # It came back right, so it differs only because something else does.
        fact = contrast(name, self.expected.step, self.expected.variables, self.found.variables)
        return Suspect(name, value, False, f"{fact} {advice}")


def contrast(name: str, step: int | None, expected: Values, found: Values) -> str:
    """Say that a value differs at a save, and give both values if they are short."""
    if name in found and expected[name].text and found[name].text:
        return (
            f"`{name}` is {found[name].text} at step {step}, and should be {expected[name].text}."
        )
    return f"{_quoted(name)} differs at step {step}."


def listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _SHOWN} more" if len(unique) > _SHOWN else ""
    return ", ".join(map(_quoted, unique[:_SHOWN])) + more


def _quoted(name: str) -> str:
    return name if name.endswith("'s generator") else f"`{name}`"


def _rank(suspect: Suspect) -> tuple[int, bool, int, bool]:
    is_count = suspect.value.text.removesuffix(".0").isdigit()  # The easiest kind to read.
    return suspect.tier, not suspect.is_lost, suspect.value.kind.value, not is_count


def _interruption(name: str, value: Value, step: int | None) -> str:
    if value.text:  # It is a plain DataLoader.
        return (
            f"`{name}` was in use at step {step}, and has no state to save. Wrap it in "
            "`ckptio.ResumableLoader`, and add that to the state."
        )
    return f"The position of `{name}` is not saved. Add `{name}` to the state."


def _loss(name: str, before: Value, after: Value | None, step: int | None) -> str:
    if before.text and (after is None or after.text):
        now = after.text if after else "missing"
        return f"`{name}` was {before.text} at step {step}, and is {now} after the restore."
    return f"After the restore, {_quoted(name)} is not what it was at step {step}."


def _advice(name: str, value: Value) -> str:
    if value.kind is Kind.GENERATOR and value.owner:
        return f"Add `{name}` to the state."
    if value.kind is Kind.GENERATOR:
        return "Add `ckptio.RNGState()` to the state."
    if value.is_owner_saved and value.kind is Kind.STATE:
        return f"It is saved, so check that `restore` gets `{value.owner}` and that it loads this."
    if value.is_owner_saved:
        return f"`{value.owner}` is in the state, but its `state_dict` leaves this out."
    if value.kind in (Kind.INTEGER, Kind.OTHER):
        return f"Add `{value.owner}` to the state, and read it back after the restore."
    return f"Add `{value.owner}` to the state."

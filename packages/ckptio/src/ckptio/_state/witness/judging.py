"""Compare a resumed run's witness with the old run's, and name the first thing that differs."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ckptio._state.witness import facts

IDENTICAL = "identical"
CLOSE = "close"
DIFFERENT = "different"
UNCHECKED = "unchecked"
# The largest relative error that counts as rounding. docs/explanation/benchmarks.md has the data.
_DETERMINISTIC = 1e-5
_SAME_WEIGHTS = 0.02  # A GPU's own kernels, in the first step. Later steps amplify its rounding.
_ANY_KERNELS = 0.1

_Data = dict[str, Any]
_UNSAVED = "Look for something that the loop changes and the state lacks"


class Verdict(NamedTuple):
    """`reason` completes a message. `step` counts the optimizer steps after the resume, from 1."""

    kind: str
    reason: str = ""
    step: int = 0


def judge(old: _Data, new: _Data, name_at: Callable[[int, int], str]) -> Verdict:
    """`name_at(step, element)` names the parameter that an element of a sample belongs to."""
    for name, value in new["choices"].items():
        if old["choices"].get(name, value) != value:
            return Verdict(UNCHECKED, f"{name} has changed")
    pairs = list(zip(old["steps"], new["steps"], strict=False))
    if any(a["optimizer"] == b["optimizer"] and _sizes(a) != _sizes(b) for a, b in pairs):
        return Verdict(UNCHECKED, "the optimizer has other parameters")
    if not any(len(each["gradient"]) for each in new["steps"]):
        return Verdict(UNCHECKED, "its parameters are on a device that can't be sampled")
    is_same = all(a["bits"] == b["bits"] for a, b in pairs)
    if not (is_same or all(each["update"].isfinite().all() for each in old["steps"])):
        return Verdict(UNCHECKED, "the old run went NaN in those steps")
    generators = _generators_that_count(old, new, is_same=is_same)
    has_same_gradients = True
    largest = 0.0
    for number, (before, now) in enumerate(pairs):
        if _rates_differ(before, now) and old["schedule"] != new["schedule"]:
            return Verdict(UNCHECKED, "the schedule has changed")
        for reason in _discrete(before, now, generators, is_same=is_same):
            return Verdict(DIFFERENT, reason, number + 1)
        has_same_gradients &= before["bits"][0] == now["bits"][0]
        # Adam turns the rounding in a gradient that should be zero into a full-sized update.
        part = "update" if has_same_gradients else "gradient"
        error = relative_error(before[part], now[part])
        if error > _bound(old["environment"], new["environment"], number):
            element = int((before[part] - now[part]).abs().nan_to_num(math.inf).argmax())
            reason = _numeric(part, error, name_at(number, element))
            return Verdict(DIFFERENT, reason + _environment(old, new), number + 1)
        largest = max(largest, error)
    if is_same:
        return Verdict(IDENTICAL, step=len(pairs))
    return Verdict(
        CLOSE, f"the numbers differ by {largest:.1g}.{_environment(old, new)}", len(pairs)
    )


def relative_error(old: torch.Tensor, new: torch.Tensor) -> float:
    """Return the distance of two samples, as a share of the longer one."""
    is_finite = old.isfinite()
    if not torch.equal(is_finite, new.isfinite()):
        return math.inf
    old = old[is_finite].double()
    new = new[is_finite].double()
    length = float(max(old.norm(), new.norm()))
    return float((old - new).norm()) / length if length else 0.0


def _bound(old: _Data, new: _Data, step: int) -> float:
    if old != new:
        return _ANY_KERNELS
    if new["is_deterministic"]:
        return _DETERMINISTIC
    return _ANY_KERNELS if step else _SAME_WEIGHTS


def _sizes(step: _Data) -> tuple[int, int]:
    return len(step["gradient"]), len(step["rates"])


def _generators_that_count(old: _Data, new: _Data, *, is_same: bool) -> list[str]:
    """Loggers and clients draw from Python's and NumPy's too, so those need a sign of use."""
    found = []
    for name in old["generators"]:
        if all(name in each["random"] for each in (*old["steps"], *new["steps"])):
            is_in_use = len({each["random"][name] for each in old["steps"]}) > 1
            if name in (facts.TORCH, facts.CUDA) or (is_in_use and not is_same):
                found.append(name)
    return found


def _rates_differ(old: _Data, new: _Data) -> bool:
    pairs = zip(old["rates"], new["rates"], strict=False)
    return any(a != b and not math.isclose(a or 0, b or 0, rel_tol=1e-6) for a, b in pairs)


def _discrete(old: _Data, new: _Data, generators: list[str], *, is_same: bool) -> Iterator[str]:
    """If all numbers are the same, a batch differs only in what training does not use."""
    if old["optimizer"] != new["optimizer"]:
        yield "another optimizer has stepped. Look for a counter that decides whose turn it is."
    for before, now in () if is_same else zip(old["places"], new["places"], strict=False):
        if before != now:
            yield (
                f"the loader is at batch {now[1]} of epoch {now[0]}, and was at batch {before[1]} "
                f"of epoch {before[0]}. Wrap a prefetcher in the ResumableLoader, and not the "
                "other way round. Count accumulation with enumerate(loader, loader.position)."
            )
    for name, digest in () if is_same else new["batches"].items():
        if old["batches"].get(name, digest) != digest:
            yield (
                f"{name} has other contents. Look for data that has changed, or for a change that "
                "the loop had made to the dataset and that a resume does not repeat."
            )
    for name in generators:
        if old["random"][name] != new["random"][name]:
            yield (
                f"{name} has another state. Look for a shuffling loader that is not in the state, "
                "and for draws that only one of the runs makes, such as after the restore."
            )
    if _rates_differ(old, new):
        yield (
            f"the learning rates are {new['rates'][:3]}, and were {old['rates'][:3]}. Look for a "
            "schedule that counts its own steps, or that steps at another time after a resume."
        )


def _numeric(part: str, error: float, name: str) -> str:
    fact = f"the {part}s differ by {min(error, 2):.2g} of their size, most of all that of {name}."
    if part == "update":
        return f"{fact} Look for a setting or a state of the optimizer that is not saved."
    return f"{fact} {_UNSAVED}, such as a counter, a generator, a loader or a second model."


def _environment(old: _Data, new: _Data) -> str:
    changes = [
        f"{name} from {old['environment'].get(name) or 'none'} to {now or 'none'}"
        for name, now in new["environment"].items()
        if old["environment"].get(name) != now and name != "is_deterministic"
    ]
    return f" This has changed: {'; '.join(changes)}." if changes else ""

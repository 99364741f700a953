"""Keeps a few values of the user's functions, so that a resume notices a change inside one.

They come from the scheduler's own calls. An extra call would disturb a function that has a state.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from schedcb._torch_compat import SCALE_FUNCTION, walk

Sample = list[Any]  # The scheduler's position, the function's argument, and its result.


class Samples:
    """Each function's values at positions 1, 2, 4, 8 and so on, and at its latest call."""

    def __init__(self, scheduler: object) -> None:
        self._places = list(_places_of_functions(scheduler))
        self.values: list[list[Sample]] = [[] for _ in self._places]

    def record(self, position: int, step: Callable[..., None], *arguments: Any) -> None:
        """Call `step`, which takes the scheduler to `position`, and note what its functions say."""
        functions = [holder[key] for _, holder, key in self._places]
        for number, (_, holder, key) in enumerate(self._places):
            holder[key] = partial(_call_and_note, functions[number], self.values[number], position)
        try:
            step(*arguments)
        finally:
            for (_, holder, key), function in zip(self._places, functions, strict=True):
                holder[key] = function

    def load(self, saved: list[list[Sample]]) -> None:
        for own, samples in zip(self.values, saved, strict=False):
            own[:] = copy.deepcopy(samples)

    def changes(self, saved: list[list[Sample]]) -> Iterator[tuple[str, float, float]]:
        """Yield a call with its saved and its present result, for each function that differs."""
        for (name, holder, key), samples in zip(self._places, saved, strict=False):
            function = copy.copy(holder[key])  # A callable object may count its calls.
            calls = [(f"{name}({x})", float(old), float(function(x))) for _, x, old in samples]
            changed = [call for call in calls if not math.isclose(call[1], call[2])]
            if changed and _follows_its_argument(function, samples):
                yield changed[-1]


def _places_of_functions(scheduler: object) -> Iterator[tuple[str, Any, Any]]:
    """Yield each function's name, the list or dict that holds it, and its key there."""
    for each in walk(scheduler):
        functions = getattr(each, "lr_lambdas", None)
        if isinstance(functions, list):
            yield from (("lr_lambda", functions, index) for index in range(len(functions)))
        if getattr(each, SCALE_FUNCTION, None) is not None:
            yield "scale_fn", vars(each), SCALE_FUNCTION


def _call_and_note(
    function: Callable[[Any], Any], samples: list[Sample], position: int, argument: Any
) -> Any:
    result = function(argument)
    if samples and (samples[-1][0] == position or samples[-1][0].bit_count() != 1):
        samples.pop()
    samples.append([position, argument, result])
    return result


def _follows_its_argument(function: Callable[[Any], Any], samples: list[Sample]) -> bool:
    """Tell whether its values can be compared. Those of `lambda _: f(trainer.epoch)` can't."""
    if inspect.isfunction(function) and not (function.__closure__ or function.__code__.co_names):
        return True  # It can read nothing else.
    first = [float(function(argument)) for _, argument, _ in samples]
    second = [float(function(argument)) for _, argument, _ in samples]
    has_varied = len({float(result) for _, _, result in samples}) > 1
    return first == second and (len(set(first)) > 1 or not has_varied)

"""Choose the metrics to report, as plain numbers, and warn about those that are left out.

Pickles from 0.1.0 name `Selection` here, and all pickled callbacks hold its attribute names.
"""

import difflib
import math
import numbers
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

Names = str | Iterable[str] | Mapping[str, str] | None
# Lightning's metrics by name. None stands for a value that is not one real number.
Readings = Mapping[str, float | None]


def as_number(value: Any) -> float | None:
    """Return a real number, or an array of one, as a Python number; otherwise None."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
        value = value.item()
    if isinstance(value, int):
        return value
    return float(value) if isinstance(value, numbers.Real) else None


class Selection:
    """The metrics that one callback reports and watches."""

    def __init__(self, metrics: Names, stop_on_nan: str | None) -> None:
        self._sources = _parse(metrics)
        if not isinstance(stop_on_nan, (str, type(None))):
            raise TypeError(f"stop_on_nan must be a metric's name or None, not {stop_on_nan!r}.")
        self._watched = None if stop_on_nan is None else self._sources.get(stop_on_nan, stop_on_nan)
        self._warned: set[str] = set()
        self._found: set[str] = set()
        self._offered: set[str] = set()

    def start_over(self) -> None:
        self._found, self._offered = set(), set()

    def pick(self, readings: Readings) -> dict[str, float]:
        """Return what to report, by Tune's names. Warns once for each metric that is left out."""
        sources = self._sources or {name: name for name in readings}
        self._offered |= readings.keys()
        self._found |= {name for name, value in readings.items() if value is not None}
        needed = dict.fromkeys([*sources.values(), *filter(None, [self._watched])])
        if left_out := [n for n in needed if readings.get(n) is None and n not in self._warned]:
            self._warned.update(left_out)
            warnings.warn(f"Left out of this report: {self._explain(left_out)}", stacklevel=2)
        found = {name: readings.get(source) for name, source in sources.items()}
        return {name: value for name, value in found.items() if value is not None}

    def has_diverged(self, readings: Readings) -> bool:
        value = None if self._watched is None else readings.get(self._watched)
        return value is not None and not math.isfinite(value)

    def check_all_reported(self, earlier: Collection[str]) -> None:
        """Raise for each requested metric that has not come, now or in an `earlier` attempt."""
        if never := [n for n in self._sources.values() if n not in {*self._found, *earlier}]:
            raise ValueError(f"The run ended without ever reporting: {self._explain(never)}")
        if not self._found and not earlier:
            message = "The run ended without a report, as it had logged no metric. Use `self.log`."
            warnings.warn(message, stacklevel=2)

    def _explain(self, names: Iterable[str]) -> str:
        return " ".join(map(self._explain_one, names))

    def _explain_one(self, name: str) -> str:
        if name in self._offered:
            return f"{name!r} is not one real number."
        offered = sorted(map(str, self._offered))
        if nearest := difflib.get_close_matches(name, offered):
            hint = f"Did you mean {' or '.join(map(repr, nearest))}?"
        else:
            hint = f"It holds {offered}."
        return f"{name!r} is not in trainer.callback_metrics at this hook. {hint}"


def _parse(metrics: Names) -> dict[str, str]:
    """Return Lightning's name for each of Tune's. Empty means all that there are."""
    if metrics is None:
        return {}
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        is_many = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        pairs = [(name, name) for name in (metrics if is_many else [metrics])]
    if not all(isinstance(name, str) for pair in pairs for name in pair):
        raise TypeError(
            "metrics must be None, a name, a list of names, or a dict from Tune's names to "
            f"Lightning's, not {metrics!r}."
        )
    return dict(pairs)

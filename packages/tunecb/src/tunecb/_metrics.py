"""Choose the metrics to report, as plain numbers, and warn about those that are left out.

Pickles from 0.1.0 name `Selection` here, and all pickled callbacks hold its attribute names.
"""

import difflib
import math
import numbers
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

MetricNames = str | Iterable[str] | Mapping[str, str] | None
# Lightning's metrics by name. A value that is not a real scalar becomes None.
MetricValues = Mapping[str, float | None]


def as_number(value: Any) -> float | None:
    """Convert a real scalar or a one-element array to a Python number. Otherwise return None."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
        value = value.item()
    if isinstance(value, int):
        return value
    return float(value) if isinstance(value, numbers.Real) else None


class Selection:
    """Selects the metrics that one callback reports, and checks its `stop_on_nan` metric."""

    def __init__(self, metrics: MetricNames, stop_on_nan: str | None) -> None:
        self._sources = _parse(metrics)
        if not isinstance(stop_on_nan, (str, type(None))):
            raise TypeError(f"stop_on_nan must be a metric's name or None, not {stop_on_nan!r}.")
        self._watched = None if stop_on_nan is None else self._sources.get(stop_on_nan, stop_on_nan)
        self._warned: set[str] = set()
        self._found: set[str] = set()  # The metrics that have had a real scalar value in this fit.
        self._offered: set[str] = set()  # All the metrics seen in this fit, whatever their value.

    def reset(self) -> None:
        self._found = set()
        self._offered = set()

    def select(self, values: MetricValues) -> dict[str, float]:
        """Return what to report, by Tune's names. Warns once for each metric that is left out."""
        sources = self._sources or {name: name for name in values}
        self._offered |= values.keys()
        self._found |= {name for name, value in values.items() if value is not None}
        needed = dict.fromkeys([*sources.values(), *filter(None, [self._watched])])
        if left_out := [n for n in needed if values.get(n) is None and n not in self._warned]:
            self._warned.update(left_out)
            warnings.warn(f"Left out of this report: {self._explain(left_out)}", stacklevel=2)
        found = {name: values.get(source) for name, source in sources.items()}
        return {name: value for name, value in found.items() if value is not None}

    def has_diverged(self, values: MetricValues) -> bool:
        value = None if self._watched is None else values.get(self._watched)
        return value is not None and not math.isfinite(value)

    def check_all_reported(self, earlier: Collection[str]) -> None:
        """Raise if a requested metric was never reported, in this attempt or an `earlier` one."""
        if never := [n for n in self._sources.values() if n not in {*self._found, *earlier}]:
            raise ValueError(f"The run ended without ever reporting: {self._explain(never)}")
        if not self._found and not earlier:
            message = "The run ended without a report, as it had logged no metric. Use `self.log`."
            warnings.warn(message, stacklevel=2)

    def _explain(self, names: Iterable[str]) -> str:
        return " ".join(map(self._explain_one, names))

    def _explain_one(self, name: str) -> str:
        if name in self._offered:
            return f"{name!r} is not a real scalar."
        offered = sorted(map(str, self._offered))
        if nearest := difflib.get_close_matches(name, offered):
            hint = f"Did you mean {' or '.join(map(repr, nearest))}?"
        else:
            hint = f"The available metrics are {offered}."
        return f"{name!r} is not in trainer.callback_metrics at this hook. {hint}"


def _parse(metrics: MetricNames) -> dict[str, str]:
    """Map Tune's metric names to Lightning's. An empty dict means that all are reported."""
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

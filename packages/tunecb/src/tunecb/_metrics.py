"""Choose the metrics to report, as plain numbers, and raise for those that never come.

Pickles from 0.1.0 name `Selection` here, and all pickled callbacks hold its attribute names.
"""

import difflib
import math
import numbers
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
        self._found: set[str] = set()  # The metrics that have had a real scalar value in this fit.

    def reset(self) -> None:
        self._found = set()

    def select(self, values: MetricValues) -> dict[str, float]:
        """Return what to report, by Tune's names. A metric that is absent may still come later."""
        for name in self._needed():
            if name in values and values[name] is None:
                raise ValueError(f"The metric {name!r} is not a real scalar. Log one number.")
        self._found |= {name for name, value in values.items() if value is not None}
        sources = self._sources or {name: name for name in values}
        found = {name: values.get(source) for name, source in sources.items()}
        return {name: value for name, value in found.items() if value is not None}

    def has_diverged(self, values: MetricValues) -> bool:
        value = None if self._watched is None else values.get(self._watched)
        return value is not None and not math.isfinite(value)

    def check_all_reported(self, earlier: Collection[str], logged: Collection[str]) -> None:
        """Raise if a metric never came, in this attempt or an `earlier` one.

        `logged` names the Trainer's metrics at the end, which may include some that came too late.
        """
        seen = {*self._found, *earlier}
        if never := [name for name in self._needed() if name not in seen]:
            reasons = " ".join(_why_missing(name, {*seen, *logged}) for name in never)
            raise ValueError(f"The run ended without ever reporting: {reasons}")
        if not seen:
            raise ValueError(
                "The run ended without a report, as it had logged no metric. Call `self.log` "
                "before the hook that `on` names."
            )

    def _needed(self) -> list[str]:
        watched = [self._watched] if self._watched else []
        return list(dict.fromkeys([*self._sources.values(), *watched]))


def _why_missing(name: str, logged: Collection[str]) -> str:
    if name in logged:
        return f"{name!r} came only after the last report. Pass on='train_epoch_end'."
    available = sorted(map(str, logged))
    if nearest := difflib.get_close_matches(name, available):
        return f"{name!r} was never logged. Did you mean {' or '.join(map(repr, nearest))}?"
    return f"{name!r} was never logged. The available metrics are {available}."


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

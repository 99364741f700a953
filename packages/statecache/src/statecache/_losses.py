"""A window of recent losses, and the test for one that lies far above them."""

import bisect
import collections
import math
from collections.abc import Iterable

_FEWEST = 16  # Fewer losses say too little about their spread.
# In a normal sample, the 90th percentile and the largest value are about this many standard
# deviations above the median.
_AT_90_PERCENT = 1.28
_AT_LARGEST = 3.0
_SMALLEST_SPREAD = 0.05  # Of the median. A very smooth loss may still wobble.


class RecentLosses:
    """The last `size` healthy losses, also kept in order of their values."""

    def __init__(self, size: int, threshold: float) -> None:
        self._size = size
        self._threshold = threshold
        self.reset(())

    def reset(self, values: Iterable[float]) -> None:
        self._values = collections.deque(values, self._size)
        self._sorted = sorted(self._values)

    def values(self) -> list[float]:
        return list(self._values)

    def add(self, loss: float) -> None:
        if len(self._values) == self._size:
            del self._sorted[bisect.bisect_left(self._sorted, self._values[0])]
        self._values.append(loss)
        bisect.insort(self._sorted, loss)

    def is_far_above(self, loss: float) -> bool:
        ordered = self._sorted
        count = len(self._sorted)
        if count < min(_FEWEST, self._size) or loss <= ordered[-1]:
            return False
        points = ordered[count // 2], ordered[count * 9 // 10], ordered[-1], loss
        # Near zero, a healthy loss varies by factors. So compare logarithms where there are some.
        is_positive = ordered[0] >= 0 and points[0] > 0
        median, high, largest, loss = map(math.log, points) if is_positive else points
        least = _SMALLEST_SPREAD * (1 if is_positive else abs(median))
        spread = max((high - median) / _AT_90_PERCENT, (largest - median) / _AT_LARGEST, least)
        return spread > 0 and loss - median > self._threshold * spread

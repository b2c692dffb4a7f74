"""The noise of a series, in a way that its slope, a jump or an outlier does not change."""

import math
from collections.abc import Sequence
from typing import Any

_VALUES = 48  # enough for an error of about a sixth, and few enough to follow a noise that changes
_EVERY = 8  # values after which the estimate is made anew, since that needs a sort
_SPAN = 3  # values in a second difference. So an outlier or a jump is in no more than this many of them
_FAR = 20  # times the range of the other values, beyond which a value is an outlier
_MOST_OUTLIERS = 3  # on each side. More are the series' own noise, as where a reward is seldom earned
_FEWEST_OTHERS = 4  # the range of fewer values is often tiny by chance


class Noise:
    """The deviation of the latest values, from their second differences, without the largest three."""

    def __init__(self, deviation: float = 0.0, count: int = 0, values: Sequence[float] = ()) -> None:
        self.deviation, self._count, self.values = deviation, count, list(values)

    def add(self, value: float) -> None:
        values = self.values
        values.append(value)
        self._count += 1
        if self._count < _SPAN or (self._count > _VALUES and self._count % _EVERY):
            return
        del values[:-_VALUES]
        values = _without_outliers(values)
        squares = sorted([(a - 2 * b + c) ** 2 for a, b, c in zip(values, values[1:], values[2:], strict=False)])
        kept = squares[:-_SPAN]
        self.deviation = math.sqrt(sum(kept) / len(kept) / (1 + 2**2 + 1)) if kept else 0.0

    def state(self) -> list[Any]:
        """The arguments that make it again."""
        return [self.deviation, self._count, list(self.values)]


def _without_outliers(values: list[float]) -> list[float]:
    """Two rewards of 100 would otherwise hide any fall from 1 to 0."""
    if (outer := min(_MOST_OUTLIERS, (len(values) - _FEWEST_OTHERS) // 2)) < 1:
        return values
    ordered = sorted(values)
    reach = _FAR * (ordered[-1 - outer] - ordered[outer])
    low, high = ordered[outer] - reach, ordered[-1 - outer] + reach
    if not reach or low <= ordered[0] <= ordered[-1] <= high:
        return values
    return [value for value in values if low <= value <= high]

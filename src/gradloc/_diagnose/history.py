"""What a run's metrics have been, in a bounded form that fits into a checkpoint."""

import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

KEPT = 50
_BASELINE_STEPS = 10


class History:
    """For each series, its latest values with their steps, and its first positive ones. It leaves out the undefined."""

    def __init__(self, state: Mapping[str, Any] | None = None, step: int = 0) -> None:
        """A `state` holds no steps, so its values are taken to be of each step up to `step`."""
        self._latest: dict[str, list[float]] = _copy(state["latest"]) if state else {}
        self._first: dict[str, list[float]] = _copy(state["first"]) if state else {}
        self._steps = {name: list(range(step + 1 - len(values), step + 1)) for name, values in self._latest.items()}

    def add(self, name: str, value: float | None, step: int) -> None:
        if value is None or not math.isfinite(value):
            return
        latest, first = self._latest.setdefault(name, []), self._first.setdefault(name, [])
        steps = self._steps.setdefault(name, [])
        latest.append(value)
        steps.append(step)
        del latest[:-KEPT], steps[:-KEPT]
        if value > 0 and len(first) < _BASELINE_STEPS:
            first.append(value)

    def forget(self, name: str) -> None:
        for series in (self._latest, self._first, self._steps):
            series.pop(name, None)

    def last(self, name: str, steps: int) -> list[float]:
        """The last `steps` values, or none until there are that many."""
        values = self._latest.get(name, [])
        return values[-steps:] if len(values) >= steps else []

    def recent(self, name: str, steps: int) -> list[float]:
        """Up to `steps` of the last values."""
        return self._latest.get(name, [])[-steps:]

    def level(self, name: str, steps: int) -> float:
        """The median of the last `steps` values. Until there are that many it is NaN, which passes no comparison."""
        values = self.last(name, steps)
        return median(values) if values else math.nan

    def streak(self, name: str, test: Callable[[float], bool], lull: int = 0) -> list[float]:
        """The last values, back to where they began to pass the test. Up to `lull` in a row may fail it."""
        values, count = self._latest.get(name, []), 0
        for back, value in enumerate(reversed(values), 1):
            if test(value):
                count = back
            elif back - count > lull:
                break
        return values[len(values) - count :]

    def began(self, name: str, test: Callable[[float], bool], lull: int = 0) -> int:
        """The step at which that streak began; that of the last value if there is no streak."""
        return self._steps[name][-max(len(self.streak(name, test, lull)), 1)]

    def steps(self, name: str, count: int) -> list[int]:
        """Those of the values that `recent` gives."""
        return self._steps.get(name, [])[-count:]

    def next(self, name: str, step: int) -> float | None:
        """The value of that step, or else the first one after it."""
        values = zip(self.steps(name, KEPT), self.recent(name, KEPT), strict=True)
        return next((value for each, value in values if each >= step), None)

    def first(self, name: str) -> list[float]:
        return self._first.get(name, [])

    def growth(self, name: str, steps: int) -> float:
        """The level over the median of the first values; NaN until both are known."""
        first = self.first(name)
        return self.level(name, steps) / median(first) if len(first) == _BASELINE_STEPS else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"latest": _copy(self._latest), "first": _copy(self._first)}


def _copy(series: Mapping[str, list[float]]) -> dict[str, list[float]]:
    return {name: list(values) for name, values in series.items()}

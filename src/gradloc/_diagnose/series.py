"""What one metric has been over a run, in a bounded form that fits into a checkpoint."""

import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

from gradloc._diagnose.onset import Point
from gradloc._diagnose.trend import SHORTEST, Trend

KEPT = 50
"""The latest values that are kept one by one."""
PATIENCE = 10
"""The rows for which evidence stands after it was last seen, and the values that make up a run's start."""

Test = Callable[[float], bool]


class Series:
    """Its latest values with their steps, and its first ones.

    Attributes:
        row: the number of the last row that had a value.
        wait: the most rows that it has taken from one value to the next.
    """

    def __init__(self) -> None:
        self.values: list[float] = []
        self.steps: list[int] = []
        self.first: list[float] = []
        self.row = self.wait = 0

    def add(self, row: int, step: int, value: float) -> None:
        values = self.values
        if row - self.row > self.wait and values:
            self.wait = row - self.row
        self.row = row
        values.append(value)
        self.steps.append(step)
        if len(values) > KEPT:
            del values[0], self.steps[0]
        elif len(self.first) < PATIENCE:
            self.first.append(value)

    def stopped(self, row: int) -> bool:
        """Whether it has not come for far longer than it ever took. Its values are then no evidence any more."""
        return row - self.row >= max(PATIENCE, SHORTEST * self.wait)

    @property
    def last(self) -> float:
        return self.values[-1] if self.values else math.nan

    def latest(self, count: int) -> list[float]:
        """The last `count` values, or none until there are that many."""
        return self.values[-count:] if len(self.values) >= count else []

    def level(self, count: int = SHORTEST) -> float:
        """The median of the last values. Until there are that many it is NaN, which passes no comparison."""
        return median(self.values[-count:]) if len(self.values) >= count else math.nan

    @property
    def at_first(self) -> float:
        return median(self.first) if self.first else math.nan

    def streak(self, test: Test) -> list[float]:
        """The last values, back to where they began to pass the test."""
        count = 0
        while count < len(self.values) and test(self.values[-1 - count]):
            count += 1
        return self.values[len(self.values) - count :]

    def began(self, test: Test) -> int:
        """The step at which that streak began; that of the last value if there is no streak."""
        return self.steps[-max(len(self.streak(test)), 1)]

    def twice(self, test: Test) -> int | None:
        """The same, if the last two values pass. One odd batch is no mistake in the set-up."""
        return self.began(test) if len(self.values) > 1 and test(self.values[-1]) and test(self.values[-2]) else None

    def from_step(self, step: int) -> list[float]:
        return [value for each, value in zip(self.steps, self.values, strict=True) if each >= step]

    def until_step(self, step: int) -> list[float]:
        """The kept values from before that step."""
        return [value for each, value in zip(self.steps, self.values, strict=True) if each < step]

    def state_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, list) else value for name, value in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: list(value) if isinstance(value, list) else value for name, value in state.items()})


class Curve:
    """A series whose level is followed over the whole run: its windows for the test, and an outline to date a change.

    Args:
        by_factor: follow the logarithm, for a series that changes by factors. Only positive values count.
    """

    def __init__(self, *, by_factor: bool) -> None:
        self.by_factor, self.trend = by_factor, Trend()
        self.row = 0
        self._outline: list[list[float]] = []  # each: first step, sum, count
        self._width = 1

    def add(self, row: int, step: int, value: float) -> None:
        if self.by_factor:
            if value <= 0:
                return
            value = math.log(value)
        self.row = row
        self.trend.add(step, value)
        outline = self._outline
        if outline and (last := outline[-1])[2] < self._width:
            last[1] += value
            last[2] += 1
            return
        if len(outline) == KEPT:
            outline[:] = [[a[0], a[1] + b[1], a[2] + b[2]] for a, b in zip(outline[::2], outline[1::2], strict=True)]
            self._width *= 2
        outline.append([step, value, 1])

    def plain(self, level: float) -> float:
        """A level of the trend, in the metric's own unit."""
        return math.exp(level) if self.by_factor else level

    def points(self, series: Series, since: int) -> list[Point]:
        """The course from a step on: the latest values one by one, and before them the outline."""
        values = zip(series.steps, series.values, strict=True)
        late = [(step, math.log(v) if self.by_factor else v, 1) for step, v in values if v > 0 or not self.by_factor]
        early = [
            (each[0], each[1] / each[2], each[2])
            for each, after in zip(self._outline, self._outline[1:], strict=False)
            if since < after[0] <= late[0][0]
        ]
        return [*early, *(each for each in late if each[0] >= since)]

    def state_dict(self) -> dict[str, Any]:
        outline = [list(each) for each in self._outline]
        return {"row": self.row, "outline": outline, "width": self._width, "trend": self.trend.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.row, self._outline, self._width = state["row"], [list(each) for each in state["outline"]], state["width"]
        self.trend.load_state_dict(state["trend"])

"""What a run's metrics have been, in a bounded form that fits into a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean, median
from typing import Any

_KEPT = 50
_BASELINE_STEPS = 10
# The reward has fallen when it is under its best by this many standard errors, and by this part of the deviation of
# single rewards. The best is the largest of many means, which is why the first is not 2 or 3.
_ERRORS, _LEAST_FALL = 4.0, 0.2
_WINDOWS = (1, 5, 15)


class History:
    """For each series, its latest values and its first positive ones. Undefined values are left out."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._latest: dict[str, list[float]] = _copy(state["latest"]) if state else {}
        self._first: dict[str, list[float]] = _copy(state["first"]) if state else {}

    def add(self, name: str, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        latest, first = self._latest.setdefault(name, []), self._first.setdefault(name, [])
        latest.append(value)
        del latest[:-_KEPT]
        if value > 0 and len(first) < _BASELINE_STEPS:
            first.append(value)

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


@dataclass
class RewardTrend:
    """The mean reward against the best that the run has had, and against the noise from step to step."""

    steps: list[int] = field(default_factory=list)  # the latest
    rewards: list[float] = field(default_factory=list)
    spread: float = 0.0  # the largest deviation of single rewards within a batch
    peaks: dict[str, list[float]] = field(default_factory=dict)  # by window: its best mean, and the noise then
    fall: list[float] | None = None  # while it lasts: its first step, and the mean before it

    @property
    def level(self) -> float:
        return fmean(self.rewards[-5:]) if self.rewards else math.nan

    @property
    def sagging(self) -> bool:
        """Whether it is well under its best, even if noise could explain that."""
        best = max((mean for mean, _ in self.peaks.values()), default=-math.inf)
        return self.fall is not None or self.level < best - _LEAST_FALL * self.spread

    @property
    def rising(self) -> bool:
        """True also while there are too few steps to tell."""
        recent, earlier = self.rewards[-3:], self.rewards[-9:-3]
        if len(earlier) < 3:
            return bool(self.rewards)
        return fmean(recent) - fmean(earlier) > 1.5 * self._noise() * math.sqrt(1 / 3 + 1 / len(earlier))

    def add(self, step: int, reward: float, spread: float | None) -> None:
        self.steps, self.rewards = [*self.steps[1 - _KEPT :], step], [*self.rewards[1 - _KEPT :], reward]
        self.spread = max(self.spread, spread or 0)
        if self.fall is not None:
            if self.level > self.fall[1] - _LEAST_FALL * self.spread / 2 - self._noise() / 2:
                self.fall, self.peaks = None, {}
            return
        for window in _WINDOWS:
            # A single step counts only at the start, for a run that falls before it has a mean.
            if len(self.rewards) >= window and (window > 1 or len(self.rewards) == 1):
                mean, peak = fmean(self.rewards[-window:]), self.peaks.get(str(window))
                if peak is None or mean >= peak[0]:
                    self.peaks[str(window)] = [mean, self._noise()]
        self.fall = next(filter(None, map(self._fall, _WINDOWS)), None)

    def _fall(self, window: int) -> list[float] | None:
        count = max(window, 3)
        if str(window) not in self.peaks or len(self.rewards) <= count:
            return None
        (best, noise), now = self.peaks[str(window)], fmean(self.rewards[-count:])
        # A falling run grows noisy, which must not hide its fall.
        noise = min(self._noise(), max(noise, self.spread / 8))
        if best - now <= max(_ERRORS * noise * math.sqrt(1 / window + 1 / count), _LEAST_FALL * self.spread, 1e-6):
            return None
        first = len(self.rewards) - 1
        while first > 1 and fmean(self.rewards[max(first - 2, 0) : first]) < (best + now) / 2 + (best - now) / 6:
            first -= 1
        if self.rewards[first - 1] < (best + now) / 2:
            first = max(first - 1, 1)
        return [self.steps[first], best]

    def _noise(self) -> float:
        """The deviation of one step's mean. While there are few steps, it is at least that of a small batch."""
        recent = self.rewards[-20:]
        jumps = [abs(after - before) for before, after in zip(recent, recent[1:], strict=False)]
        measured = 0.886 * fmean(sorted(jumps)[: max(len(jumps) - 1, 1)] or [0])  # without the fall's own jump
        return max(measured, self.spread / 8 if len(jumps) < 8 else 0)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

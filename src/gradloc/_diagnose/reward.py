"""Whether a run's reward has fallen, and from which step."""

import math
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import fmean, median, median_low
from typing import Any

from gradloc._diagnose.history import KEPT

# The reward has fallen when it is under its best by this many standard errors, and by this part of the deviation of
# single rewards. The best is the largest of many means, which is why the first is not 2 or 3.
_ERRORS, _LEAST_FALL = 4.0, 0.2
_WINDOWS = (1, 5, 15)
_FEW = 20  # in a run of more steps, it takes more errors


@dataclass
class RewardTrend:
    """The mean reward against the best that the run has had, and against the noise from step to step."""

    steps: list[int] = field(default_factory=list)  # the latest, without the dips that have passed
    rewards: list[float] = field(default_factory=list)
    spread: float = 0.0  # the largest deviation of single rewards within a batch
    peaks: dict[str, list[float]] = field(default_factory=dict)  # by window: its best mean, and the noise then
    fall: list[float] | None = None  # while it lasts: its first step, and the mean before it

    def __post_init__(self) -> None:
        self.dip: tuple[int, int] | None = None
        """The first and last step of the latest fall that has passed. It is not saved."""

    @property
    def level(self) -> float:
        """The mean of the last few steps. During a fall, only its own steps count."""
        return fmean(self.rewards[-min(self.fallen_steps or 5, 5) :]) if self.rewards else math.nan

    @property
    def fallen_steps(self) -> int:
        return sum(step >= self.fall[0] for step in self.steps) if self.fall else 0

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
        self.steps, self.rewards = [*self.steps[1 - KEPT :], step], [*self.rewards[1 - KEPT :], reward]
        self.spread = max(self.spread, spread or 0)
        if self.fall is not None:
            self._recover(int(self.fall[0]), self.fall[1])
            return
        for window in _WINDOWS:
            # A single step counts only at the start, for a run that falls before it has a mean.
            if len(self.rewards) >= window and (window > 1 or len(self.rewards) == 1):
                mean, peak = fmean(self.rewards[-window:]), self.peaks.get(str(window))
                if peak is None or mean >= peak[0]:
                    self.peaks[str(window)] = [mean, self._noise()]
        self.fall = next(filter(None, map(self._fall, _WINDOWS)), None)

    def _recover(self, first: int, best: float) -> None:
        """A fall is over once the last steps have made up for most of it. A longer fall needs more of them."""
        fallen = self.fallen_steps
        count = max(2, fallen // 3)
        if fallen <= count:
            return
        depth, latest = best - fmean(self.rewards[-fallen:-count]), self.rewards[-count:]
        if best - median_low(latest) < max(depth / 3, self._calm_noise(5)):  # the best was lucky by about that noise
            self.fall, self.dip = None, (first, self.steps[-count - 1])
            # The best stays, or a run could sink dip by dip. The dip goes, so that it is not found a second time.
            del self.steps[-fallen:-count], self.rewards[-fallen:-count]

    def _least_fall(self, window: int) -> float:
        # The best and the worst of n means lie apart by a multiple of the root of log n.
        errors = _ERRORS * math.sqrt(math.log(max(self.steps[-1], _FEW), _FEW))
        error = self._calm_noise(window) * math.sqrt(1 / window + 1 / max(window, 3))
        return max(errors * error, _LEAST_FALL * self.spread, 1e-6)

    def _fall(self, window: int) -> list[float] | None:
        count = max(window, 3)
        if str(window) not in self.peaks or len(self.rewards) <= count:
            return None
        best, now, least = self.peaks[str(window)][0], fmean(self.rewards[-count:]), self._least_fall(window)
        # A few bad batches drag the mean down too. In a fall most steps are low, and so are the last two.
        typical = max(median(self.rewards[-count:]), *self.rewards[-2:])
        if best - now <= least or best - typical <= least / 2:
            return None
        if window == 1:  # the run may have done better since its first step
            best = max(best, self.peaks.get("5", [best])[0])
        first = len(self.rewards) - 1
        while first > 1 and fmean(self.rewards[max(first - 2, 0) : first]) < (best + now) / 2 + (best - now) / 6:
            first -= 1
        if self.rewards[first - 1] < (best + now) / 2:
            first = max(first - 1, 1)
        return [self.steps[first], best]

    def _calm_noise(self, window: int) -> float:
        """A falling run grows noisy, which must not hide its fall. So the noise at its best is the limit."""
        _, then = self.peaks.get(str(window), (0, 0))
        return min(self._noise(), max(then, self.spread / 8))

    def _noise(self) -> float:
        """The deviation of one step's mean. While there are few steps, it is at least that of a small batch."""
        jumps = [abs(after - before) for before, after in pairwise(self.rewards)]
        measured = 0.886 * fmean(sorted(jumps)[: max(len(jumps) - 1, 1)] or [0])  # without the fall's own jump
        return max(measured, self.spread / 8 if len(jumps) < 8 else 0)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

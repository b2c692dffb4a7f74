"""The one test for a change of level, which every symptom and the judgement of progress use.

A series is averaged over windows of 3, 6, 12, ... values. Each mean has a margin of error, from the series' own noise.
The level has changed when a window that has just ended lies apart from an earlier one by more than both margins. Short
windows find a collapse at once, and long ones a slow drift.

For each size of window only the first, the latest, the highest and the lowest are kept. So the cost of a value and the
state do not grow with the run.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

from gradloc._diagnose.noise import Noise

SHORTEST = 3
"""The values in the shortest window, and the blocks in any window. One or two odd batches are no change of level."""
_SIZES = 8  # so the longest window has 384 values, and its margin is under any change that matters
# Successive batches often share their luck, as where the data is sorted. Means then wander more than single values
# suggest. So the noise is measured on single values, and on the means of 4 and of 16.
_NOISE_RANKS = (0, 2, 4)
# These three are set so that pure noise alarms in well under 1 run of 20, as tests/health/test_properties.py checks.
_CAUTION = 0.8  # standard errors that are added to each margin, since the noise is itself only estimated
_SKEW = 1.0  # that margins allow for. Rewards near the end of their range have a long tail on one side
_FEW_VALUES = 12  # a noise that was estimated from n values counts 1 + this / n times, much as in Student's t
_LASTING = 32  # an earlier level counts only if the run kept it for at least 1 / this of its length
_CHOICE_ERRORS = 2  # the highest window is that whose mean is highest after this many standard errors are taken off
_FEWEST_PROMPTS = 30  # in a usual validation set: a year of AIME
_DROP_ERRORS = 3.5  # chance gives a drop of so many standard errors in about 1 of 4,000 scores
_PERCENT = 100
_PRINTED = 0.0005  # a console log may print only three decimals


class Window(NamedTuple):
    """Successive values of a series.

    Attributes:
        noise: the deviation of one value. It is at least that within the window, so an outlier widens the margin of
            its window as much as it moves the mean.
    """

    start: int
    end: int
    size: int
    mean: float
    noise: float


class Trend:
    """The windows of one series.

    Attributes:
        fresh: the windows that the last value completed, the shortest first.
        first, latest, highest, lowest: one window of each size that the series has filled.
    """

    def __init__(self) -> None:
        self.count = 0
        self.fresh: list[Window] = []
        self.first: list[Window] = []
        self.latest: list[Window] = []
        self.highest: list[Window] = []
        self.lowest: list[Window] = []
        self._noises = {rank: Noise() for rank in _NOISE_RANKS}
        self._blocks: list[list[Sequence[Any]]] = [[] for _ in range(_SIZES)]  # each: first step, mean, variance

    @property
    def noise(self) -> float:
        """The deviation of one value."""
        return self._noises[0].deviation

    def add(self, step: int, value: float) -> None:
        self.count += 1
        self.fresh = []
        block: Sequence[Any] = (step, value, 0.0)
        for rank, blocks in enumerate(self._blocks):
            blocks.append(block)
            if rank in self._noises:
                self._noises[rank].add(block[1])
            if len(blocks) == SHORTEST:
                self._close_window(rank, step)
            if self.count % (2 << rank):
                break
            (start, one, within_one), (_, other, within_other) = blocks
            block = (start, (one + other) / 2, (within_one + within_other) / 2 + (one - other) ** 2 / 4)

    def _close_window(self, rank: int, step: int) -> None:
        blocks, size = self._blocks[rank], SHORTEST << rank
        (start, a, within_a), (_, b, within_b), (_, c, within_c) = blocks
        del blocks[0]
        mean = (a + b + c) / SHORTEST
        squares = within_a + within_b + within_c + (a - mean) ** 2 + (b - mean) ** 2 + (c - mean) ** 2
        noise = math.sqrt(squares * (1 << rank) / (size - 1))
        for each, measured in self._noises.items():
            if each <= rank + 2:
                noise = max(noise, measured.deviation * math.sqrt(min(1 << each, size)))
        window = Window(start, step, size, mean, noise)
        self.fresh.append(window)
        if rank == len(self.first):
            for kept in (self.first, self.latest, self.highest, self.lowest):
                kept.append(window)
            return
        self.latest[rank] = window
        high, low, errors = self.highest[rank], self.lowest[rank], _CHOICE_ERRORS / math.sqrt(size)
        if mean - high.mean >= errors * (noise - high.noise):
            self.highest[rank] = window
        if low.mean - mean >= errors * (noise - low.noise):
            self.lowest[rank] = window

    def margin(self, window: Window, noise: float = 0) -> float:
        """How far the true level may be from a window's mean.

        The highest of n means of pure noise lies about sqrt(2 log n) standard errors up, and a run has many windows.
        """
        return self._errors(window.size) * self.error(max(noise, window.noise), window.size)

    def _errors(self, size: int) -> float:
        square = 2 * math.log(math.e * self.count / size)
        return math.sqrt(square) + _CAUTION + _SKEW * (square - 1) / (6 * math.sqrt(size))  # by Cornish and Fisher

    def error(self, noise: float, size: float) -> float:
        """The standard error of a mean of that many values, with an allowance for a noise that is only estimated."""
        return noise * (1 + _FEW_VALUES / self.count) / math.sqrt(size)

    def left_behind(self, now: Window, sign: int, least: float) -> Window | None:
        """The earlier window that `now` is most surely above, or below for a `sign` of -1, and by at least `least`."""
        found, most = None, 0.0
        for earlier in self.lowest if sign > 0 else self.highest:
            change = sign * (now.mean - earlier.mean)
            if change >= least and earlier.end < now.start and earlier.size * _LASTING >= min(self.count, _LONGEST):
                # If nothing had changed, both would have the same noise. One of them may just not have shown it.
                excess = change - self.margin(earlier, now.noise) - self.margin(now, earlier.noise)
                if excess > most:
                    found, most = earlier, excess
        if found is None or (now.size == SHORTEST and self._has_been(found, now)) or self._by_chance(found, now):
            return None
        return found

    def _by_chance(self, earlier: Window, now: Window) -> bool:
        """A series of few different values, such as 1, 1, 1, 0, 0, 0, may not have shown its noise yet.

        So the change itself counts as noise. It is in two second differences, whose variance is 6 times a value's.
        """
        values = self._noises[0].values
        if len(set(values)) * SHORTEST > len(values):
            return False
        errors = sum(self._errors(each.size) * self.error(1, each.size) for each in (earlier, now))
        return errors * math.sqrt(2 / 6 / (self.count - 2)) > 1

    def dropped(self, start: int, step: int) -> tuple[Window, Window] | None:
        """For a score that is taken rarely: its best level and its last value, if that alone shows a fall.

        A few scores say little of their noise. But it is at most that of a share of a small set of prompts.
        """
        *values, last = self._noises[0].values
        if not values or min(*values, last) < 0 or max(values) > _PERCENT:
            return None
        first = Window(start, step - 1, len(values), sum(values) / len(values), self.noise)
        best = self.highest[0] if self.highest and self.highest[0].end < step else first
        middle, top = (best.mean + last) / 2, 1 if max(values) <= 1 else _PERCENT
        prompts = _prompts([each / top for each in (*values, last)])
        by_sampling = _DROP_ERRORS * math.sqrt(max(middle * (top - middle), 0) / prompts * (1 + 1 / best.size))
        by_noise = self.noise * (self._errors(1) + self._errors(best.size) / math.sqrt(best.size))
        return (
            (best, Window(step, step, 1, last, self.noise)) if best.mean - last > max(by_sampling, by_noise) else None
        )

    def _has_been(self, earlier: Window, now: Window) -> bool:
        """Whether single values strayed that far a while ago. Three such in a row can then be chance.

        Those from which the series first came to its earlier level did not stray from it.
        """
        parts = [(each - earlier.mean) / (now.mean - earlier.mean) for each in self._noises[0].values[:-_FEW_VALUES]]
        return any(part >= 1 for part in dropwhile(lambda part: part > 1 / 2, parts))

    def gains(self, first_value: float | None = None) -> Iterator[tuple[Window, Window, float]]:
        """The start against the present, each over long windows: both, and the standard error of their difference.

        Neither was picked for being high or low, so this needs no allowance for a run's many windows.

        Args:
            first_value: lets this value alone stand for the start too, for a series that has few of them.
        """
        starts = self.first[-_LONG_SIZES - 1 :]
        if first_value is not None and starts:
            step = starts[0].start
            starts.append(Window(step, step, 1, first_value, self.latest[0].noise))
        for start in starts:
            for now in self.latest[-_LONG_SIZES:]:
                if start.end < now.start:
                    size = 1 / (1 / start.size + 1 / now.size)
                    pooled = (start.size * start.noise**2 + now.size * now.noise**2) / (start.size + now.size)
                    yield start, now, self.error(math.sqrt(pooled), size)

    def level(self, since: float = -math.inf) -> float:
        """The present level: the mean of the longest window from `since` on that no shorter one contradicts."""
        level, low, high = self._noises[0].values[-1], -math.inf, math.inf
        for window in self.latest:
            margin = _CHOICE_ERRORS * self.latest[0].noise / math.sqrt(window.size)
            low, high = max(low, window.mean - margin), min(high, window.mean + margin)
            if window.start < since or low > high:
                break
            level = window.mean
        return level

    def state_dict(self) -> dict[str, Any]:
        windows = {name: [list(each) for each in getattr(self, name)] for name in _KEPT_WINDOWS}
        blocks = [[list(each) for each in blocks] for blocks in self._blocks]
        noises = [each.state() for each in self._noises.values()]
        return {"count": self.count, "noises": noises, "blocks": blocks, **windows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        self._noises = {rank: Noise(*each) for rank, each in zip(_NOISE_RANKS, state["noises"], strict=True)}
        self._blocks = [list(blocks) for blocks in state["blocks"]]
        for name in _KEPT_WINDOWS:
            setattr(self, name, [Window(*each) for each in state[name]])


def _prompts(shares: Sequence[float]) -> int:
    """How few prompts a set may have had. The shares of a smaller set than is usual are multiples of 1 / its size."""
    fitting = (
        size
        for size in range(1, _FEWEST_PROMPTS)
        if all(abs(share - round(share * size) / size) <= _PRINTED for share in shares)
    )
    return next(fitting, _FEWEST_PROMPTS)


_KEPT_WINDOWS = ("fresh", "first", "latest", "highest", "lowest")
_LONGEST = SHORTEST << (_SIZES - 1)
_LONG_SIZES = 3  # progress is judged on this many of the longest sizes, since a short window would add only chance

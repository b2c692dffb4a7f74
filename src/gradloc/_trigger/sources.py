"""The scale of each data source's rewards, which undivided advantages inherit."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._measure.step_sums import SourceSums, StepSums
from gradloc._trigger.judgement import DOUBLED, MARGIN
from gradloc._trigger.outlier import COMPARED_STEPS
from gradloc._trigger.step import large_value

# Bounds the state of a run that names every sample's source anew.
_MOST_SOURCES = 256
# Undivided advantages are about half of their rewards. The rounding noise of equal rewards is about a tenth.
_NOISE = 1 / 3


@dataclass
class _Source:
    advantages: deque[float] = field(default_factory=lambda: deque(maxlen=COMPARED_STEPS))
    scales: deque[float] = field(default_factory=lambda: deque(maxlen=COMPARED_STEPS))
    repeated: float = 0.0  # the largest scale that two spikes have had
    last_spike: tuple[int, float] | None = None  # its global step, and its scale


class Sources:
    """Tells a source whose rewards are larger from an outlier among the advantages.

    A source's advantages are usual if they are near its earlier ones, or if its rewards can give them and are of a
    scale that it has had. A scale also counts as the source's own once two batches have had it: two in a row where the
    run names several sources, and any two where it does not, since one name may then hide several.
    """

    def __init__(self) -> None:
        self._known: dict[str, _Source] = {}

    def has_outlier(self, sums: StepSums) -> bool:
        return any(self._is_outlier(name, each, sums.tokens) for name, each in sums.sources.items())

    def has_larger_rewards(self, sums: StepSums) -> bool:
        """Whether some source's rewards are far above those of most steps, and still no outlier."""
        usual = median([scale for source in self._known.values() for scale in source.scales] or [0.0])
        larger = any(each.rewarded and _scale(each) > MARGIN * usual > 0 for each in sums.sources.values())
        return larger and not self.has_outlier(sums)

    def learn(self, sums: StepSums, *, afresh: bool = False) -> None:
        """Take in a step that was applied. With `afresh`, its outliers replace what their sources have had."""
        for name, each in sums.sources.items():
            if has_real_advantages(each):
                if afresh and self._is_outlier(name, each, sums.tokens):
                    self._known.pop(name, None)
                source = self._source(name)
                source.advantages.append(_advantage(each))
                source.scales.append(_scale(each))
                if len(self._known) > 1:
                    source.last_spike = None

    def learn_from_spike(self, sums: StepSums, global_step: int, *, has_culprit: bool) -> None:
        """Note the scale of its outliers. One response alone, as from a grader's glitch, makes no scale."""
        for name, each in sums.sources.items():
            responses = each.reward_2**2 / each.reward_4 if each.reward_4 else 0.0
            shared = responses > 1.5 if each.rewarded else not has_culprit  # nearer to two than to one
            if shared and _follows_rewards(each) and self._is_outlier(name, each, sums.tokens):
                source = self._source(name)
                if source.last_spike and source.last_spike[0] != global_step:
                    source.repeated = max(source.repeated, min(source.last_spike[1], _scale(each)))
                source.last_spike = global_step, _scale(each)

    def _is_outlier(self, name: str, sums: SourceSums, tokens: float) -> bool:
        if (source := self._known.get(name)) is None or not source.advantages:
            others = [size for each in self._known.values() for size in each.advantages]
            most = MARGIN * max(others) if others else math.sqrt(tokens)  # which no normalization exceeds
            return not _follows_rewards(sums) and _advantage(sums) > most
        if _advantage(sums) <= MARGIN * median(source.advantages):
            return False
        # Rewards of up to 1 are never a surprise: a task's first right answer may come late.
        return not _follows_rewards(sums) or _scale(sums) > max(DOUBLED * max(*source.scales, source.repeated), 1)

    def _source(self, name: str) -> _Source:
        source = self._known[name] = self._known.pop(name, _Source())  # the latest comes last
        if len(self._known) > _MOST_SOURCES:
            del self._known[next(iter(self._known))]
        return source

    def state_dict(self) -> dict[str, Any]:
        return {
            name: vars(each) | {"advantages": list(each.advantages), "scales": list(each.scales)}
            for name, each in self._known.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, stored in state.items():
            source = self._source(name)
            source.advantages.extend(map(float, stored["advantages"]))
            source.scales.extend(map(float, stored["scales"]))
            source.repeated = float(stored["repeated"])
            source.last_spike = stored["last_spike"] and tuple(stored["last_spike"])


def has_real_advantages(sums: SourceSums) -> bool:
    """False for rounding noise. Small advantages are real if the rewards are as small."""
    return _advantage(sums) >= NEGLIGIBLE_ADVANTAGE or (sums.rewarded > 0 and _advantage(sums) > _NOISE * _scale(sums))


def _advantage(sums: SourceSums) -> float:
    return large_value(sums.advantage_2, sums.advantage_4)


def _scale(sums: SourceSums) -> float:
    """The size of the larger rewards, or of the larger advantages if the loop gives no rewards."""
    return large_value(sums.reward_2, sums.reward_4) if sums.rewarded else _advantage(sums)


def _follows_rewards(sums: SourceSums) -> bool:
    """An undivided advantage is a difference of two rewards."""
    return _advantage(sums) <= 2 * _scale(sums)

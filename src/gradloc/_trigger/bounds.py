"""How large one step's norm may be, given the earlier steps that are like it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from gradloc._measure.step_sums import StepSums

FEWEST_ALIKE = 4
# The learnt limit is this many robust deviations above the median, on a log scale, but within these multiples of it.
# The upper one leaves room under a tenfold spike. Before a step has enough like it, only the last one is safe.
_DEVIATIONS, LEAST_MARGIN, MOST_MARGIN, UNFAMILIAR_MARGIN = 5.0, 3.0, 5.0, 10.0
# A gradient that rests on n tokens varies by up to 1 + this / sqrt(n) beyond that of a large batch. Once the backward
# signal has accounted for its steepest tokens, 1 + this / n is left.
_FEW_TOKENS = 6.0
# One token's gradient may be this many times a typical token's, which adds this / sqrt(n) times the usual norm. Healthy
# small models have reached 165 in 30,000 steps, and each doubling is about ten times as rare.
_STEEPEST_TOKEN = 300.0
# Half of all healthy steps lie above the usual norm. Without proof of a fault, one that is not twice that passes.
_LEAST_RISE = 2.0


@dataclass(frozen=True)
class Seen:
    """One step of the history. The levels are logs of its norm over its two scales."""

    level: float
    level_if_equal: float
    epoch: int
    length: float  # of its mean row
    norm: float
    advantage: float
    multiplier: float
    bulk: float  # this and the next two as in `StepSums`
    top: float = 0.0
    advantage_length: float = 0.0


class Bounds(NamedTuple):
    """The limit, and the norms up to which a step over it is still ordinary, and doubtful."""

    limit: float
    ordinary: float = 0.0
    doubtful: float = 0.0
    spread: float = 0.0  # for a doubtful step: the limit on what is left without its few largest tokens


@dataclass(frozen=True, kw_only=True)
class Past:
    """What a step is held against."""

    history: Sequence[Seen]
    alike: Sequence[Seen]
    familiar: bool  # the warm-up is over, and enough steps are like this one
    usual_advantage: float
    advantage_excess: float | None  # the step's advantages over the most that the estimator can give, if that is known
    top_margin: float  # the least by which the last layers may grow


def bounds_of(seen: Seen, sums: StepSums, past: Past) -> Bounds:
    levels = [[each.level for each in past.alike], [each.level_if_equal for each in past.alike]]
    norms = [math.exp(median(logs)) * scale for logs, scale in zip(levels, sums.scales, strict=True)]
    margins = [
        min(max(_spread(logs), LEAST_MARGIN), MOST_MARGIN) if past.familiar else UNFAMILIAR_MARGIN for logs in levels
    ]
    usual, limit = min(norms), min(norm * margin for norm, margin in zip(norms, margins, strict=True))

    def lowered(grown: float) -> float:
        """The limit, if something in this step has grown by this factor beyond what it may."""
        return min(max(seen.norm / grown, _LEAST_RISE * usual), limit) if past.familiar and grown > 1 else limit

    # Steep tokens make the norm vary, and hide a rise. They change neither the last layers nor the loads.
    top, impossible = _top_excess(seen, past), past.advantage_excess or 0
    if impossible > 1 or not _has_usual_factors(seen, past):
        limit = lowered(max(top, impossible, sums.load / MOST_MARGIN))
        # Advantages that the estimator cannot give prove a fault, however small the step is that they have doubled.
        return Bounds(min(limit, seen.norm / _LEAST_RISE) if min(impossible, sums.load) > _LEAST_RISE else limit)

    widest, count = max(*margins, MOST_MARGIN), sums.effective_tokens
    shown = usual * (1 + _FEW_TOKENS / math.sqrt(count))
    if seen.bulk and (bulks := [math.exp(each.level) / each.bulk for each in past.alike if each.bulk]):
        shown = min(shown, median(bulks) * seen.bulk * sums.scales[0] * (1 + _FEW_TOKENS / count))
    steepest = usual * (widest + _STEEPEST_TOKEN / math.sqrt(count))
    # Repeats of a token pull the same way, and that does lift the last layers. Only a sweep can tell it from a fault.
    return Bounds(lowered(top), 0.0 if top > 1 else widest * shown, steepest, limit)


def tops(steps: Iterable[Seen]) -> list[float]:
    """The logs of those that are known."""
    return [math.log(each.top) for each in steps if each.top]


def _top_excess(seen: Seen, past: Past) -> float:
    """Its last layers over the most that earlier ones allow. The more those vary, the more they allow."""
    if not past.familiar or len(logs := tops(past.alike)) < FEWEST_ALIKE:
        return 0.0
    return seen.top / math.exp(median(logs)) / max(_spread(logs), past.top_margin)


def _has_usual_factors(seen: Seen, past: Past) -> bool:
    """Whether its advantages, its ratios and the spread of its weights are what this run's ordinary steps have."""

    def factors(step: Seen) -> tuple[float, float, float]:
        return step.advantage, step.multiplier, math.exp(step.level_if_equal - step.level)

    # Even if none has been seen yet, all that the estimator can give is usual, and so is a ratio up to the dual clip.
    floors = MOST_MARGIN * past.usual_advantage if past.advantage_excess is None else math.inf, MOST_MARGIN, 0
    columns = zip(*map(factors, past.history), strict=True)
    return all(
        own <= max(floor, 2 * median(earlier), 1.5 * sorted(earlier)[len(earlier) * 49 // 50])
        for own, floor, earlier in zip(factors(seen), floors, columns, strict=True)
    )


def _spread(logs: list[float]) -> float:
    centre = median(logs)
    deviation = 1.4826 * median(abs(value - centre) for value in logs)  # that of a normal distribution
    return math.exp(min(_DEVIATIONS * deviation, 10))

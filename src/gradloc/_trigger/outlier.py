"""The outlier test: one step's level against the median of earlier steps that are like it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from gradloc._trigger.judgement import DOUBLED, MARGIN, WIDE_MARGIN, Verdict
from gradloc._trigger.step import Step

COMPARED_STEPS = 32
"""Enough for a steady median, and few enough to follow a run as it learns."""

# A median of fewer steps can itself be an outlier.
_FEWEST_STEPS = 4
# A token whose gradient is k times a typical one's has k / sqrt(n) times the usual norm of n tokens. The first k is
# common enough to pass without a sweep. Healthy small models have reached about half of the second in 30,000 steps, and
# each doubling is about ten times as rare.
_STEEP_TOKEN, _STEEPEST_TOKEN = 25.0, 300.0
# The last layers' level varies less than the whole gradient's.
_LAST_LAYERS_MARGIN = 3.0


@dataclass(frozen=True)
class Baseline:
    """The earlier steps that one step is compared with."""

    steps: Sequence[Step]
    reliable: bool  # the warm-up is over, and the steps are like this one

    def ratio(self, step: Step, field: str) -> float:
        """The step's value over their median; 0 if either is unknown."""
        usual = known_median(getattr(each, field) for each in self.steps)
        return float(getattr(step, field)) / usual if usual else 0.0

    @property
    def margin(self) -> float:
        return MARGIN if self.reliable else WIDE_MARGIN


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    limit: float
    usual_norm: float = 0.0
    limit_without_largest: float = math.inf
    has_fault_sign: bool = False


def known_median(values: Iterable[float]) -> float:
    return median([each for each in values if each] or [0.0])


def baseline_for(step: Step, history: Sequence[Step], warmup_steps: int) -> Baseline:
    """The latest steps of the same epoch whose rows are about as long, or the nearest to that which there is."""
    same_epoch = [each for each in history if each.epoch == step.epoch]
    alike = [each for each in same_epoch if step.row_length / DOUBLED <= each.row_length <= step.row_length * DOUBLED]
    fewest = min(_FEWEST_STEPS, warmup_steps)
    steps = next((each for each in (alike, same_epoch) if len(each) >= fewest), list(history))
    return Baseline(steps[-COMPARED_STEPS:], reliable=steps is alike and len(history) >= warmup_steps)


def steepest_rise(tokens: float, margin: float = MARGIN) -> float:
    """The most by which healthy tokens raise the norm of a gradient that rests on this many."""
    return margin + _STEEPEST_TOKEN / math.sqrt(tokens)


def compare(step: Step, baseline: Baseline, tokens: float, *, advantage_outlier: bool) -> Comparison | None:
    """None if there is no level to compare.

    Args:
        tokens: how many the gradient is expected to rest on.
    """
    rise, margin = baseline.ratio(step, "level"), baseline.margin
    # An outlier among the advantages or the weights raises what is expected, and would so excuse its own spike.
    self_excusing = advantage_outlier or baseline.ratio(step, "unevenness") > MARGIN
    if self_excusing:
        rise = max(rise, baseline.ratio(step, "plain_level"))
    if not rise:
        return None
    usual = step.norm / rise
    faulty_loss = self_excusing or min(step.multiplier, baseline.ratio(step, "multiplier") or math.inf) > MARGIN
    has_sign = faulty_loss or baseline.ratio(step, "last_layers") > _LAST_LAYERS_MARGIN
    # A steep token's gradient is usually at right angles to the rest.
    lenient = usual * math.hypot(margin, _STEEP_TOKEN / math.sqrt(tokens))
    if not has_sign:
        limit = lenient
    elif baseline.reliable:  # no lower than it must be, so that what a search leaves of the step can be under it
        limit = min(max(step.norm / DOUBLED, DOUBLED * usual), margin * usual)
    else:
        limit = margin * usual
    if step.norm <= limit:
        return Comparison(Verdict.QUIET, limit)
    if faulty_loss or rise > steepest_rise(tokens, margin):
        return Comparison(Verdict.SPIKE, limit)
    return Comparison(Verdict.DOUBTFUL, limit, usual, lenient, has_sign)

"""The few numbers by which the trigger compares one optimizer step with others."""

import math
from dataclasses import dataclass

from gradloc._measure.step_sums import StepSums


@dataclass(frozen=True, kw_only=True)
class Step:
    """A value of 0 is unknown. A level is the norm over what the loss's inputs lead one to expect.

    Attributes:
        level: with the step's own advantages and weights.
        plain_level: with equal weights, and no advantage above the usual one.
        token_norm: the norm in the unit of tau, for where there is no level.
        last_layers: the level of the last two layers' gradients, as a geometric mean. A healthy token turns steep on
            its way down through the layers, so this rises only if the whole gradient does. One layer is not enough:
            with tied embeddings the last is only a normalization's weights, which one token can move fivefold.
        multiplier: what multiplies the advantages of the tokens that carry the gradient, such as their ratios.
        unevenness: the factor by which unequal aggregation weights raise what is expected.
        advantage_length: a lower bound on the length of the longest group's vector of advantages.
    """

    norm: float = 0.0
    epoch: int = 0
    row_length: float = 0.0
    level: float = 0.0
    plain_level: float = 0.0
    token_norm: float = 0.0
    last_layers: float = 0.0
    multiplier: float = 0.0
    unevenness: float = 0.0
    advantage_length: float = 0.0


def describe(norm: float, sums: StepSums, epoch: int) -> Step:
    capped = math.sqrt(sums.usual_weighted_sq)
    plain = _over(sums.weight, sums.tokens) * math.sqrt(sums.usual_sq)
    estimate = math.sqrt(sums.estimate_2)
    return Step(
        norm=norm,
        epoch=epoch,
        row_length=_over(sums.tokens, sums.rows),
        level=_over(norm, math.sqrt(sums.expected_weighted_sq)),
        plain_level=_over(norm, plain),
        token_norm=_over(norm, tau_unit(sums)),
        last_layers=_over(sums.last_layer_sq**0.25 * sums.layer_before_sq**0.25, estimate),
        multiplier=_over(math.sqrt(sums.multiplier_by_estimate), estimate),
        unevenness=_over(capped, plain),
        advantage_length=max(_over(math.sqrt(sums.advantage_by_estimate), estimate), math.sqrt(sums.group_sq)),
    )


def tau_unit(sums: StepSums) -> float:
    """The limit on the norm for a tau of 1. A learnt tau counts only the tokens that have an advantage, if any do."""
    return math.sqrt(sums.active_weight_sq or sums.weight_sq)


def effective_tokens(sums: StepSums) -> float:
    """How many equal tokens the gradient is expected to rest on."""
    return max(_over(sums.estimate_2, sums.estimate_4) * sums.estimate_2, 1.0)


def large_value(squares: float, fourth_powers: float) -> float:
    """The size of the larger ones among some values, however many zeros there are beside them."""
    return math.sqrt(_over(fourth_powers, squares))


def _over(top: float, bottom: float) -> float:
    return top / bottom if bottom and math.isfinite(top / bottom) else 0.0

"""The sums by which a step's gradient norm is judged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._measure.measures import AnyMeasure, LabelledMeasure, RowMeasure, Selection, TokenMeasure
from gradloc._measure.pieces import LEAST_SLOPE, Rows, Tokens, finite
from gradloc._measure.tally import Totals, size_of


@dataclass(frozen=True)
class SourceSums:
    """Over the rows of one data source."""

    advantage_2: float  # A^2 of their live tokens
    advantage_4: float
    rewarded: float  # the responses that have a finite reward R
    reward_2: float  # R^2
    reward_4: float


@dataclass(frozen=True)
class StepSums:
    """Over all ranks' unmasked tokens.

    A token has the aggregation weight w, the advantage A, the cotangent c and the slope q = 1 - probability. Its
    coefficient is k = |c| / w, and e = |c| q estimates its gradient. u is k, capped at the run's usual advantage, and x
    is k, capped at the larger of that and |A|.
    """

    tokens: float
    weight: float  # w
    weight_sq: float  # w^2
    active_weight_sq: float  # w^2 of the tokens that have an advantage
    usual_sq: float  # (u q)^2
    usual_weighted_sq: float  # (u q w)^2
    advantage_2: float  # A^2
    advantage_4: float  # A^4
    cotangent_sq: float  # c^2
    estimate_2: float  # e^2
    estimate_4: float  # e^4
    advantage_by_estimate: float  # e^2 A^2
    multiplier_by_estimate: float  # e^2 (k / A)^2
    rows: float
    last_layer_sq: float  # the squared norm of its gradient
    layer_before_sq: float
    group_sq: float  # the most that A^2 adds up to over the rows of one group, as far as the groups are known
    expected_weighted_sq: float  # (x q w)^2
    sources: Mapping[str, SourceSums]
    """By name; "" for rows that have none. Among dozens of sources, one may be missing from a step."""


class _Weights(TokenMeasure):
    values = ("weight", "active_weight")

    def select(self, tokens: Tokens) -> Selection:
        weight, least = tokens.weights / tokens.conditions.data_size, _least_advantage(tokens)
        return Selection(tokens.live, weight=weight, active_weight=weight * (tokens.advantage_size > least))


class _Expected(TokenMeasure):
    values = ("usual", "usual_weighted", "expected_weighted")

    def select(self, tokens: Tokens) -> Selection:
        usual_advantage, slope = tokens.conditions.usual_advantage, tokens.slope.clamp(min=LEAST_SLOPE)
        weight = tokens.weights / tokens.conditions.data_size
        usual = tokens.coefficient.clamp(max=usual_advantage).mul_(slope)
        expected = tokens.coefficient.minimum(tokens.advantage_size.clamp(min=usual_advantage)).mul_(slope)
        return Selection(
            tokens.live, usual=usual, usual_weighted=usual * weight, expected_weighted=expected.mul_(weight)
        )


class _Estimates(TokenMeasure):
    values = ("advantage_sq", "cotangent", "estimate_sq", "multiplier_sq")

    def select(self, tokens: Tokens) -> Selection:
        cotangent, size = (tokens.coefficient * tokens.weights).div_(tokens.conditions.data_size), tokens.advantage_size
        return Selection(
            tokens.live,
            advantage_sq=size.square(),
            cotangent=cotangent,
            estimate_sq=tokens.slope.clamp(min=LEAST_SLOPE).mul_(cotangent).square_(),
            multiplier_sq=(tokens.coefficient / size.clamp(min=_least_advantage(tokens))).square_(),
        )


def _least_advantage(tokens: Tokens) -> float:
    return NEGLIGIBLE_ADVANTAGE * tokens.conditions.usual_advantage


class _Responses(RowMeasure):
    values = ()

    def select(self, rows: Rows) -> Selection:
        return Selection(rows.responses)


class _Sources(LabelledMeasure):
    values = ("advantage_2", "advantage_4", "rewarded", "reward_2")

    def select(self, rows: Rows) -> tuple[Sequence[str], Selection]:
        return rows.sources, Selection(
            rows.responses,
            advantage_2=rows.sum(lambda tokens: tokens.advantage_size.square()),
            advantage_4=rows.sum(lambda tokens: tokens.advantage_size.square().square_()),
            rewarded=finite(rows.reward),
            reward_2=rows.reward.square(),
        )


MEASURES: list[AnyMeasure] = [_Weights(), _Expected(), _Estimates(), _Responses(), _Sources()]
SIZE = size_of(MEASURES)


def read(vector: Sequence[float], layer_squares: Sequence[float], group_sq: float) -> StepSums:
    """From the sum of all ranks' `Reduction.for_trigger`, and each layer's squared norm."""
    totals = Totals(MEASURES, vector)
    weights, expected, sums, last_layers = totals[_Weights], totals[_Expected], totals[_Estimates], layer_squares[-2:]
    sources = {
        name: SourceSums(**{value: each.total(value) for value in _Sources.values}, reward_4=each.squares("reward_2"))
        for name, each in totals.by_label(_Sources).items()
        if each.count
    }
    return StepSums(
        tokens=sums.count,
        weight=weights.total("weight"),
        weight_sq=weights.squares("weight"),
        active_weight_sq=weights.squares("active_weight"),
        usual_sq=expected.squares("usual"),
        usual_weighted_sq=expected.squares("usual_weighted"),
        expected_weighted_sq=expected.squares("expected_weighted"),
        advantage_2=sums.total("advantage_sq"),
        advantage_4=sums.squares("advantage_sq"),
        cotangent_sq=sums.squares("cotangent"),
        estimate_2=sums.total("estimate_sq"),
        estimate_4=sums.squares("estimate_sq"),
        advantage_by_estimate=sums.product("estimate_sq", "advantage_sq"),
        multiplier_by_estimate=sums.product("estimate_sq", "multiplier_sq"),
        rows=totals[_Responses].count,
        last_layer_sq=last_layers[-1],
        layer_before_sq=last_layers[0],
        group_sq=group_sq,
        sources=sources,
    )

"""The sums by which a step's gradient norm is judged."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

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
    The backward signal at an input position has the norm s.
    """

    tokens: float
    weight: float  # w
    weight_sq: float  # w^2
    active_weight_sq: float  # w^2 of the tokens that have an advantage
    usual_sq: float  # (u q)^2
    usual_weighted_sq: float  # (u q w)^2
    advantage: float  # A
    advantage_2: float  # A^2
    advantage_4: float  # A^4
    cotangent_sq: float  # c^2
    estimate_2: float  # e^2
    estimate_4: float  # e^4
    advantage_by_estimate: float  # e^2 A^2
    multiplier_by_estimate: float  # e^2 (k / A)^2
    estimate_root: float  # e^(1/2)
    rows: float
    signal_sq: float  # s^2, over input positions
    signal_root: float  # s^(1/2)
    last_layer_sq: float  # the squared norm of its gradient
    layer_before_sq: float
    group_sq: float  # the most that A^2 adds up to over the rows of one group, as far as the groups are known
    expected_sq: float = 0.0  # (x q)^2
    expected_weighted_sq: float = 0.0  # (x q w)^2
    sources: Mapping[str, SourceSums] = field(default_factory=dict)
    """By name; "" for rows that have none. Among dozens of sources, one may be missing from a step."""

    @property
    def scales(self) -> tuple[float, float]:
        """What the norm of an ordinary step is proportional to: with the actual weights, and as if they were equal."""
        return math.sqrt(self.usual_weighted_sq), self.weight / self.tokens * math.sqrt(self.usual_sq)

    @property
    def bulk(self) -> float:
        """The factor by which the model has put the backward signal into fewer places than e has; 0 if it is unknown.

        Sums of roots hardly feel a few large terms. So this follows the norm when a token or two have a large gradient,
        as in healthy runs, but not when the whole gradient grows.
        """
        if not 0 < self.signal_root * self.estimate_2 < math.inf:
            return 0.0
        return math.sqrt(self.signal_sq / self.estimate_2) * (self.estimate_root / self.signal_root) ** 2

    @property
    def load(self) -> float:
        """The factor by which e exceeds what usual loads would give."""
        return math.sqrt(self.estimate_2 / self.usual_weighted_sq) if self.usual_weighted_sq else 0.0

    @property
    def top(self) -> float:
        """The last two layers' gradients over what e predicts, as a geometric mean; 0 if it is unknown.

        A token turns steep on its way down through the layers. So this stays level when healthy tokens do that, and
        follows the norm when the whole gradient grows, however few tokens it rests on. One layer is not enough: with
        tied embeddings the last is only a normalization's weights, which a single token can move fivefold.
        """
        layers = math.sqrt(self.last_layer_sq) * math.sqrt(self.layer_before_sq)
        return math.sqrt(layers / self.estimate_2) if self.estimate_2 else 0.0

    @property
    def large_advantage(self) -> float:
        """The size of the larger advantages."""
        return math.sqrt(self.advantage_4 / self.advantage_2) if self.advantage_2 else 0.0

    @property
    def one_signed(self) -> bool:
        return self.advantage**2 > self.tokens * self.advantage_2 / 2

    @property
    def factors(self) -> tuple[float, float]:
        """The advantage of the tokens that carry the gradient, and what multiplies it, such as their ratios."""
        squares = self.advantage_by_estimate, self.multiplier_by_estimate
        first, second = (math.sqrt(each / self.estimate_2) if self.estimate_2 else 0.0 for each in squares)
        return first, second

    @property
    def advantage_length(self) -> float:
        """The length of the longest group's vector of advantages is at least this."""
        return max(math.sqrt(self.group_sq), self.factors[0])

    def without_culprits(self) -> "StepSums":
        """For a spike's remainder. The scales hardly feel a few culprits, but the factors and the signal are theirs."""
        return replace(
            self,
            advantage_by_estimate=0,
            multiplier_by_estimate=0,
            advantage_2=self.tokens,
            advantage_4=self.tokens,
            advantage=0,
            signal_root=0,
            last_layer_sq=0,
            layer_before_sq=0,
            group_sq=0,
        )

    @property
    def effective_tokens(self) -> float:
        """How many equal tokens the gradient rests on."""
        return self.estimate_2 / self.estimate_4 * self.estimate_2 if self.estimate_4 else 1.0


class _Gradient(TokenMeasure):
    values = (
        *("weight", "active_weight", "usual", "usual_weighted", "expected", "expected_weighted", "advantage"),
        *("advantage_sq", "cotangent", "estimate_sq", "multiplier_sq", "estimate_root"),
    )

    def select(self, tokens: Tokens) -> Selection:
        usual_advantage, coefficient, size = (
            tokens.conditions.usual_advantage,
            tokens.coefficient,
            tokens.advantage_size,
        )
        weight, slope = tokens.weights / tokens.conditions.data_size, tokens.slope.clamp(min=LEAST_SLOPE)
        least, cotangent = NEGLIGIBLE_ADVANTAGE * usual_advantage, coefficient * weight
        usual, estimate = coefficient.clamp(max=usual_advantage).mul_(slope), cotangent * slope
        expected = coefficient.minimum(size.clamp(min=usual_advantage)).mul_(slope)
        return Selection(
            tokens.live,
            weight=weight,
            active_weight=weight * (size > least),
            usual=usual,
            usual_weighted=usual * weight,
            expected=expected,
            expected_weighted=expected * weight,
            advantage=torch.zeros_like(weight) if tokens.advantages is None else tokens.advantages,
            advantage_sq=size.square(),
            cotangent=cotangent,
            estimate_sq=estimate.square(),
            multiplier_sq=(coefficient / size.clamp(min=least)).square_(),
            estimate_root=estimate.sqrt(),
        )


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


MEASURES: list[AnyMeasure] = [_Gradient(), _Responses(), _Sources()]
SIZE = 2 + size_of(MEASURES)


def read(vector: Sequence[float], layer_squares: Sequence[float], group_sq: float) -> StepSums:
    """From the sum of all ranks' `Reduction.for_trigger`, and each layer's squared norm."""
    signal_sq, signal_root, *rest = vector
    totals = Totals(MEASURES, rest)
    sums, last_layers = totals[_Gradient], layer_squares[-2:]
    sources = {
        name: SourceSums(**{value: each.total(value) for value in _Sources.values}, reward_4=each.squares("reward_2"))
        for name, each in totals.by_label(_Sources).items()
        if each.count
    }
    return StepSums(
        tokens=sums.count,
        weight=sums.total("weight"),
        weight_sq=sums.squares("weight"),
        active_weight_sq=sums.squares("active_weight"),
        usual_sq=sums.squares("usual"),
        usual_weighted_sq=sums.squares("usual_weighted"),
        expected_sq=sums.squares("expected"),
        expected_weighted_sq=sums.squares("expected_weighted"),
        advantage=sums.total("advantage"),
        advantage_2=sums.total("advantage_sq"),
        advantage_4=sums.squares("advantage_sq"),
        cotangent_sq=sums.squares("cotangent"),
        estimate_2=sums.total("estimate_sq"),
        estimate_4=sums.squares("estimate_sq"),
        advantage_by_estimate=sums.product("estimate_sq", "advantage_sq"),
        multiplier_by_estimate=sums.product("estimate_sq", "multiplier_sq"),
        estimate_root=sums.total("estimate_root"),
        rows=totals[_Responses].count,
        signal_sq=signal_sq,
        signal_root=signal_root,
        last_layer_sq=last_layers[-1],
        layer_before_sq=last_layers[0],
        group_sq=group_sq,
        sources=sources,
    )

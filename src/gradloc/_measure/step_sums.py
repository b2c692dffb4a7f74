"""The sums by which a step's gradient norm is judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._measure.flat import FlatTokens, total

# In 16 bits a probability above 0.996 reads as 1, but its token still has a gradient.
LEAST_DOUBT = 0.004


@dataclass(frozen=True)
class StepSums:
    """Over all ranks' unmasked tokens.

    A token has the aggregation weight w, the advantage A, the cotangent c and the doubt q = 1 - probability. Its load
    is c / w, and e = c q estimates its gradient. Its usual load u is its load, capped at the run's usual advantage.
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
    multiplier_by_estimate: float  # e^2 (load / A)^2
    estimate_root: float  # e^(1/2)
    rows: float
    signal_sq: float  # s^2, over input positions
    signal_root: float  # s^(1/2)
    last_layer_sq: float  # the squared norm of its gradient
    layer_before_sq: float
    group_sq: float  # the most that A^2 adds up to over the rows of one group, as far as the groups are known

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


def step_sums(passes: Sequence[RecordedPass], tokens: FlatTokens | None, usual: float, data_size: int) -> Tensor:
    """This rank's part of the fields of `StepSums`, given the `usual` advantage. The last three stay 0.

    A rank that does not speak for its rows has no `tokens`.
    """
    vector = torch.zeros(len(fields(StepSums)), dtype=torch.float64, device=passes[0].device)
    if tokens is not None:
        vector[:-5] = _token_sums(tokens, usual, data_size)
    if signals := [on_device(each.signal, vector.device).flatten() for each in passes if each.signal is not None]:
        signal = torch.cat(signals).double()
        vector[-5:-3] = torch.stack([signal.square(), signal.sqrt()]).sum(dim=1)
    return vector


def _token_sums(tokens: FlatTokens, usual_advantage: float, data_size: int) -> Tensor:
    load, weights = (tokens.pull / tokens.weights).nan_to_num(1), tokens.weights / data_size
    advantage = torch.where(tokens.with_advantage, tokens.advantages, load)
    size, doubt, least = advantage.abs(), tokens.doubt.clamp(min=LEAST_DOUBT), NEGLIGIBLE_ADVANTAGE * usual_advantage
    usual = (load.clamp(max=usual_advantage) * doubt).square()
    estimates = (load * weights * doubt).square()
    sums = total(
        tokens.live,
        *(weights, weights.square(), weights.square() * (size > least), usual, usual * weights.square()),
        *(torch.where(tokens.with_advantage, advantage, 0), size**2, size**4, (load * weights).square()),
        *(estimates, estimates.square(), estimates * size**2, estimates * (load / size.clamp(min=least)).square()),
        estimates**0.25,
    )
    return torch.cat([sums, tokens.responses.sum(dtype=torch.float64)[None]])

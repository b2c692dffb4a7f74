"""Measures of the policy, the advantages and the rewards."""

import math

import torch
from torch import Tensor

from gradloc._measure.measures import Metrics, RowMeasure, Selection, Sums, TokenMeasure, health_measure, ratio
from gradloc._measure.pieces import Rows, Tokens, finite, shared

RARE_PROBABILITY = 0.1
EXTREME_RATIO = 5.0
EXTREME_ADVANTAGE = 20.0
_LOG_RATIO_BOUND = 20.0  # keeps one absurd token from overflowing the sums


@shared
def _scored(tokens: Tokens) -> Tensor:
    return tokens.live & finite(tokens.trainer)


@shared
def _against_rollout(tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """With rho the trainer's probability over the rollout's: the tokens that have one, its log, and rho - 1.

    Subtracting 1 keeps a variance from losing digits when rho is close to 1.
    """
    assert tokens.rollout is not None
    log_rho = tokens.trainer - tokens.rollout
    compared = tokens.live & finite(log_rho)
    return compared, log_rho.clamp_(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND), log_rho.expm1()


@health_measure
class Entropy(TokenMeasure):
    values = ("log_prob",)

    def select(self, tokens: Tokens) -> Selection:
        return Selection(_scored(tokens), log_prob=tokens.trainer)

    def metrics(self, sums: Sums) -> Metrics:
        return {"health/entropy": ratio(-sums.total("log_prob"), sums.count)}


@health_measure
class OldLogProbs(TokenMeasure):
    values = ("finite", "extreme_ratio")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.old is None:
            return None
        extreme = (tokens.log_probs - tokens.old).abs_() > math.log(EXTREME_RATIO)
        return Selection(tokens.live, finite=_scored(tokens), extreme_ratio=_scored(tokens) & extreme)

    def metrics(self, sums: Sums) -> Metrics:
        return {
            "health/extreme_ratio_share": sums.mean("extreme_ratio"),
            "health/nonfinite_old_log_probs": sums.count - sums.total("finite") if sums.count else None,
        }


@health_measure
class Advantages(TokenMeasure):
    values = ("size", "extreme")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.advantages is None:
            return None
        size = tokens.advantage_size
        return Selection(tokens.live, size=size, extreme=~(size <= EXTREME_ADVANTAGE))

    def metrics(self, sums: Sums) -> Metrics:
        return {"health/advantage_size": sums.mean("size"), "health/extreme_advantage_share": sums.mean("extreme")}


@health_measure
class Discrepancy(TokenMeasure):
    values = ("excess",)

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None:
            return None
        compared, _, excess = _against_rollout(tokens)
        return Selection(compared, excess=excess)

    def metrics(self, sums: Sums) -> Metrics:
        return {"discrepancy/std": sums.deviation("excess")}


@health_measure
class RareDiscrepancy(TokenMeasure):
    values = ("excess",)

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None:
            return None
        compared, _, excess = _against_rollout(tokens)
        return Selection(compared & (tokens.trainer < math.log(RARE_PROBABILITY)), excess=excess)

    def metrics(self, sums: Sums) -> Metrics:
        mean = sums.mean("excess")
        return {
            "discrepancy/rare_std": sums.deviation("excess"),
            "discrepancy/rare_mean": None if mean is None else 1 + mean,
        }


@health_measure
class DiscrepancyCovariance(TokenMeasure):
    """Of the weighted advantage with 1 / rho."""

    values = ("weight", "objective", "inverse")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None or tokens.advantages is None:
            return None
        (compared, log_rho, _), weights = _against_rollout(tokens), tokens.weights
        paired = compared & (tokens.advantage_size < math.inf)
        return Selection(paired, weight=weights, objective=weights * tokens.advantages, inverse=(-log_rho).expm1_())

    def metrics(self, sums: Sums) -> Metrics:
        covariance = ratio(sums.centred("objective", "inverse"), sums.total("weight"))
        return {"discrepancy/covariance": covariance if sums.count > 1 else None}


@health_measure
class EntropyBonus(TokenMeasure):
    """How hard the loss pushes the outputs after the log-probs up, as an entropy bonus does."""

    values = ("weight", "bonus")

    def select(self, tokens: Tokens) -> Selection:
        bonus = torch.zeros_like(tokens.weights)
        for cotangent in tokens.cotangents[1:]:
            bonus -= cotangent.clamp(max=0)
        return Selection(tokens.live, weight=tokens.weights, bonus=bonus)

    def metrics(self, sums: Sums) -> Metrics:
        return {"health/entropy_coefficient": ratio(sums.total("bonus"), sums.total("weight"))}


@health_measure
class Lengths(RowMeasure):
    values = ("length", "width", "full")

    def select(self, rows: Rows) -> Selection:
        return Selection(rows.responses, length=rows.length, width=rows.filled(rows.width), full=rows.full)

    def metrics(self, sums: Sums) -> Metrics:
        # A host that pads each micro-batch to its longest row fills the last column without truncating anything.
        one_width = math.isclose(sums.count * sums.squares("width"), sums.total("width") ** 2, rel_tol=1e-12)
        return {
            "health/response_length": sums.mean("length"),
            "health/truncated_share": sums.mean("full") if one_width else None,
        }


@health_measure
class Rewards(RowMeasure):
    values = ("reward", "advantage")

    def select(self, rows: Rows) -> Selection:
        return Selection(finite(rows.reward), reward=rows.reward, advantage=rows.advantage)

    def metrics(self, sums: Sums) -> Metrics:
        return {
            "health/reward": sums.mean("reward"),
            "health/reward_std": sums.deviation("reward"),
            "pipeline/advantage_agreement": sums.correlation("reward", "advantage"),
        }

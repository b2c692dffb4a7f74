"""Sums over tokens, and the metrics that follow from them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._batch import MicroBatch
from gradloc._measure.flat import FlatTokens, correlation, is_response, total

RARE_PROBABILITY = 0.1
EXTREME_RATIO = 5.0
EXTREME_ADVANTAGE = 20.0
_LOG_RATIO_BOUND = 20.0  # keeps one absurd token from overflowing the sums

FIELDS = (
    *("scored", "surprise", "extreme_ratio"),
    *("with_old", "nonfinite_old"),
    *("with_advantage", "extreme_advantage", "advantage_size", "advantage_squared"),
    *("compared", "excess", "excess_squared", "rare", "rare_excess", "rare_excess_squared"),
    *("paired", "weight", "objective", "inverse", "objective_inverse"),
    *("live", "all_weight", "bonus"),
    *("rows", "width", "width_squared", "full_rows"),
    *("rewarded", "reward", "reward_squared", "row_advantage", "row_advantage_squared", "reward_advantage"),
)


def token_sums(tokens: FlatTokens) -> Tensor:
    """One float64 for each of FIELDS."""
    live, advantage, weights = tokens.live, tokens.advantages, tokens.weights
    trainer = torch.where(tokens.with_old, tokens.old, tokens.now)
    log_rho = trainer - tokens.rollout
    scored, compared = live & trainer.isfinite(), live & log_rho.isfinite()
    log_rho = log_rho.clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
    # rho - 1 and 1/rho - 1, so that the variances lose no digits when rho is close to 1.
    excess, inverse = log_rho.expm1(), (-log_rho).expm1()
    objective, size = weights * advantage, advantage.abs()
    finite_size = size.nan_to_num(0, 0)
    sums = [
        total(scored, -trainer, (tokens.now - tokens.old).abs() > math.log(EXTREME_RATIO)),
        total(tokens.with_old, ~scored),
        total(tokens.with_advantage, ~(size <= EXTREME_ADVANTAGE), finite_size, finite_size.square()),
        total(compared, excess, excess.square()),
        total(compared & (trainer < math.log(RARE_PROBABILITY)), excess, excess.square()),
        total(compared & advantage.isfinite(), weights, objective, inverse, objective * inverse),
        total(live, weights.nan_to_num(0, 0), tokens.bonus.nan_to_num(0, 0)),
    ]
    return torch.cat([*sums, *_row_sums(tokens)])


def _row_sums(tokens: FlatTokens) -> list[Tensor]:
    batches, device = [each.batch for each in tokens.passes], tokens.device
    widths = [batch.weights.shape[1] for batch in batches for _ in range(len(batch.weights))]
    width = on_device(torch.tensor(widths, dtype=torch.float64), device)
    ends = [(batch.weights if batch.attention_mask is None else batch.attention_mask)[:, -1:] for batch in batches]
    full = torch.cat([on_device(end, device).any(dim=1) for end in ends])
    reward, advantage = (
        torch.cat(column) for column in zip(*(row_values(each, device) for each in batches), strict=True)
    )
    advantage = advantage.nan_to_num(0, 0, 0)
    pairs = total(reward.isfinite(), reward, reward.square(), advantage, advantage.square(), reward * advantage)
    return [total(tokens.responses, width, width.square(), full), pairs]


def row_values(batch: MicroBatch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each row's reward and mean advantage, as float64. They are NaN where they are not known."""
    unknown = torch.full((len(batch.weights),), math.nan, dtype=torch.float64, device=device)
    reward = unknown if batch.rewards is None else on_device(batch.rewards, device).double()
    if batch.filler_rows is not None:
        reward = torch.where(is_response(batch, device), reward, unknown)
    if batch.advantages is None:
        return reward, unknown
    live = on_device(batch.weights, device) > 0
    return reward, torch.where(live, on_device(batch.advantages, device).double(), 0.0).sum(1) / live.sum(1)


def token_metrics(sums: Mapping[str, float]) -> dict[str, float | None]:
    """Metrics from FIELDS, added over ranks and optimizer steps."""

    def mean(name: str, count: str) -> float | None:
        return sums[name] / sums[count] if sums[count] else None

    def deviation(name: str, count: str) -> float | None:
        centre = mean(name, count)
        if centre is None or sums[count] < 2:
            return None
        return math.sqrt(max(sums[f"{name}_squared"] / sums[count] - centre * centre, 0.0))

    covariance = None
    if sums["paired"] > 1 and sums["weight"]:
        covariance = (sums["objective_inverse"] - sums["objective"] * sums["inverse"] / sums["paired"]) / sums["weight"]
    rare_excess = mean("rare_excess", "rare")
    # A host that pads each micro-batch to its longest row fills the last column without truncating anything.
    one_width = math.isclose(sums["rows"] * sums["width_squared"], sums["width"] ** 2, rel_tol=1e-12)
    return {
        "discrepancy/std": deviation("excess", "compared"),
        "discrepancy/rare_std": deviation("rare_excess", "rare"),
        "discrepancy/rare_mean": None if rare_excess is None else 1 + rare_excess,
        "discrepancy/covariance": covariance,
        "health/reward": mean("reward", "rewarded"),
        "health/reward_std": deviation("reward", "rewarded"),
        "health/response_length": mean("live", "rows"),
        "health/entropy_coefficient": mean("bonus", "all_weight"),
        "pipeline/advantage_agreement": correlation(*(sums[name] for name in FIELDS[-6:])),
        "health/entropy": mean("surprise", "scored"),
        "health/truncated_share": mean("full_rows", "rows") if one_width else None,
        "health/extreme_ratio_share": mean("extreme_ratio", "with_old"),
        "health/extreme_advantage_share": mean("extreme_advantage", "with_advantage"),
        "health/advantage_size": mean("advantage_size", "with_advantage"),
        "health/nonfinite_old_log_probs": sums["nonfinite_old"] if sums["with_old"] else None,
    }

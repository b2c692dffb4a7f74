"""Sums over tokens, and the metrics that follow from them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradloc._batch import MicroBatch

RARE_PROBABILITY = 0.1
EXTREME_RATIO = 5.0
EXTREME_ADVANTAGE = 20.0
_LOG_RATIO_BOUND = 20.0  # keeps one absurd token from overflowing the sums

FIELDS = (
    *("scored", "surprise"),
    *("with_old", "nonfinite_old", "extreme_ratio"),
    *("with_advantage", "extreme_advantage", "advantage_size"),
    *("compared", "excess", "excess_squared", "rare", "rare_excess", "rare_excess_squared"),
    *("paired", "weight", "objective", "inverse", "objective_inverse"),
    *("rows", "width", "width_squared", "full_rows"),
)


def token_sums(seen: Sequence[tuple[MicroBatch, Tensor]]) -> Tensor:
    """One float64 for each of FIELDS. Nothing here waits for the device."""
    device = seen[0][1].device

    def flat(tensors: Sequence[Tensor | None]) -> Tensor:
        """Concatenate one tensor for each micro-batch, with NaN for a missing one."""
        parts = [
            torch.full((like.numel(),), math.nan, device=device)
            if tensor is None
            else on_device(tensor, device).flatten()
            for tensor, (_, like) in zip(tensors, seen, strict=True)
        ]
        return torch.cat(parts).double()

    def evidence(name: str) -> tuple[Tensor, Tensor]:
        """An optional field, and the live tokens whose micro-batch has it."""
        tensors = [getattr(batch, name) for batch, _ in seen]
        if all(tensor is not None for tensor in tensors):
            return flat(tensors), live
        given = [None if tensor is None else batch.weights for tensor, (batch, _) in zip(tensors, seen, strict=True)]
        return flat(tensors), flat(given) > 0

    weights = flat([batch.weights for batch, _ in seen])
    live = weights > 0
    now = flat([log_probs for _, log_probs in seen])
    old, with_old = evidence("old_log_probs")
    advantage, with_advantage = evidence("advantages")
    trainer = torch.where(with_old, old, now)
    log_rho = trainer - flat([batch.rollout_log_probs for batch, _ in seen])

    scored = live & trainer.isfinite()
    compared = live & log_rho.isfinite()
    rare = compared & (trainer < math.log(RARE_PROBABILITY))
    finite_advantage = live & advantage.isfinite()
    paired = compared & finite_advantage
    log_rho = log_rho.clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
    # rho - 1 and 1/rho - 1, so that the variances lose no digits when rho is close to 1.
    excess, inverse = log_rho.expm1(), (-log_rho).expm1()
    objective = weights * advantage

    def total(mask: Tensor, values: Tensor | None = None) -> Tensor:
        return mask.sum(dtype=torch.float64) if values is None else torch.where(mask, values, 0.0).sum()

    ends = [(batch.weights if batch.attention_mask is None else batch.attention_mask)[:, -1:] for batch, _ in seen]
    shapes = [batch.weights.shape for batch, _ in seen]
    layout = [sum(rows * width**power for rows, width in shapes) for power in range(3)]
    sums = [
        total(scored),
        total(scored, -trainer),
        total(with_old),
        total(with_old & ~scored),
        total(scored & ((now - old).abs() > math.log(EXTREME_RATIO))),
        total(with_advantage),
        total(with_advantage & ~(advantage.abs() <= EXTREME_ADVANTAGE)),
        total(finite_advantage, advantage.abs()),
        total(compared),
        total(compared, excess),
        total(compared, excess.square()),
        total(rare),
        total(rare, excess),
        total(rare, excess.square()),
        total(paired),
        total(paired, weights),
        total(paired, objective),
        total(paired, inverse),
        total(paired, objective * inverse),
        *on_device(torch.tensor(layout, dtype=torch.float64), device),
        total(torch.cat([on_device(end, device).flatten() for end in ends]) != 0),
    ]
    return torch.stack(sums)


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
        "health/entropy": mean("surprise", "scored"),
        "health/truncated_share": mean("full_rows", "rows") if one_width else None,
        "health/extreme_ratio_share": mean("extreme_ratio", "with_old"),
        "health/extreme_advantage_share": mean("extreme_advantage", "with_advantage"),
        "health/advantage_size": mean("advantage_size", "with_advantage"),
        "health/nonfinite_old_log_probs": sums["nonfinite_old"] if sums["with_old"] else None,
    }


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without making the host wait for an accelerator."""
    return tensor.detach().to(device, non_blocking=device.type != "cpu")

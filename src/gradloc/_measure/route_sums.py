"""Sums that compare the trainer's routes with the rollout's, and the metrics that follow from them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass

# A gap beyond this many nats counts as this, so that no single token decides a sum.
_MOST_GAP = 3.0

FIELDS = ("routes", "differing", "scored", "part", "part_squared", "gap_squared", "part_gap_squared")


def route_sums(passes: Sequence[RecordedPass], device: torch.device) -> Tensor:
    """One float64 for each of FIELDS, for a step before any update. Each peer adds the routers that it holds.

    A token's `part` is that of its routes here which differ. Only ratios are used, so peers may hold the same routers.
    """
    sums = torch.zeros(len(FIELDS), dtype=torch.float64, device=device)
    for each in passes:
        if not (layers := list(each.routes.differences())):
            continue
        batch = each.batch
        live = on_device(batch.weights, device) > 0
        _, *masks = zip(*layers, strict=True)
        routes, differing = ((torch.stack(by_layer).sum(dim=0) * live).double() for by_layer in masks)
        sums[:2] += torch.stack([routes.sum(), differing.sum()])
        # Only a pipeline's last stage has this pass's log-probs. Old ones that copy the rollout's do not count.
        now, old, rollout = each.outputs[0] if each.outputs else None, batch.old_log_probs, batch.rollout_log_probs
        if rollout is not None and (trainer := old if now is None else now) is not None:
            gap = (on_device(trainer, device) - on_device(rollout, device)).double()
            weight = routes * gap.isfinite() * (gap != 0).any()
            part, squared = differing / routes.clamp(min=1), gap.nan_to_num(0).clamp(-_MOST_GAP, _MOST_GAP).square()
            terms = torch.stack([torch.ones_like(part), part, part.square(), squared, part * squared])
            sums[2:] += (weight * terms).sum(dim=(1, 2))
    return sums


def route_metrics(sums: Mapping[str, float]) -> dict[str, float | None]:
    """None at all for a run without the rollout's routes."""
    if not sums["routes"]:
        return {}
    count, part, squared, explained = sums["scored"], sums["part"], sums["gap_squared"], None
    if squared:
        # Fit a line to the squared gap against the part. What is not left of the mean at a part of 0 is the routes'.
        spread = sums["part_squared"] - part * part / count
        slope = (sums["part_gap_squared"] - part * squared / count) / spread if spread > 1e-9 * count else 0.0
        explained = min(max(slope * part / squared, 0.0), 1.0)
    return {"routing/differing_share": sums["differing"] / sums["routes"], "routing/share_of_gap": explained}

"""Sums that compare the trainer's routes with the rollout's, and the metrics that follow from them."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._measure.measures import Metrics
from gradloc._measure.pieces import finite, tiles

# A gap beyond this many nats counts as this, so that no single token decides a sum.
_MOST_GAP = 3.0


class RouteSums(NamedTuple):
    """Each peer adds the routers that it holds. Only ratios are used, so peers may hold the same routers.

    A token's `part` is that of its routes here which differ. It counts once for each of its routes.
    """

    routes: float
    differing: float
    scored: float  # the routes of the tokens that have a gap. The rest is summed over those
    part: float
    part_squared: float
    gap_squared: float
    part_gap_squared: float


def route_sums(recorded: RecordedPass, positions: int) -> Tensor | None:
    """The fields of `RouteSums` for a pass before any update, in pieces of so many positions."""
    if not recorded.routes.comparable:
        return None
    batch, device = recorded.batch, recorded.device
    counts = torch.zeros(2, *batch.weights.shape, dtype=torch.int16, device=device)
    for _, known, differs in recorded.routes.differences():
        counts += torch.stack([known, differs])
    # Only a pipeline's last stage has this pass's log-probs.
    trainer = recorded.log_probs if recorded.outputs else batch.old_log_probs
    sums = torch.zeros(len(RouteSums._fields), dtype=torch.float64, device=device)
    any_gap = torch.zeros((), dtype=torch.bool, device=device)
    for tile in tiles(batch.weights.shape, positions):
        routes, differing = (counts[:, tile[0], tile[1]] * (on_device(batch.weights[tile], device) > 0)).double()
        sums[:2] += torch.stack([routes.sum(), differing.sum()])
        if trainer is not None and batch.rollout_log_probs is not None:
            gap = (on_device(trainer[tile], device) - on_device(batch.rollout_log_probs[tile], device)).double()
            any_gap |= (gap != 0).any()
            part, squared = differing / routes.clamp(min=1), gap.nan_to_num(0).clamp(-_MOST_GAP, _MOST_GAP).square()
            terms = torch.stack([torch.ones_like(part), part, part.square(), squared, part * squared])
            sums[2:] += terms.mul_(routes * finite(gap)).sum(dim=(1, 2))
    sums[2:] *= any_gap  # old log-probs that copy the rollout's do not count
    return sums


def route_metrics(sums: RouteSums) -> Metrics:
    """None at all for a run without the rollout's routes."""
    if not sums.routes:
        return {}
    count, part, squared, explained = sums.scored, sums.part, sums.gap_squared, None
    if squared:
        # Fit a line to the squared gap against the part. What is not left of the mean at a part of 0 is the routes'.
        spread = sums.part_squared - part * part / count
        slope = (sums.part_gap_squared - part * squared / count) / spread if spread > 1e-9 * count else 0.0
        explained = min(max(slope * part / squared, 0.0), 1.0)
    return {"routing/differing_share": sums.differing / sums.routes, "routing/share_of_gap": explained}

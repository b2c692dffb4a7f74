"""How much of a batch reaches the gradient, and what takes the rest. Tokens are sampled, so the cost is bounded."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import MOST_MOVE, NEGLIGIBLE_ADVANTAGE
from gradloc._measure.measures import Metrics, ratio
from gradloc._measure.pieces import Conditions

_SAMPLE = 1 << 14  # positions on each rank, which gives a share to within 1%
_VANISHED = 1e-7  # of a token's weighted advantage: a cotangent this small is rounding in float32
_ENOUGH = 30  # tokens, to say which way the loss pushes them


class LossSums(NamedTuple):
    """Each count of tokens is a part of the one before, down to `carrying`."""

    responses: float
    masked: float  # the responses that have no token in the loss
    tokens: float
    with_advantage: float
    weighted: float  # each counts as its importance weight, up to 1
    carrying: float  # those that have a cotangent
    directed: float  # the tokens that have an advantage and a cotangent
    opposed: float  # those of them that the loss pushes against their advantage
    referenced: float  # before any update on the batch, the tokens that have a reference log-prob
    reference_sq: float


def loss_sums(passes: Sequence[RecordedPass], conditions: Conditions, loss_scale: Tensor, salt: int) -> Tensor:
    """This rank's `LossSums`. `salt` differs between steps, so that the sampled columns do."""
    device, stride = loss_scale.device, sum(each.batch.weights.numel() for each in passes) // _SAMPLE | 1
    columns = [slice((salt + index) % stride, None, stride) for index in range(len(passes))]

    def sample(tensors: Sequence[Tensor | None]) -> Tensor | None:
        pairs = [(each, part) for each, part in zip(tensors, columns, strict=True) if each is not None]
        if len(pairs) < len(passes):
            return None
        return on_device(torch.cat([each.detach()[:, part].flatten() for each, part in pairs]), device).double()

    def given(name: str) -> Tensor | None:
        return sample([getattr(each.batch, name) for each in passes])

    weights, advantages, importance = given("weights"), given("advantages"), given("importance_weights")
    assert weights is not None
    live, cotangent = weights > 0, sample([each.cotangents[0] for each in passes])
    active = live
    if advantages is not None:
        active = live & ~(advantages.abs() <= NEGLIGIBLE_ADVANTAGE * conditions.usual_advantage)
    weighted = carrying = active.double() if importance is None else importance.nan_to_num(1).clamp_(0, 1) * active
    directed = opposed = referenced = torch.zeros_like(live)
    if cotangent is not None:  # or else the loss takes its gradient through another output
        size = weights if advantages is None else weights * advantages.abs()
        felt = ~(cotangent.abs() <= _VANISHED * loss_scale * size)
        carrying = weighted * felt
        if advantages is not None:
            directed = active & felt
            opposed = directed & (cotangent * advantages > 0)
    squares = torch.zeros_like(weights)
    if conditions.fresh and (reference := given("ref_log_probs")) is not None:
        # Either can be off by itself: the pass under dropout, and old log-probs that are a copy of the rollout's.
        sides = [
            each for each in (sample([each.log_probs for each in passes]), given("old_log_probs")) if each is not None
        ]
        gaps = (torch.stack(sides) - reference).abs_()
        referenced = live & gaps.isfinite().all(dim=0)
        by_side = torch.where(referenced, gaps.clamp_(max=MOST_MOVE).square_(), 0)
        squares = by_side.sum(dim=1).min()
    counts = (*_responses(passes, device), live, active, weighted, carrying, directed, opposed, referenced, squares)
    return torch.stack([each.sum(dtype=torch.float64) for each in counts])


def _responses(passes: Sequence[RecordedPass], device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows that are no filler, and those of them that are wholly masked."""
    used = on_device(torch.cat([each.batch.weights.sum(dim=1) for each in passes]), device) != 0
    fillers = [
        used.new_zeros(len(each.batch.weights)) if each.batch.filler_rows is None else each.batch.filler_rows
        for each in passes
    ]
    responses = torch.cat([on_device(each, device) for each in fillers]).logical_not()
    return responses, responses & ~used


def loss_metrics(sums: LossSums) -> Metrics:
    """The first five are shares of the batch, and add up to 1."""
    if not sums.responses or not (sums.tokens or sums.masked == sums.responses):
        return {}
    masked = sums.masked / sums.responses
    each = (1 - masked) / max(sums.tokens, 1)
    return {
        "loss/masked_share": masked,
        "loss/no_advantage_share": each * (sums.tokens - sums.with_advantage),
        "loss/weighted_away_share": each * (sums.with_advantage - sums.weighted),
        "loss/no_gradient_share": each * (sums.weighted - sums.carrying),
        "loss/carrying_share": each * sums.carrying,
        "loss/importance_weight": ratio(sums.weighted, sums.with_advantage),
        "loss/opposed_share": sums.opposed / sums.directed if sums.directed >= _ENOUGH else None,
        "loss/reference_gap": (sums.reference_sq / sums.referenced) ** 0.5 if sums.referenced else None,
    }

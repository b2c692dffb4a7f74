"""One rank's tokens of one optimizer step, end to end, so that each sum is a single operation on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import MicroBatch


class FlatTokens:
    """Float64 vectors with an entry for each response position. Evidence that the host did not give is NaN."""

    def __init__(self, passes: Sequence[RecordedPass], loss_scale: Tensor | float = 1.0) -> None:
        self.passes, self.device = passes, passes[0].log_probs.device
        self.weights = self._flat([each.batch.weights for each in passes])
        self.live = self.weights > 0
        self.now = self._flat([each.log_probs for each in passes])
        self.old, self.with_old = self._evidence("old_log_probs")
        self.advantages, self.with_advantage = self._evidence("advantages")
        self.rollout, _ = self._evidence("rollout_log_probs")
        cotangents = [each.per_token_cotangents() for each in passes]
        zeros = [torch.zeros_like(each.batch.weights) for each in passes]
        pulls = [sum((one.abs() for one in own), zero) for own, zero in zip(cotangents, zeros, strict=True)]
        self.pull = self._flat(pulls) / loss_scale
        """The size of each token's cotangents."""
        bonuses = [
            sum((-one.clamp(max=0) for one in own[1:]), zero) for own, zero in zip(cotangents, zeros, strict=True)
        ]
        self.bonus = self._flat(bonuses) / loss_scale
        """How hard the loss pushes further outputs up, as an entropy bonus does."""
        self.doubt = -self.now.clamp(max=0).expm1()
        """1 - probability, to which a token's gradient is roughly proportional."""
        self.responses = torch.cat([is_response(each.batch, self.device) for each in passes])
        """For each row, whether it is a response and no filler."""

    def inside_rows(self) -> Tensor:
        """The positions whose two neighbours in these vectors belong to the same row."""
        inner = [torch.zeros_like(each.batch.weights) for each in self.passes]
        for each in inner:
            each[:, 1:-1] = 1
        return self._flat(inner) > 0

    def _flat(self, tensors: Sequence[Tensor | None]) -> Tensor:
        parts = [
            torch.full((each.batch.weights.numel(),), math.nan, device=self.device)
            if tensor is None
            else on_device(tensor, self.device).flatten()
            for tensor, each in zip(tensors, self.passes, strict=True)
        ]
        return torch.cat(parts).double()

    def _evidence(self, name: str) -> tuple[Tensor, Tensor]:
        """An optional field, and the live tokens whose micro-batch has it."""
        tensors = [getattr(each.batch, name) for each in self.passes]
        if all(tensor is not None for tensor in tensors):
            return self._flat(tensors), self.live
        given = [
            None if tensor is None else each.batch.weights for tensor, each in zip(tensors, self.passes, strict=True)
        ]
        return self._flat(tensors), self._flat(given) > 0


def is_response(batch: MicroBatch, device: torch.device) -> Tensor:
    if batch.filler_rows is None:
        return torch.ones(len(batch.weights), dtype=torch.bool, device=device)
    return on_device(batch.filler_rows, device).logical_not()


def total(mask: Tensor, *values: Tensor) -> Tensor:
    """The number of masked entries, and then the sum of each of `values` over them."""
    return torch.where(mask, torch.stack([mask.double(), *values]), 0.0).sum(dim=1)


def correlation(count: float, x: float, xx: float, y: float, yy: float, xy: float) -> float | None:
    """Pearson's, from sums. None if either side does not vary."""
    if count < 2:
        return None
    spreads = xx - x * x / count, yy - y * y / count
    varies = spreads[0] > 1e-12 * xx and spreads[1] > 1e-12 * yy
    return (xy - x * y / count) / math.sqrt(spreads[0] * spreads[1]) if varies else None

"""Follow each step from its loss to the weights. The sums ride on the step's one collective."""

import math
from collections.abc import Sequence
from operator import add

import torch
from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.shards import Shard
from gradloc._measure.accumulation import AccumulationSums, accumulation_metrics
from gradloc._measure.loss_sums import LossSums, loss_metrics, loss_sums
from gradloc._measure.measures import Metrics
from gradloc._measure.pieces import Conditions
from gradloc._measure.weight_change import WeightChange, weight_metrics

_OF_LOSS, _OF_PASSES = len(LossSums._fields), len(AccumulationSums._fields)
_SOME_SIGNAL = 0.02  # of a batch. With less, the gradient may be too small to move anything under SGD


class UpdateChecks:
    """Each rank takes its `sums`, and all get their total in `take`."""

    SIZE = _OF_LOSS + _OF_PASSES + WeightChange.SIZE

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._totals = [0.0] * (_OF_LOSS + _OF_PASSES)
        self._of_weights: Metrics = {}
        self._is_first = True
        self.forget()

    def forget(self) -> None:
        """For when the weights have been replaced, or the ranks may not all have sampled them."""
        self._change: WeightChange | None = None
        self._update_is_due = False
        self._rate: float | None = None

    def sums(
        self,
        passes: Sequence[RecordedPass],
        gradient: Shard,
        accumulated: Tensor | None,
        conditions: Conditions,
        loss_scale: Tensor,
        salt: int,
    ) -> Tensor:
        device = loss_scale.device
        vector = torch.zeros(self.SIZE, dtype=torch.float64, device=device)
        of_loss, of_passes, of_weights = vector.split([_OF_LOSS, _OF_PASSES, WeightChange.SIZE])
        if self._backend.topology.speaks:
            of_loss += loss_sums(passes, conditions, loss_scale, salt)
        if accumulated is not None:
            of_passes += on_device(accumulated, device)
        if self._is_first:
            if self._change is None and any(piece is not None and piece.numel() for piece in gradient):
                self._change = WeightChange(self._backend, gradient)
            if self._change is not None:
                of_weights += on_device(self._change.sums(gradient), device)
        return vector

    def take(self, sums: Sequence[float] | None, *, applied: bool, rate: float | None) -> None:
        """Call it after each optimizer step.

        Args:
            sums: None if some rank could not take its own.
            applied: the gradient is finite, and goes to the optimizer as it was measured.
            rate: the learning rate, if the host knows it.
        """
        is_first, self._is_first = self._is_first, False
        if sums is None:
            self.forget()
            return
        self._totals = list(map(add, self._totals, sums))
        if is_first:
            self._of_weights = weight_metrics(sums[-WeightChange.SIZE :], update_was_due=self._update_is_due)
            self._of_weights["update/rate"] = self._rate if self._update_is_due else None
            carrying = loss_metrics(LossSums(*sums[:_OF_LOSS])).get("loss/carrying_share")
            self._update_is_due, self._rate = applied and (carrying or 0) > _SOME_SIGNAL, rate

    def close(self) -> Metrics:
        """The metrics of a global step. Those of the weights are of the updates of the one before."""
        totals, metrics = self._totals, self._of_weights
        self._totals, self._of_weights, self._is_first = [0.0] * len(totals), {}, True
        metrics |= loss_metrics(LossSums(*totals[:_OF_LOSS])) | accumulation_metrics(
            AccumulationSums(*totals[_OF_LOSS:])
        )
        return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}

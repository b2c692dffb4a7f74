"""What the optimizer has done to a sample of the weights between two global steps. It needs no optimizer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._backends.devices import on_device
from gradloc._backends.shards import Shard
from gradloc._measure.measures import Metrics, ratio

_SAMPLE = 1 << 16  # elements on each rank: about a hundred of each matrix of a large model
_LEAST_STEP = 1e-8  # the first of a 100-step warm-up to a rate of 1e-6
_ENOUGH = 20  # weights that should all have changed. That none did is then no chance
_SLOWER = 40  # parameter groups' rates differ by up to about 20-fold, and a step shows from half a spacing on
# A weight's spacing is the distance to the next number of its type. Weights are sorted into bins by its exponent.
_BINS, _FINEST = 40, -40
_FINER = 2  # bins. A weight this much finer shows a move of half the coarser spacing, with little rounding of its own


class _Counts(NamedTuple):
    """Over the sampled weights that had a gradient at the start of the global step before."""

    trained: float
    moved: float
    distance: float
    fine: float  # those on which even the least step would show
    left_out: float  # those in a piece that stayed as it was, although the other pieces' steps would have shown on it
    checksum: float  # over the whole sample


class WeightChange:
    """It keeps the sample as it first was, and as it was one global step ago."""

    SIZE = len(_Counts._fields) + 2 * _BINS

    def __init__(self, backend: Backend, gradient: Shard) -> None:
        """The sample is of the pieces that have a gradient now. There must be one."""
        self._backend, layout, weights = backend, backend.layout, backend.weights()
        self._sizes = [0 if piece is None else piece.numel() for piece in gradient]
        self._stride = sum(self._sizes) // _SAMPLE | 1  # an odd stride does not keep to one column of a matrix
        self._first = self._weights = layout.sample(weights, self._sizes, self._stride)
        self._gradient = torch.zeros_like(self._first)
        counts, device = torch.tensor(self._sizes, device="cpu") // self._stride, self._first.device
        self._piece = on_device(torch.repeat_interleave(counts), device)
        self._fractions = on_device(layout.sample_fractions(self._sizes, self._stride), device)
        kinds = [torch.finfo(torch.float32 if each is None else each.dtype) for each in weights]
        self._in_16_bits = any(kind.bits == 16 and size for kind, size in zip(kinds, self._sizes, strict=True))
        precisions = [max(kind.eps, torch.finfo(torch.float32).eps) for kind in kinds]  # the sample is in float32
        self._precision = on_device(torch.tensor(precisions, dtype=torch.float32, device="cpu"), device)
        self._smallest = on_device(
            torch.tensor([kind.tiny for kind in kinds], dtype=torch.float32, device="cpu"), device
        )

    def sums(self, gradient: Shard) -> Tensor:
        """Call it at the first optimizer step of each global step."""
        layout, sizes = self._backend.layout, self._sizes
        before, slope = self._weights, self._gradient
        weights = self._weights = layout.sample(self._backend.weights(), sizes, self._stride)
        has_gradient = any(piece is not None for piece in gradient)
        self._gradient = (
            layout.sample(gradient, sizes, self._stride).abs_() if has_gradient else torch.zeros_like(slope)
        )
        trained, spacing = self._fractions * (slope > 0), self._spacing(before)
        distance = (weights - before).abs_().mul_(trained)
        counts = [
            trained.sum(),
            (trained * (distance > 0)).sum(),
            distance.sum(),
            (trained * (spacing < 2 * _LEAST_STEP)).sum(),
            self._left_out(trained, distance, slope, spacing),
            weights.abs().sum(dtype=torch.float64),
        ]
        flips = self._flips(trained, weights) if self._in_16_bits else weights.new_zeros(2 * _BINS)
        return torch.cat([torch.stack([each.double() for each in counts]), flips.double()])

    def _spacing(self, weights: Tensor) -> Tensor:
        sizes = weights.abs().nan_to_num_(1, 1).maximum(self._smallest.index_select(0, self._piece))
        return (
            sizes.clamp_(min=2.0**_FINEST).log2_().floor_().exp2_().mul_(self._precision.index_select(0, self._piece))
        )

    def _by_piece(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self._sizes)).index_add_(0, self._piece, values)

    def _left_out(self, trained: Tensor, distance: Tensor, slope: Tensor, spacing: Tensor) -> Tensor:
        """Adam gives all weights much the same step, and SGD one that follows the gradient. The smaller is expected."""
        counts, moves = self._by_piece(trained), self._by_piece(distance) > 0
        moving = (counts * moves).sum()
        usual_step, usual_slope = distance.sum() / moving, (self._by_piece(slope * trained) * moves).sum() / moving
        would_show = (slope / usual_slope).clamp_(max=1).mul_(usual_step / _SLOWER) > spacing
        return (counts * ((self._by_piece(would_show.float()) >= _ENOUGH) & ~moves)).sum()

    def _flips(self, trained: Tensor, weights: Tensor) -> Tensor:
        """For each bin, how many weights should have changed since the first sample, and how many have.

        Small weights are stored finely, and show how far the updates have added up. With a master copy, or with random
        rounding, a coarser weight of the same piece changes once that is half its spacing. Without, it never does.
        """

        def bin_of(exponent: Tensor) -> Tensor:
            return exponent.sub_(_FINEST).nan_to_num_(0).clamp_(0, _BINS).long()

        def table(bins: Tensor, values: Tensor) -> Tensor:
            places = self._piece * (_BINS + 1) + bins.clamp(max=_BINS)
            return values.new_zeros(len(self._sizes) * (_BINS + 1)).index_add_(0, places, values).view(-1, _BINS + 1)

        own, distance = bin_of(self._spacing(self._first).log2_().round_()), (weights - self._first).abs_()
        # A weight speaks for the bins from `start` on, and has moved far enough for those before `stop`.
        start = own + _FINER
        stop = bin_of(distance.log2().ceil_().add_(1)).maximum(start)
        began, running = table(start, trained), trained.new_ones(_BINS + 1, _BINS + 1).triu_()
        finer, far_enough = (
            (each[:, :, None] * running).sum(dim=1) for each in (began, began - table(stop, trained))
        )  # `cumsum` is refused where torch is set to be deterministic
        expected = far_enough * (table(own, trained) / finer).nan_to_num_(0).clamp_(max=1)
        return torch.cat([each.sum(dim=0)[:_BINS] for each in (expected, table(own, trained * (distance > 0)))])


def weight_metrics(sums: Sequence[float], *, update_was_due: bool) -> Metrics:
    """From all ranks' sums."""
    counts = _Counts(*sums[: len(_Counts._fields)])
    if not (update_was_due and counts.trained):
        return {"update/checksum": counts.checksum or None}
    flips = zip(sums[-2 * _BINS : -_BINS], sums[-_BINS:], strict=True)
    return {
        "update/moved_share": counts.moved / counts.trained,
        "update/weight_step": counts.distance / counts.trained,
        "update/least_step_shows": float(counts.fine >= _ENOUGH),
        "update/left_out_share": ratio(counts.left_out, counts.trained),
        "update/survives_rounding": min((seen / due for due, seen in flips if due >= _ENOUGH), default=None),
        "update/checksum": counts.checksum,
    }

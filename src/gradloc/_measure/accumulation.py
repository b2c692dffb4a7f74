"""Whether a step's gradient is the sum of its micro-batches' gradients, no less and no more."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.parking import local
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.sharding import Sharding
from gradloc._batch import MicroBatch
from gradloc._measure.measures import Metrics, ratio

T = TypeVar("T")

_PLACES, _ELEMENTS = 4, 256  # the gradients that are looked at, and the elements of each
_ENOUGH = 32  # elements whose signs cannot all agree by chance


class AccumulationSums(NamedTuple):
    micro_batches: float
    without_backward: float
    cleared: float
    followed: float  # the steps before which a gradient was there to be cleared
    carried_over: float


class Accumulation:
    """It looks at a few elements of the gradient around each backward pass, and never waits for the device."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._last: tuple[list[Tensor], Tensor] | None = None  # some holders, and their gradient's signs
        self._begin()

    def _begin(self) -> None:
        self._backward_passes = 0
        self._was_held: Tensor | None = None
        self._cleared: list[Tensor] = []
        self._carried_over: Tensor | None = None
        self._discarded: list[weakref.ref[Tensor]] = []

    def discard(self, passes: Sequence[RecordedPass]) -> None:
        """The loop has cleared the gradient of these."""
        self._discarded += [weakref.ref(each.batch.input_ids) for each in passes if each.had_backward]
        self._backward_passes, self._cleared = 0, []

    def before_forward(self) -> None:
        self._was_held = self._holds_any() if self._backward_passes else None

    def before_backward(self) -> None:
        """A loop may clear the gradient as late as this, between a forward pass and its backward half."""
        if self._was_held is not None:
            held = self._holds_any()
            lost = self._was_held if held is None else self._was_held & ~on_device(held, self._was_held.device)
            self._cleared.append(lost * self._backward_passes)
        if self._last is not None and self._carried_over is None:
            holders, before = self._last
            now = _elements([self._sharding.gradient_of(each) for each in holders])
            self._carried_over = before.new_zeros((), dtype=torch.bool)
            if now is not None and now.shape == before.shape:
                # Clipping changes the sizes. Another loss's gradient, added before this one, has other signs.
                counted, same = before != 0, on_device(now, before.device).sign() == before
                self._carried_over = (counted.sum() >= _ENOUGH) & (same | ~counted).all()
        self._was_held, self._backward_passes = None, self._backward_passes + 1

    def finish(self, passes: Sequence[RecordedPass], device: torch.device) -> Tensor:
        """This rank's `AccumulationSums` of a step, from all passes that were recorded since it was last cleared."""
        cleared, carried_over, discarded = self._cleared, self._carried_over, self._discarded
        self._begin()
        holders = _spread([each for each in self._sharding.cleared_by_optimizer() if _is_there(each.grad)])
        signs = _elements([each.grad for each in holders])
        self._last = None if signs is None else (holders, signs.sign())

        # A loop may run a micro-batch once more, for its old log-probs or after an error.
        trained = [each.batch for each in passes if each.had_backward]
        again = {id(each.input_ids) for each in trained}
        gone = sum(id(reference()) not in again for reference in discarded)
        idle = [each.batch for each in passes if not each.had_backward and id(each.batch.input_ids) not in again]
        described = any(each.advantages is not None for each in trained)
        sums = torch.zeros(len(AccumulationSums._fields), dtype=torch.float64, device=device)
        count, without_backward, lost, followed, carried = sums.split(1)
        for batch in idle:
            if batch.advantages is not None or not described:
                without_backward += on_device(_has_signal(batch), device)
        count += without_backward + (len(trained) + gone)
        lost += gone
        if cleared:
            lost += torch.stack([on_device(each, device) for each in cleared]).max()
        if carried_over is not None:
            followed += 1
            carried += on_device(carried_over, device)
        return sums

    def _holds_any(self) -> Tensor | None:
        elements = _elements(_spread([each for each in self._sharding.accumulated() if _is_there(each)]))
        return None if elements is None else elements.any()


def _has_signal(batch: MicroBatch) -> Tensor:
    """It is sound to spare the backward pass of a micro-batch that has none."""
    live = batch.weights > 0
    return (live if batch.advantages is None else live & (on_device(batch.advantages, live.device) != 0)).any()


def _is_there(gradient: Tensor | None) -> bool:
    return gradient is not None and local(gradient).numel() > 0


def _spread(items: list[T]) -> list[T]:
    return items[:: -max(len(items) // _PLACES, 1)][:_PLACES]


def _elements(gradients: Sequence[Tensor | None]) -> Tensor | None:
    """Some of each, end to end. None if there is no gradient, or if one is missing."""
    pieces = [local(each).detach() for each in gradients if each is not None]
    if not pieces or len(pieces) < len(gradients):
        return None
    parts = (each.reshape(-1)[:: each.numel() // _ELEMENTS | 1] for each in pieces)
    return torch.cat([on_device(each, pieces[0].device) for each in parts])


def accumulation_metrics(sums: AccumulationSums) -> Metrics:
    return {
        "update/no_backward_share": ratio(sums.without_backward, sums.micro_batches),
        "update/cleared_share": ratio(sums.cleared, sums.micro_batches),
        "update/carried_over_share": ratio(sums.carried_over, sums.followed),
    }

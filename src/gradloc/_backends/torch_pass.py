"""One micro-batch of a plain torch model, as it is recorded."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradloc._backends.bypass import Bypasses
from gradloc._backends.calls import is_in_grad
from gradloc._backends.generators import RandomState
from gradloc._backends.guard import Guard
from gradloc._backends.parking import local
from gradloc._backends.recorded import RecordedPass, as_outputs
from gradloc._backends.routers import Picks
from gradloc._batch import MicroBatch


class TorchPass(RecordedPass):
    """A recorded pass with all that it takes to run it again."""

    def __init__(
        self,
        forward: Callable[[], Any],
        batch: MicroBatch,
        guard: Guard,
        holders: Sequence[Tensor],
        random: RandomState,
    ) -> None:
        super().__init__(batch, guard)
        self.picks: Picks = {}
        self.before_backward: Callable[[], None] | None = None
        """Called when its first backward pass reaches the outputs."""
        self.after_backward: Callable[[], None] | None = None
        """Called when all of a backward pass has been handed to the device."""
        self.bypasses: Bypasses | None = None
        self.forward, self.random_state, self._holders = forward, random, holders
        self._autocast = torch.is_autocast_enabled(self.device.type), torch.get_autocast_dtype(self.device.type)
        self._thread, self._backward_ended, self._only_asked = threading.get_ident(), False, False
        self._witness: tuple[Tensor, weakref.ref[Tensor], int] | None = None

    def forward_again(self) -> Sequence[Any]:
        self.random_state.restore()
        enabled, dtype = self._autocast
        with torch.autocast(self.device.type, dtype=dtype, enabled=enabled):
            return as_outputs(self.forward())

    def was_discarded(self) -> bool:
        if not self._backward_ended:
            return self.had_backward
        if self._witness is None:
            return False
        holder, seen, version = self._witness
        grad = holder.grad
        return grad is None or (grad is seen() and grad._version != version and not bool(local(grad).any()))

    def _keep_cotangent(self, index: int, grad: Tensor | None) -> None:
        if self.before_backward is not None and grad is not None and not self.had_backward:
            self.before_backward()
        # A loop may call `autograd.grad` only to look at a gradient. So it counts only if there is no `backward`.
        asked = is_in_grad(self._thread)
        if asked and self.had_backward and not self._only_asked:
            return
        if self._only_asked and not asked:
            self.cotangents = [None] * len(self.cotangents)
        self._only_asked, self._backward_ended = asked, False
        super()._keep_cotangent(index, grad)
        if self.bypasses is not None and asked:
            self.bypasses.only_asked.add(id(self))
        elif self.bypasses is not None:
            self.bypasses.only_asked.discard(id(self))
            self.bypasses.backward_began()
        # Queued from a callback, so that it runs after those in which FSDP and DDP put the gradient in place.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: engine.queue_callback(self._note_backward_end))

    def _note_backward_end(self) -> None:
        if self._backward_ended:  # each output asks for this call
            return
        self._backward_ended = True
        with self.guard:
            if self.bypasses is not None and not self._only_asked:
                self.bypasses.backward_ended()
            for holder in self._holders:
                if holder.grad is not None:
                    self._witness = holder, weakref.ref(holder.grad), holder.grad._version
                    break
            if self.after_backward is not None:
                self.after_backward()

"""Collect the passes of one optimizer step."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.torch_backend import TorchBackend
from gradloc._batch import MicroBatch
from gradloc._measure.accumulation import Accumulation
from gradloc._watcher.measurement import StepContext, StepReducer

T = TypeVar("T")


class Recorder:
    """It holds the passes from their forward half until their step is finished."""

    def __init__(self, backend: Backend, reducer: StepReducer) -> None:
        self._backend, self._reducer = backend, reducer
        self.passes: list[RecordedPass] = []
        self.accumulated: Tensor | None = None
        """After `take`, the step's `AccumulationSums`. There are none where a schedule runs the backward passes."""
        self._accumulation = Accumulation(backend.sharding) if isinstance(backend, TorchBackend) else None
        self._rows_in_epoch = Counter[int]()
        self._rows_let_go = 0

    def record(self, forward: Callable[[], T], batch: MicroBatch, guess: Callable[[], StepContext]) -> T:
        backend, accumulation = self._backend, self._accumulation
        assert isinstance(backend, TorchBackend) and accumulation is not None
        if backend.guard.error is not None:
            # The step will not be measured. If memory is short, the host's passes need what these hold.
            self._rows_let_go += sum(len(each.rows) for each in self.passes)
            with backend.guard:
                self._rows_let_go += len(batch.input_ids)
            self.passes = []
            self._reducer.reset()
            return forward()
        with backend.guard:
            latest = next((each for each in reversed(self.passes) if each.had_backward), None)
            if latest is not None and latest.was_discarded():
                accumulation.discard(self.passes)
                self.passes = []
            accumulation.before_forward()
            if not self.passes:
                self._reducer.reset()
                backend.begin_step()
        result, recorded = backend.record(forward, batch)
        if recorded is not None:
            self.passes.append(recorded)
            recorded.before_backward = accumulation.before_backward
            recorded.after_backward = partial(self._reduce, weakref.ref(recorded), guess)
        return result

    def take(self, epoch: int) -> list[RecordedPass]:
        """The step's passes, without those that never had a backward pass. Rows are counted within an epoch."""
        passes, self.passes, self.accumulated = self.passes, [], None
        with self._backend.guard:
            self._backend.end_step()
        if self._accumulation is not None:
            with self._backend.guard:
                self.accumulated = self._accumulation.finish(passes, self._backend.device)
        if self._backend.guard.error is None:  # or else a hook may have missed a backward pass
            passes = [each for each in passes if each.had_backward] or passes
        self._rows_in_epoch[epoch] += self._rows_let_go
        self._rows_let_go = 0
        for each in passes:
            first = self._rows_in_epoch[epoch]
            self._rows_in_epoch[epoch] += len(each.rows)
            if each.batch.rows is None:
                each.rows = range(first, self._rows_in_epoch[epoch])
        return passes

    def end_batch(self) -> None:
        self._rows_in_epoch.clear()

    def _reduce(self, reference: Callable[[], RecordedPass | None], guess: Callable[[], StepContext]) -> None:
        """The reference is weak, since a cycle would keep the pass's tensors until Python next collects garbage."""
        if (recorded := reference()) is not None:
            self._reducer.add(recorded, guess())

"""Notice gradient that reaches the weights by another way than the outputs that were recorded.

A replay rebuilds only what went through those outputs. Behind a NaN or a huge spike no number can show that it has
lost the rest, so this goes by the graph of each backward pass, and by whether anything wrote to a gradient in between.
"""

import sys
import threading
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradloc._backends.base import Bypass
from gradloc._backends.graph import Edge, edge_of, leaves_of
from gradloc._backends.parking import local
from gradloc._backends.recorded import as_outputs
from gradloc._backends.sharding import Sharding

_WATCHED = 0  # in the place of a tensor's id: any weight of the watched model
_IN_THE_LOSS = "a term of the loss does not come from what `forward` returns"
_EARLIER = "the gradient was not zero when the step's first recorded backward pass began"
_BETWEEN = "something else than the recorded backward passes wrote to the gradient"
_UNSEEN = "GradLoc could not see the loss, since `backward` was not called on it in the thread that recorded"
_BACKWARD = torch.autograd.backward.__code__

_Mark = tuple[weakref.ref[Tensor], int, int] | None


class Bypasses:
    """Follows one optimizer step. It never waits for the device before `found` is called."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._ends: set[Edge] = set()  # the recorded outputs
        self._thread = threading.get_ident()
        self._others = weakref.WeakValueDictionary[int, Tensor]()  # by id: what the passes reach outside the model
        self._marks: dict[int, list[_Mark]] = {}
        self._earlier: dict[int, list[Tensor]] = {}  # the norms of what the gradients held before their first pass
        self._seen: dict[int, str] = {}
        self._task: int | None = None

    def before_forward(self) -> None:
        self._compare()

    def after_forward(self, outputs: Sequence[Tensor | None]) -> None:
        if not self._ends:  # one walk through the model's graph in each step
            own = self._sharding.leaves()
            self._others.update({id(leaf): leaf for leaf in leaves_of(outputs) if id(leaf) not in own})
        self._ends |= {edge_of(each) for each in outputs if each is not None and each.grad_fn is not None}
        # FSDP1 moves its gradients about from here on, and allows no other backward pass before this one's.
        self._marks = {} if self._sharding.flattens or not self._marks else self._mark()

    def backward_began(self) -> None:
        """Call it from a hook on each recorded output."""
        if (task := torch._C._current_graph_task_id()) == self._task:
            return
        self._task = task
        self._compare()
        self._marks = {}
        for key, grads in self._gradients().items():
            if key not in self._earlier:
                self._earlier[key] = [torch.linalg.vector_norm(local(each)) for each in grads if each is not None]
        losses, own = _losses(self._thread), self._sharding.leaves()
        if losses is None:
            self._seen.setdefault(_WATCHED, _UNSEEN)
        for leaf in leaves_of(losses or (), short_of=self._ends):
            self._seen.setdefault(_WATCHED if id(leaf) in own else id(leaf), _IN_THE_LOSS)

    def backward_ended(self) -> None:
        self._marks = self._mark()

    def close(self) -> None:
        """Call it when the step's gradient is complete, before GradLoc itself moves it."""
        self._compare()
        self._marks = {}

    def found(self, reached: Iterable[Tensor]) -> Bypass | None:
        """The way around the record, if there was one to the model's weights or to these other tensors."""
        for key in (*map(id, reached), _WATCHED):
            if key in self._seen:
                return Bypass(key == _WATCHED, self._seen[key])
            if any(bool(norm != 0) for norm in self._earlier.get(key, ())):
                return Bypass(key == _WATCHED, _EARLIER)
        return None

    def _gradients(self) -> dict[int, list[Tensor | None]]:
        return {_WATCHED: self._sharding.accumulated(), **{key: [leaf.grad] for key, leaf in self._others.items()}}

    def _mark(self) -> dict[int, list[_Mark]]:
        return {
            key: [None if each is None else (weakref.ref(each), each._version, local(each)._version) for each in grads]
            for key, grads in self._gradients().items()
        }

    def _compare(self) -> None:
        now = self._mark() if self._marks else {}
        for key in self._marks.keys() & now.keys():
            if not all(map(_same, self._marks[key], now[key])):
                self._seen.setdefault(key, _BETWEEN)


def _losses(thread: int) -> Sequence[Tensor] | None:
    """What this thread has called `backward` on. torch tells a hook no more than the node that it sits on.

    On an accelerator the hook runs in another thread, while this one waits in that call.
    """
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not _BACKWARD:
        frame = frame.f_back
    losses = None if frame is None else as_outputs(frame.f_locals["tensors"])
    return losses if losses and all(isinstance(each, Tensor) for each in losses) else None


def _same(before: _Mark, now: _Mark) -> bool:
    if before is None or now is None:
        return before is now
    return before[0]() is now[0]() and before[1:] == now[1:]

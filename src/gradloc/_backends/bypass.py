"""Notice gradient that reaches the weights by another way than the outputs that were recorded.

A replay rebuilds only what went through those outputs. Behind a NaN or a huge spike no number can show that it has
lost the rest, so this goes by the graph of each backward pass, and by whether anything wrote to a gradient in between.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradloc._backends.base import Bypass
from gradloc._backends.calls import backward_call
from gradloc._backends.graph import Edge, edge_of, graph_of, leaves_sharing_a_term
from gradloc._backends.parking import local
from gradloc._backends.sharding import Sharding

_WATCHED = 0  # in the place of a tensor's id: any weight of the watched model
_IN_THE_LOSS = "a term of the loss does not come from what `forward` returns"
_EARLIER = "the gradient was not zero when the step's first recorded backward pass began"
_BETWEEN = "something else than the recorded backward passes wrote to the gradient"
_UNSEEN = "GradLoc could not see the loss, since it was not given to a plain `backward` in the thread that recorded"
_UNFOLLOWED = "a tensor outside the model joined in too late in the step for GradLoc to follow its gradient"
_LEFT_OUT = "the `inputs` of `backward` left out a trained tensor"
_SHARED = "a trained tensor that `forward` does not use is in one term of the loss with what `forward` returns"
_NOT_FINITE = "a tensor outside the model has a gradient that is not finite"

_Mark = tuple[weakref.ref[Tensor], int, int] | None


class Bypasses:
    """Follows one optimizer step. It never waits for the device before `found` is called."""

    def __init__(self, sharding: Sharding, outside: Sharding) -> None:
        self._sharding, self._outside = sharding, outside
        self._ends: set[Edge] = set()  # the recorded outputs
        self._thread = threading.get_ident()
        self._others = weakref.WeakValueDictionary[int, Tensor]()  # by id: what the passes reach outside the model
        self._follow(outside.holders)
        self._marks: dict[int, list[_Mark]] = {}
        self._earlier: dict[int, list[Tensor]] = {}  # the norms of what the gradients held before their first pass
        self._seen: dict[int, str] = {}
        self._task: int | None = None
        self._in_losses = weakref.WeakValueDictionary[int, Tensor]()  # outside the model, and not through the record
        self._inputs: list[set[int]] = []  # of each backward pass that was given some
        self._sharing: set[int] = set()
        self.only_asked: set[int] = set()
        """The ids of the recorded passes whose cotangents come from `torch.autograd.grad` alone."""

    def before_forward(self) -> None:
        self._compare()

    def after_forward(self, outputs: Sequence[Tensor | None]) -> None:
        if not self._ends:  # one walk through the model's graph in each step
            self._follow(graph_of(outputs).leaves)
        self._ends |= {edge_of(each) for each in outputs if each is not None and each.grad_fn is not None}
        # FSDP1 moves its gradients about from here on, and allows no other backward pass before this one's.
        flattens = self._sharding.flattens or self._outside.flattens
        self._marks = {} if flattens or not self._marks else self._mark()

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
        if (call := backward_call(self._thread)) is None:
            self._seen.setdefault(_WATCHED, _UNSEEN)
            return
        self._inputs += [] if call.inputs is None else [call.inputs]
        graph = graph_of(call.losses, short_of=self._ends)
        if graph.has_hidden_part:
            self._seen.setdefault(_WATCHED, _IN_THE_LOSS)
        if graph.leaves:
            own, gathered = self._sharding.leaves(), self._outside.holders_of_gathered()
            others = [gathered.get(id(leaf), leaf) for leaf in graph.leaves if id(leaf) not in own]
            self._in_losses.update({id(leaf): leaf for leaf in others})
            for key in [*map(id, others), *[_WATCHED] * (len(others) < len(graph.leaves))]:
                self._seen.setdefault(key, _IN_THE_LOSS)
            if others:  # such as a learnt temperature: a culprit's gradient is in it, and no replay takes that out
                self._sharing |= set(map(id, leaves_sharing_a_term(call.losses, self._ends))) - own

    def backward_ended(self) -> None:
        self._marks = self._mark()

    def close(self) -> None:
        """Call it when the step's gradient is complete, before GradLoc itself moves it."""
        self._compare()
        self._marks = {}

    def found(self, reached: Sequence[tuple[Tensor, bool]]) -> Bypass | None:
        """The way around the record, if there was one to the model's weights or to these other tensors.

        Each comes with whether the step left it a gradient.
        """
        if any(had_gradient and id(each) not in self._earlier for each, had_gradient in reached):
            return Bypass(False, _UNFOLLOWED)
        trained = {id(each) for each in self._sharding.holders if each.grad is not None}
        if any(not inputs >= trained | {id(each) for each, _ in reached} for inputs in self._inputs):
            return Bypass(False, _LEFT_OUT)
        if self._sharing:
            return Bypass(False, _SHARED)
        grads = (each.grad for each in self._in_losses.values())
        if not all(bool(local(each).sum(dtype=torch.float32).isfinite()) for each in grads if each is not None):
            return Bypass(False, _NOT_FINITE)
        for key in (*(id(each) for each, _ in reached), _WATCHED):
            if key in self._seen:
                return Bypass(key == _WATCHED, self._seen[key])
            if any(bool(norm != 0) for norm in self._earlier.get(key, ())):
                return Bypass(key == _WATCHED, _EARLIER)
        return Bypass(True, _UNSEEN) if self.only_asked else None

    def _follow(self, leaves: Iterable[Tensor]) -> None:
        own = self._sharding.leaves() | self._outside.holders_of_gathered().keys()
        self._others.update({id(leaf): leaf for leaf in leaves if leaf.requires_grad and id(leaf) not in own})

    def _gradients(self) -> dict[int, list[Tensor | None]]:
        others = {key: [leaf.grad, getattr(leaf, "_saved_grad_shard", None)] for key, leaf in self._others.items()}
        return {_WATCHED: self._sharding.accumulated(), **others}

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


def _same(before: _Mark, now: _Mark) -> bool:
    if before is None or now is None:
        return before is now
    return before[0]() is now[0]() and before[1:] == now[1:]

"""Let all ranks leave an extra pass together when it fails on one of them.

A rank that fails inside a distributed model leaves the others waiting in its next collective, where nothing can reach
them. So in an extra pass the ranks vote before each of the model's collectives, and enter it only if none has failed.
"""

import mmap
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradloc._backends.base import PassFailed, Topology

# A vote is one number, and the largest wins. Those in between stand for collectives.
_DONE, _FAILED = 0, 1 << 30
# gloo's working memory for one collective: copies of its tensors, and what its thread's heap may grow by.
_GLOO_COPIES, _HEAP_GROWTH = 2, 1 << 20


class _AnotherRankFailed(Exception):
    """It unwinds the pass on the ranks that have had no error."""


class Lockstep:
    """The votes of one pass. They go over the world, all of whose ranks must be in that pass."""

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self._topology, self._device = topology, device
        self._failed = self._in_collective = False

    @contextmanager
    def collective(self, args: Sequence[Any]) -> Iterator[None]:
        """Smaller groups go first, since one group may have more collectives in a pass than its neighbour."""
        group = next(filter(None, map(_as_group, reversed(args))), None)
        if group is None:
            yield
            return
        # gloo makes working copies once it has begun, when it is too late to fail. So their room is tried first,
        # with the system and not with malloc, which may have room for this thread and none for gloo's.
        on_host = (each for each in tree_leaves(args) if isinstance(each, Tensor) and each.is_cpu)
        if size := sum(each.nbytes for each in on_host):
            mmap.mmap(-1, _GLOO_COPIES * size + _HEAP_GROWTH, access=mmap.ACCESS_COPY).close()
        self._wait_for_turn(self._topology.size - group.size() + 1)
        self._in_collective = group.size() > 1
        yield
        self._in_collective = False

    @contextmanager
    def of_pass(self, abandon: Callable[[], bool], agree: Callable[[], None]) -> Iterator[None]:
        """After an error on any rank, each one calls `abandon`, which says whether the model is fit to train on."""
        try:
            yield
            self._wait_for_turn(_DONE)
        except Exception as error:
            if self._in_collective:  # the others are in it too, and would not see a vote
                raise PassFailed.on(self._topology.rank, error) from error
            own = not self._failed
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            try:
                if own:
                    self._vote(_FAILED)
                recovered = abandon()
            except Exception as second:
                raise PassFailed.on(self._topology.rank, error) from second
            if self._vote(_DONE if recovered else _FAILED) == _FAILED:
                raise PassFailed.on(self._topology.rank, error) from error
            if not own:
                agree()  # it raises, with the other rank's error
            raise

    def _wait_for_turn(self, own: int) -> None:
        while not self._failed and (winner := self._vote(own)) != own:
            self._failed = winner == _FAILED
        if self._failed:
            raise _AnotherRankFailed("the pass has failed on another rank")

    def _vote(self, own: int) -> int:
        if self._topology.size == 1:
            return own
        votes = torch.full((1,), own, dtype=torch.int32, device=self._device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        return int(votes)


def _as_group(argument: Any) -> "dist.ProcessGroup | None":
    """torch's operations get their group boxed, or by its name."""
    if isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup":  # type: ignore[attr-defined]
        return dist.ProcessGroup.unbox(argument)  # type: ignore[attr-defined]
    if isinstance(argument, str):
        return dist.distributed_c10d._resolve_process_group(argument)  # type: ignore[arg-type]
    return argument if isinstance(argument, dist.ProcessGroup) else None

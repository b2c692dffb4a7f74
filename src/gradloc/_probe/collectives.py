"""Collectives that keep all ranks in step, also when one of them fails.

Away from the quiet path, the only collective that may follow code that can raise is `exchange`. A rank that fails
joins whichever exchange the others reach next, with its error in place of a value. They then raise `RankFailed`, so
every rank leaves the block at the same collective.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradloc._backends import memory
from gradloc._backends.base import Backend, BorrowedGraph, PassFailed, Topology
from gradloc._log import logger
from gradloc._probe import held_signals
from gradloc._search.probe import Unfinished

T = TypeVar("T")


class RankFailed(Exception):
    """Raised on every rank at once, with the first failed rank's error as its message, and a record's `reason`."""

    def __init__(self, message: str, reason: str = "error", out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.reason, self.out_of_memory = reason, out_of_memory


class Collectives:
    """Sums and exchanges over the world: the default process group, all of whose ranks train the model."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def topology(self) -> Topology:
        return self._backend.topology

    def add_up(self, values: Tensor, along: Tensor | None = None, *, first: int | None = None) -> list[float]:
        """Sum, and wait for the result. The caller must make sure that every rank gets here.

        Args:
            along: this rank's own values, which follow the sums in the same wait, unless memory is too short for that.
            first: read only so many of the sums, and nothing else.
        """
        if self.topology.size > 1:
            dist.all_reduce(values)
        if along is not None and first is None:
            with suppress(RuntimeError, MemoryError):
                return torch.cat([values, along]).tolist()
        return values[:first].tolist()

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in the order of the world."""
        return self._gather(value, None)

    def exchange_by_data_rank(self, value: T) -> list[T]:
        """The value of the peer that speaks for each data rank, in their order."""
        topology = self.topology
        replies = self.exchange((topology.data_rank, value) if topology.speaks else None)
        return [value for _, value in sorted(filter(None, replies), key=lambda reply: reply[0])]

    def agree(self) -> None:
        """Go on only if no rank has failed."""
        self._gather(None, None)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Turn an error on any rank inside the block into `RankFailed` on all of them.

        Signals wait for its end, or else what a handler raises would pass for such an error.
        """
        with held_signals.holding_signals():
            try:
                yield
            except (RankFailed, PassFailed):
                raise
            except Exception as error:
                logger.debug("GradLoc failed on rank %d", self.topology.rank, exc_info=True)
                self._gather(None, (f"{type(error).__name__}: {error}", _reason_for(error), memory.is_exhausted(error)))
            self.agree()

    def _gather(self, value: Any, error: tuple[str, str, bool] | None) -> list[Any]:
        if error is None and held_signals.is_overdue():
            error = "a signal has asked the process to end", "interrupted", False
        replies = [(value, error)] * self.topology.size
        if len(replies) > 1:
            dist.all_gather_object(replies, (value, error))  # on the current device, under NCCL
        for rank, (_, failure) in enumerate(replies):
            if failure is not None:
                raise RankFailed(f"rank {rank}: {failure[0]}", *failure[1:])
        return [reply for reply, _ in replies]


def _reason_for(error: Exception) -> str:
    if isinstance(error, BorrowedGraph):
        return "not_replayable"
    return error.reason if isinstance(error, Unfinished) else "error"


def add(by_rank: Sequence[Sequence[float]]) -> list[float]:
    """The sums of what an exchange returned."""
    return [sum(values) for values in zip(*by_rank, strict=True)]

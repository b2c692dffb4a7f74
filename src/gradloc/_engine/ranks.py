"""Collectives that keep all ranks in step, also when one of them fails.

Away from the quiet path, the only collective that may follow code that can raise is `exchange`. A rank that fails
joins whichever exchange the others reach next, with its error in place of a value. They then raise `RankFailed`, so
every rank leaves the block at the same collective.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from gradloc._log import logger

T = TypeVar("T")


class RankFailed(Exception):
    """Raised on every rank at once, with the first failed rank's error as its message."""


class PassFailed(RuntimeError):
    """An error inside a distributed model. Its collectives and its sharding are then in an unknown state."""


class Ranks:
    def __init__(self, sequence_group: "dist.ProcessGroup | None") -> None:
        self._distributed = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self._distributed else (0, 1)
        self.share_rows_in(sequence_group)

    def share_rows_in(self, sequence_group: "dist.ProcessGroup | None") -> None:
        """Sequence-parallel peers hold the same rows. They are consecutive ranks, and peer 0 speaks for them."""
        self._sequence_group = sequence_group
        self.peers = 1 if sequence_group is None else dist.get_world_size(sequence_group)
        self.data_rank, self.peer = divmod(self.rank, self.peers)
        self.data_size = self.size // self.peers
        if sequence_group is not None:
            first = self.data_rank * self.peers
            if dist.get_process_group_ranks(sequence_group) != list(range(first, first + self.peers)):
                raise ValueError("GradLoc needs each sequence-parallel group to hold consecutive ranks.")

    def add_up(self, values: Tensor) -> list[float]:
        """Sum over the world, and wait for the result. The caller must make sure that every rank gets here."""
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def add_over_peers(self, values: Tensor) -> None:
        """Sum in place over this rank's sequence-parallel peers, each of which saw a slice of the positions."""
        if self.peers > 1:
            self.agree()
            dist.all_reduce(values, group=self._sequence_group)

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in the order of the world."""
        return self._gather(value, None)

    def exchange_by_data_rank(self, value: T) -> list[T]:
        return self._gather(value if self.peer == 0 else None, None)[:: self.peers]

    def agree(self) -> None:
        """Go on only if no rank has failed."""
        self._gather(None, None)

    @contextmanager
    def model_pass(self, model: nn.Module) -> Iterator[None]:
        """A model's collectives are not ours, so the ranks agree before the host's code, and again at its door."""
        entered = False

        def enter(*_: Any) -> None:
            nonlocal entered
            if not entered:
                self.agree()
                entered = True

        self.agree()
        try:
            with model.register_forward_pre_hook(enter, prepend=True):
                yield
        except Exception as error:
            if entered and self._distributed:
                raise PassFailed(
                    f"An extra model pass of GradLoc's failed on rank {self.rank} ({type(error).__name__}: {error}). "
                    "The model is left halfway through it, so training on would be wrong. Resume from a checkpoint; "
                    "bisect_budget_steps=0 and step_size_pass=False turn the extra passes off."
                ) from error
            raise

    @contextmanager
    def together(self) -> Iterator[None]:
        """Turn an error on any rank inside the block into `RankFailed` on all of them."""
        try:
            yield
        except (RankFailed, PassFailed):
            raise
        except Exception as error:
            logger.debug("GradLoc failed on rank %d", self.rank, exc_info=True)
            self._gather(None, f"{type(error).__name__}: {error}")
        self.agree()

    def _gather(self, value: Any, error: str | None) -> list[Any]:
        replies = [(value, error)] * self.size
        if self.size > 1:
            dist.all_gather_object(replies, (value, error))  # on the current device, under NCCL
        for rank, (_, failure) in enumerate(replies):
            if failure is not None:
                raise RankFailed(f"rank {rank}: {failure}")
        return [reply for reply, _ in replies]

"""Tensors outside the watched model into whose gradient a replay adds, such as a value head's weights."""

import weakref
from collections.abc import Iterable

from torch import Tensor


class OutsideGradients:
    """They are known only once a replay has reached them. Each gradient is then set aside, as the model's own was."""

    def __init__(self) -> None:
        self._parked: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}

    @property
    def holders(self) -> list[Tensor]:
        """A leaf that a pass has made for itself goes when that pass does."""
        return [holder for reference, _ in self._parked.values() if (holder := reference()) is not None]

    def park(self, holders: Iterable[Tensor]) -> None:
        known = set(map(id, self.holders))
        for holder in (each for each in holders if id(each) not in known):
            grad, holder.grad = holder.grad, None
            shared = grad is not None and grad._base is not None  # as a view of DDP's bucket, which a pass overwrites
            self._parked[id(holder)] = weakref.ref(holder), grad.clone() if grad is not None and shared else grad

    def clear(self) -> None:
        for holder in self.holders:
            holder.grad = None

    def release(self, *, restore: bool) -> None:
        """Without `restore`, they keep what the last replays gave them."""
        for holder in self.holders if restore else ():
            holder.grad = self._parked[id(holder)][1]
        self._parked = {}

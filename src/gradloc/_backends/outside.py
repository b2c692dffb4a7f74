"""What a replay trains besides the watched model, such as a value head or a logit bias."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from gradloc._backends.reach import Reach
from gradloc._backends.sharding import Sharding


def sharding_outside(reach: Reach, model: nn.Module, world_size: int) -> Sharding:
    """The other modules and the loose tensors that a forward function reaches, as if they were one model."""
    inside = set(model.modules())
    others = [each for each in reach.modules if each not in inside]
    within = {child for each in others for child in each.children()}
    sharding = Sharding(nn.ModuleList(each for each in others if each not in within), world_size)
    sharding.holders += reach.leaves
    return sharding


class OutsideGradients:
    """Each is set aside before a replay can add to it, as the model's own gradient was."""

    def __init__(self) -> None:
        self._parked: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}

    @property
    def holders(self) -> list[Tensor]:
        """A leaf that a pass has made for itself goes when that pass does."""
        return [holder for reference, _ in self._parked.values() if (holder := reference()) is not None]

    def reached(self) -> list[tuple[Tensor, bool]]:
        """Those to which the last replays have given a gradient, each with whether it had one before."""
        return [(each, self._parked[id(each)][1] is not None) for each in self.holders if each.grad is not None]

    def park(self, holders: Iterable[Tensor], *, copy: bool) -> None:
        """`copy` is for gradients whose memory a backward pass may use again, as with views of DDP's buckets."""
        for holder in holders:
            if holder.requires_grad and (id(holder) not in self._parked or self._parked[id(holder)][0]() is None):
                grad = holder.grad
                shared = grad is not None and (copy or grad._base is not None)
                self._parked[id(holder)] = weakref.ref(holder), grad.clone() if grad is not None and shared else grad
                holder.grad = None

    def clear(self) -> None:
        for holder in self.holders:
            holder.grad = None

    def release(self, *, restore: bool) -> None:
        """Without `restore`, those that the last replays have reached keep what these gave them."""
        for holder in self.holders:
            if restore or holder.grad is None:
                holder.grad = self._parked[id(holder)][1]
        self._parked = {}

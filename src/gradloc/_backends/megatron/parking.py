"""Set a gradient aside that lives in Megatron's buffers. They are fixed, so it is copied out, and back."""

from collections.abc import Callable

import torch

from gradloc._backends import devices, memory
from gradloc._backends.shards import Shard, size_in_bytes


class ParkedCopy:
    """A copy of the pieces that this rank owns, which are all that the optimizer reads.

    It goes straight to the host if the device has no room for it beside what a pass has `needed`.
    """

    def __init__(self, shard: Shard, device: torch.device, needed: int, put_back: Callable[[Shard], None]) -> None:
        self.shard, self._device, self._put_back, self._on_host = shard, device, put_back, False
        if memory.device_room(device, needed) < size_in_bytes(shard):
            self.move_to_host()
        else:
            self.shard = [None if piece is None else piece.clone() for piece in shard]

    def move_to_host(self) -> None:
        if self._on_host:
            return
        # The system would not refuse the memory, but kill the process that touches it.
        if not memory.host_fits(size_in_bytes(self.shard), self._device):
            raise MemoryError("the host has no room for the gradient")
        self.shard, self._on_host = [None if piece is None else devices.host_copy(piece) for piece in self.shard], True

    def restore(self) -> None:
        self._put_back(self.shard)

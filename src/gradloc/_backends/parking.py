"""Set a gradient that lives in `.grad` aside while probes use its place, and put it back bit for bit."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gradloc._backends import devices, memory
from gradloc._backends.shards import Shard


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class ParkedGrads:
    """Gradient tensors that no parameter points to.

    Args:
        holders: every tensor with a `.grad` that training reads.
        cut: makes a shard of gradients, which are keyed by the id of their holder.
        copy: whether a backward pass may write into the memory of an earlier gradient, even once that is unset.
    """

    def __init__(
        self, holders: Sequence[Tensor], cut: Callable[[Mapping[int, Tensor | None]], Shard], *, copy: bool
    ) -> None:
        self._holders = holders
        self._grads = {id(each): each.grad.clone() if copy and each.grad is not None else each.grad for each in holders}
        self._moved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self.shard = cut(self._grads)
        self._clear()

    def move_to_host(self) -> None:
        """Empty the storage under the gradient, which keeps FSDP's views of it valid for the way back."""
        storages = {_address(grad): local(grad).untyped_storage() for grad in self._grads.values() if grad is not None}
        storages = {address: storage for address, storage in storages.items() if storage.nbytes()}
        if not storages:
            return
        device = next(iter(storages.values())).device
        # The system would not refuse the memory, but kill the process that touches it.
        if not memory.host_fits(sum(storage.nbytes() for storage in storages.values()), device):
            raise MemoryError("the host has no room for the gradient")
        copies = {address: _host_copy(storage) for address, storage in storages.items()}
        self.shard = [
            None if piece is None or not piece.numel() else _view(copies[_address(piece)], piece)
            for piece in self.shard
        ]
        for address, copy in copies.items():
            storages[address].resize_(0)
            self._moved.append((storages[address], copy))

    def restore(self) -> None:
        self._clear()
        for storage, copy in self._moved:
            storage.resize_(copy.nbytes()).copy_(copy)
        for holder in self._holders:
            holder.grad = self._grads[id(holder)]

    def _clear(self) -> None:
        for holder in self._holders:
            holder.grad = None


def _address(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def _host_copy(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return devices.host_buffer((storage.nbytes(),), torch.uint8, storage.device).untyped_storage().copy_(storage)


def _view(copy: torch.UntypedStorage, piece: Tensor) -> Tensor:
    return torch.empty(0, dtype=piece.dtype, device="cpu").set_(
        copy, piece.storage_offset(), piece.shape, piece.stride()
    )

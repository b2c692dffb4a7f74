"""Set the gradient aside while probes use its place, and put it back bit for bit."""

import math
import os
from pathlib import Path

import torch
from torch import Tensor

from gradloc._engine.gradients import Gradients, Shard, local

# Head room for fragmentation, and for the temporaries of a comparison.
_MARGIN = 1.25


def device_room(device: torch.device) -> float:
    """Bytes that a probe's gradient can take on the device, beside the largest pass so far."""
    if device.type == "cpu":
        return host_room()
    module = torch.get_device_module(device)
    return float(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.max_memory_allocated(device))


def host_room() -> float:
    """This rank's part of the host's free memory, in bytes; unlimited where the system does not tell."""
    room = math.inf
    try:
        room = 1024 * _field(Path("/proc/meminfo"), "MemAvailable:")
        group = Path("/sys/fs/cgroup")
        used = int((group / "memory.current").read_text()) - _field(group / "memory.stat", "inactive_file")
        room = min(room, int((group / "memory.max").read_text()) - used)
    except (OSError, ValueError):
        pass  # not Linux, or no limit on the container
    neighbours = os.environ.get("RAY_LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1
    return room / int(neighbours)


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def choose_place(gradients: Gradients) -> str | None:
    """Where this rank can keep its gradient during a search: `device`, `host`, or nowhere."""
    pieces = [piece for piece in gradients.shard() if piece is not None]
    needed = _MARGIN * sum(piece.nbytes for piece in pieces)
    if not pieces or device_room(pieces[0].device) >= needed:
        return "device"
    return "host" if host_room() >= needed else None


class Parked:
    """A gradient that no parameter points to."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._grads = {id(holder): holder.grad for holder in gradients.holders}
        self._moved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        if gradients.buffers_reused:
            self._grads = {key: None if grad is None else grad.clone() for key, grad in self._grads.items()}
        self.shard: Shard = gradients.shard(self._grads)
        gradients.clear()

    def move_to_host(self) -> None:
        """Empty the storage under the gradient, which keeps FSDP's views of it valid for the way back."""
        if self._moved:
            return
        storages = {_address(grad): local(grad).untyped_storage() for grad in self._grads.values() if grad is not None}
        # The system would not refuse the memory, but kill the process that touches it.
        if host_room() < sum(storage.nbytes() for storage in storages.values()):
            raise MemoryError("the host has no room for the gradient")
        copies = {
            address: torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            for address, storage in storages.items()
            if storage.nbytes()
        }
        self.shard = [
            None if piece is None or not piece.numel() else _view(copies.get(_address(piece)), piece)
            for piece in self.shard
        ]
        for address, copy in copies.items():
            storages[address].resize_(0)
            self._moved.append((storages[address], copy))

    def restore(self) -> None:
        self._gradients.clear()
        for storage, copy in self._moved:
            storage.resize_(copy.nbytes()).copy_(copy)
        for holder in self._gradients.holders:
            holder.grad = self._grads[id(holder)]


def _address(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def _view(copy: torch.UntypedStorage | None, piece: Tensor) -> Tensor:
    if copy is None:
        return piece  # flattening a strided gradient has already copied it
    return torch.empty(0, dtype=piece.dtype).set_(copy, piece.storage_offset(), piece.shape, piece.stride())

"""Whether the copies that a search makes fit beside its passes. Every rank makes sure before any of them begins."""

from collections.abc import Sequence

from gradloc._backends import devices, memory
from gradloc._backends.base import Backend
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.shards import Shard, size_in_bytes
from gradloc._probe.collectives import Collectives
from gradloc._search.probe import Unfinished

# For each position, a search keeps about 20 float64 numbers on the host, and as many while it sweeps.
_BYTES_FOR_A_POSITION = 320


class SpareMemory:
    """One rank's memory during a search. What the device has no room for waits on the host."""

    def __init__(self, backend: Backend, recorded: Sequence[RecordedPass]) -> None:
        shard = backend.gradient()
        self._device, self._size = backend.device, size_in_bytes(shard)
        self._needed = backend.peak.of_a_pass(max(each.activation_bytes for each in recorded))
        tables = _BYTES_FOR_A_POSITION * sum(each.batch.weights.numel() for each in recorded)
        room = memory.device_room(self._device, self._needed) - tables * (not devices.is_accelerator(self._device))
        self.gradients = int(min(max(room, 0) / self._size, 2)) if self._size else 2
        """How many more the device has room for."""
        self.allows_probes = memory.host_room() >= tables and (self.gradients > 0 or self._host_fits(tables))

    def make_sure_of_remainder(self, ranks: Collectives) -> None:
        if not all(ranks.exchange(self.gradients == 2 or self._host_fits())):
            raise Unfinished("no_memory")

    def copy_of(self, shard: Shard, ranks: Collectives) -> Shard:
        """For a sweep, which copies the weights."""
        size = size_in_bytes(shard)
        on_device = memory.device_room(self._device, self._needed) >= size
        on_host = not on_device and memory.host_fits(size, self._device, self._needed)
        # Or it takes the room that was found for a probe's gradient, which a forward pass does not have.
        if not all(ranks.exchange(on_device or on_host or self.gradients * self._size >= size)):
            raise Unfinished("no_memory")
        copy = devices.host_copy if on_host else lambda piece: piece.clone()
        return [None if piece is None else copy(piece) for piece in shard]

    def _host_fits(self, more: int = 0) -> bool:
        return memory.host_fits(self._size + more, self._device, self._needed)

"""How much memory a step has needed, and how much is free for a search, on the device and on the host."""

import math
import os
import sys
from contextlib import suppress
from typing import NamedTuple

import torch

from gradloc._backends.devices import is_accelerator

_ON_LINUX = sys.platform == "linux"  # elsewhere a process's own memory and limits are not read
if _ON_LINUX:
    import resource

# An inference engine that shares the device keeps memory that torch's allocator reports as reusable, or does not see.
_ENGINE_MARGIN = 4 << 30


class StepPeak:
    """How far above their resting level the host's own passes have driven the memory.

    The high-water mark is the host's to reset. So it is only read, and counts when one of its steps has raised it.
    """

    def __init__(self) -> None:
        self._mark: int | None = None
        self._largest, self._is_this_steps = 0, False

    def begin_step(self, device: torch.device) -> None:
        self._mark = _high_water(device)

    def end_step(self, device: torch.device) -> None:
        before, self._mark, mark = self._mark, None, _high_water(device)
        self._is_this_steps = before is not None and mark > before
        if self._is_this_steps:
            self._largest = max(mark - allocated(device), 0)

    def of_a_pass(self, activations: int) -> int:
        """The bytes that a pass needs beside its gradient, if its forward half keeps `activations` bytes."""
        # Without a measurement: the backward half holds the activations' gradients too.
        return max(self._largest, activations if self._is_this_steps else 2 * activations)


def device_room(device: torch.device, needed: int) -> float:
    """The bytes that are free now, beside a pass that has `needed` so many."""
    if not is_accelerator(device):
        return host_room() - needed
    module = torch.get_device_module(device)
    free = module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    return float(free - needed - _ENGINE_MARGIN)


def host_room() -> float:
    """This rank's part of the host's free memory, within the limits of its process, container or Slurm job."""
    room = math.inf
    # A node that got GradLoc as plain files may lack either library. It then goes without that limit.
    with suppress(ImportError):
        import psutil

        room = psutil.virtual_memory().available
    with suppress(ImportError):
        import proclimits

        if (budget := proclimits.get_memory_budget()) is not None:
            room = min(room, budget.available)
    neighbours = os.environ.get("RAY_LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1
    room, process = room / int(neighbours), _process_memory()
    if not _ON_LINUX:
        return room
    for kind, used in ((resource.RLIMIT_AS, process.mapped), (resource.RLIMIT_DATA, process.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit - used)
    return room


def host_fits(size: int, device: torch.device, needed: int = 0) -> bool:
    """Whether the host can keep `size` bytes from `device`, on which a pass has `needed` so many."""
    # The pinned allocator rounds each block up to a power of two, so it can take twice the size.
    return host_room() >= (2 * size if is_accelerator(device) else size + needed)


def is_exhausted(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`."""
    words = ("allocate memory", "bad_alloc", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(each in str(error) for each in words)


def allocated(device: torch.device) -> int:
    """It reads the allocator's books, and does not wait for the device."""
    return _books(device)["current"] if is_accelerator(device) else _process_memory().resident


def _high_water(device: torch.device) -> int:
    if is_accelerator(device):
        return _books(device).get("peak", 0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 if _ON_LINUX else 0


def _books(device: torch.device) -> dict[str, int]:
    # `memory_allocated` gives the same, but first flattens and sorts all of the books.
    return torch.get_device_module(device).memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]


class _ProcessMemory(NamedTuple):
    mapped: int = 0
    resident: int = 0
    data: int = 0


def _process_memory() -> _ProcessMemory:
    """In bytes. They are 0 where the system has no such file."""
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        mapped, resident, _, _, _, data, _ = (int(pages) * resource.getpagesize() for pages in file.read().split())
        return _ProcessMemory(mapped, resident, data)
    return _ProcessMemory()

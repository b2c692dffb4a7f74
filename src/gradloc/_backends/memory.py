"""How much memory is free for a search, on the device and on the host."""

import math
import os
from contextlib import suppress

import torch

from gradloc._backends.devices import is_accelerator

# An inference engine that shares the device keeps memory that torch's allocator reports as reusable, or does not see.
_ENGINE_MARGIN = 4 << 30


def device_room(device: torch.device, activations: int) -> float:
    """The bytes that are free now, beside a pass whose forward half keeps `activations` bytes."""
    if not is_accelerator(device):
        return host_room()
    module = torch.get_device_module(device)
    free = module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    return float(free - 2 * activations - _ENGINE_MARGIN)  # the backward half holds their gradients too


def host_room() -> float:
    """This rank's part of the host's free memory, within the limits of its container or Slurm job."""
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
    return room / int(neighbours)


def host_fits(size: int, device: torch.device) -> bool:
    """The pinned allocator rounds each block up to a power of two, so it can take twice the size."""
    return host_room() >= size * (2 if is_accelerator(device) else 1)


def allocated(device: torch.device) -> int:
    """It reads the allocator's books, and does not wait for the device."""
    if not is_accelerator(device):
        return 0
    # `memory_allocated` gives the same, but first flattens and sorts all of the books.
    return int(torch.get_device_module(device).memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])

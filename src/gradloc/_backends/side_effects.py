"""What a pass changes besides the gradient, and how to put it back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gradloc._backends.devices import is_accelerator

RandomState = tuple[Tensor, Tensor | None]


def random_state(device: torch.device) -> RandomState:
    on_device = torch.get_device_module(device).get_rng_state(device) if is_accelerator(device) else None
    return torch.get_rng_state(), on_device


def set_random_state(device: torch.device, state: RandomState) -> None:
    torch.set_rng_state(state[0])
    if state[1] is not None:
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextmanager
def leaving_no_trace(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Restore random generators, training modes and buffers. A pass may change a buffer in place, or replace it."""
    state = random_state(device)
    before = [(module, module.training, dict(module._buffers)) for module in modules]
    values = [(each, each.detach().clone()) for _, _, named in before for each in named.values() if each is not None]
    syncs = [(module, module.require_forward_param_sync) for module in modules if _is_ddp(module)]
    try:
        yield
    finally:
        set_random_state(device, state)
        for module, training, buffers in before:
            module.training = training
            module._buffers.clear()
            module._buffers.update(buffers)
        for buffer, value in values:
            buffer.data.copy_(value)
        # After a forward pass alone, DDP would leave out its next broadcast of the buffers.
        for module, sync in syncs:
            module.require_forward_param_sync = sync


def _is_ddp(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel)

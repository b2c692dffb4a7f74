"""What passes change besides the gradient, and how to put it back. `operations.py` undoes what they write in place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from gradloc._backends.generators import random_state
from gradloc._backends.reach import Reach, Slot, bound_to, held_in, put_in

_SETTINGS = (bool, int, float, type(None))


class OwnGenerators:
    """The generators that a forward pass may draw from besides the global ones, as far as a walk has found them."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._loose: list[Any] = []
        self.has_looked = False

    def learn(self, reach: Reach) -> None:
        """Slots are read anew for each pass, since a loop may put a new generator there for each step."""
        self._slots, self.has_looked = reach.generator_slots, True
        in_slots = {id(held_in(slot)) for slot in self._slots}
        self._loose = [each for each in reach.generators if id(each) not in in_slots]

    def of(self, forward: Any) -> list[Any]:
        """Candidates. `random_state` picks the generators among them."""
        return [*self._loose, *map(held_in, self._slots), *bound_to(forward)]


@contextmanager
def leaving_no_trace(reach: Reach, device: torch.device, generators: Iterable[Any] = ()) -> Iterator[None]:
    """Restore random generators, training modes and buffers, and each tensor that a pass has replaced by another."""
    state = random_state(device, [*reach.generators, *generators])
    modules = [_ModuleState(module) for module in reach.modules]
    slots = [(slot, held_in(slot)) for slot in reach.tensor_slots]
    plain = [(each, each.detach()) for each in reach.tensors if _is_plain(each)]
    try:
        yield
    finally:
        state.restore()
        for module in modules:
            module.restore()
        for slot, tensor in slots:
            if (now := held_in(slot)) is not tensor and isinstance(now, Tensor):
                put_in(slot, tensor)
        for tensor, data in plain:
            if not tensor.is_set_to(data):  # as after `tensor.data = ...`
                tensor.data = data


class _ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._buffers = module, dict(module._buffers)
        # A compiled or fused kernel can write to a buffer unseen, so these are copied in advance.
        self._values = [(each, each.detach().clone()) for each in self._buffers.values() if each is not None]
        # After a forward pass alone, DDP would leave out its next broadcast of the buffers.
        self._modes = {
            name: vars(module)[name] for name in {"training", "require_forward_param_sync"} & {*vars(module)}
        }
        wraps = isinstance(module, FullyShardedDataParallel | nn.parallel.DistributedDataParallel)
        self._attributes = {} if wraps else dict(vars(module))

    def restore(self) -> None:
        attributes, buffers = vars(self._module), self._module._buffers
        # The numbers that describe a tensor go back with it, such as the length for which a table was built.
        if _replaced(self._buffers, buffers) or _replaced(self._attributes, attributes):
            kept = self._attributes.items()
            attributes.update({name: each for name, each in kept if isinstance(each, (Tensor, *_SETTINGS))})
        attributes.update(self._modes)
        buffers.clear()
        buffers.update(self._buffers)
        for buffer, value in self._values:
            buffer.data.copy_(value)


def _replaced(before: dict[str, Any], now: dict[str, Any]) -> bool:
    return any(isinstance(each, Tensor) and each is not before.get(name, each) for name, each in now.items())


def _is_plain(tensor: Tensor) -> bool:
    strided = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return type(tensor) is Tensor and strided and not tensor.requires_grad and not tensor.is_quantized

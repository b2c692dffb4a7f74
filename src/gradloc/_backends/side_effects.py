"""What passes change besides the gradient, and how to put it back. `operations.py` undoes what they write in place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from gradloc._backends.generators import random_state
from gradloc._backends.reach import Reach, bound_to
from gradloc._backends.slots import Slot

_MODULE_STATE = (Tensor, bool, int, float, type(None))
# Running statistics are smaller. What is larger is a table or a quantized weight, and too costly to copy in advance.
_MOST_BYTES = 1 << 20
# The second finds what the first step has built on first use. Each search walks again.
_STEPS_WITH_A_WALK = 2


class OwnGenerators:
    """The generators that a forward pass may draw from besides the global ones, as far as a walk has found them."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._loose: list[Any] = []
        self._steps, self.must_look = 0, True

    def begin_step(self) -> None:
        self._steps += 1
        self.must_look = self._steps <= _STEPS_WITH_A_WALK

    def learn(self, reach: Reach) -> None:
        """Slots are read anew for each pass, since a loop may put a new generator there for each step."""
        self._slots, self.must_look = reach.generator_slots, False
        in_slots = {id(slot.read()) for slot in self._slots}
        self._loose = [each for each in reach.generators if id(each) not in in_slots]

    def of(self, forward: Any) -> list[Any]:
        """Candidates. `random_state` picks the generators among them."""
        return [*self._loose, *map(Slot.read, self._slots), *bound_to(forward)]


@contextmanager
def leaving_no_trace(reach: Reach, device: torch.device, generators: Iterable[Any] = ()) -> Iterator[None]:
    """Restore random generators, the modules' own state, and each tensor or number that a pass has replaced."""
    state = random_state(device, [*reach.generators, *generators])
    modules, numbers = [_ModuleState(module) for module in reach.modules], _Numbers(reach)
    slots = [(slot, slot.read()) for slot in reach.tensor_slots]
    plain = [(each, each.detach()) for each in reach.tensors if _is_plain(each)]
    try:
        yield
    finally:
        state.restore()
        numbers.restore()
        for slot, tensor in slots:
            if (now := slot.read()) is not tensor and isinstance(now, Tensor):
                slot.write(tensor)
        for tensor, data in plain:
            if not tensor.is_set_to(data):  # as after `tensor.data = ...`
                tensor.data = data
        for module in modules:
            module.restore()


class _Numbers:
    """Floats and NumPy's arrays. One that the walked code does not assign to was changed by another thread."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._values = reach, [(slot, slot.read()) for slot in reach.number_slots]
        arrays = {id(each): each for _, each in self._values if hasattr(each, "flags") and each.flags.writeable}
        self._copies = {key: each.copy() for key, each in arrays.items() if each.nbytes <= _MOST_BYTES}

    def restore(self) -> None:
        for slot, value in self._values:
            copy = self._copies.get(id(value))
            overwritten = copy is not None and copy.tobytes() != value.tobytes()
            if (overwritten or slot.read() is not value) and slot.key in self._reach.assigned:
                slot.write(value)
                if copy is not None and overwritten and copy.shape == value.shape:
                    value[...] = copy


class _ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._buffers = module, dict(module._buffers.items())
        # A compiled or fused kernel can write to a buffer unseen, so these are copied in advance.
        self._values = [(each, each.detach().clone()) for each in self._buffers.values() if _may_be_statistics(each)]
        self._attributes = {name: each for name, each in vars(module).items() if issubclass(type(each), _MODULE_STATE)}
        if isinstance(module, FullyShardedDataParallel | nn.parallel.DistributedDataParallel):
            # Wrappers keep their own books. But after a forward pass alone, DDP would not broadcast the buffers again.
            modes = {"training", "require_forward_param_sync"} & self._attributes.keys()
            self._attributes = {name: self._attributes[name] for name in modes}

    def restore(self) -> None:
        vars(self._module).update(self._attributes)
        buffers = self._module._buffers
        now = dict(buffers.items())
        for name in now.keys() - self._buffers.keys():
            del buffers[name]
        for name, buffer in self._buffers.items():
            if now.get(name) is not buffer:
                buffers[name] = buffer
        for statistics, value in self._values:
            if statistics.shape != value.shape:
                statistics.data = value
            else:
                statistics.data.copy_(value)


def _may_be_statistics(buffer: Tensor | None) -> TypeGuard[Tensor]:
    """An expanded tensor cannot be written to."""
    if buffer is None or nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_nested:
        return False
    expanded = any(size > 1 and not stride for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
    return not expanded and buffer.nbytes <= _MOST_BYTES


def _is_plain(tensor: Tensor) -> bool:
    strided = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return strided and not tensor.is_meta and not tensor.requires_grad and not tensor.is_quantized

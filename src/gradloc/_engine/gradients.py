"""This rank's shard of the gradient, cut into layers, under FSDP1, FSDP2, DDP or no wrapper.

Every sum here is this rank's contribution: added over the world, it counts each element once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from gradloc._engine.layers import layer_of, modules_by_name

Shard = list[Tensor | None]
"""One flat tensor for each piece; None where a parameter has no gradient."""

# Elements at a time: on a CPU what stays in its cache, elsewhere what bounds the temporaries.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 17, 1 << 24


@dataclass(frozen=True)
class _Piece:
    holder: Tensor
    layer: str
    replicas: float
    start: int = 0
    stop: int | None = None


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class Gradients:
    def __init__(self, model: nn.Module, world_size: int) -> None:
        self._model = model
        self.reshard()
        self.holders: list[Tensor] = []
        """Every tensor with a `.grad` that training reads. Under FSDP1 some are views of others."""
        self.buffers_reused = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules())
        """Whether a backward pass may write into the memory of an earlier gradient, even once that is unset."""
        self._pieces: list[_Piece] = []
        self._cut(model, world_size)

        order = {name: index for index, name in enumerate(modules_by_name(model))}
        self.layers = sorted({piece.layer for piece in self._pieces}, key=lambda name: (order.get(name, -1), name))
        numbers = {name: index for index, name in enumerate(self.layers)}
        self._layer_numbers = [numbers[piece.layer] for piece in self._pieces]
        self._tables: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def reshard(self) -> None:
        """A forward pass alone leaves FSDP2's root gathered, but only sharded parameters receive gradients."""
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _cut(self, model: nn.Module, world_size: int) -> None:
        for name, module in model.named_modules():
            if isinstance(module, FullyShardedDataParallel) and module._handle is not None:
                handle: Any = module._handle
                self.holders += [handle.flat_param, *(handle.flat_param._params or ())]
                self._pieces += _flat_pieces(name, handle, world_size)
                self.buffers_reused |= handle._offload_params
        flattened = {id(holder) for holder in self.holders}
        for name, parameter in model.named_parameters():
            if id(parameter) not in flattened:
                shards = 1
                if isinstance(parameter, DTensor):
                    placed = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
                    shards = math.prod(size for size, placement in placed if not placement.is_replicate())
                self.holders.append(parameter)
                self._pieces.append(_Piece(parameter, layer_of(name), world_size / shards))

    def shard(self, grads: Mapping[int, Tensor | None] | None = None) -> Shard:
        """Views of the current gradient, or of `grads`, which are keyed by the id of their holder."""
        shard: Shard = []
        for piece in self._pieces:
            grad = piece.holder.grad if grads is None else grads[id(piece.holder)]
            shard.append(None if grad is None else local(grad).detach().reshape(-1)[piece.start : piece.stop])
        return shard

    def clear(self) -> None:
        for holder in self.holders:
            holder.grad = None

    def squares(self, device: torch.device) -> Tensor:
        """Each layer's squared norm, as float64 on `device`. The quiet path: it never waits for the device."""
        shard = self.shard()
        home, dtype = next(((piece.device, piece.dtype) for piece in shard if piece is not None), (device, None))
        if home not in self._tables:
            fractions = torch.tensor([1 / piece.replicas for piece in self._pieces], dtype=torch.float64, device=home)
            self._tables[home] = torch.tensor(self._layer_numbers, device=home), fractions
        layers, fractions = self._tables[home]
        nothing = torch.zeros(1, device=home, dtype=dtype)
        pieces = [nothing if piece is None or not piece.numel() else piece for piece in shard]
        if home.type == "cpu":
            # A CPU has no fused norm, and its dot product is several times faster than its norm.
            squares = torch.stack([_cpu_square(piece) for piece in pieces]).double()
        else:
            squares = torch.stack(torch._foreach_norm(pieces, 2, dtype=torch.float32)).double().square()
        return fractions.new_zeros(len(self.layers)).index_add_(0, layers, squares * fractions).to(device)

    def compare(self, probe: Shard, reference: Shard) -> list[list[float]]:
        """For each layer: |probe|^2, <probe, reference> and |reference - probe|^2, in one read of both."""
        totals = self._compare(probe, reference, torch.float32)
        # Squares of finite numbers overflow float32 from 2e19 up.
        return (self._compare(probe, reference, torch.float64) if totals.isinf().any() else totals).tolist()

    def _compare(self, probe: Shard, reference: Shard, dtype: torch.dtype) -> Tensor:
        sums, places = [], []
        for index, (first, second) in enumerate(zip(probe, reference, strict=True)):
            for ours, theirs in _chunks(first, second, dtype):
                difference = theirs - ours
                sums += [ours.dot(ours), ours.dot(theirs), difference.dot(difference)]
                places.append(index)
        totals = torch.zeros(len(self.layers), 3, dtype=torch.float64)
        if sums:
            home = sums[0].device
            values = torch.stack([each.to(home) for each in sums]).cpu().double().view(-1, 3)
            replicas = torch.tensor([self._pieces[index].replicas for index in places], dtype=torch.float64)
            layers = torch.tensor([self._layer_numbers[index] for index in places])
            totals.index_add_(0, layers, values / replicas[:, None])
        return totals.T

    def scale(self, factors: Mapping[str, float]) -> None:
        """Multiply the named layers' gradients in place."""
        if not factors:
            return
        chosen = [
            (view, factors[piece.layer])
            for piece, view in zip(self._pieces, self.shard(), strict=True)
            if view is not None and piece.layer in factors
        ]
        if chosen:
            torch._foreach_mul_([view for view, _ in chosen], [factor for _, factor in chosen])


def _flat_pieces(prefix: str, handle: Any, world_size: int) -> list[_Piece]:
    """Cut an FSDP1 flat parameter at its layers. Those outside this rank's shard get empty pieces."""
    flat = handle.flat_param
    replicas = world_size / (handle.world_size if handle.uses_sharded_strategy else 1)
    pieces: list[_Piece] = []
    for name, info in zip(flat._fqns, flat._shard_param_infos, strict=True):
        layer = layer_of(f"{prefix}.{name}".lstrip("."))
        start, stop = (info.offset_in_shard, info.offset_in_shard + info.numel_in_shard) if info.in_shard else (0, 0)
        if pieces and pieces[-1].layer == layer and pieces[-1].stop == start:
            start = pieces.pop().start
        pieces.append(_Piece(flat, layer, replicas, start, stop))
    return pieces


def _cpu_square(piece: Tensor) -> Tensor:
    if piece.numel() <= 8 * _CPU_CHUNK:
        piece = piece.float()
        return piece.dot(piece)
    return torch.stack([_cpu_square(chunk) for chunk in piece.split(8 * _CPU_CHUNK)]).sum()


def _chunks(first: Tensor | None, second: Tensor | None, dtype: torch.dtype) -> Iterator[Sequence[Tensor]]:
    """Matching chunks of both, on the device of the first. A missing one counts as zeros."""
    model = first if first is not None else second
    if model is None:
        return
    step = _CPU_CHUNK if model.device.type == "cpu" else _DEVICE_CHUNK
    for start in range(0, model.numel(), step):
        yield [
            torch.zeros_like(model[start : start + step], dtype=dtype)
            if each is None
            else each[start : start + step].to(model.device, dtype)
            for each in (first, second)
        ]

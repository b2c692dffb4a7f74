"""What GradLoc has to know about FSDP1, FSDP2 and DDP: where the pieces lie, and how to end a pass cleanly."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from gradloc._backends.experts import Span, expert_spans
from gradloc._backends.layers import layer_of
from gradloc._backends.parking import local
from gradloc._backends.shards import Piece


@dataclass(frozen=True)
class HeldPiece(Piece):
    """All of this rank's part of a parameter, or a stretch of a flat one."""

    holder: Tensor
    stretch: slice | None = None

    def of(self, tensor: Tensor | None) -> Tensor | None:
        """This piece of its holder, or of the holder's gradient."""
        if tensor is None:
            return None
        whole = local(tensor)
        whole = whole.detach() if whole.requires_grad else whole
        return whole if self.stretch is None else whole[self.stretch]


class Sharding:
    """A model's pieces on this rank, under any of the wrappers or none."""

    def __init__(self, model: nn.Module, world_size: int) -> None:
        modules = list(model.modules())
        self._fsdp1: list[Any] = [each for each in modules if isinstance(each, FullyShardedDataParallel)]
        self._fsdp2: list[Any] = [each for each in modules if isinstance(each, FSDPModule)]
        self.units: list[nn.Module] = self._fsdp1 + self._fsdp2
        """The modules that gather their weights when they are called."""
        self.holders: list[Tensor] = []
        """Every tensor with a `.grad` that training reads. Under FSDP1 some are views of others."""
        self._ddp: list[Any] = [each for each in modules if isinstance(each, nn.parallel.DistributedDataParallel)]
        self.reuses_buffers = bool(self._ddp)
        """Whether a backward pass may write into the memory of an earlier gradient, even once that is unset."""
        self.pieces: list[HeldPiece] = []
        for module in self._fsdp2:  # only sharded parameters receive gradients
            module.reshard()
        self._cut(model, world_size)

    @property
    def device(self) -> torch.device:
        """Where the model computes. Under offloading, that is not where its weights lie."""
        if self._fsdp1:
            return self._fsdp1[0].compute_device
        first = self.holders[0]
        return torch.device(first.device_mesh.device_type) if isinstance(first, DTensor) else first.device

    @property
    def flattens(self) -> bool:
        return bool(self._fsdp1)

    def leaves(self) -> set[int]:
        """The ids of all tensors through which a backward pass reaches the weights. FSDP2's are its gathered copies."""
        return {*map(id, self.holders), *(id(gathered) for _, gathered in self._gathered())}

    def holders_of_gathered(self) -> dict[int, Tensor]:
        """By the id of each of FSDP2's gathered copies, the parameter that gets its gradient."""
        return {id(gathered): each.sharded_param for each, gathered in self._gathered() if gathered is not None}

    def accumulated(self) -> list[Tensor | None]:
        """Every place in which gradients add up, also where the ranks have not averaged them yet."""
        holders = {id(piece.holder): piece.holder for piece in self.pieces}.values()
        places = [grad for each in holders for grad in (each.grad, getattr(each, "_saved_grad_shard", None))]
        for parameter, gathered in self._gathered():
            places += [parameter.unsharded_accumulated_grad, None if gathered is None else gathered.grad]
        return places

    def cleared_by_optimizer(self) -> list[Tensor]:
        """Without the flat parameters whose views the optimizer holds. FSDP1 clears those only in a later pass."""
        return [each for each in self.holders if getattr(each, "_params", None) is None]

    @staticmethod
    def gradient_of(holder: Tensor) -> Tensor | None:
        """FSDP1 sets it aside during a backward pass."""
        return getattr(holder, "_saved_grad_shard", holder.grad)

    def _gathered(self) -> Iterator[tuple[Any, Tensor | None]]:
        for state in (module._get_fsdp_state() for module in self._fsdp2):
            for group in _groups_of(state):
                yield from ((each, getattr(each, "_unsharded_param", None)) for each in group.fsdp_params)

    def reshard(self) -> None:
        """A forward pass alone leaves some weights gathered, and the next pass would reuse them."""
        for module in self._fsdp2:
            module.reshard()
        for handle in filter(None, (module._handle for module in self._fsdp1)):
            if handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)
                handle.post_reshard()
            handle._prefetched = False

    def check_reduced(self) -> None:
        """Raise if DDP still waits for a part of the last backward pass. The host's next pass would raise instead."""
        try:
            for module in self._ddp:
                module._check_reducer_finalized()
        except RuntimeError:
            raise RuntimeError("under DDP, a pass must reach every trained weight") from None

    def abandon_pass(self) -> None:
        """Forget a pass that ended halfway, before the same collective on every rank."""
        for module in self._ddp:
            module.reducer._reset_state()
        for module in self._fsdp1:
            _reset_fsdp1(module)
        for parameter, gathered in self._gathered():
            parameter.unsharded_accumulated_grad = None
            if gathered is not None:
                gathered.grad = None
        for module in self._fsdp2:
            if module._get_fsdp_state()._is_root:
                _reset_fsdp2(module)
        self.reshard()

    def _cut(self, model: nn.Module, world_size: int) -> None:
        for name, module in model.named_modules():
            if isinstance(module, FullyShardedDataParallel) and module._handle is not None:
                handle: Any = module._handle
                self.holders += [handle.flat_param, *(handle.flat_param._params or ())]
                self.pieces += _flat_pieces(name, handle, world_size)
                self.reuses_buffers |= handle._offload_params
        flattened = {id(holder) for holder in self.holders}
        for name, parameter in model.named_parameters():
            if id(parameter) not in flattened:
                shards, first = 1, 0
                if isinstance(parameter, DTensor):
                    placed = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
                    shards = math.prod(size for size, placement in placed if not placement.is_replicate())
                    if parameter.dim() == 3:  # a stack of experts can be cut between them
                        layout = parameter.shape, parameter.device_mesh, parameter.placements
                        first = compute_local_shape_and_global_offset(*layout)[1][0]
                lazy = nn.parameter.is_lazy(parameter)  # it has no shape yet
                experts = () if lazy else expert_spans(name, local(parameter).shape, first_expert=first)
                self.holders.append(parameter)
                self.pieces.append(HeldPiece(layer_of(name), world_size / shards, parameter, experts=experts))


def _groups_of(state: Any) -> list[Any]:
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


def _reset_fsdp2(root: Any) -> None:
    """An older torch has no call for this. So its backward pass is ended as if every unit had done its part."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    state = root._get_fsdp_state()
    context = state._state_ctx
    state._device_handle.synchronize()  # other streams may still use what is freed here
    for each in context.all_states:
        each._modules_to_run_forward.clear()
        for group in _groups_of(each):
            group._training_state = type(group._training_state).POST_BACKWARD
            group._partial_reduce_output = None
    was_last, context.is_last_backward = context.is_last_backward, True
    state._root_post_backward_final_callback()
    context.is_last_backward, context.iter_forward_root, state._comm_ctx.all_gather_state = was_last, None, None


def _reset_fsdp1(module: Any) -> None:
    """What FSDP1 does at the end of a backward pass, but with the gradient thrown away."""
    module.training_state = type(module.training_state).IDLE
    if module._is_root:
        module._post_backward_callback_queued = False
        module._exec_order_data.next_iter()
    if (handle := module._handle) is not None:
        handle._training_state = type(handle._training_state).IDLE
        handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = False
        flat = handle.flat_param
        flat.grad, flat._post_backward_called = None, False
        vars(flat).pop("_saved_grad_shard", None)
        if hook := vars(flat).pop("_post_backward_hook_state", None):
            hook[-1].remove()
        if flat.data_ptr() != flat._local_shard.data_ptr():
            handle.reshard(True)
            handle.post_reshard()


def _flat_pieces(prefix: str, handle: Any, world_size: int) -> list[HeldPiece]:
    """Cut an FSDP1 flat parameter at its layers. Those outside this rank's shard get empty pieces."""
    flat = handle.flat_param
    replicas = world_size / (handle.world_size if handle.uses_sharded_strategy else 1)
    stretches: list[tuple[str, int, int, tuple[Span, ...]]] = []
    for name, shape, info in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
        name = f"{prefix}.{name}".lstrip(".")
        layer, experts = layer_of(name), tuple[Span, ...]()
        start, stop = (info.offset_in_shard, info.offset_in_shard + info.numel_in_shard) if info.in_shard else (0, 0)
        if stretches and stretches[-1][0] == layer and stretches[-1][2] == start:
            _, start, _, experts = stretches.pop()
        if info.in_shard:
            held = range(info.intra_param_start_idx, info.intra_param_end_idx + 1)
            experts += expert_spans(name, shape, held=held, offset=info.offset_in_shard - start)
        stretches.append((layer, start, stop, experts))
    return [HeldPiece(layer, replicas, flat, slice(*ends), experts=experts) for layer, *ends, experts in stretches]

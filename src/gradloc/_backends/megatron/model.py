"""One rank's part of a Megatron model: its chunks, the pieces that it owns, and the layers' global names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.moe.router import Router
from megatron.core.utils import get_model_config
from torch import Tensor, nn

from gradloc._backends.experts import Span
from gradloc._backends.layers import layer_of
from gradloc._backends.shards import Piece, ShardLayout

_WRAPPERS = re.compile(r"^(module\.)+")
# An expert is a module of its own or, with grouped matrix products, one of the numbered weights of a shared module.
_EXPERT = re.compile(r"\.experts\.(?:local_experts\.|linear_fc\d\.(?:weight|bias))(\d+)")


@dataclass(frozen=True)
class OwnedPiece(Piece):
    """The stretch of a parameter whose gradient is complete on this rank. It may be empty."""

    parameter: Any
    stretch: slice

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().view(-1)[self.stretch]


class Chunk:
    """Consecutive layers. A rank has one chunk, or one for each stage of a virtual pipeline."""

    def __init__(self, wrapped: nn.Module) -> None:
        self.wrapped: Any = wrapped
        [language] = language_models(wrapped)
        self.decoder: Any = language.decoder
        self.is_first, self.is_last = bool(language.pre_process), bool(language.post_process)
        paths = {module: _WRAPPERS.sub("", name) for name, module in wrapped.named_modules()}
        # A layer's place in its module list starts from 0 in every chunk.
        self._renamed = {
            paths[layer]: f"{paths[self.decoder]}.layers.{layer.layer_number - 1}" for layer in language.decoder.layers
        }
        self.blocks: dict[str, nn.Module] = dict(zip(self._renamed.values(), language.decoder.layers, strict=True))
        self.routers: dict[str, Any] = {
            name: each for name, block in self.blocks.items() for each in block.modules() if isinstance(each, Router)
        }

    def layer_of(self, name: str, parameter: Tensor) -> str:
        layer = layer_of(_WRAPPERS.sub("", name))
        if getattr(parameter, "shared_embedding", False):  # the last stage keeps a copy of a tied embedding
            layer = layer.replace("output_layer", "embedding.word_embeddings")
        return self._renamed.get(layer, layer)


class Model:
    """Every rank builds one at the same time."""

    def __init__(self, chunks: Sequence[nn.Module], optimizer: Any) -> None:
        self.chunks, self.config = [Chunk(each) for each in chunks], get_model_config(chunks[0])
        self.routers = [router for chunk in self.chunks for router in chunk.routers.values()]
        by_chunk = [list(_pieces(chunk, optimizer)) for chunk in self.chunks]
        self.pieces = [piece for pieces in by_chunk for piece in pieces]
        self.layout = ShardLayout(_in_order([[piece.layer for piece in each] for each in by_chunk]), self.pieces)
        self.block_names = _in_order([list(chunk.blocks) for chunk in self.chunks])
        self.router_names = _in_order([list(chunk.routers) for chunk in self.chunks])
        self.vocabulary: int = language_models(chunks[0])[0].vocab_size

    @property
    def has_auxiliary_loss(self) -> bool:
        """Whether the routers add a loss of their own, for balance or against large logits."""
        config = self.config
        kinds, sizes = (
            each if isinstance(each, list) else [each]
            for each in (config.moe_router_load_balancing_type, config.moe_aux_loss_coeff)
        )
        balanced = any("aux_loss" in kind and size for kind, size in zip(kinds, sizes, strict=False))
        return bool(config.num_moe_experts and (balanced or config.moe_z_loss_coeff))

    def chunk_of(self, wrapped: nn.Module) -> Chunk:
        return next(chunk for chunk in self.chunks if chunk.wrapped is wrapped)


def language_models(chunk: nn.Module) -> list[Any]:
    return [each for each in chunk.modules() if isinstance(each, LanguageModule)]


def optimizers_in(optimizer: Any) -> list[Any]:
    """Experts have an optimizer of their own, chained to that of the other weights."""
    return list(getattr(optimizer, "chained_optimizers", [optimizer]))


def add_over_peers(values: Tensor) -> None:
    """Sum in place over the ranks that hold the same rows: first within a stage, and then along the pipeline."""
    within = parallel_state.get_tensor_and_context_parallel_group()
    for group in (within, parallel_state.get_pipeline_model_parallel_group()):
        if group.size() > 1:
            dist.all_reduce(values, group=group)


def _pieces(chunk: Chunk, optimizer: Any) -> Iterator[OwnedPiece]:
    options = chunk.wrapped.ddp_config
    owners = {key: each for each in optimizers_in(optimizer) for key in getattr(each, "model_param_gbuf_map", ())}
    for name, parameter in chunk.wrapped.named_parameters():
        if not parameter.requires_grad:
            continue
        if getattr(parameter, "allreduce", True):
            replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
            tensor_peers = parallel_state.get_tensor_model_parallel_world_size()
        else:  # an expert's
            replicas = parallel_state.get_expert_data_parallel_world_size()
            tensor_peers = parallel_state.get_expert_tensor_parallel_world_size()
        stretch = slice(None)
        if options.use_distributed_optimizer:
            replicas, stretch = options.num_distributed_optimizer_instances, slice(0)
            if parameter in owners:
                owned = owners[parameter]._get_model_param_range_map(parameter)["param"]
                stretch = slice(owned.start, owned.end)
        if not getattr(parameter, "tensor_model_parallel", False):
            replicas *= tensor_peers
        if getattr(parameter, "shared_embedding", False):
            replicas *= 2
        experts: tuple[Span, ...] = ()
        if (expert := _EXPERT.search(name)) and (size := len(range(parameter.numel())[stretch])):
            each_rank = chunk.wrapped.config.num_moe_experts // parallel_state.get_expert_model_parallel_world_size()
            experts = ((parallel_state.get_expert_model_parallel_rank() * each_rank + int(expert[1]), 0, size),)
        yield OwnedPiece(chunk.layer_of(name, parameter), replicas, parameter, stretch, experts=experts)


def _in_order(by_chunk: list[list[str]]) -> list[str]:
    """All stages' names in the order of a forward pass, which visits every rank's first chunk, then every second."""
    group = parallel_state.get_pipeline_model_parallel_group()
    by_rank = [by_chunk] * group.size()
    if len(by_rank) > 1:
        dist.all_gather_object(by_rank, by_chunk, group=group)
    return list(dict.fromkeys(name for chunks in zip(*by_rank, strict=True) for names in chunks for name in names))

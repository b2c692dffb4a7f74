"""Importing this lets the real megatron-core run on CPU, and mbridge load a model into it. Import it before either.

It replaces what needs a GPU or Transformer Engine, and nothing else. `megatron_run.py` has the overrides for it.
"""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradloc.hosts._wrapping import wrap


class _Stream:
    def __init__(self, *_: Any, **__: Any) -> None:
        """The CPU has one queue, and nothing to wait for."""

    def wait_stream(self, _: Any = None) -> None: ...

    def record_event(self) -> "_Stream":
        return self

    synchronize = wait_stream


def _pose_as_cuda() -> None:
    """The CPU's generator plays the device's, so that Megatron's tracker of random states governs dropout."""
    replacements: dict[Any, dict[str, Any]] = {
        torch.cuda: {
            "current_device": lambda: "cpu",
            "synchronize": lambda *_: None,
            "Stream": _Stream,
            "current_stream": _Stream,
            "stream": lambda _: contextlib.nullcontext(),
            "manual_seed": torch.default_generator.manual_seed,
            "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        },
        torch.cuda.random: {"get_rng_state": lambda *_, **__: torch.get_rng_state()},
        Tensor: {"cuda": lambda tensor, *_, **__: tensor},
        nn.Module: {"cuda": lambda module, *_: module},
    }
    for owner, functions in replacements.items():
        for name, function in functions.items():
            setattr(owner, name, function)

    def on_cpu(make: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        return make(*args, **options | ({"device": "cpu"} if str(options.get("device")).startswith("cuda") else {}))

    def type_name(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
        result, caller = own(*args, **options), sys._getframe(2).f_globals["__name__"]
        asks = isinstance(result, str) and caller.startswith("megatron.")
        return result.replace("torch.", "torch.cuda.") if asks else result

    def exchange(own: Callable[..., Any], out: Tensor, sent: Tensor, **options: Any) -> Any:
        """Megatron turns the sizes into lists only if they were on a GPU."""
        sizes = {name: each.tolist() for name, each in options.items() if isinstance(each, Tensor)}
        return own(out, sent, **options | sizes)

    for name in ("tensor", "zeros", "ones"):
        wrap(torch, name, on_cpu)
    wrap(Tensor, "type", type_name)
    wrap(dist, "all_to_all_single", exchange)


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, edges: list[int] | None) -> Tensor:
    """Causal attention on (sequence, batch, heads, width), or on rows that are packed between `edges`."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    if edges is not None:
        rows = (slice(*pair) for pair in zip(edges, edges[1:], strict=False))
        return torch.cat([attend(module, query[row, None], key[row, None], value[row, None], None) for row in rows])
    query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
    dropout = module.config.attention_dropout * module.training
    with get_cuda_rng_tracker().fork() if dropout else contextlib.nullcontext():
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, None, dropout, is_causal=True, enable_gqa=True
        )
    return mixed.permute(2, 0, 1, 3).flatten(2)


def _stand_in_for_transformer_engine() -> None:
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
        packing = options.get("packed_seq_params")
        return attend(module, query, key, value, None if packing is None else packing.cu_seqlens_q_padded.tolist())

    def norm(_: type, config: Any, hidden_size: int, eps: float, **__: Any) -> nn.Module:
        module: Any = nn.RMSNorm(hidden_size, eps, dtype=config.params_dtype)
        module.weight.sequence_parallel = config.sequence_parallel  # so that its gradient is summed over the slices
        return module

    def local_layers(build: Callable[..., Any], config: Any, use_transformer_engine: bool, **options: Any) -> Any:
        return build(config, False, **options | {"normalization": config.normalization})

    DotProductAttention.forward, WrappedTorchNorm.__new__ = attention, norm
    wrap(gpt_layer_specs, "get_gpt_decoder_block_spec", local_layers)
    vars(moe_utils).setdefault("te_general_gemm", None)
    random._set_cuda_rng_state = lambda state, **_: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # it warns whenever the CPU's generator has moved


class _Renamed:
    """A model whose weights have the names that they would have in Transformer Engine's layers."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return ((self._translated(name), each) for name, each in self._model.named_parameters())

    def state_dict(self) -> dict[str, Tensor]:
        """Without the routers' bias, which the demo's kind of model does not store."""
        return {self._translated(name): each for name, each in self._model.state_dict().items() if "_bias" not in name}

    def _translated(self, name: str) -> str:
        name = name.replace("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight")
        if not self._model.config.num_moe_experts:
            return name.replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
        return re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)


def _translate_weight_names() -> None:
    """mbridge knows no other names."""
    from mbridge.core.bridge import Bridge
    from mbridge.core.util import unwrap_model

    def renaming(own: Callable[..., Any], bridge: Any, models: list[Any], *args: Any, **options: Any) -> Any:
        return own(bridge, [_Renamed(unwrap_model(model)) for model in models], *args, **options)

    for name in ("load_weights", "export_weights"):
        wrap(Bridge, name, renaming)


os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its small functions, which would take a C++ compiler
_pose_as_cuda()
_stand_in_for_transformer_engine()
_translate_weight_names()

"""What the tests need beyond the demo's stand-ins: float32, and attention under context parallelism."""

import gradloc._tools.demo.cpu_megatron as cpu_megatron

# isort: split
import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.dot_product_attention import DotProductAttention

from gradloc._backends.megatron.state import replaced
from gradloc.hosts._wrapping import wrap


def allow_float32():
    """In bfloat16 a tiny mixture is several percent from its oracle, but verl's check knows no wider type."""
    from verl.workers.config import McoreEngineConfig

    def check(own, config):
        asked, vars(config)["dtype"] = config.dtype, "bfloat16"
        own(config)
        vars(config)["dtype"] = asked

    wrap(McoreEngineConfig, "__post_init__", check)


def _build(own, module, config, *args, **options):
    with replaced(config, "context_parallel_size", 1):
        own(module, config, *args, **options)


def _attend_across_peers(own, module, query, key, value, *args, **options):
    """Gather the packed rows, put their parts in order, attend, and keep this rank's parts."""
    group = parallel_state.get_context_parallel_group()
    if (peers := group.size()) == 1:
        return own(module, query, key, value, *args, **options)
    edges = options["packed_seq_params"].cu_seqlens_q_padded.tolist()
    parts = [torch.arange(*pair).chunk(2 * peers) for pair in zip(edges, edges[1:], strict=False)]
    held = [torch.cat([row[at] for row in parts for at in (peer, -1 - peer)]) for peer in range(peers)]
    order = torch.cat(held).argsort()
    whole = [gather_from_sequence_parallel_region(each, group=group)[order] for each in (query, key, value)]
    return cpu_megatron.attend(module, *whole, edges)[held[group.rank()]]


wrap(DotProductAttention, "__init__", _build)
wrap(DotProductAttention, "forward", _attend_across_peers)

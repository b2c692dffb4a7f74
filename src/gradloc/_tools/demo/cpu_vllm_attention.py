"""Attention over vLLM's paged cache in plain torch, for `cpu_vllm.py`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackend,
    CPUAttentionBackendImpl,
    CPUAttentionMetadataBuilder,
)


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return _Attention

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder


class _Builder(CPUAttentionMetadataBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        """There is no kernel to plan for."""
        return common_attn_metadata


class _Attention(CPUAttentionBackendImpl):
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        """Store the new tokens' keys and values, and let each request's new tokens attend to all of its tokens.

        The new tokens of all requests come as (tokens, heads, size). The cache is (2, pages, heads, page size, size).
        """
        if self.sliding_window != (-1, -1) or self.logits_soft_cap or self.alibi_slopes is not None:
            raise NotImplementedError("the demo's attention for vLLM has no sliding window, soft cap or ALiBi")
        if attn_metadata is None:  # vLLM's warm-up
            return output
        page_size, bounds = kv_cache.shape[3], attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            new = slice(bounds[request], bounds[request + 1])
            positions = torch.arange(length)
            pages, places = attn_metadata.block_table_tensor[request, positions // page_size], positions % page_size
            cached = length - len(query[new])
            states = [query[new]]
            for cache, fresh in zip(kv_cache, (key, value), strict=True):
                cache[pages[cached:], :, places[cached:]] = fresh[new]
                states.append(cache[pages, :, places])
            visible = positions <= positions[cached:, None]
            q, k, v = (each.transpose(0, 1) for each in states)
            attended = scaled_dot_product_attention(q, k, v, visible, scale=self.scale, enable_gqa=True)
            output[new] = attended.transpose(0, 1)
        return output

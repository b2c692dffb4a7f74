"""Remove-padding and Ulysses sequence parallelism for verl 0.7.0, without flash-attn.

Call both functions in every process that runs the model, before building it:

    install_padding()
    model = tiny_model(attn_implementation=install_attention())

The attention always passes through verl's Ulysses wrapper, so `apply_monkey_patch` is not needed. The wrapper acts
once a group is set (`verl.utils.ulysses.set_ulysses_sequence_parallel_group`, or verl's sharding manager). Plain
`sdpa` never reaches that wrapper, and under Ulysses computes wrong log-probs without an error.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

ATTENTION = "packed_sdpa"


def install_padding() -> None:
    """Give verl the pure-torch packing functions that it keeps for NPUs."""
    from verl.utils import attention_utils
    from verl.utils import npu_flash_attn_utils as plain

    functions = (plain.index_first_axis, plain.pad_input, plain.rearrange, plain.unpad_input)
    attention_utils._get_attention_functions = lambda: functions


def install_attention() -> str:
    """Register the attention with transformers, and return the name to give as `attn_implementation`.

    It takes packed rows (no mask; each row's positions start at 0) and padded rows. It has no cache for generation.
    """
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, flash_attention_mask
    from verl.models.transformers import monkey_patch

    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        query, key, value = (states.transpose(1, 2) for states in (query, key, value))
        wrapper = monkey_patch._ulysses_flash_attention_forward
        return wrapper(query, key, value, attention_mask, query.shape[1], **options), None

    monkey_patch._flash_attention_forward = _attend  # type: ignore[assignment]
    AttentionInterface.register(ATTENTION, attention)
    AttentionMaskInterface.register(ATTENTION, flash_attention_mask)
    return ATTENTION


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    query_length: int,
    *,
    position_ids: Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> Tensor:
    """Causal attention over (rows, length, heads, size).

    Each sequence gets a call of its own, as in flash-attn's variable-length kernel. One call with a block mask would
    let a NaN in one sequence reach its neighbours.
    """
    if key.shape[1] != query_length or sliding_window is not None:
        raise NotImplementedError(f"{ATTENTION} has no key-value cache and no sliding window: use sdpa")
    rows = []
    for row, positions in enumerate(position_ids.expand(len(query), -1)):
        if attention_mask is None:
            starts = (positions[1:] == 0).nonzero().flatten() + 1
            sequences = list(torch.arange(query_length, device=query.device).tensor_split(starts.tolist()))
        else:
            sequences = [attention_mask[row].nonzero().flatten()]
        pieces = []
        for columns in sequences:
            q, k, v = (states[row, columns].transpose(0, 1)[None] for states in (query, key, value))
            piece = scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=scaling, enable_gqa=True)
            pieces.append(piece[0].transpose(0, 1))
        attended = torch.cat(pieces)
        rows.append(attended.new_zeros(query.shape[1:]).index_copy(0, torch.cat(sequences), attended))
    return torch.stack(rows)

"""A model's own arithmetic, in pieces small enough for a long row to fit on one device."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

# The most values that one call computes. A backward pass holds a few tensors of that size.
MOST_SCORES = 2**30
MOST_LOGITS = 2**28

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def recomputing(model: Any) -> Iterator[None]:
    """Keep only each layer's input, and never a whole attention matrix. The backward pass must run inside too.

    Transformers recomputes layers only in training mode, which would turn dropout on. And a kernel that is registered
    under a new name changes the path that some models take, so each is wrapped under its own.
    """
    with ExitStack() as stack:

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            stack.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))

        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                wrap(module, "forward", _recomputed)
        for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            if hasattr(source, "eager_attention_forward"):
                wrap(source, "eager_attention_forward", _by_queries)
        wrap(functional, "scaled_dot_product_attention", _by_heads)
        yield


def _by_queries(
    eager: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A model's eager attention. Its heads must stay together, since some have parameters of their own."""
    _, heads, length, _ = query.shape
    size = max(1, MOST_SCORES // (heads * key.shape[2]))
    if size >= length:
        return eager(module, query, key, value, attention_mask, *args, **kwargs)

    def attend(query: Tensor, mask: Tensor | None) -> Tensor:
        return eager(module, query, key, value, mask, *args, **kwargs)[0]

    queries = query.split(size, dim=2)
    masks = [None] * len(queries) if attention_mask is None else attention_mask.split(size, dim=2)
    return torch.cat([_recomputed(attend, *each) for each in zip(queries, masks, strict=True)], dim=1), None


def _by_heads(
    sdpa: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Torch builds the whole matrix where no fused kernel applies, as in float32 with grouped heads on a GPU.

    A part of the queries would need a mask, which rules out the flash kernel that training used. Heads need none.
    """
    heads = query.shape[-3]
    size = max(1, MOST_SCORES // (query.shape[-2] * key.shape[-2]))
    if size >= heads:
        return sdpa(query, key, value, attn_mask, *args, **kwargs)
    inputs = [each.repeat_interleave(heads // each.shape[-3], dim=-3) for each in (key, value)]
    if attn_mask is not None and attn_mask.dim() > 2 and attn_mask.shape[-3] > 1:
        inputs.append(attn_mask)
    else:
        args = (attn_mask, *args)
    parts = zip(*(each.split(size, dim=-3) for each in (query, *inputs)), strict=True)
    return torch.cat([_recomputed(sdpa, *each, *args, **kwargs) for each in parts], dim=-3)


class Pass:
    """One row's pass through the layers. The head then runs on a few positions at a time."""

    def __init__(self, model: Any, inputs: dict[str, Tensor], positions: Tensor) -> None:
        self._model, self._head, self._first = model, model.get_output_embeddings(), inputs["input_ids"][:, :1]
        seen: dict[str, Any] = {}

        def keep_states(_: Any, args: tuple[Tensor]) -> Tensor:
            seen["states"] = args[0][:, positions]
            return args[0][:, :1]

        with (
            self._head.register_forward_pre_hook(keep_states),
            model.base_model.register_forward_hook(lambda _, __, output: seen.update(output=output)),
        ):
            vocabulary = model(**inputs, use_cache=False).logits.shape[-1]
        self._output, self._states = seen.get("output"), seen["states"]
        self._size = max(1, MOST_LOGITS // vocabulary)
        self._parts = [each.detach().requires_grad_() for each in self._states.split(self._size, dim=1)]

    def logits(self) -> Iterator[tuple[slice, Tensor]]:
        """For each part of the positions. The model's own forward makes them, since some scale or cap them."""
        for index, states in enumerate(self._parts):
            yield slice(index * self._size, (index + 1) * self._size), self._logits(states)

    def backward(self) -> None:
        """Take the gradient on through the layers, once each part's has come back through the head."""
        if self._states.requires_grad:
            self._states.backward(torch.cat([each.grad for each in self._parts], dim=1))

    def _logits(self, states: Tensor) -> Tensor:
        with (
            patch.object(self._model.base_model, "forward", lambda *_, **__: self._output),
            self._head.register_forward_pre_hook(lambda *_: states),
        ):
            return self._model(input_ids=self._first, use_cache=False).logits[0].float()

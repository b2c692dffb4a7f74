"""Hooks on a model's hidden states, by fed position. They serve a single replay."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

EMBEDDING = "the embedding"


@contextmanager
def blocking(embedding: nn.Module | None, blocks: Mapping[str, nn.Module], blocked: Tensor) -> Iterator[None]:
    """Stop the backward signal at the `blocked` positions, above the embedding and below every block."""

    def block(hidden: Any) -> None:
        if isinstance(hidden, Tensor) and hidden.requires_grad and hidden.shape[:-1] == blocked.shape:
            hidden.register_hook(lambda grad: grad.masked_fill(blocked[..., None], 0))

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        block(_hidden_input(args, kwargs))

    with ExitStack() as hooks:
        if embedding is not None:
            hooks.enter_context(embedding.register_forward_hook(lambda _, __, output: block(output)))
        for module in blocks.values():
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        yield


@contextmanager
def finding_nonfinite(
    embedding: nn.Module | None, blocks: Mapping[str, nn.Module], found: dict[tuple[str, str], Tensor]
) -> Iterator[None]:
    """Fill `found` with the positions at which each layer's output, and the gradient that it passes down, are bad."""

    def note(layer: str, direction: str, hidden: Any) -> None:
        if isinstance(hidden, Tensor) and hidden.dim() == 3:
            found.setdefault((layer, direction), ~hidden.detach().isfinite().all(dim=-1))

    def note_gradient(layer: str, hidden: Any) -> None:
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(partial(note, layer, "backward"))

    def before(layer: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        note_gradient(layer, _hidden_input(args, kwargs))

    def after(layer: str, _: nn.Module, __: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        note(layer, "forward", hidden)
        if layer == [EMBEDDING, *blocks][-1]:
            note_gradient("the output layers", hidden)

    with ExitStack() as hooks:
        if embedding is not None:
            hooks.enter_context(embedding.register_forward_hook(partial(after, EMBEDDING)))
        for name, module in blocks.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield


def _hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")

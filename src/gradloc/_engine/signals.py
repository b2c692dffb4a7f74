"""Activations and their gradients, by input position."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradloc._engine.layers import blocks, input_embedding
from gradloc._engine.recording import Recording
from gradloc._search.census import Signal


def fed_places(recording: Recording, peer: int) -> Tensor | None:
    """For each position that the model saw, its flat index in `input_ids`, or -1 for filler.

    Hosts feed rows as they are, moved to the left, or packed into one and perhaps cut among sequence-parallel
    peers. The layout that reproduces the token ids is the one in use; None if none does.
    """
    fed, batch = recording.fed_ids, recording.batch
    if fed is None:
        return None
    ids = batch.input_ids.to(fed.device)
    index = torch.arange(ids.numel(), device=fed.device).view_as(ids)
    real = torch.ones_like(ids).bool() if batch.attention_mask is None else batch.attention_mask.to(fed.device).bool()

    def fit(places: Tensor) -> Tensor:
        return nn.functional.pad(places[: fed.shape[1]], (0, max(fed.shape[1] - len(places), 0)), value=-1)

    layouts = [
        index,
        torch.stack([fit(row[kept]) for row, kept in zip(index, real, strict=True)]),
        # A vision-language model is cut only after its embedding.
        fit(index[real][0 if fed.shape[1] >= int(real.sum()) else peer * fed.shape[1] :])[None],
    ]
    for places in layouts:
        if places.shape == fed.shape and bool(((ids.flatten()[places] == fed) | (places < 0)).all()):
            return places
    return None


def by_input(values: Tensor, places: Tensor, recording: Recording) -> Tensor:
    """Move one value for each fed position into the layout of `input_ids`."""
    spread = values.new_zeros(recording.batch.input_ids.numel())
    spread[places[places >= 0]] = values[places >= 0]
    return spread.view(recording.batch.input_ids.shape)


def summarize(signal: Tensor, ids: Tensor, live: Tensor) -> Signal | None:
    """One row's signal, given which of its response's tokens are `live`."""
    if not bool(signal.isfinite().all()):
        return None
    peak = int(signal.argmax())
    # A bad embedding explodes wherever its token stands.
    same = ids == ids[peak]
    hot = same & (signal >= signal.masked_fill(same, 0).max())
    # A signal that explodes higher up leaks to earlier positions, perhaps more than it stays. The source is the last.
    last = int((signal >= signal[peak] / 5).nonzero().max())
    # There may also be several bad tokens, well above everything else.
    top = signal.topk(min(len(signal), 33))
    gaps = (top.values[:-1] > 4 * top.values[1:]) & (top.values[1:] > 0)
    several = top.indices[: int(gaps.nonzero().max()) + 1] if bool(gaps.any()) else hot.nonzero().flatten()
    suspects = [tuple(hot.nonzero().flatten().tolist()), (last,), tuple(sorted(several.tolist()))]

    predicted = last + 1 - (len(ids) - len(live))
    return Signal(
        energy=float(signal.square().sum()),
        calm_energy=float(signal.masked_fill(hot, 0).square().sum()),
        token_id=int(ids[peak]),
        suspects=tuple(dict.fromkeys(suspects)),
        loss_token=int(live[:predicted].sum()) if 0 <= predicted < len(live) and bool(live[predicted]) else None,
    )


@contextmanager
def blocking(model: nn.Module, blocked: Tensor) -> Iterator[None]:
    """Stop the backward signal at the `blocked` fed positions, above the embedding and below every block."""

    def block(hidden: Any) -> None:
        if isinstance(hidden, Tensor) and hidden.requires_grad and hidden.shape[:-1] == blocked.shape:
            hidden.register_hook(lambda grad: grad.masked_fill(blocked[..., None], 0))

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        block(args[0] if args else kwargs.get("hidden_states"))

    with ExitStack() as hooks:
        if (embedding := input_embedding(model)) is not None:
            hooks.enter_context(embedding.register_forward_hook(lambda _, __, output: block(output)))
        for module in blocks(model).values():
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        yield


@contextmanager
def finding_nonfinite(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yields, by layer and in the order of the forward pass, the fed positions whose output is not finite."""
    found: dict[str, Tensor] = {}

    def watch(name: str) -> Callable[..., None]:
        def after(_: nn.Module, __: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            if isinstance(hidden, Tensor) and hidden.dim() == 3:
                found.setdefault(name, ~hidden.detach().isfinite().all(dim=-1))

        return after

    with ExitStack() as hooks:
        if (embedding := input_embedding(model)) is not None:
            hooks.enter_context(embedding.register_forward_hook(watch("the embedding")))
        for name, module in blocks(model).items():
            hooks.enter_context(module.register_forward_hook(watch(name)))
        yield found

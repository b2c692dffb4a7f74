"""One micro-batch of the normal pass, kept so that it can be run again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloc._batch import PER_TOKEN_EVIDENCE, MicroBatch

RandomState = tuple[Tensor, Tensor | None]


def random_state(device: torch.device) -> RandomState:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return torch.get_rng_state(), on_device


def set_random_state(device: torch.device, state: RandomState) -> None:
    torch.set_rng_state(state[0])
    if state[1] is not None:
        torch.get_device_module(device).set_rng_state(state[1], device)


class Recording:
    """Its hooks sit on the tensors of one pass, and end with that pass's graph."""

    def __init__(self, forward: Callable[[], Any], batch: MicroBatch, first_row: int) -> None:
        self.batch = batch
        self.device = batch.weights.device
        self.rows = range(first_row, first_row + len(batch.input_ids)) if batch.rows is None else batch.rows
        self.outputs: list[Tensor | None] = []
        self.cotangents: list[Tensor | None] = []
        self.fed_ids: Tensor | None = None
        """What the embedding received: `input_ids`, perhaps packed or cut."""
        self.signal: Tensor | None = None
        """The norm of the gradient at each of those positions."""
        self.low_precision = False
        self.accumulated: Tensor | None = None
        """This rank's part of the gradient's squared norm after this micro-batch."""
        self._forward = forward
        self._random_state = random_state(self.device)
        self._autocast = torch.is_autocast_enabled(self.device.type), torch.get_autocast_dtype(self.device.type)

    @property
    def log_probs(self) -> Tensor:
        assert self.outputs[0] is not None
        return self.outputs[0]

    def run(self, embedding: nn.Module | None) -> Any:
        """The host's own forward pass, with hooks for its backward pass."""
        with self._watching(embedding):
            result = self._forward()
        outputs = _as_sequence(result)
        _check(self.batch, outputs)
        self.outputs = [None if output is None else output.detach().clone() for output in outputs]
        self.cotangents = [None] * len(outputs)
        self.low_precision |= self.log_probs.element_size() < 4
        for index, output in enumerate(outputs):
            if output is not None and output.requires_grad:
                output.register_hook(partial(self._keep_cotangent, index))
        return result

    def rerun(self, cotangents: Sequence[Tensor | None]) -> None:
        """One fresh forward and backward pass, which adds to the parameters' gradients."""
        with torch.enable_grad():
            outputs = self._forward_again()
        pairs = [(output, each) for output, each in zip(outputs, cotangents, strict=True) if each is not None]
        torch.autograd.backward([output for output, _ in pairs], [each for _, each in pairs])

    def log_probs_now(self) -> Tensor:
        with torch.no_grad():
            return self._forward_again()[0]

    def _forward_again(self) -> Sequence[Any]:
        set_random_state(self.device, self._random_state)
        enabled, dtype = self._autocast
        with torch.autocast(self.device.type, dtype=dtype, enabled=enabled):
            return _as_sequence(self._forward())

    @contextmanager
    def _watching(self, embedding: nn.Module | None) -> Iterator[None]:
        handle = None if embedding is None else embedding.register_forward_hook(self._watch_embedding)
        try:
            yield
        finally:
            if handle is not None:
                handle.remove()

    def _watch_embedding(self, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        self.low_precision |= output.element_size() < 4 or torch.is_autocast_enabled(self.device.type)
        if self.fed_ids is None and args and output.dim() == 3:
            self.fed_ids = args[0]
            if output.requires_grad:
                output.register_hook(self._keep_signal)

    def _keep_signal(self, grad: Tensor) -> None:
        self.signal = torch.linalg.vector_norm(
            grad.detach(), dim=-1, dtype=torch.promote_types(grad.dtype, torch.float)
        )

    def _keep_cotangent(self, index: int, grad: Tensor | None) -> None:
        if grad is not None:
            earlier = self.cotangents[index]
            self.cotangents[index] = grad.detach().clone() if earlier is None else earlier + grad.detach()


def _as_sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _check(batch: MicroBatch, outputs: Sequence[Any]) -> None:
    shape = tuple(batch.weights.shape)
    if (
        not outputs
        or not isinstance(outputs[0], Tensor)
        or not all(isinstance(each, Tensor | None) for each in outputs)
    ):
        raise TypeError("`forward` must return the log-probs, or a tuple of tensors that begins with them.")
    if len(shape) != 2 or batch.input_ids.dim() != 2 or len(batch.input_ids) != shape[0]:
        raise ValueError(
            f"`weights` {shape} and `input_ids` {tuple(batch.input_ids.shape)} must be matrices with equal rows."
        )
    if batch.input_ids.shape[1] < shape[1]:
        raise ValueError("`input_ids` must hold the prompt and then the response, but it is narrower than `weights`.")
    for name in ("rows", "samples", "groups", "rewards"):
        if (entries := getattr(batch, name)) is not None and len(entries) != shape[0]:
            raise ValueError(f"`{name}` has {len(entries)} entries; give it one for each of the {shape[0]} rows.")
    named = {"the log-probs": outputs[0], **{f"`{name}`": getattr(batch, name) for name in PER_TOKEN_EVIDENCE}}
    for name, tensor in named.items():
        if tensor is not None and tuple(tensor.shape) != shape:
            raise ValueError(f"The shape of {name} is {tuple(tensor.shape)}; give it that of `weights`, {shape}.")

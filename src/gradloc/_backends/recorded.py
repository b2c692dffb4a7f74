"""One micro-batch of the normal pass, as every backend keeps it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradloc._backends.routes import Routes
from gradloc._batch import PER_TOKEN_EVIDENCE, MicroBatch

UNGUARDED = nullcontext()
"""In the place of a `Guard`, for GradLoc's own passes, whose errors end a search."""


class RecordedPass:
    """A micro-batch with its outputs, and the loss's derivative with respect to each of them, their cotangents.

    Its hooks sit on the tensors of one pass, and end with that pass's graph.
    """

    def __init__(self, batch: MicroBatch, guard: AbstractContextManager[None] = UNGUARDED) -> None:
        self.batch, self.guard = batch, guard
        self.device = batch.weights.device
        self.rows: Sequence[int] = range(len(batch.input_ids)) if batch.rows is None else batch.rows
        self.outputs: list[Tensor | None] = []
        self.cotangents: list[Tensor | None] = []
        self.fed_ids: Tensor | None = None
        """What the embedding received: `input_ids`, perhaps packed or cut."""
        self.signal: Tensor | None = None
        """The norm of the gradient at each of those positions."""
        self.computed_in = torch.float32
        """The coarsest type in which the model computes."""
        self.activation_bytes = 0
        self.routes = Routes(batch)
        """It stays empty for a dense model."""

    @property
    def log_probs(self) -> Tensor:
        assert self.outputs[0] is not None
        return self.outputs[0]

    @property
    def had_backward(self) -> bool:
        return any(each is not None for each in self.cotangents)

    def was_discarded(self) -> bool:
        """Whether the loop has thrown this pass's gradient away, as `zero_grad(); continue` does after an error."""
        return False

    def per_token_cotangents(self) -> list[Tensor]:
        return [each for each in self.cotangents if each is not None and each.shape == self.batch.weights.shape]

    def keep(self, outputs: Sequence[Any]) -> None:
        """Keep the model's outputs, and hook them for their cotangents."""
        check_shapes(self.batch, outputs)
        self.outputs = [None if output is None else output.detach().clone() for output in outputs]
        self.cotangents = [None] * len(outputs)
        self.note_type(self.log_probs.dtype)
        for index, output in enumerate(outputs):
            if output is not None and output.requires_grad and not (index and _is_redundant(index, outputs)):
                self._on_gradient(output, partial(self._keep_cotangent, index))

    def keep_embedding(self, ids: Tensor, embedded: Tensor) -> None:
        """Keep the embedding's input, and hook its output, (rows, positions, hidden), for the signal."""
        self.note_type(embedded.dtype)
        self.fed_ids = ids.to(torch.int32 if ids.dtype == torch.int64 else ids.dtype, copy=True)  # half the memory
        if embedded.requires_grad:
            self._on_gradient(embedded, self._keep_signal)

    def note_type(self, dtype: torch.dtype) -> None:
        self.computed_in = max(self.computed_in, dtype, key=lambda each: torch.finfo(each).eps)

    def _on_gradient(self, tensor: Tensor, see: Callable[[Tensor], None]) -> None:
        def hook(grad: Tensor) -> None:
            with self.guard:
                see(grad)

        tensor.register_hook(hook)

    def _keep_signal(self, grad: Tensor) -> None:
        self.signal = position_norms(grad)

    def _keep_cotangent(self, index: int, grad: Tensor | None) -> None:
        if grad is not None:
            earlier = self.cotangents[index]
            self.cotangents[index] = grad.detach().clone() if earlier is None else earlier + grad.detach()


def position_norms(hidden: Tensor) -> Tensor:
    return torch.linalg.vector_norm(hidden.detach(), dim=-1, dtype=torch.promote_types(hidden.dtype, torch.float))


def backward_with(outputs: Sequence[Any], cotangents: Sequence[Tensor | None]) -> None:
    """A backward pass in which each output gets exactly its cotangent.

    A recorded cotangent already holds what reaches its output through other outputs, so it replaces that.
    """
    pairs = [(output, each) for output, each in zip(outputs, cotangents, strict=True) if each is not None]
    hooks = [output.register_hook(lambda _, each=each: each) for output, each in pairs]
    try:
        torch.autograd.backward([output for output, _ in pairs], [each for _, each in pairs])
    finally:
        for hook in hooks:
            hook.remove()


def _is_redundant(index: int, outputs: Sequence[Any]) -> bool:
    """Whether an output reaches the model only through other outputs, whose cotangents then hold all of its own."""
    output = outputs[index]
    if any(output is earlier for earlier in outputs[:index]):
        return True
    others = (each for each in outputs if each is not None and each is not output and each.grad_fn is not None)
    ends = {(each.grad_fn, each.output_nr) for each in others}
    if not ends or output.grad_fn is None:
        return False
    # Autograd numbers its nodes as it makes them, and none leads to a later one. So the walk is short.
    oldest, waiting, seen = min(node._sequence_nr() for node, _ in ends), [output.grad_fn], set[Any]()
    while waiting:
        node = waiting.pop()
        if node._sequence_nr() <= oldest or not node.next_functions:
            return False
        fresh = {edge[0] for edge in node.next_functions if edge[0] is not None and edge not in ends} - seen
        seen |= fresh
        waiting += fresh
    return True


def as_outputs(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def check_shapes(batch: MicroBatch, outputs: Sequence[Any]) -> None:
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
    for name in ("rows", "samples", "groups", "rewards", "filler_rows"):
        if (entries := getattr(batch, name)) is not None and len(entries) != shape[0]:
            raise ValueError(f"`{name}` has {len(entries)} entries; give it one for each of the {shape[0]} rows.")
    for name, part in (batch.reward_parts or {}).items():
        if not isinstance(name, str) or getattr(part, "shape", None) != shape[:1]:
            raise ValueError(f"`reward_parts[{name!r}]` must have a text as its name, and be a tensor of {shape[:1]}.")
    named = {"the log-probs": outputs[0], **{f"`{name}`": getattr(batch, name) for name in PER_TOKEN_EVIDENCE}}
    for name, tensor in named.items():
        if tensor is not None and tuple(tensor.shape) != shape:
            raise ValueError(f"The shape of {name} is {tuple(tensor.shape)}; give it that of `weights`, {shape}.")

"""A micro-batch's way through one rank's chunks: as it is recorded, and as it is replayed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloc._backends import activations, memory
from gradloc._backends.base import Objective, Replay
from gradloc._backends.guard import Guard
from gradloc._backends.megatron import routers
from gradloc._backends.megatron.model import Chunk, Model
from gradloc._backends.megatron.places import Places
from gradloc._backends.megatron.state import RandomState
from gradloc._backends.recorded import UNGUARDED, RecordedPass, position_norms
from gradloc._batch import MicroBatch

Forward = Callable[..., tuple[Any, Callable[..., Any]]]
"""Runs a micro-batch through the chunk that it is given. Returns the output, and the loss as a function of that."""

Cut = Callable[[Tensor], Tensor]
"""From one of the model's outputs to (rows, width)."""

OUTPUT_LAYERS = "the output layers"


class Visitor(ABC):
    """What is done at a micro-batch's visit to a chunk."""

    @abstractmethod
    def forward(self, chunk: Chunk, hidden: Tensor, packing: Any, hooks: ExitStack) -> None:
        """Before the chunk's first layer. `hooks` lasts until after its last."""

    @abstractmethod
    def backward(self, chunk: Chunk, hooks: ExitStack) -> None:
        """Before the chunk's backward pass, which may run its layers again. `hooks` lasts until the next visit."""


class Visits:
    """A pipeline takes micro-batches in turns, forward and backward. Only the hooks of one visit are ever in place."""

    def __init__(self, guard: AbstractContextManager[None] = UNGUARDED) -> None:
        self._hooks, self._guard = ExitStack(), guard

    def close(self) -> None:
        self._hooks.close()

    @contextmanager
    def of(self, visitor: Visitor, chunk: Chunk) -> Iterator[None]:
        def before(_: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
            with self._guard:
                self.close()
                hidden = (args[0] if args else options["hidden_states"]) if chunk.is_first else decoder.input_tensor
                visitor.forward(chunk, hidden, options.get("packed_seq_params"), self._hooks)

        def turn_back(_: Tensor) -> None:
            with self._guard:
                self.close()
                visitor.backward(chunk, self._hooks)

        def after(_: Any, __: Any, output: Tensor) -> None:
            with self._guard:
                self.close()
                if output.requires_grad:
                    output.register_hook(turn_back)

        decoder = chunk.decoder
        with decoder.register_forward_pre_hook(before, with_kwargs=True), decoder.register_forward_hook(after):
            yield


class MegatronPass(RecordedPass, Visitor):
    """Only the last stage has outputs, until `MegatronBackend.complete` has given them to the others.

    Values by position are in the layout of `input_ids`, however the host has packed and cut the rows.
    """

    def __init__(
        self, model: Model, guard: Guard, forward: Forward, batch: MicroBatch, cut: Cut, generators: list[Any]
    ) -> None:
        super().__init__(batch, guard)
        self._model, self.host_forward, self._cut, self.generators = model, forward, cut, generators
        self._random_states: dict[Chunk, RandomState] = {}
        self._names: list[str] = []
        self.fed_ids, self.routes.layers = batch.input_ids, list(model.router_names)
        self.note_type(model.config.params_dtype)
        self.places: Places
        self.router_loss = torch.zeros((), device=self.device)
        """The sum of the losses that this rank's routers have added."""
        self.counted: routers.Counted = {}
        self.is_complete = False

    def run(self, wrapped: nn.Module, visits: Visits, *args: Any) -> tuple[Any, Callable[..., Any]]:
        """The host's own pass through one chunk. It runs once, whatever else fails."""
        before = None
        with ExitStack() as hooks:
            with self.guard:
                chunk = self._model.chunk_of(wrapped)
                hooks.enter_context(visits.of(self, chunk))
                self._random_states[chunk] = RandomState(self.device, self.generators)
                before = memory.allocated(self.device)
            result = self.host_forward(wrapped, *args)
        if before is not None:
            with self.guard:
                # A stage holds the activations of up to one micro-batch for each stage.
                stages = self._model.config.pipeline_model_parallel_size
                self.activation_bytes += stages * max(memory.allocated(self.device) - before, 0)
                if chunk.is_last:
                    self._keep_outputs(result[0])
        return result

    def run_again(self, chunk: Chunk, *args: Any) -> Any:
        self._random_states[chunk].restore()
        return self.host_forward(chunk.wrapped, *args)[0]

    def outputs_in(self, output: Mapping[str, Tensor]) -> list[Tensor]:
        return [self._cut(output[name]) for name in self._names]

    def forward(self, chunk: Chunk, hidden: Tensor, packing: Any, hooks: ExitStack) -> None:
        if chunk is self._model.chunks[0]:
            self.places = Places(self.batch, hidden, packing, sequence_parallel=self._model.config.sequence_parallel)
            self.routes.places = self.places.sources
        if chunk.is_first and hidden.requires_grad:
            self._on_gradient(hidden, self._keep_signal)
        counted = self.counted if self._model.has_auxiliary_loss else None
        hooks.enter_context(routers.noting_routes(chunk.routers, self, counted))
        self.backward(chunk, hooks)

    def backward(self, chunk: Chunk, hooks: ExitStack) -> None:
        if self._model.has_auxiliary_loss:  # a router that is recomputed adds it only then
            hooks.enter_context(routers.seeing_losses(self._keep_router_loss))

    def _keep_outputs(self, output: Mapping[str, Tensor]) -> None:
        """The loss cuts the outputs by itself, so the hooks are on the whole ones."""
        self._names = sorted(output, key=lambda name: name != "log_probs")
        with torch.no_grad():
            self.keep([each.detach() for each in self.outputs_in(output)])
        for index, name in enumerate(self._names):
            if output[name].requires_grad:
                self._on_gradient(output[name], partial(self._keep_whole_cotangent, index))

    def _keep_whole_cotangent(self, index: int, grad: Tensor | None) -> None:
        self._keep_cotangent(index, None if grad is None else self._cut(grad))

    def _keep_signal(self, grad: Tensor) -> None:
        self.signal = self.places.by_input(position_norms(grad))

    def _keep_router_loss(self, loss: Tensor) -> bool:
        with self.guard:
            self.router_loss = self.router_loss + loss.detach()
        return True


class Rerun(Visitor):
    """One micro-batch of a replay, and what this rank sees of it.

    Args:
        cotangents: for the outputs by token, as the backward pass must get them. None for a forward pass alone.
        of_routers: the cotangent of the routers' losses, or None to leave them out.
    """

    def __init__(
        self, model: Model, replay: Replay, cotangents: list[Tensor | None] | None, of_routers: Tensor | None
    ) -> None:
        assert isinstance(replay.recorded, MegatronPass)
        self._model, self._replay, self._cotangents, self._of_routers = model, replay, cotangents, of_routers
        self.recorded: MegatronPass = replay.recorded
        self.outputs: list[Tensor] = []
        self.router_loss = torch.zeros((), device=self.recorded.device)
        self.embedding_norms = torch.zeros(self.recorded.batch.input_ids.shape, device=self.recorded.device)
        self.nonfinite: dict[Chunk, dict[tuple[str, str], Tensor]] = {chunk: {} for chunk in model.chunks}

    def run(self, chunk: Chunk, visits: Visits, *args: Any) -> tuple[Any, Callable[..., Any]]:
        with visits.of(self, chunk):
            return self.recorded.run_again(chunk, *args), self._loss

    def forward(self, chunk: Chunk, hidden: Tensor, packing: Any, hooks: ExitStack) -> None:
        if chunk.is_first:
            self.embedding_norms = self.recorded.places.by_input(position_norms(hidden)).float()
            if self._replay.watch:
                self.nonfinite[chunk][activations.EMBEDDING, "forward"] = ~hidden.detach().isfinite().all(dim=-1)
        self.backward(chunk, hooks)

    def backward(self, chunk: Chunk, hooks: ExitStack) -> None:
        recorded, replay = self.recorded, self._replay
        counted = recorded.counted if self._cotangents is None else None
        hooks.enter_context(routers.holding_routes(chunk.routers, recorded.routes, counted))
        if self._model.has_auxiliary_loss:
            hooks.enter_context(routers.seeing_losses(self._see_router_loss))
        if replay.blocked is not None:
            hooks.enter_context(activations.blocking(None, chunk.blocks, recorded.places.as_fed(replay.blocked)))
        if replay.watch:
            hooks.enter_context(activations.finding_nonfinite(None, chunk.blocks, self.nonfinite[chunk]))

    def _see_router_loss(self, loss: Tensor) -> bool:
        self.router_loss = self.router_loss + loss.detach()
        if (cotangent := self._of_routers) is None or not loss.requires_grad:
            return False
        loss.register_hook(lambda grad: cotangent.to(grad).expand_as(grad))
        return True

    def _loss(self, output: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        outputs = self.recorded.outputs_in(output)
        self.outputs = [each.detach().clone() for each in outputs]
        return _leading_to(outputs, self._cotangents or ()), {}


@dataclass(frozen=True)
class Unrecorded:
    """An objective's pass, whose weights are multiplied by `factor`."""

    objective: Objective
    factor: float

    def run(self, chunk: Chunk, visits: Visits, *args: Any) -> tuple[Any, Callable[..., Any]]:
        return self.objective.forward(chunk.wrapped, *args)[0], self._loss

    def _loss(self, output: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        log_probs = self.objective.cut(output["log_probs"])
        return _leading_to([log_probs], [(self.factor * self.objective.weights).to(log_probs)]), {}


def _leading_to(outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> Tensor:
    """A loss that only leads the backward pass to the outputs. Their hooks replace what the schedule makes of it."""
    loss = torch.zeros((), device=outputs[0].device)
    for each, cotangent in zip(outputs, cotangents, strict=False):
        if cotangent is not None:
            each.register_hook(lambda _, cotangent=cotangent: cotangent)
            loss = loss + each.sum()
    return loss

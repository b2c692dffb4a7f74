"""The plugin's hooks on the passes of verl's FSDP engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from gradloc._backends.base import Objective
from gradloc._backends.guard import Guard
from gradloc._backends.torch_backend import TorchBackend
from gradloc._diagnose.rate import LearningRate
from gradloc._watcher.monitor import Monitor
from gradloc._watcher.outcome import Outcome
from gradloc.hosts._verl_batch import Layout, describe
from gradloc.hosts._verl_engine import EngineHooks
from gradloc.hosts._wrapping import wrap


class FsdpEngineHooks(EngineHooks):
    """The engine runs one micro-batch at a time, and each is recorded on its own."""

    ENGINE = FSDPEngineWithLMHead

    def __init__(self, worker: Any, *request: Any) -> None:
        super().__init__(worker, *request)
        self._own_step = self._engine.forward_step
        wrap(self._engine, "forward_step", self._forward_step)

    def _attach(self) -> Monitor:
        engine = self._engine
        self._host.read_actor(self._config, LearningRate(engine.optimizer, engine.lr_scheduler))
        # The engine gives its loss nothing but the outputs that are tapped, so no gradient can bypass them.
        return Monitor(TorchBackend(engine.module, engine.ulysses_parallel_group), self._host)

    def _finish_step(self, epoch: int) -> Outcome:
        scaler, clip = self._engine.scaler, self._engine.optimizer_config.clip_grad
        return self._monitor.finish_step(self._global_step, epoch=epoch, scaler=scaler, grad_clip=clip)

    def _objective(self, micro_batch: Any, layout: Layout, weights: Tensor) -> Objective:
        tap = _Tap(self._own_step, micro_batch, layout, None, self._monitor.guard)
        return Objective(tap, lambda outputs: outputs[0], weights)

    def _forward_step(self, step: Callable[..., Any], micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        if forward_only:
            return step(micro_batch, loss_function=loss_function, forward_only=True)
        self._note_rows(micro_batch)
        if self._stop is not None:
            return step(micro_batch, loss_function=loss_function, forward_only=False)
        guard, batch = self._monitor.guard, None
        with guard:
            layout = self._layout(micro_batch)
            self._note_options(micro_batch)
            batch = describe(micro_batch, layout, self._config, self._reward_fields)
        if batch is None:
            return step(micro_batch, loss_function=loss_function, forward_only=False)
        tap = _Tap(step, micro_batch, layout, loss_function, guard)
        self._monitor.record(tap, batch)
        return tap.take_result()


class _Tap:
    """verl's own `forward_step`, as a function that returns the response's outputs.

    The first call also computes the loss, on outputs that pass through the returned ones. A probe's call does not.
    """

    def __init__(
        self, step: Callable[..., Any], micro_batch: Any, layout: Layout, loss_function: Any, guard: Guard
    ) -> None:
        self._step, self._micro_batch, self._layout, self._loss_function = step, micro_batch, layout, loss_function
        self._guard = guard
        self._result: Any = None

    def __call__(self) -> list[Tensor]:
        loss_function, self._loss_function = self._loss_function, None
        layout, outputs = self._layout, list[Tensor]()

        def cut(model_output: dict[str, Tensor]) -> dict[str, Tensor]:
            names = sorted(model_output, key=lambda name: name != "log_probs")
            outputs.extend(layout.responses(model_output[name]) for name in names)
            return dict(zip(names, outputs, strict=True))

        def tapped_loss(model_output: dict[str, Tensor], **arguments: Any) -> tuple[Tensor, dict[str, Any]]:
            if loss_function is None:
                cut(model_output)
                return torch.zeros(()), {}
            with self._guard:  # if this fails, the loss gets the outputs as they came
                pairs = cut(model_output).items()
                model_output = {name: layout.with_responses(model_output[name], output) for name, output in pairs}
            return loss_function(model_output=model_output, **arguments)

        result = self._step(self._micro_batch, loss_function=tapped_loss, forward_only=False)
        if loss_function is not None:
            self._result = result
        return outputs

    def take_result(self) -> Any:
        """The loss and its metrics. Keeping them would keep the graph."""
        result, self._result = self._result, None
        return result

"""The plugin's part on each rank of the actor: hooks on a `TrainingWorker` and its FSDP engine."""

from collections.abc import Callable
from typing import Any

import torch
import verl
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from gradloc._backends.torch_backend import TorchBackend
from gradloc._log import Log
from gradloc._settings import Settings
from gradloc._watcher.monitor import Monitor, Outcome
from gradloc.hosts import _startup
from gradloc.hosts._loggers import News
from gradloc.hosts._verl_batch import ROW_KEY, Layout, describe
from gradloc.hosts._verl_host import PluginHost, StepNumbers
from gradloc.hosts._verl_loggers import as_name
from gradloc.hosts._verl_settings import CONFIG_KEY, STEP_KEY
from gradloc.hosts._wrapping import wrap

_TESTED = ("0.9.1",)


class EngineHooks:
    """Wraps one worker's update, and its engine's passes, steps and checkpoints."""

    # These are built with the model.
    _monitor: Monitor
    _host: PluginHost
    _steps: StepNumbers

    def __init__(self, worker: Any, settings: Settings, actor_config: Any) -> None:
        engine = worker.engine
        if not isinstance(engine, FSDPEngineWithLMHead):
            _startup.refuse([f"{type(engine).__name__} is not verl's FSDP engine, the only one that has hooks"])
        self._engine, self._settings, self._config = engine, settings, actor_config
        self._global_step = self._rows_trained = 0
        self._batch_rows: int | None = None  # set for the length of an update
        self._step_rows, self._last_step = 0, False
        self._stop: Outcome | None = None
        self._metrics: dict[str, float] = {}
        self._news = News()
        wrap(worker, "train_mini_batch", self._update)
        wrap(engine, "initialize", self._initialize)
        wrap(engine, "forward_step", self._forward_step)
        wrap(engine, "optimizer_step", self._optimizer_step)
        wrap(engine, "save_checkpoint", self._save)
        wrap(engine, "load_checkpoint", self._load)

    def _initialize(self, initialize: Callable[[], None]) -> None:
        initialize()
        engine = self._engine
        self._host = PluginHost(f"verl {verl.__version__}", self._settings, engine.model_config.tokenizer)
        self._host.read_actor(self._config, engine.optimizer)
        self._monitor = Monitor(TorchBackend(engine.module, engine.ulysses_parallel_group), self._host)
        self._steps = StepNumbers(self._monitor, engine.rank)
        _startup.announce(engine.rank, self._settings, name="verl", version=verl.__version__, tested=_TESTED)

    def _update(self, update: Callable[..., Any], data: Any) -> Any:
        if self._stop is not None:
            # Only a recipe with its own loop gets here: verl's trainers have saved a checkpoint and ended.
            raise RuntimeError(f"GradLoc {_startup.stop_message(self._global_step, self._stop.record)}")
        step, values, temperature = (
            tensordict_utils.get_non_tensor_data(data, key, None) for key in (STEP_KEY, CONFIG_KEY, "temperature")
        )
        self._global_step = self._steps.next(step)
        self._host.read_driver(values, temperature)
        self._batch_rows, self._rows_trained, self._metrics = len(data), 0, {}
        data[ROW_KEY] = torch.arange(len(data))
        try:
            output = update(data=data)
        finally:
            self._batch_rows = None
            del data[ROW_KEY]
        if step is not None:  # only `TrainerHooks` takes text out of the metrics
            self._metrics |= as_name(self._news.after_step(self._monitor.said, self._monitor.conclusion))
        if output is not None:
            tensordict_utils.get(output, "metrics").update({"gradloc/stopped": 0.0} | self._metrics)
        return output

    def _forward_step(self, step: Callable[..., Any], micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        if forward_only:
            return step(micro_batch, loss_function=loss_function, forward_only=True)
        self._step_rows += len(micro_batch)
        self._last_step = tensordict_utils.get_non_tensor_data(micro_batch, "update_lr_scheduler", False)
        if self._stop is not None:
            return step(micro_batch, loss_function=loss_function, forward_only=False)
        layout = Layout(micro_batch, torch.empty(0, device=get_device_id()).device)
        tap = _Tap(step, micro_batch, layout, loss_function)
        self._monitor.record(tap, describe(micro_batch, layout, self._config))
        return tap.take_result()

    def _optimizer_step(self, optimizer_step: Callable[[], float]) -> float:
        engine, outcome = self._engine, self._stop
        if self._batch_rows is None:  # the caller makes single steps, and each counts as a global one
            self._global_step, self._last_step = self._steps.next(None), True
        if outcome is None:
            outcome = self._monitor.finish_step(
                self._global_step,
                epoch=self._rows_trained // self._batch_rows if self._batch_rows else 0,
                scaler=engine.scaler,
                grad_clip=engine.optimizer_config.clip_grad,
            )
            if outcome.stop:  # verl's loop cannot be left, so the batch's other steps run and are not applied
                self._stop = outcome
                Log(engine.rank).say(_startup.stop_message(self._global_step, outcome.record))
        elif self._batch_rows is None:
            raise RuntimeError(f"GradLoc {_startup.stop_message(self._global_step - 1, outcome.record)}")
        self._rows_trained, self._step_rows = self._rows_trained + self._step_rows, 0
        norm = optimizer_step() if outcome.apply else outcome.grad_norm
        self._monitor.check_norm(norm)
        if self._last_step:  # here the model is still on its device, which the optional pass needs
            self._metrics = self._monitor.finish_batch()
        return norm

    def _save(self, save: Callable[..., None], local_path: str, *args: Any, **kwargs: Any) -> None:
        save(local_path, *args, **kwargs)
        self._steps.note_checkpoint(local_path)
        self._monitor.save(local_path)

    def _load(self, load: Callable[..., None], local_path: str | None, *args: Any, **kwargs: Any) -> None:
        if local_path is not None:  # first, because verl may delete what it has loaded
            self._monitor.load(local_path)
            self._steps.note_checkpoint(local_path)
        load(local_path, *args, **kwargs)


class _Tap:
    """verl's own `forward_step`, as a function that returns the response's outputs.

    The first call also computes the loss, on outputs that pass through the returned ones. A probe's call does not.
    """

    def __init__(self, step: Callable[..., Any], micro_batch: Any, layout: Layout, loss_function: Any) -> None:
        self._step, self._micro_batch, self._layout, self._loss_function = step, micro_batch, layout, loss_function
        self._result: Any = None

    def __call__(self) -> list[Tensor]:
        loss_function, self._loss_function = self._loss_function, None
        outputs: list[Tensor] = []

        def tapped_loss(model_output: dict[str, Tensor], **arguments: Any) -> tuple[Tensor, dict[str, Any]]:
            names = sorted(model_output, key=lambda name: name != "log_probs")
            outputs.extend(self._layout.responses(model_output[name]) for name in names)
            if loss_function is None:
                return torch.zeros(()), {}
            pairs = zip(names, outputs, strict=True)
            rejoined = {name: self._layout.with_responses(model_output[name], output) for name, output in pairs}
            return loss_function(model_output=rejoined, **arguments)

        result = self._step(self._micro_batch, loss_function=tapped_loss, forward_only=False)
        if loss_function is not None:
            self._result = result
        return outputs

    def take_result(self) -> Any:
        """The loss and its metrics. Keeping them would keep the graph."""
        result, self._result = self._result, None
        return result

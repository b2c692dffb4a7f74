"""The plugin's part on each rank of the actor: hooks on a `TrainingWorker` and its engine, of either kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import verl
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id

from gradloc._backends.base import Objective
from gradloc._log import Log
from gradloc._settings import Settings
from gradloc._watcher.monitor import Monitor
from gradloc._watcher.outcome import Outcome
from gradloc.hosts import _examples, _startup, _verl_examples
from gradloc.hosts._loggers import News
from gradloc.hosts._verl_batch import Layout
from gradloc.hosts._verl_host import PluginHost
from gradloc.hosts._verl_loggers import as_name
from gradloc.hosts._verl_rewards import VALIDATION_KEY, RewardFields
from gradloc.hosts._verl_settings import CONFIG_KEY, MORE_KEY, ROW_KEY, STEP_KEY
from gradloc.hosts._verl_steps import StepNumbers
from gradloc.hosts._wrapping import wrap

_TESTED = ("0.9.1",)


class EngineHooks(ABC):
    """Wraps one worker's update, and its engine's steps and checkpoints. A subclass wraps the passes."""

    ENGINE: type
    # These are built with the model.
    _monitor: Monitor
    _host: PluginHost
    _steps: StepNumbers

    def __init__(self, worker: Any, settings: Settings, actor_config: Any) -> None:
        engine = worker.engine
        if not isinstance(engine, self.ENGINE):
            _startup.refuse([f"{type(engine).__name__} has no hooks: use verl's {self.ENGINE.__name__}"])
        self._engine, self._settings, self._config = engine, settings, actor_config
        self._global_step = self._rows_trained = 0
        self._batch_rows: int | None = None  # set for the length of an update
        self._step_rows, self._last_step = 0, False
        self._more_updates = False  # the global step goes on after this update
        self._stop: Outcome | None = None
        self._metrics: dict[str, float] = {}
        self._known: dict[str, float] = {}  # what the driver has sent for the open global step
        self._news, self._reward_fields = News(), RewardFields()
        self._examples, self._options = _examples.read_files(settings), dict[str, Any]()
        wrap(worker, "train_mini_batch", self._update)
        wrap(engine, "initialize", self._initialize)
        wrap(engine, "optimizer_step", self._optimizer_step)
        wrap(engine, "save_checkpoint", self._save)
        wrap(engine, "load_checkpoint", self._load)

    @abstractmethod
    def _attach(self) -> Monitor:
        """Build the monitor, once the engine has its model."""

    @abstractmethod
    def _finish_step(self, epoch: int) -> Outcome:
        """Have the monitor check the gradient."""

    @abstractmethod
    def _objective(self, micro_batch: Any, layout: Layout, weights: torch.Tensor) -> Objective:
        """The engine's pass on examples from a file."""

    def _on_examples(self, rows: _examples.Rows) -> Objective:
        micro_batch = _verl_examples.jagged(rows, self._options)
        return self._objective(micro_batch, self._layout(micro_batch), rows.weights)

    def _check_norm(self, norm: float) -> None:
        self._monitor.check_norm(norm)

    def _initialize(self, initialize: Callable[[], None]) -> None:
        initialize()
        engine, rank = self._engine, torch.distributed.get_rank()
        self._host = PluginHost(f"verl {verl.__version__}", self._settings, engine.model_config.tokenizer)
        self._monitor = self._attach()
        render = partial(_verl_examples.render, self._host)
        _examples.add_targets(self._monitor, self._examples, lambda: self._host.tokenizer, render, self._on_examples)
        self._steps = StepNumbers(self._monitor, rank)
        _startup.announce(rank, self._settings, name="verl", version=verl.__version__, tested=_TESTED)

    def _update(self, update: Callable[..., Any], data: Any) -> Any:
        if self._stop is not None:
            # Only a recipe with its own loop gets here: verl's trainers have saved a checkpoint and ended.
            raise RuntimeError(f"GradLoc {_startup.stop_message(self._global_step, self._stop)}")
        step, more, values, temperature, score = (
            tensordict_utils.get_non_tensor_data(data, key, None)
            for key in (STEP_KEY, MORE_KEY, CONFIG_KEY, "temperature", VALIDATION_KEY)
        )
        if score is not None:
            self._known = {"validation": score}
        self._global_step, self._more_updates = self._steps.next(step), bool(more)
        self._host.read_driver(values, temperature)
        self._batch_rows, self._rows_trained, self._metrics = len(data), 0, {}
        data[ROW_KEY] = torch.arange(len(data))
        try:
            output = update(data=data)
        finally:
            self._batch_rows = None
            del data[ROW_KEY]
        if step is not None and self._metrics:  # only the hooks on a trainer take text out of the metrics
            self._metrics |= as_name(self._news.after_step(self._monitor.said, self._monitor.conclusion))
        if output is not None:
            tensordict_utils.get(output, "metrics").update({"gradloc/stopped": 0.0} | self._metrics)
        return output

    def _note_rows(self, rows: Any) -> None:
        """Call it with each part of a step's rows, before its pass."""
        self._step_rows += len(rows)
        self._last_step = tensordict_utils.get_non_tensor_data(rows, "update_lr_scheduler", False)

    def _note_options(self, micro_batch: Any) -> None:
        """Call it under the monitor's guard, with a micro-batch as the engine's forward pass gets it."""
        if self._examples:
            self._options = _verl_examples.options_of(micro_batch)

    def _layout(self, micro_batch: Any) -> Layout:
        return Layout(micro_batch, torch.empty(0, device=get_device_id()).device)

    def _optimizer_step(self, optimizer_step: Callable[[], float]) -> float:
        outcome = self._stop
        if self._batch_rows is None:  # the caller makes single steps, and each counts as a global one
            self._global_step, self._last_step, self._more_updates = self._steps.next(None), True, False
        if outcome is None:
            outcome = self._finish_step(self._rows_trained // self._batch_rows if self._batch_rows else 0)
            if outcome.stop:  # verl's loop cannot be left, so the batch's other steps run and are not applied
                self._stop = outcome
                Log(torch.distributed.get_rank()).say(_startup.stop_message(self._global_step, outcome))
        elif self._batch_rows is None:
            raise RuntimeError(f"GradLoc {_startup.stop_message(self._global_step - 1, outcome)}")
        self._rows_trained, self._step_rows = self._rows_trained + self._step_rows, 0
        norm = optimizer_step() if outcome.apply else outcome.grad_norm
        self._check_norm(norm)
        if self._last_step and (self._stop is not None or not self._more_updates):
            # Here the model is still on its device, which the optional pass needs.
            self._metrics, self._known = self._monitor.finish_batch(self._known), {}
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

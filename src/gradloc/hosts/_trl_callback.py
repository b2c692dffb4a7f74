"""What GradLoc does on any of TRL's trainers: checkpoints, evaluations, and the conclusion after each step."""

import os
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import torch
import trl
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from gradloc._diagnose.rate import LearningRate
from gradloc._log import Log
from gradloc._record import STATE_CODES, STATE_METRIC
from gradloc._settings import Settings
from gradloc._watcher.log_watcher import LogWatcher
from gradloc._watcher.monitor import Monitor
from gradloc.hosts import _startup
from gradloc.hosts._trl_host import TrlHost
from gradloc.hosts._trl_loggers import TrainerLoggers
from gradloc.hosts._wrapping import wrap


class Callback(TrainerCallback):
    """A trainer logs a step, then evaluates it, then saves it. The step's conclusion waits for its evaluation."""

    _watcher: Monitor | LogWatcher  # built when training begins: only then has the model its DDP or FSDP wrapper

    def __init__(self, trainer: Any, settings: Settings, host: type[TrlHost]) -> None:
        self._trainer, self._settings, self._host_class = trainer, settings, host
        self._resumed: tuple[str, LearningRate] | None = None  # the checkpoint, and the rate from before its loading
        self._loggers = TrainerLoggers(trainer)
        self._scores: list[float] | None = None  # of the evaluations of a step that awaits its conclusion
        self._detached = self._stopping = False
        self._wrap(trainer, "_evaluate", self._evaluate)
        self._wrap(trainer, "_save_checkpoint", self._save)
        self._wrap(trainer, "_load_optimizer_and_scheduler", self._note_checkpoint)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        def unless_detached(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._detached else around(original, *args, **kwargs)

        wrap(owner, name, unless_detached)

    def _begin(self) -> tuple[TrlHost, str | None]:
        """The host as training begins, and the checkpoint that it resumes."""
        trainer = self._trainer
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        host = self._host_class(f"trl {trl.__version__}", self._settings, tokenizer)
        host.read(trainer.args)
        # The arguments may give only epochs. For those, the asynchronous trainer's last step is a mere ceiling.
        ceiling = getattr(trainer, "_epoch_stop_groups", None) is not None
        host.config[host.NUMBERS["last_step"]] = None if ceiling else trainer.state.max_steps
        host.config["save_steps"] = trainer.state.save_steps if trainer.args.save_strategy == "steps" else None
        (checkpoint, host.rate), self._resumed = self._resumed or (None, self._learning_rate()), None
        self._scores, self._stopping = None, False
        return host, checkpoint

    def _evaluation_may_follow(self, control: Any) -> bool:
        return bool(control.should_evaluate or self._trainer.args.eval_strategy == "epoch")

    def _note_evaluation(self, logs: Mapping[str, Any]) -> None:
        """Each evaluation set has a prefix of its own, which its run time shows. Old versions omit it from `reward`."""
        prefixes = [name.removesuffix("_runtime") for name in logs if name.endswith("_runtime")]
        score = logs.get(f"{min(prefixes, key=len, default='eval')}_reward", logs.get("eval_reward"))
        if self._scores is not None and isinstance(score, int | float):
            self._scores.append(score)

    def _conclude(self) -> None:
        scores, self._scores = self._scores, None
        if scores is not None:
            self._watcher.conclude({"validation": fmean(scores)} if scores else {})
            self._loggers.after_step(self._watcher)

    def _stop(self, control: Any, message: str) -> None:
        control.should_log = control.should_save = control.should_training_stop = True
        control.should_evaluate = False  # with save_strategy="best", an evaluation would cancel the checkpoint
        self._stopping = True
        Log(self._trainer.args.process_index).say(message)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._conclude()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._conclude()

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(*args, **kwargs)
        finally:
            self._conclude()

    def _save(self, save: Callable[..., None], model: Any, trial: Any) -> None:
        self._conclude()
        args = self._trainer.args
        limit = args.save_total_limit
        if self._stopping:  # The save that ends a run must not push the last good checkpoint out.
            args.save_total_limit = None
        try:
            save(model, trial)
        finally:
            args.save_total_limit = limit
        step = self._watcher.state.global_step = self._trainer.state.global_step  # it may not have been logged
        name = f"{PREFIX_CHECKPOINT_DIR}-{step}"
        self._watcher.save(os.path.join(self._trainer._get_output_dir(trial=trial), name))

    def _note_checkpoint(self, load: Callable[..., None], checkpoint: str | None) -> None:
        self._resumed = None if checkpoint is None else (checkpoint, self._learning_rate())
        load(checkpoint)

    def _learning_rate(self) -> LearningRate:
        if self._trainer.is_deepspeed_enabled:  # It has schedulers of its own, and loads a checkpoint earlier.
            return LearningRate()
        scheduler = self._trainer.lr_scheduler
        return LearningRate(self._trainer.optimizer, getattr(scheduler, "scheduler", scheduler))  # accelerate wraps it


class LogCallback(Callback):
    """For a trainer that GradLoc cannot search. It reads what is logged, and touches neither model nor gradient."""

    _watcher: LogWatcher
    _first_open_step: int | None = None  # None outside training. Each step gets one line

    def __init__(self, trainer: Any, settings: Settings, host: type[TrlHost]) -> None:
        super().__init__(trainer, settings, host)
        self._wrap(trainer, "log", self._log)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start(*self._begin())

    def take_over(self, searching: TrlHost, checkpoint: str | None) -> None:
        """From a callback that found in its first micro-batch that it cannot search."""
        host, _ = self._begin()
        host.rate = searching.rate
        self._start(host, checkpoint)

    def _start(self, host: TrlHost, checkpoint: str | None) -> None:
        self._watcher = LogWatcher(host, self._trainer.args.process_index)
        self._first_open_step = 0 if checkpoint is None else self._trainer.state.global_step + 1
        if checkpoint is not None:
            self._watcher.load(checkpoint)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._watcher.follow_rate()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._settings.on_failure == "stop":
            # Over all processes: only the first has loaded GradLoc's state, and all of them must leave the loop.
            accelerator = self._trainer.accelerator
            wish = torch.tensor(float(self._watcher.wants_stop), device=accelerator.device)
            if accelerator.reduce(wish, "sum").item():
                self._stop(control, _startup.stop_message(state.global_step, None))

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """The other loggers get a step's metrics before GradLoc does, so the state is that of the log before."""
        if "loss" in logs and self._first_open_step is not None and (conclusion := self._watcher.conclusion):
            logs[STATE_METRIC] = STATE_CODES[conclusion.state]
        log(logs, *args, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs = given["logs"]
        if "train_runtime" in logs:  # the summary of the whole run
            return
        if self._first_open_step is not None and state.global_step >= self._first_open_step:
            self._conclude()
            self._scores, self._first_open_step = [], state.global_step + 1
        elif self._scores is None:
            return
        self._watcher.note(state.global_step, logs, stopped=self._stopping)
        if "loss" not in logs:
            self._note_evaluation(logs)
        elif not self._evaluation_may_follow(control):
            self._conclude()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._conclude()
        self._first_open_step = None

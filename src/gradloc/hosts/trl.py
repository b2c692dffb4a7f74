"""GradLoc on TRL's `GRPOTrainer`. docs/hosts.md says how to use it."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import trl
from packaging.version import Version
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from gradloc._backends.torch_backend import TorchBackend
from gradloc._diagnose.rate import LearningRate
from gradloc._log import Log
from gradloc._settings import Settings, is_active, settings_from
from gradloc._watcher.monitor import Monitor, Outcome
from gradloc.hosts import _startup, _trl_batch
from gradloc.hosts._trl_host import TrlHost
from gradloc.hosts._trl_loggers import TrainerLoggers
from gradloc.hosts._trl_refusals import NEWEST, OLDEST, TAP, problems_with, untapped
from gradloc.hosts._trl_rewards import Rewards, normalizes_each_function
from gradloc.hosts._wrapping import wrap

__all__ = ["attach"]

_BATCH_METRICS = {"truncated_share": "completions/clipped_ratio", "reward": "reward"}


def attach(trainer: Any, **settings: Any) -> None:
    """Turn GradLoc on for a `GRPOTrainer`. Call it on every process, before `trainer.train()`.

    Args:
        settings: the fields of `gradloc.Settings`. Here `spike_detection` is on unless it is given as False, and
            `bisect_dump_dir` is `bisect_dump` in the trainer's `output_dir`.

    Raises:
        TypeError: if `trainer` is not a `GRPOTrainer`.
        ValueError: naming everything at once that is wrong in the settings, or that GradLoc cannot watch.
    """
    if not isinstance(trainer, trl.GRPOTrainer):
        raise TypeError(f"GradLoc attaches to TRL's GRPOTrainer, not to {type(trainer).__name__}.")
    if any(isinstance(each, _Hooks) for each in trainer.callback_handler.callbacks):
        raise ValueError("GradLoc is attached to this trainer already. Give all settings in one call.")
    for name, default in {"spike_detection": True, "bisect_dump_dir": f"{trainer.args.output_dir}/bisect_dump"}.items():
        if settings.get(name) is None:
            settings[name] = default
    try:
        chosen = settings_from(settings)
    except ValueError as error:
        raise ValueError("\n  ".join([str(error), *problems_with(trainer)])) from None
    if is_active(chosen):
        _startup.refuse(problems_with(trainer))
        trainer.add_callback(_Hooks(trainer, chosen))
        rank, version = trainer.accelerator.process_index, trl.__version__
        tested = version if Version(version) <= Version(NEWEST) else f"{OLDEST} to {NEWEST}"
        _startup.announce(rank, chosen, name="trl", version=version, tested=[tested])


class _Hooks(TrainerCallback):
    """Callbacks alone would not do: none of them sees a forward pass, or the gradient before it is clipped."""

    _monitor: Monitor  # built when training begins: only then has the model its DDP or FSDP wrapper

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._resumed: tuple[str, LearningRate] | None = None  # the checkpoint, and the rate from before its loading
        self._inputs: dict[str, Any] | None = None  # the micro-batch whose loss is being computed
        self._taps = 0
        self._loggers, self._rewards = TrainerLoggers(trainer), Rewards(trainer)
        self._of_batch: dict[str, float] = {}
        self._outcome: Outcome | None = None  # set from the last backward pass to the end of the step
        wrap(trainer, "_get_dataloader", partial(_trl_batch.numbered_loader, trainer))
        wrap(trainer, "_generate_and_score_completions", self._generate)
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "compute_loss", self._compute_loss)
        wrap(trainer, TAP, self._tap)
        wrap(trainer.accelerator, "clip_grad_norm_", self._clip)
        wrap(trainer, "_save_checkpoint", self._save)
        wrap(trainer, "_load_optimizer_and_scheduler", self._note_checkpoint)

    @property
    def _skipping(self) -> bool:
        return self._outcome is not None and not self._outcome.apply

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        host = TrlHost(f"trl {trl.__version__}", self._settings, tokenizer)
        host.read(trainer.args)
        (checkpoint, host.rate), self._resumed = self._resumed or (None, self._learning_rate()), None
        backend = TorchBackend(trainer.model_wrapped, finds_bypasses=self._settings.on_spike == "drop")
        self._monitor = Monitor(backend, host)
        self._outcome = None
        if checkpoint is not None:
            self._monitor.load(checkpoint)

    def _generate(self, generate: Callable[..., dict[str, Any]], examples: list[dict[str, Any]]) -> dict[str, Any]:
        if not self._trainer.model.training:
            return generate(examples)
        batch = _trl_batch.generate_with_identities(self._trainer, self._rewards, generate, examples)
        logged = {name: self._logged(key) for name, key in _BATCH_METRICS.items()}
        if normalizes_each_function(self._trainer):
            logged["reward_std"] = self._logged("reward_std")
        self._of_batch = {name: values[-1] for name, values in logged.items() if values}
        return batch

    def _compute_loss(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (self._trainer.model.training and torch.is_grad_enabled()):
            return compute_loss(model, inputs, *args, **kwargs)
        self._inputs, self._taps = inputs, 0
        try:
            loss = compute_loss(model, inputs, *args, **kwargs)
        finally:
            self._inputs = None
        if self._taps != 1:  # what reading the class could not tell shows in the first micro-batch
            _startup.refuse([untapped(type(self._trainer), self._taps)])
        return loss

    def _tap(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inputs is None or not torch.is_grad_enabled():
            return score(*args, **kwargs)
        self._taps += 1
        monitor, scoring = self._monitor, None
        with monitor.guard:
            batch = _trl_batch.describe(self._trainer, self._inputs)
            scoring = _trl_batch.Scoring(score, args, kwargs, batch)
        if scoring is None:
            return score(*args, **kwargs)
        uses = self._trainer.args.steps_per_generation * self._trainer.num_iterations
        outputs = monitor.record(scoring, batch, may_be_fresh=self._trainer._step % uses == 0)
        with monitor.guard:
            _trl_batch.complete(self._trainer, self._inputs, batch, outputs[0].detach())
        return outputs

    def _training_step(self, training_step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        loss = training_step(*args, **kwargs)
        # The last micro-batch of a step runs outside `no_sync`, so the backward passes of probes synchronize too.
        if accelerator.sync_gradients:
            first_micro_step = trainer._step - trainer.current_gradient_accumulation_steps
            self._outcome = self._monitor.finish_step(
                trainer.state.global_step + 1,
                epoch=first_micro_step // trainer.args.steps_per_generation % trainer.num_iterations,
                scaler=accelerator.scaler,
                grad_clip=trainer.args.max_grad_norm or None,
                first_of_batch=first_micro_step % trainer.args.steps_per_generation == 0,
            )
        return loss

    def _clip(self, clip: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self._outcome is not None and self._skipping:
            return torch.tensor(self._outcome.grad_norm)  # for the log. Clipping would also start the loss scaler.
        norm = clip(*args, **kwargs)
        if norm is not None:
            self._monitor.check_norm(norm)
        return norm

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._skipping:  # accelerate's optimizer then does nothing, as it does between micro-batches
            self._trainer.accelerator.sync_gradients = False

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._skipping:
            self._trainer.accelerator.sync_gradients = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        outcome, self._outcome = self._outcome, None
        known = dict(self._of_batch)
        if entropies := self._logged("entropy")[-self._trainer.current_gradient_accumulation_steps :]:
            known["entropy"] = sum(entropies) / len(entropies)
        logs = self._trainer._metrics["train"]
        logs.pop("gradloc/spikes_total", None)  # TRL averages over its logging steps, but this is a running total
        for name, value in self._monitor.finish_batch(known).items():
            logs[name].append(value)
        self._loggers.after_step(self._monitor)
        if outcome is not None and outcome.stop:
            control.should_log = control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # with save_strategy="best", an evaluation would cancel the checkpoint
            Log(args.process_index).say(_startup.stop_message(state.global_step, outcome.record))

    def _logged(self, name: str) -> list[float]:
        """TRL's own values since it last logged. They are the same on every process."""
        return self._trainer._metrics["train"].get(name, [])

    def _save(self, save: Callable[..., None], model: Any, trial: Any) -> None:
        save(model, trial)
        name = f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"
        self._monitor.save(os.path.join(self._trainer._get_output_dir(trial=trial), name))

    def _note_checkpoint(self, load: Callable[..., None], checkpoint: str | None) -> None:
        self._resumed = None if checkpoint is None else (checkpoint, self._learning_rate())
        load(checkpoint)

    def _learning_rate(self) -> LearningRate:
        scheduler = self._trainer.lr_scheduler
        return LearningRate(self._trainer.optimizer, getattr(scheduler, "scheduler", scheduler))  # accelerate wraps it

"""GradLoc on TRL's trainers. docs/hosts.md says how to use it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import trl
from packaging.version import Version
from torch import Tensor
from transformers import Trainer

from gradloc._backends.base import Objective
from gradloc._backends.torch_backend import TorchBackend
from gradloc._batch import MicroBatch
from gradloc._record import STATE_METRIC
from gradloc._settings import Settings, is_active, settings_from
from gradloc._watcher.monitor import Monitor
from gradloc._watcher.outcome import Outcome
from gradloc.hosts import _examples, _startup, _trl_batch, _trl_rloo
from gradloc.hosts._trl_callback import Callback, LogCallback
from gradloc.hosts._trl_host import TrlHost
from gradloc.hosts._trl_limits import NEWEST, OLDEST, TAP, problems_with, refusals, searchable_base, untapped
from gradloc.hosts._trl_other_hosts import GrpoLogHost, OtherLogHost, RlooHost, RlooLogHost
from gradloc.hosts._trl_rewards import Rewards, normalizes_each_function

__all__ = ["attach"]

_BATCH_METRICS = {"truncated_share": "completions/clipped_ratio", "reward": "reward"}


def attach(trainer: Any, **settings: Any) -> None:
    """Turn GradLoc on for one of TRL's trainers. Call it on every process, before `trainer.train()`.

    It searches a `GRPOTrainer` or an `RLOOTrainer`. For another trainer, or a set-up such as DeepSpeed, it watches the
    logged metrics alone, and says so.

    Args:
        settings: the fields of `gradloc.Settings`. Here `spike_detection` is on unless it is given as False, and
            `bisect_dump_dir` is `bisect_dump` in the trainer's `output_dir`.

    Raises:
        TypeError: if `trainer` is not a trainer.
        ValueError: naming everything at once that is wrong in the settings, or that keeps a remedy from working.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"GradLoc attaches to a trainer, such as TRL's GRPOTrainer, not to {type(trainer).__name__}.")
    if any(isinstance(each, Callback) for each in trainer.callback_handler.callbacks):
        raise ValueError("GradLoc is attached to this trainer already. Give all settings in one call.")
    for name, default in {"spike_detection": True, "bisect_dump_dir": f"{trainer.args.output_dir}/bisect_dump"}.items():
        if settings.get(name) is None:
            settings[name] = default
    chosen = settings_from(settings)
    if not is_active(chosen):
        return
    if problems := problems_with(trainer):
        _watch_the_log(trainer, chosen, problems)
        return
    rloo = searchable_base(trainer) is trl.RLOOTrainer
    trainer.add_callback(_RlooHooks(trainer, chosen) if rloo else _Hooks(trainer, chosen))
    rank, version = trainer.accelerator.process_index, trl.__version__
    tested = version if Version(version) <= Version(NEWEST) else f"{OLDEST} to {NEWEST}"
    _startup.announce(rank, chosen, name="trl", version=version, tested=[tested])


def _watch_the_log(trainer: Any, settings: Settings, problems: list[str]) -> LogCallback:
    _startup.refuse(refusals(trainer, settings, problems))
    known = Version(trl.__version__) >= Version(OLDEST)  # in older versions, advice may not do what it says
    hosts: dict[type | None, type[TrlHost]] = {trl.GRPOTrainer: GrpoLogHost, trl.RLOOTrainer: RlooLogHost}
    callback = LogCallback(trainer, settings, hosts.get(searchable_base(trainer) if known else None, OtherLogHost))
    trainer.add_callback(callback)
    _startup.announce_log_only(trainer.args.process_index, settings, host=f"trl {trl.__version__}", problems=problems)
    return callback


class _Hooks(Callback):
    """Callbacks alone would not do: none of them sees a forward pass, or the gradient before it is clipped."""

    _watcher: Monitor

    def __init__(self, trainer: Any, settings: Settings, host: type[TrlHost] = TrlHost) -> None:
        super().__init__(trainer, settings, host)
        self._inputs: dict[str, Any] | None = None  # the micro-batch whose loss is being computed
        self._examples, self._chats = _examples.read_files(settings), False
        self._taps = 0
        self._has_tapped = False
        self._rewards = Rewards(self._as_grpo)
        self._of_batch: dict[str, float] = {}
        self._outcome: Outcome | None = None  # set from the last backward pass to the end of the step
        self._wrap(trainer, "_get_dataloader", partial(_trl_batch.numbered_loader, trainer))
        self._wrap(trainer, "_generate_and_score_completions", self._generate)
        self._wrap(trainer, "training_step", self._training_step)
        self._wrap(trainer, "compute_loss", self._compute_loss)
        self._wrap(trainer, TAP, self._tap)
        self._wrap(trainer.accelerator, "clip_grad_norm_", self._clip)

    @property
    def _as_grpo(self) -> Any:
        return self._trainer

    @property
    def _skipping(self) -> bool:
        return self._outcome is not None and not self._outcome.apply

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        host, checkpoint = self._begun = self._begin()
        backend = TorchBackend(self._trainer.model_wrapped, finds_bypasses=self._settings.on_spike == "drop")
        self._watcher = Monitor(backend, host)
        _examples.add_targets(self._watcher, self._examples, lambda: host.tokenizer, self._render, self._objective)
        self._outcome = None
        if checkpoint is not None:
            self._watcher.load(checkpoint)

    def _render(self, prompt: str | _examples.Chat) -> list[int]:
        """Plain text gets the chat template only if the training prompts do."""
        tokenizer = self._begun[0].tokenizer
        if isinstance(prompt, str) and not self._chats:
            return list(tokenizer.encode(prompt))
        return _examples.chat_tokens(tokenizer, prompt, **getattr(self._trainer, "chat_template_kwargs", None) or {})

    def _objective(self, rows: _examples.Rows) -> Objective:
        trainer = self._trainer
        ids, mask = (each.to(trainer.accelerator.device) for each in (rows.input_ids, rows.attention_mask))
        forward = partial(getattr(trainer, TAP), trainer.model_wrapped, ids, mask, rows.weights.shape[1])
        return Objective(forward, lambda outputs: outputs[0], rows.weights)

    def _generate(self, generate: Callable[..., dict[str, Any]], examples: list[dict[str, Any]]) -> dict[str, Any]:
        if not self._trainer.model.training:
            return generate(examples)
        self._chats = any(isinstance(each.get("prompt"), list) for each in examples[:1])
        batch = _trl_batch.generate_with_identities(self._as_grpo, self._rewards, generate, examples)
        logged = {name: self._logged(key) for name, key in _BATCH_METRICS.items()}
        if normalizes_each_function(self._as_grpo):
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
            self._give_up(untapped(type(self._trainer), self._taps))
        self._has_tapped = True
        return loss

    def _give_up(self, problem: str) -> None:
        """Watch the log instead. After the first micro-batch, other ranks may be waiting in a collective of ours."""
        if self._has_tapped:
            _startup.refuse([problem])
        _watch_the_log(self._trainer, self._settings, [problem]).take_over(*self._begun)
        self._detached = True
        self._trainer.remove_callback(self)

    def _tap(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inputs is None or not torch.is_grad_enabled():
            return score(*args, **kwargs)
        self._taps += 1
        monitor, scoring = self._watcher, None
        with monitor.guard:
            batch = self._describe(self._inputs)
            scoring = _trl_batch.Scoring(score, args, kwargs, batch)
        if scoring is None:
            return score(*args, **kwargs)
        uses = self._trainer.args.steps_per_generation * self._trainer.num_iterations
        outputs = monitor.record(scoring, batch, may_be_fresh=self._trainer._step % uses == 0)
        with monitor.guard:
            self._complete(self._inputs, batch, outputs[0].detach())
        return outputs

    def _describe(self, inputs: dict[str, Any]) -> MicroBatch:
        return _trl_batch.describe(self._trainer, inputs)

    def _complete(self, inputs: dict[str, Any], batch: MicroBatch, log_probs: Tensor) -> None:
        _trl_batch.complete(self._trainer, inputs, batch, log_probs)

    def _training_step(self, training_step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        loss = training_step(*args, **kwargs)
        # The last micro-batch of a step runs outside `no_sync`, so the backward passes of probes synchronize too.
        if accelerator.sync_gradients and not self._detached:
            first_micro_step = trainer._step - trainer.current_gradient_accumulation_steps
            self._outcome = self._watcher.finish_step(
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
            self._watcher.check_norm(norm)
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
        for name in ("gradloc/spikes_total", STATE_METRIC):  # TRL would average these over its logging steps
            logs.pop(name, None)
        stops = outcome is not None and outcome.stop
        waits = self._evaluation_may_follow(control) and not stops
        for name, value in self._watcher.finish_batch(known, concludes=not waits).items():
            logs[name].append(value)
        self._scores = []
        if not waits:
            self._conclude()
        if outcome is not None and stops:
            self._stop(control, _startup.stop_message(state.global_step, outcome))

    def on_log(self, *_: Any, **given: Any) -> None:
        self._note_evaluation(given["logs"])

    def _logged(self, name: str) -> list[float]:
        """TRL's own values since it last logged. They are the same on every process."""
        return self._trainer._metrics["train"].get(name, [])


class _RlooHooks(_Hooks):
    """An `RLOOTrainer` has the same methods. It differs in what a batch holds."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings, RlooHost)
        self._scored: list[Tensor] | None = None  # while a batch is generated, the log-probs of each pass over it

    @property
    def _as_grpo(self) -> Any:
        return _trl_rloo.AsGrpo(self._trainer)

    def _generate(self, generate: Callable[..., dict[str, Any]], examples: list[dict[str, Any]]) -> dict[str, Any]:
        self._scored = []
        try:
            batch = super()._generate(generate, examples)
        finally:
            scored, self._scored = self._scored, None
        if self._trainer.model.training:
            _trl_rloo.keep_log_probs(self._trainer, batch, scored)
        return batch

    def _tap(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = super()._tap(score, *args, **kwargs)
        if self._scored is not None:
            self._scored.append(outputs[0].detach())
        return outputs

    def _describe(self, inputs: dict[str, Any]) -> MicroBatch:
        return _trl_rloo.describe(self._trainer, inputs)

    def _complete(self, inputs: dict[str, Any], batch: MicroBatch, log_probs: Tensor) -> None:
        """It takes no evidence from the training pass."""

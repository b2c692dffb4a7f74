"""The hooks that the patch for verl 0.7.0 calls. Patched trees depend on these names and arguments."""

import inspect
import json
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from shlex import quote
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss
from verl.utils.device import get_device_id
from verl.utils.ulysses import get_ulysses_sequence_parallel_group
from verl.workers.config import actor as patched

from gradloc._backends.base import Objective
from gradloc._backends.devices import is_accelerator, on_device
from gradloc._backends.torch_backend import TorchBackend
from gradloc._batch import MicroBatch
from gradloc._diagnose.rate import LearningRate
from gradloc._watcher.monitor import Monitor
from gradloc._watcher.outcome import Outcome
from gradloc.hosts import _examples, _startup, _verl_examples
from gradloc.hosts._loggers import News
from gradloc.hosts._verl_host import VerlHost, keep_all_checkpoints
from gradloc.hosts._verl_loggers import as_value, driver_loggers
from gradloc.hosts._verl_rewards import FIELDS_KEY, VALIDATION_KEY, RewardFields, rewards_in, validation
from gradloc.hosts._verl_settings import (
    CONFIG_KEY,
    ROW_KEY,
    STEP_KEY,
    STRATEGIES,
    STRATEGY_CHOICE,
    misplaced_sections,
    read_settings,
    sample_in,
)
from gradloc.hosts._verl_steps import StepNumbers

__all__ = ["ActorHooks", "MegatronActorHooks", "TrainerHooks"]

_HOST = "verl 0.7.0"
_HOOKS = 2  # raise it, here and in the patch, when the patch calls these hooks differently
_STOP_KEY = "gradloc/stop_message"
# These losses ignore `loss_agg_mode`.
_SEQUENCE_LOSSES = ("gspo", "sapo", "geo_mean")

_source_of = cache(inspect.getsource)

Forward = Callable[..., tuple[Tensor | None, Tensor]]


class TrainerHooks:
    """On the driver."""

    def __init__(self, config: Any) -> None:
        _check_patch()
        actor = config.actor_rollout_ref.actor
        _examples.read_files(read_settings(actor))
        problems = misplaced_sections(config)
        if config.trainer.get("use_legacy_worker_impl") == "disable":
            problems.append("the engine workers have no hooks: set trainer.use_legacy_worker_impl=auto")
        if actor.strategy not in STRATEGIES:
            problems.append(f"{actor.strategy} has no hooks: set actor_rollout_ref.actor.strategy={STRATEGY_CHOICE}")
        if problems:
            raise ValueError("GradLoc is switched on, but " + "; and ".join(problems) + ".")
        self.stop_message: str | None = None
        self._config, self._values = config, json.dumps(VerlHost.values_in(config))
        self._loggers, self._validation = driver_loggers(), validation()

    def before_update(self, batch: Any, global_step: int) -> None:
        batch.meta_info.update({STEP_KEY: global_step, CONFIG_KEY: self._values, **self._validation.take()})

    def after_update(self, output: Any) -> None:
        if "gradloc/spikes" not in output.meta_info["metrics"]:
            raise RuntimeError(
                "GradLoc is switched on, but this worker's actor has no hooks. Build it on DataParallelPPOActor "
                "or MegatronPPOActor from the patched verl, or set actor_rollout_ref.actor.spike_detection=False."
            )
        self._loggers.take(output.meta_info["metrics"])
        message = output.meta_info["metrics"].pop(_STOP_KEY, None)
        self.stop_message = message[0] if isinstance(message, list) else message
        if self.stop_message:
            keep_all_checkpoints(self._config)


class _Hooks(ABC):
    """What the hooks on both of verl's actors share."""

    def __init__(self, config: Any, host: VerlHost, monitor: Monitor, rank: int) -> None:
        _check_patch()
        self._config, self._host, self._monitor = config, host, monitor
        self._steps = StepNumbers(monitor, rank)
        self._stop_message: str | None = None
        self._news, self._reward_fields = News(), RewardFields()
        self._data: Any = None
        self._global_step = 0
        self._examples = _examples.read_files(host.settings)
        render = partial(_verl_examples.render, host)
        _examples.add_targets(monitor, self._examples, lambda: host.tokenizer, render, self._objective)

    @abstractmethod
    def _objective(self, rows: _examples.Rows) -> Objective: ...

    @property
    def stopped(self) -> bool:
        return self._stop_message is not None

    def set_tokenizer(self, tokenizer: Any) -> None:
        self._host.tokenizer = tokenizer

    def save(self, folder: str | os.PathLike[str]) -> None:
        self._steps.note_checkpoint(folder)
        self._monitor.save(folder)

    def load(self, folder: str | os.PathLike[str], scheduler: Any = None) -> None:
        """`scheduler` is the FSDP worker's, which its actor does not know."""
        self._host.rate.scheduler = scheduler
        self._monitor.load(folder)
        self._steps.note_checkpoint(folder)

    def begin_update(self, data: Any) -> None:
        if self._stop_message is not None:
            # Only a recipe with its own loop gets here: verl's trainer has saved a checkpoint and ended.
            raise RuntimeError(self._stop_message)
        self._data = data
        self._host.read_driver(data.meta_info.get(CONFIG_KEY), data.meta_info.get("temperature"))
        self._global_step = self._steps.next(data.meta_info.get(STEP_KEY, data.meta_info.get("global_steps")))

    def end_update(self) -> dict[str, Any]:
        data, self._data = self._data, None
        known = {} if (score := data.meta_info.get(VALIDATION_KEY)) is None else {"validation": score}
        metrics: dict[str, Any] = {"gradloc/spikes": 0.0, **self._monitor.finish_batch(known)}
        if STEP_KEY in data.meta_info:  # only `TrainerHooks` takes text out of the metrics
            metrics |= as_value(self._news.after_step(self._monitor.said, self._monitor.conclusion))
            if self.stopped:
                metrics[_STOP_KEY] = self._stop_message
        return metrics

    def _note(self, outcome: Outcome) -> None:
        if outcome.stop:
            self._stop_message = f"GradLoc {_startup.stop_message(self._global_step, outcome)}"

    def _describe(self, inputs: Any, rows: list[int], weights: Tensor, *, with_routes: bool = True) -> MicroBatch:
        columns = self._data.non_tensor_batch
        rewards, device = rewards_in(self._data.batch), inputs["response_mask"].device
        routes = self._data.batch.get("routed_experts", None) if with_routes else None
        fields = self._reward_fields.in_columns(columns, self._data.meta_info.get(FIELDS_KEY))
        return MicroBatch(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            weights=weights,
            advantages=inputs["advantages"],
            old_log_probs=inputs["old_log_probs"],
            rollout_log_probs=inputs.get("rollout_log_probs", None),
            importance_weights=inputs.get("rollout_is_weights", None),
            ref_log_probs=inputs.get("ref_log_prob", None),
            rows=rows,
            samples=[sample_in(columns, row) for row in rows],
            groups=[str(columns["uid"][row]) for row in rows] if "uid" in columns else None,
            rewards=None if rewards is None else on_device(rewards[rows].sum(dim=-1), device),
            reward_parts=self._reward_fields.parts({name: each[rows] for name, each in fields.items()}, len(rows)),
            rollout_routes=None if routes is None else routes[rows],
        )

    def _weights(self, mask: Tensor) -> Tensor:
        """Differentiate verl's own aggregation, so that there is no second copy of it."""
        config = self._config
        by_sequence = config.policy_loss.get("loss_mode", "vanilla") in _SEQUENCE_LOSSES
        ones = torch.ones(mask.shape, device=mask.device, requires_grad=True)
        mode = "seq-mean-token-mean" if by_sequence else config.loss_agg_mode
        with torch.autograd.set_multithreading_enabled(False):  # waking the device's thread takes longer than this
            (weights,) = torch.autograd.grad(agg_loss(ones, mask, mode, **config.global_batch_info), ones)
        return torch.where(mask.bool(), weights, 0)


class ActorHooks(_Hooks):
    """On each rank's `DataParallelPPOActor`."""

    def __init__(self, actor: Any) -> None:
        _check_hooks_are_reached(type(actor), "DataParallelPPOActor", "update_policy")
        host = VerlHost(_HOST, read_settings(actor.config))
        self._actor = actor
        self._backend = TorchBackend(actor.actor_module, finds_bypasses=host.settings.on_spike == "drop")
        host.read_actor(actor.config, LearningRate(actor.actor_optimizer))
        super().__init__(actor.config, host, Monitor(self._backend, host), self._backend.topology.rank)
        self._rows: deque[Sequence[int]] = deque()
        self._epoch = 0

    def begin_update(self, data: Any) -> None:
        super().begin_update(data)
        if self._actor.use_ulysses_sp:  # the group is set only for the length of an update
            self._backend.share_rows_in(get_ulysses_sequence_parallel_group())

    def begin_step(self, epoch: int, mini_batch: int, micro_batch_rows: Sequence[Sequence[int]] | None) -> None:
        """`micro_batch_rows` are the rows within the mini-batch that dynamic batching chose, or None."""
        self._epoch, size = epoch, self._config.ppo_mini_batch_size
        with self._monitor.guard:
            rows = range(mini_batch * size, min((mini_batch + 1) * size, len(self._data)))
            if micro_batch_rows is None:
                step = self._config.ppo_micro_batch_size_per_gpu
                self._rows = deque(rows[start : start + step] for start in range(0, len(rows), step))
            else:
                self._rows = deque([rows[index] for index in chosen] for chosen in micro_batch_rows)

    def tap(self, forward: Forward, loss_scale_factor: float) -> Forward:
        def tapped(inputs: dict[str, Any], **options: Any) -> tuple[Tensor | None, Tensor]:
            monitor, batch = self._monitor, None
            with monitor.guard:
                mask = inputs["response_mask"]
                batch = self._describe(inputs, list(self._rows.popleft()), torch.zeros(mask.shape, device=mask.device))
            if batch is None:
                return forward(inputs, **options)
            log_probs, entropy = monitor.record(partial(_log_probs_first, forward, inputs, options), batch)
            with monitor.guard:
                # Only now, since the device was idle before the forward pass and is busy with it here.
                torch.mul(self._weights(mask), loss_scale_factor, out=batch.weights)
            return entropy, log_probs

        return tapped

    def step(self, optimizer_step: Callable[[], Tensor]) -> Tensor:
        outcome = self._monitor.finish_step(
            self._global_step, epoch=self._epoch, scaler=self._actor.scaler, grad_clip=self._config.grad_clip
        )
        self._note(outcome)
        norm = optimizer_step() if outcome.apply else torch.tensor(outcome.grad_norm)
        self._monitor.check_norm(norm)
        return norm

    def _objective(self, rows: _examples.Rows) -> Objective:
        inputs = dict(_verl_examples.padded(rows).to(self._backend.device))
        forward = partial(self._actor._forward_micro_batch, inputs, temperature=self._data.meta_info["temperature"])
        return Objective(forward, lambda outputs: outputs[1], rows.weights)


class MegatronActorHooks(_Hooks):
    """On each rank's `MegatronPPOActor`."""

    def __init__(self, actor: Any) -> None:
        from gradloc.hosts._megatron import MegatronWatch, check_examples

        for method in ("make_minibatch_iterator", "forward_backward_batch", "update_policy"):
            _check_hooks_are_reached(type(actor), "MegatronPPOActor", method)
        host = VerlHost(_HOST, read_settings(actor.config))
        host.read_actor(actor.config, LearningRate(actor.actor_optimizer))
        self._watch = MegatronWatch(actor.actor_module, actor.actor_optimizer, host)
        super().__init__(actor.config, host, self._watch.monitor, self._watch.rank)
        check_examples(self._examples, actor.config.router_replay.mode)
        self._rows_seen = 0

    def number_rows(self, data: Any) -> str:
        """Begin an update. The rows may be shuffled, so each gets its number, in the column whose name is returned."""
        self.begin_update(data)
        data.batch[ROW_KEY], self._rows_seen = torch.arange(len(data), device=data.batch.device), 0
        return ROW_KEY

    def tap(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        return self._watch.tap(schedule, self._describe_and_cut)

    def step(self, optimizer_step: Callable[[], tuple[bool, Any, Any]]) -> tuple[bool, Any, Any]:
        """Returns what the optimizer does: whether all went well, the norm, and the gradient's number of zeros."""
        outcome = self._watch.finish_step(self._global_step, epoch=(self._rows_seen - 1) // len(self._data))
        self._note(outcome)
        result = optimizer_step() if outcome.apply else (True, outcome.grad_norm, None)
        self._watch.check_norm(result[1])
        return result

    def end_update(self) -> dict[str, Any]:
        del self._data.batch[ROW_KEY]
        return super().end_update()

    def _objective(self, rows: _examples.Rows) -> Objective:
        width, forward = rows.weights.shape[1], self._watch.forward_of(_verl_examples.padded(rows))
        return Objective(forward, lambda output: output[:, -width - 1 : -1], rows.weights)

    def _describe_and_cut(self, micro_batch: Any, count: int) -> tuple[MicroBatch, Callable[[Tensor], Tensor]]:
        self._rows_seen += len(micro_batch)  # first, since all ranks must agree on the epoch even if the rest fails
        rows, width = micro_batch[ROW_KEY].tolist(), micro_batch["responses"].shape[1]
        device = torch.empty(0, device=get_device_id()).device
        inputs = micro_batch.exclude("routed_experts", "multi_modal_inputs").to(
            device, non_blocking=is_accelerator(device)
        )
        # The schedule divides by the count. Under the replay R2, the routes are the trainer's own, not the rollout's.
        weights = self._weights(inputs["response_mask"]) / count
        batch = self._describe(inputs, rows, weights, with_routes=self._config.router_replay.mode != "R2")
        return batch, lambda output: output[:, -width - 1 : -1]


def _log_probs_first(forward: Forward, inputs: dict[str, Any], options: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    entropy, log_probs = forward(inputs, **options)
    return log_probs, entropy


def _check_patch() -> None:
    if getattr(patched, "GRADLOC_HOOKS", None) != _HOOKS:
        root = Path(patched.__file__).parents[3]
        _startup.refuse([f"another release of GradLoc patched this verl. Run: gradloc apply --repo {quote(str(root))}"])


def _check_hooks_are_reached(actor_class: type, base: str, method: str) -> None:
    """Refuse a subclass whose `method` neither has the hooks nor calls the one that has."""
    for each in actor_class.__mro__:
        if method not in vars(each):
            continue
        try:
            source = _source_of(each)
        except (OSError, TypeError):
            continue
        if "self.gradloc" in source:
            return
        if f".{method}(" not in source:
            raise ValueError(
                f"GradLoc is switched on, but {each.__name__}.{method} has no hooks. Give it those of "
                f"{base}.{method}, or set actor_rollout_ref.actor.spike_detection=False."
            )

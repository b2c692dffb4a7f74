"""The plugin's part on verl's driver: the step number, the default folder, the metrics' names, and `stop`.

A global step is the number under which a trainer logs its metrics and saves its checkpoints. Two of the asynchronous
trainers make several updates under one such number. The workers then keep the step open until its last update, so that
it has one line in the health log and one value for each metric, whatever an aggregator makes of the metric's name.
"""

import inspect
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from omegaconf import open_dict

from gradloc._log import Log
from gradloc.hosts import _startup
from gradloc.hosts._verl_host import PluginHost, keep_all_checkpoints
from gradloc.hosts._verl_loggers import driver_loggers
from gradloc.hosts._verl_rewards import validation
from gradloc.hosts._verl_settings import CONFIG_KEY, MORE_KEY, STEP_KEY, misplaced_sections
from gradloc.hosts._wrapping import wrap

_PREFIX = "actor/"  # verl puts it before all that a worker reports. GradLoc's metrics keep their names on every host.


class Stopped(RuntimeError):
    """Ends `fit` cleanly. A recipe that runs its own loop sees it as an error, after the checkpoint is saved."""


def attach(trainer: Any) -> None:
    """Call it before the trainer builds its workers. A second call does nothing."""
    if not hasattr(trainer, "_gradloc_hooks"):
        kind = _FullyAsyncHooks if hasattr(trainer, "current_param_version") else _TrainerHooks
        trainer._gradloc_hooks = kind(trainer)


class _TrainerHooks:
    """Wraps one trainer's update and its loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, config = trainer, trainer.config
        if (config.get("distillation") or {}).get("enabled"):
            _startup.refuse(["distillation's loss reads outputs that are not tapped: set distillation.enabled=False"])
        _startup.refuse(misplaced_sections(config))
        actor = config.actor_rollout_ref.actor
        if actor.get("bisect_dump_dir") is None:
            with open_dict(actor):
                actor.bisect_dump_dir = os.path.join(config.trainer.default_local_dir, "bisect_dump")
        self._loggers, self._validation = driver_loggers(), validation()
        wrap(trainer, "_update_actor", self._update)
        wrap(trainer, "fit", self._fit_async if inspect.iscoroutinefunction(trainer.fit) else self._fit)

    def _position(self) -> tuple[int, bool]:
        """The global step of the coming update, and whether more updates follow under it."""
        trainer = self._trainer
        updates = getattr(trainer, "parameter_sync_step", 1)
        return trainer.global_steps, getattr(trainer, "local_trigger_step", 0) + 1 < updates

    def _update(self, update: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        step, more = self._position()
        legacy = hasattr(batch, "meta_info")  # `trainer.use_v1=False`, and the experimental trainers
        sent = {STEP_KEY: step, MORE_KEY: more, CONFIG_KEY: json.dumps(PluginHost.values_in(self._trainer.config))}
        (batch.meta_info if legacy else batch.extra_info).update(sent | self._validation.take())
        output = update(batch, *args, **kwargs)
        metrics = output.meta_info["metrics"] if legacy else kwargs["metrics"] if "metrics" in kwargs else args[0]
        ours = [name for name in metrics if name.startswith(f"{_PREFIX}gradloc/")]
        metrics.update({name.removeprefix(_PREFIX): metrics.pop(name) for name in ours})
        self._loggers.take(metrics)
        if "gradloc/stopped" not in metrics:
            _startup.refuse(["it is switched on, but the actor's workers have not attached: use verl's TrainingWorker"])
        if metrics["gradloc/stopped"]:
            self._loggers.log_now(getattr(self._trainer, "logger", None), metrics, step)
            keep_all_checkpoints(self._trainer.config)
            self._stop(step)
        self._pass_on(metrics)
        return output

    def _pass_on(self, metrics: dict[str, Any]) -> None:
        """The trainer logs what is left in an update's metrics under that update's step."""

    def _stop(self, step: int) -> NoReturn:
        self._trainer._save_checkpoint()
        raise Stopped(_stop_message(step))

    def _fit(self, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return fit(*args, **kwargs)
        except Stopped as stop:
            self._trainer._shutdown_dump_executor()
            Log(rank=0).say(str(stop))
            return None

    async def _fit_async(self, fit: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> None:
        """The one-step-off trainer's loop."""
        try:
            await fit(*args, **kwargs)
        except Stopped as stop:
            Log(rank=0).say(str(stop))
        # verl closes the loggers when the trainer is freed. These hooks keep it alive until its process is killed.
        if (tracking := getattr(self._trainer, "logger", None)) is not None:
            tracking.finish()


class _FullyAsyncHooks(_TrainerHooks):
    """This trainer logs and saves under the version of its weights, and its `global_steps` counts updates.

    It is a Ray actor, and Ray calls the `fit` of its class, not the wrapped one of the instance.
    """

    def _position(self) -> tuple[int, bool]:
        trainer = self._trainer
        return trainer.current_param_version + 1, trainer.local_trigger_step < trainer.trigger_parameter_sync_step

    def _pass_on(self, metrics: dict[str, Any]) -> None:
        """The trainer would log the metrics of a version's last update with the next version's."""
        self._loggers.hold({name: metrics.pop(name) for name in list(metrics) if name.startswith("gradloc/")})

    def _stop(self, step: int) -> NoReturn:
        """End the version early, and then the run, as the trainer does when its samples run out."""
        from verl.experimental.fully_async_policy.fully_async_trainer import TrainingStopException

        trainer = self._trainer
        trainer.current_param_version, trainer.local_trigger_step = step, 1
        trainer._save_checkpoint()
        trainer.last_ckpt_version = step
        trainer.rollouter.__ray_call__.remote(_end_rollouts)
        Log(rank=0).say(_stop_message(step))
        raise TrainingStopException(_stop_message(step))


def _end_rollouts(rollouter: Any) -> None:
    """verl's launcher waits for the rollouter, which would wait for ever for the trainer to use its samples."""
    if rollouter.processor_task is not None:
        rollouter.processor_task.cancel()


def _stop_message(step: int) -> str:
    return f"ended the run, as its settings ask. The checkpoint of step {step} is saved."

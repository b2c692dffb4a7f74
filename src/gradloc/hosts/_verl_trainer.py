"""The plugin's part on verl's driver: the step number, the default folder, the metrics' names, and `stop`."""

import json
import os
from collections.abc import Callable
from typing import Any

from omegaconf import open_dict

from gradloc._log import Log
from gradloc.hosts import _startup
from gradloc.hosts._verl_host import PluginHost
from gradloc.hosts._verl_loggers import driver_loggers
from gradloc.hosts._verl_settings import CONFIG_KEY, STEP_KEY, misplaced_sections
from gradloc.hosts._wrapping import wrap

_PREFIX = "actor/"  # verl puts it before all that a worker reports. GradLoc's metrics keep their names on every host.


class Stopped(RuntimeError):
    """Ends `fit` cleanly. A recipe that runs its own loop sees it as an error, after the checkpoint is saved."""


class TrainerHooks:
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
        self._loggers = driver_loggers()
        wrap(trainer, "_update_actor", self._update)
        wrap(trainer, "fit", self._fit)

    def _update(self, update: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        legacy = hasattr(batch, "meta_info")  # `trainer.use_v1=False`
        sent = {STEP_KEY: trainer.global_steps, CONFIG_KEY: json.dumps(PluginHost.values_in(trainer.config))}
        (batch.meta_info if legacy else batch.extra_info).update(sent)
        output = update(batch, *args, **kwargs)
        metrics = output.meta_info["metrics"] if legacy else kwargs["metrics"] if "metrics" in kwargs else args[0]
        ours = [name for name in metrics if name.startswith(f"{_PREFIX}gradloc/")]
        metrics.update({name.removeprefix(_PREFIX): metrics.pop(name) for name in ours})
        self._loggers.take(metrics)
        if "gradloc/stopped" not in metrics:
            _startup.refuse(["it is switched on, but the actor's workers have not attached: use verl's TrainingWorker"])
        if metrics["gradloc/stopped"]:
            self._loggers.write_now(trainer.global_steps)
            trainer._save_checkpoint()
            if not legacy:  # the legacy trainer's logger is out of reach
                trainer.logger.log(data=metrics, step=trainer.global_steps)
            raise Stopped(f"on_spike=stop ended the run. The checkpoint of step {trainer.global_steps} is saved.")
        return output

    def _fit(self, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return fit(*args, **kwargs)
        except Stopped as stop:
            self._trainer._shutdown_dump_executor()
            Log(rank=0).say(str(stop))
            return None

"""verl's words for GradLoc's advice, and the values in force."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc._diagnose.measures import Obstacle
from gradloc._diagnose.rate import LearningRate
from gradloc._diagnose.rotation import Rotation
from gradloc.hosts import _verl_measures as measures
from gradloc.hosts._verl_measures import ACTOR
from gradloc.hosts._verl_presets import PRESETS
from gradloc.hosts._verl_settings import KEYS

_ABSENT = object()
_V1, _MODE, _MOST_VERSIONS = "trainer.use_v1", "trainer.v1.trainer_mode", "trainer.v1.sampler.max_off_policy_threshold"
_STALENESS = "async_training.staleness_threshold"  # only the fully asynchronous trainer has it
_OWN_NODES = "rollout.nnodes"  # and only that and the one-step-off trainer have this
_LAG_KEYS = (_V1, _MODE, _MOST_VERSIONS, _STALENESS, _OWN_NODES)
_KEPT, _ONE_KEPT, _EVERY = "trainer.max_actor_ckpt_to_keep", "trainer.remove_previous_ckpt_in_save", "trainer.save_freq"
THINKING = "data.apply_chat_template_kwargs.enable_thinking"
_USUAL_VERSIONS = 8  # verl's default, for a run that sets no bound


class VerlHost(Host):
    """Patched verl 0.7.0."""

    KIND = "patched-verl"
    SYNTAX = "hydra"
    NUMBERS = {
        "learning_rate": f"{ACTOR}.optim.lr",
        "kl_coefficient": f"{ACTOR}.kl_loss_coef",
        "temperature": measures.TEMPERATURE,
        "group_size": measures.GROUP_SIZE,
        "entropy_coefficient": f"{ACTOR}.entropy_coeff",
        "last_step": f"{ACTOR}.optim.total_training_steps",
    }
    MEASURES = measures.PATCHED
    NEW_RATE_AFTER_RESUME = ""
    HOW_TO_LOG = {
        "validation": "set trainer.test_freq, and give explain the folder that also holds verl's own log",
        "kl": f"verl logs it under {ACTOR}.use_kl_loss=True",
        "gap": "set actor_rollout_ref.rollout.calculate_log_probs=True",
    }
    HOW_TO_WATCH = f"set ++{ACTOR}.grad_norm_threshold=auto"

    @classmethod
    def values_in(cls, config: Any, prefix: str = "") -> dict[str, Any]:
        """The values that advice cares about, from the whole config or from its part under `prefix`."""
        found = {}
        for key in (*cls.NUMBERS.values(), *measures.READ, *_LAG_KEYS, _KEPT, _ONE_KEPT, _EVERY, THINKING):
            value = config if key.startswith(prefix) else _ABSENT
            for name in key.removeprefix(prefix).split("."):
                value = value.get(name, _ABSENT) if isinstance(value, Mapping) else _ABSENT
            if value is None or isinstance(value, str | int | float):
                found[key] = value
        return found

    def read_actor(self, actor_config: Any, rate: LearningRate) -> None:
        """What a worker knows by itself."""
        self.config |= self.values_in(actor_config, f"{ACTOR}.")
        self.rate = rate
        if rate.peak is not None:
            self.config[self.NUMBERS["learning_rate"]] = rate.peak

    def read_driver(self, values: str | None, temperature: Any) -> None:
        """What comes with a batch: `values_in` of the whole config as JSON, and the temperature."""
        sent = json.loads(values or "{}")
        if measures.LOSS in self.config:  # in bypass mode the driver changes its own copy, which no worker reads
            sent.pop(measures.LOSS, None)
        self.config |= sent
        if isinstance(temperature, int | float):
            self.config[self.NUMBERS["temperature"]] = temperature

    def overrides(self, change: str, value: Any = None) -> list[str] | Obstacle | None:
        overrides = super().overrides(change, value)
        if (
            change == "learning_rate"
            and isinstance(overrides, list)
            and self.watched
            and not self.settings.use_configured_lr
        ):
            overrides.append(self.spell(self.own_key("use_configured_lr"), True))
        return overrides

    def _own_lag(self) -> int:
        config = self.config
        if _OWN_NODES in config:
            return 1 + math.ceil(config.get(_STALENESS) or 0)
        if config.get(_V1) and config.get(_MODE, "sync") != "sync":
            return int(config.get(_MOST_VERSIONS) or _USUAL_VERSIONS)
        return 0

    def rotation(self) -> Rotation | None:
        key = _ONE_KEPT if self.config.get(_ONE_KEPT) else _KEPT
        kept, every = self.config.get(key), self.config.get(_EVERY)
        if not (isinstance(kept, int) and isinstance(every, int) and min(kept, every) > 0):
            return None
        return Rotation(f"{key}={kept}", kept, every, spares_earlier=True)

    def checkpoint_around(self, folder: str) -> str:
        return os.path.dirname(folder) if os.path.basename(folder) == "actor" else folder

    def own_key(self, name: str) -> str:
        return f"{ACTOR}.{name}" if name in KEYS else f"{ACTOR}.gradloc.{name}"

    def spell(self, key: str, value: Any) -> str:
        return f"{'++' * (key in measures.UNDECLARED)}{key}={value}"

    def how_to_paste(self, overrides: Sequence[str], *, own: bool) -> str:
        if measures.ESTIMATOR in self.config or not any(each.startswith(measures.CORRECTION) for each in overrides):
            return ""
        return "GradLoc cannot see this loop's config, and assumes that it has no rollout correction or bypass mode."

    def preset_like(self, overrides: Sequence[str]) -> str | None:
        in_force = {self.spell(key, value) for key, value in self.config.items()}
        alike = (name for name, preset in PRESETS.items() if set(overrides) == set(preset) - in_force)
        return next(alike, None) if overrides else None


class PluginHost(VerlHost):
    """Today's verl, which has no launcher of ours."""

    KIND = "verl"
    MEASURES = measures.PLUGIN

    def preset_like(self, overrides: Sequence[str]) -> str | None:
        return None

    def own_key(self, name: str) -> str:
        return f"++{super().own_key(name)}"  # Hydra needs that for a key that verl's own files do not declare


def keep_all_checkpoints(config: Any) -> None:
    """On the driver, before the save that ends a run: that must not push the last good checkpoint out."""
    for key in (_KEPT, _ONE_KEPT, "trainer.max_critic_ckpt_to_keep"):
        if config.trainer.get(name := key.removeprefix("trainer.")):
            config.trainer[name] = None

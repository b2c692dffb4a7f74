"""verl's words for GradLoc's advice, and the values in force."""

import json
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc._diagnose.rate import LearningRate
from gradloc.hosts._verl_settings import KEYS

_ACTOR, _ROLLOUT, _CORRECTION = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "algorithm.rollout_correction"
# Without the sampler's own log-probs verl skips every rollout correction, and says nothing.
_LOG_PROBS = {f"{_ROLLOUT}.calculate_log_probs": True}
_ROUTES, _STRATEGY = f"{_ROLLOUT}.enable_rollout_routing_replay", f"{_ACTOR}.strategy"
_MEGATRON_TYPES = (f"{_ACTOR}.megatron.dtype", f"{_ROLLOUT}.dtype")
_ABSENT = object()


class VerlHost(Host):
    """Patched verl 0.7.0."""

    SYNTAX = "hydra"
    NUMBERS = {
        "learning_rate": f"{_ACTOR}.optim.lr",
        "epochs": f"{_ACTOR}.ppo_epochs",
        "entropy_coefficient": f"{_ACTOR}.entropy_coeff",
        "kl_coefficient": f"{_ACTOR}.kl_loss_coef",
        "temperature": f"{_ROLLOUT}.temperature",
        "group_size": f"{_ACTOR}.rollout_n",
    }
    SWITCHES = {
        "rollout_log_probs": _LOG_PROBS,
        "rollout_routes": {_ROUTES: True},
        "truncate_token_weights": _LOG_PROBS
        | {f"{_CORRECTION}.rollout_is": "token", f"{_CORRECTION}.rollout_is_threshold": 5.0},
        "mask_drifting_rows": _LOG_PROBS
        | {
            f"{_CORRECTION}.rollout_rs": "geometric",
            f"{_CORRECTION}.rollout_rs_threshold": 1.005,
            f"{_CORRECTION}.rollout_rs_threshold_lower": 0.995,
        },
        "close_clip": {
            f"{_ACTOR}.clip_ratio_low": 0.2,
            f"{_ACTOR}.clip_ratio_high": 0.2,
            f"{_ACTOR}.clip_ratio_c": 3.0,
        },
        "normalize_advantages": {"algorithm.adv_estimator": "grpo", "algorithm.norm_adv_by_std_in_grpo": True},
        "clamp_kl": {f"{_ACTOR}.kl_loss_type": "low_var_kl"},
        "no_entropy_bonus": {f"{_ACTOR}.entropy_coeff": 0},
        "equal_token_weights": {f"{_ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"},
        "sample_untruncated": {f"{_ROLLOUT}.top_p": 1.0, f"{_ROLLOUT}.top_k": -1},
        "bfloat16": {f"{_ACTOR}.fsdp_config.dtype": "bfloat16", f"{_ROLLOUT}.dtype": "bfloat16"},
    }
    PRESETS = {"truncate_token_weights": "tis", "mask_drifting_rows": "seqclip", "layer_clip": "layerclip"}
    NO_ROUTING_REPLAY = "verl has that on Megatron, and not on FSDP."
    NEW_RATE_AFTER_RESUME = ""
    REPLAY_MODE = f"{_ACTOR}.router_replay.mode"

    @classmethod
    def values_in(cls, config: Any, prefix: str = "") -> dict[str, Any]:
        """The values that advice cares about, from the whole config or from its part under `prefix`."""
        found = {}
        switches = (key for switch in cls.SWITCHES.values() for key in switch)
        for key in (*cls.NUMBERS.values(), *switches, *_MEGATRON_TYPES, _STRATEGY, cls.REPLAY_MODE):
            value = config if key.startswith(prefix) else _ABSENT
            for name in key.removeprefix(prefix).split("."):
                value = getattr(value, name, _ABSENT)
            if value is None or isinstance(value, str | int | float):
                found[key] = value
        return found

    @property
    def skips_nonfinite_steps(self) -> bool:
        return self.config.get(_STRATEGY) != "megatron"

    def read_actor(self, actor_config: Any, rate: LearningRate) -> None:
        """What a worker knows by itself."""
        self.config |= self.values_in(actor_config, f"{_ACTOR}.")
        self.rate = rate
        if rate.peak is not None:
            self.config[self.NUMBERS["learning_rate"]] = rate.peak

    def read_driver(self, values: str | None, temperature: Any) -> None:
        """What comes with a batch: `values_in` of the whole config as JSON, and the temperature."""
        self.config |= json.loads(values or "{}")
        if isinstance(temperature, int | float):
            self.config[self.NUMBERS["temperature"]] = temperature

    def overrides(self, change: str, value: Any = None) -> list[str] | None:
        """Only Megatron replays routes; FSDP accepts the key and ignores it. R2 excludes the rollout's routes."""
        if change == "learning_rate":
            rate = super().overrides(change, value)
            return rate and rate + (super().overrides("use_configured_lr", True) or [])
        megatron = self.config.get(_STRATEGY) == "megatron"
        if megatron and change == "bfloat16":
            return [self.spell(key, change) for key in _MEGATRON_TYPES if self.config.get(key) != change] or None
        mode = self.config.get(self.REPLAY_MODE) if megatron else None
        if change != "replay_routes" and (change, mode) != ("rollout_routes", "R2"):
            return super().overrides(change, value)
        if mode is None:
            return []
        replay = [self.spell(self.REPLAY_MODE, "R3")] * (mode != "R3")
        return replay + (super().overrides("rollout_routes") or []) or None

    def own_key(self, name: str) -> str:
        return f"{_ACTOR}.{name}" if name in KEYS else f"{_ACTOR}.gradloc.{name}"

    def spell(self, key: str, value: Any) -> str:
        return f"{key}={value}"

    def where_to_paste(self, *, own: bool) -> str:
        return ""


class PluginHost(VerlHost):
    """Today's verl, which has no launcher of ours, and other names for rejection."""

    SWITCHES = VerlHost.SWITCHES | {
        "mask_drifting_rows": _LOG_PROBS
        | {f"{_CORRECTION}.rollout_rs": "seq_mean_k1", f"{_CORRECTION}.rollout_rs_threshold": 1.005}
    }
    PRESETS = {}
    REPLAY_MODE = f"{_ACTOR}.megatron.router_replay.mode"

    def own_key(self, name: str) -> str:
        return f"++{super().own_key(name)}"  # Hydra needs that for a key that verl's own files do not declare

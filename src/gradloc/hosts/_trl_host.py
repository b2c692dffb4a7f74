"""TRL's words for GradLoc's advice: arguments of `GRPOConfig`."""

import math
from collections.abc import Sequence
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc._diagnose.rotation import Rotation
from gradloc.hosts import _trl_measures

_LAG_KEYS = ("steps_per_generation", "num_iterations", "gradient_accumulation_steps", "max_staleness")


class TrlHost(Host):
    """A `GRPOTrainer`."""

    KIND = "trl"
    NUMBERS = {
        "learning_rate": "learning_rate",
        "kl_coefficient": "beta",
        "temperature": "temperature",
        "group_size": "num_generations",
        "entropy_coefficient": "entropy_coef",
        "last_step": "max_steps",
    }
    MEASURES = _trl_measures.MEASURES
    NEW_RATE_AFTER_RESUME = "also add use_configured_lr=True to the call to attach"
    HOW_TO_LOG = {
        "validation": 'give the trainer an eval_dataset, and set eval_strategy="steps"',
        "entropy": "upgrade TRL, whose early versions do not log it",
        "kl": "TRL logs it where beta is above 0",
        "gap": "TRL logs it with use_vllm=True and vllm_importance_sampling_correction=True",
    }
    HOW_TO_WATCH = "call gradloc.hosts.trl.attach(trainer)"

    def read(self, args: Any) -> None:
        keys = (*self.NUMBERS.values(), *_trl_measures.READ, *_LAG_KEYS, "save_total_limit")
        self.config = {key: getattr(args, key, None) for key in keys}

    def rotation(self) -> Rotation | None:
        kept = self.config.get("save_total_limit") or 0
        return Rotation(f"save_total_limit={kept}", kept, self.config.get("save_steps")) if kept > 0 else None

    def _own_lag(self) -> int:
        return self.config.get("max_staleness") or 0

    def _reuse(self) -> int:
        passes, epochs, in_a_step = (self.config.get(key) or 1 for key in _LAG_KEYS[:3])
        return math.ceil(passes * epochs / in_a_step) - 1

    def how_to_paste(self, overrides: Sequence[str], *, own: bool) -> str:
        return f"Set this in {'the call to attach' if own else 'GRPOConfig'}."


class SwiftHost(Host):
    """ms-swift, of which GradLoc only reads the log."""

    KIND = "ms-swift"
    SYNTAX = "hydra"  # its arguments are pasted into a shell, as Hydra's are
    NUMBERS = {"learning_rate": "learning_rate", "kl_coefficient": "beta", "last_step": "max_steps"}
    HOW_TO_LOG = {"validation": "pass --val_dataset and --eval_steps", "entropy": "pass --log_entropy true"}
    HOW_TO_WATCH = "it has no support for ms-swift"

    def spell(self, key: str, value: Any) -> str:
        return f"--{key}={value}"

    def how_to_paste(self, overrides: Sequence[str], *, own: bool) -> str:
        return ""

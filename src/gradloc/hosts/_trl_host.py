"""TRL's words for GradLoc's advice: arguments of `GRPOConfig`."""

from collections.abc import Sequence
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc.hosts import _trl_measures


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
        self.config = {key: getattr(args, key, None) for key in (*self.NUMBERS.values(), *_trl_measures.READ)}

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

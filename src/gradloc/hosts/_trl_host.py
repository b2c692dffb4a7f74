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
        "last_step": "max_steps",
    }
    MEASURES = _trl_measures.MEASURES
    NEW_RATE_AFTER_RESUME = "also add use_configured_lr=True to the call to attach"

    def read(self, args: Any) -> None:
        self.config = {key: getattr(args, key, None) for key in (*self.NUMBERS.values(), *_trl_measures.READ)}

    def how_to_paste(self, overrides: Sequence[str], *, own: bool) -> str:
        return f"Set this in {'the call to attach' if own else 'GRPOConfig'}."

"""Advice in the words of TRL's other trainers, and of those whose log alone GradLoc watches. No torch."""

from collections.abc import Sequence

from gradloc._diagnose.advice import Host
from gradloc._diagnose.measures import USUAL_UPPER_CLIP, Config, Obstacle, Plan
from gradloc.hosts._trl_host import TrlHost

_NO_CORRECTION = Obstacle("RLOOTrainer has no importance weights for the rollout's log-probs. GRPOTrainer has them.")
_AS_IN_GRPO = ("sample_untruncated", "same_temperature", "bfloat16", "replay_routes")


def _close_clip(config: Config) -> Plan:
    if (config["epsilon"] if config["epsilon_high"] is None else config["epsilon_high"]) > 1:
        return {"epsilon_high": USUAL_UPPER_CLIP}
    return Obstacle(
        "RLOOTrainer does not bound the ratio of a response whose advantage is negative. That ratio stays at 1 with "
        "num_iterations=1 and steps_per_generation equal to gradient_accumulation_steps."
    )


def _normalize_advantages(_: Config) -> Plan:
    return Obstacle(
        "Check this sample's reward. RLOOTrainer cannot normalize advantages within each group, but reward_clip_range "
        "bounds the rewards."
    )


class RlooHost(TrlHost):
    """An `RLOOTrainer`. tests/hosts/test_trl_rloo.py tests the effect of each measure."""

    KIND = "trl-rloo"
    NUMBERS = {name: key for name, key in TrlHost.NUMBERS.items() if name != "entropy_coefficient"}
    MEASURES = {
        **{name: TrlHost.MEASURES[name] for name in _AS_IN_GRPO},
        "close_clip": _close_clip,
        "normalize_advantages": _normalize_advantages,
        "truncate_token_weights": lambda _: _NO_CORRECTION,
        "mask_drifting_rows": lambda _: _NO_CORRECTION,
        "equal_token_weights": lambda _: {},  # its loss adds up the tokens of a response
        "no_entropy_bonus": lambda _: {},  # it has none
    }
    HOW_TO_LOG = {**TrlHost.HOW_TO_LOG, "gap": "RLOOTrainer discards the rollout's log-probs"}

    def how_to_paste(self, overrides: Sequence[str], *, own: bool) -> str:
        return super().how_to_paste(overrides, own=own) if own else "Set this in RLOOConfig."


class _LogOnly(Host):
    NEW_RATE_AFTER_RESUME = "start from its weights alone, or set the rate after loading it"
    HOW_TO_WATCH = "here it read only the log, since it cannot search this trainer or set-up"


class GrpoLogHost(_LogOnly, TrlHost):
    """A `GRPOTrainer` in a set-up that GradLoc cannot search."""

    KIND = "trl-log"


class RlooLogHost(_LogOnly, RlooHost):
    """An `RLOOTrainer` in such a set-up."""

    KIND = "trl-rloo-log"


class OtherLogHost(_LogOnly, TrlHost):
    """Any other trainer. Only the arguments of transformers are sure of their meaning: `beta` has several."""

    KIND = "trl-other-log"
    NUMBERS = {name: TrlHost.NUMBERS[name] for name in ("learning_rate", "last_step")}
    MEASURES = {}
    HOW_TO_LOG = {"validation": "it is the reward of an evaluation, in a trainer that has rewards"}

    def how_to_paste(self, overrides: Sequence[str], *, own: bool) -> str:
        return super().how_to_paste(overrides, own=own) if own else "Set this in the trainer's config."

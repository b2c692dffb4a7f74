"""The named presets of `gradloc launch`, as Hydra overrides. The advice in records cites them."""

from collections.abc import Iterable

_ACTOR = "actor_rollout_ref.actor"
_CORRECTION = "algorithm.rollout_correction"
# Without the sampler's own log-probs verl skips every rollout correction, and says nothing.
_ROLLOUT_LOG_PROBS = "actor_rollout_ref.rollout.calculate_log_probs=True"

PRESETS: dict[str, tuple[str, ...]] = {
    "tis": (
        _ROLLOUT_LOG_PROBS,
        f"{_CORRECTION}.rollout_is=token",
        f"{_CORRECTION}.rollout_is_threshold=5.0",
    ),
    "icepop": (
        _ROLLOUT_LOG_PROBS,
        f"{_CORRECTION}.rollout_is=token",
        f"{_CORRECTION}.rollout_is_threshold=5.0",
        f"{_CORRECTION}.rollout_rs=token",
        f"{_CORRECTION}.rollout_rs_threshold=5.0",
        f"{_CORRECTION}.rollout_rs_threshold_lower=0.5",
    ),
    "seqclip": (
        _ROLLOUT_LOG_PROBS,
        f"{_CORRECTION}.rollout_rs=geometric",
        f"{_CORRECTION}.rollout_rs_threshold=1.005",
        f"{_CORRECTION}.rollout_rs_threshold_lower=0.995",
    ),
    "gspo": (
        f"{_ACTOR}.policy_loss.loss_mode=gspo",
        f"{_ACTOR}.loss_agg_mode=seq-mean-token-mean",
        f"{_ACTOR}.clip_ratio_low=0.0003",
        f"{_ACTOR}.clip_ratio_high=0.0004",
    ),
    "layerclip": (f"{_ACTOR}.gradloc.layer_clip=True",),
    "published": (
        f"{_ACTOR}.use_dynamic_bsz=False",
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.rollout.gpu_memory_utilization=0.85",
        "actor_rollout_ref.rollout.calculate_log_probs=False",
        "trainer.val_before_train=False",
    ),
}

_CONTRADICTIONS = {
    ("tis", "icepop"): "tis keeps the outlying tokens that icepop masks. Choose one",
    ("icepop", "seqclip"): "verl rejects either tokens or rows, not both. Choose one, or use tis,seqclip",
}


def overrides_for(names: Iterable[str]) -> list[str]:
    """The overrides of these presets together, each once.

    Raises:
        ValueError: for an unknown name, or presets that contradict each other.
    """
    # `published` goes first, so that a correction beside it turns the rollout's log-probs back on.
    chosen = sorted(names, key=lambda name: name != "published")
    for name in chosen:
        if name not in PRESETS:
            raise ValueError(f"there is no preset {name!r}. The presets are {', '.join(PRESETS)}")
    for (one, other), why in _CONTRADICTIONS.items():
        if one in chosen and other in chosen:
            raise ValueError(f"the presets {one} and {other} contradict each other: {why}")
    return list(dict.fromkeys(override for name in chosen for override in PRESETS[name]))

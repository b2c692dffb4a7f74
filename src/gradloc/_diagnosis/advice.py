"""What to do about each cause, in the host's own settings."""

from typing import Any

from gradloc._presets import PRESETS

_TEXTS = {
    "token_mismatch": "Truncate the token importance weights. If it recurs, check the precision of the rollout engine.",
    "sequence_mismatch": "Mask the rows on which trainer and rollout drift apart, and truncate the weights.",
    "layer_explosion": "Clip each layer against its own scale, so that these layers do not swamp the others.",
    "input": "Check this token's embedding row: a norm near zero explodes under RMSNorm. LayerClip contains it.",
    "ratio_explosion": "Close the clip range and the dual clip, or make fewer updates from each batch.",
    "advantage_outlier": "Check this sample's reward, bound the rewards, and normalize advantages within each group.",
    "kl_term": "Use a clamped KL estimator, or a smaller coefficient.",
    "entropy": "Lower the entropy coefficient.",
    "aggregation_weight": "Give every token the same weight, whatever its micro-batch or its response's length.",
    "nonfinite": "Find where the value comes from, often a division by zero. Until then, step without it.",
    "activation": "Train in bfloat16 rather than float16, and check that layer's weights. Until then, skip such steps.",
    "not_reproducible": "Suspect a device or a kernel: check the nodes' error logs. Until then, skip such steps.",
    "inconclusive": "Check the weights and the optimizer's state for non-finite values. Until then, skip such steps.",
    "diffuse": "Check the scale of the rewards and the learning rate. If this is the new normal, raise the threshold.",
    "budget": "Allow the search more passes.",
    "backed_off": "Read the records that were searched, or allow searches more time.",
    "no_memory": "Free some memory, for example with a smaller micro-batch.",
    "error": "Please report the error in the log. Until then, skip such steps.",
    "unknown": "Read the sample. Meanwhile, step without what is blamed.",
}

# GradLoc's own settings, which have the same names on every host.
_OWN = {
    "layer_explosion": "layer_clip=True",
    "input": "layer_clip=True",
    "nonfinite": "on_spike=drop",
    "unknown": "on_spike=drop",
    "activation": "on_spike=skip",
    "not_reproducible": "on_spike=skip",
    "inconclusive": "on_spike=skip",
    "diffuse": "on_spike=skip",
    "error": "on_spike=skip",
    "budget": "bisect_budget_steps=512",
    "backed_off": "max_time_share=0.5",
}

_ACTOR = "actor_rollout_ref.actor"
_PRESET_FOR = {
    "token_mismatch": "tis",
    "sequence_mismatch": "seqclip",
    "layer_explosion": "layerclip",
    "input": "layerclip",
}
_VERL = {
    "ratio_explosion": (f"{_ACTOR}.clip_ratio_low=0.2", f"{_ACTOR}.clip_ratio_high=0.28", f"{_ACTOR}.clip_ratio_c=3.0"),
    "advantage_outlier": ("algorithm.adv_estimator=grpo", "algorithm.norm_adv_by_std_in_grpo=True"),
    "kl_term": (f"{_ACTOR}.kl_loss_type=low_var_kl",),
    "entropy": (f"{_ACTOR}.entropy_coeff=0",),
    "aggregation_weight": (f"{_ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",),
}


def advice_for(key: str, host: str) -> dict[str, Any]:
    preset, own = None, _OWN.get(key)
    overrides = [own] if own else []
    if host.startswith("verl"):
        preset = _PRESET_FOR.get(key)
        if preset:
            overrides = list(PRESETS[preset])
        elif own:
            overrides = [f"{_ACTOR}.{own}" if own.startswith("bisect_") else f"{_ACTOR}.gradloc.{own}"]
        else:
            overrides = list(_VERL.get(key, ()))
    return {"text": _TEXTS[key], "overrides": overrides, "preset": preset}


def missing_evidence(absent: list[str], host: str) -> list[dict[str, str | None]]:
    """Importance weights and reference log-probs are not missed: a loss without them has no such factor."""
    settings = (
        {"rollout_log_probs": "actor_rollout_ref.rollout.calculate_log_probs=True"} if host.startswith("verl") else {}
    )
    needed = ("advantages", "old_log_probs", "rollout_log_probs")
    return [{"evidence": name, "setting": settings.get(name)} for name in absent if name in needed]

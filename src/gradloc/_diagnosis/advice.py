"""What to do about each cause, in the host's own settings."""

from typing import Any

from gradloc._tools.patching import PINNED_VERSION
from gradloc.hosts._verl_presets import PRESETS

_TEXTS = {
    "token_mismatch": "Truncate the token importance weights. If it recurs, check the precision of the rollout engine.",
    "sequence_mismatch": "Mask the rows on which trainer and rollout drift apart.",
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
_VERL_ROLLOUT_LOG_PROBS = "actor_rollout_ref.rollout.calculate_log_probs=True"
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
# The plugin's hosts have no run_experiment.sh, and other names for rejection.
_VERL_PLUGIN = _VERL | {
    "token_mismatch": PRESETS["tis"],
    "sequence_mismatch": (
        _VERL_ROLLOUT_LOG_PROBS,
        "algorithm.rollout_correction.rollout_rs=seq_mean_k1",
        "algorithm.rollout_correction.rollout_rs_threshold=1.005",
    ),
}
# Arguments of `GRPOConfig`.
_TRL = {
    "token_mismatch": ("vllm_importance_sampling_mode=token_truncate", "vllm_importance_sampling_clip_max=5.0"),
    "sequence_mismatch": ("vllm_importance_sampling_mode=sequence_mask", "vllm_importance_sampling_clip_max=3.0"),
    "ratio_explosion": ("epsilon=0.2", "epsilon_high=0.28", "delta=3.0"),
    "advantage_outlier": ("scale_rewards=group",),
    "kl_term": ("beta=0.0",),
    "entropy": ("entropy_coef=0.0", "use_adaptive_entropy=False"),
    "aggregation_weight": ("loss_type=dr_grpo",),
}


def advice_for(key: str, host: str) -> dict[str, Any]:
    text, preset, own = _TEXTS[key], None, _OWN.get(key)
    overrides = [own] if own else []
    if host.startswith("verl"):
        patched = host.partition(" ")[2] in ("", PINNED_VERSION)
        preset = _PRESET_FOR.get(key) if patched else None
        if preset:
            overrides = list(PRESETS[preset])
        elif own:
            # Hydra needs `++` for a key that verl's own files do not declare.
            overrides = [f"{'' if patched else '++'}{_ACTOR}{'' if own.startswith('bisect_') else '.gradloc'}.{own}"]
        else:
            overrides = list((_VERL if patched else _VERL_PLUGIN).get(key, ()))
    elif host.startswith("trl"):
        overrides = overrides or list(_TRL.get(key, ()))
        if key == "kl_term":
            text = "TRL has no clamped KL estimator: lower the coefficient, or train without the term."
        if overrides:
            text += f" Set this in {'the call to attach' if own else 'GRPOConfig'}."
    return {"text": text, "overrides": overrides, "preset": preset}


def missing_evidence(absent: list[str], host: str) -> list[dict[str, str | None]]:
    """Importance weights and reference log-probs are not missed: a loss without them has no such factor."""
    # Without vLLM, TRL samples from the model that it trains, and keeps no log-probs of that.
    rollout = {"verl": _VERL_ROLLOUT_LOG_PROBS, "trl": "use_vllm=True"}.get(host.partition(" ")[0])
    settings = {"advantages": None, "old_log_probs": None, "rollout_log_probs": rollout}
    return [{"evidence": name, "setting": settings[name]} for name in absent if name in settings]

"""The measures of advice as verl's keys. tests/hosts/test_verl_advice.py tests the effect of each.

Of a recipe with its own loop only the actor's config is known.
"""

import math
from functools import partial
from importlib.metadata import distributions

from packaging.version import Version

from gradloc._diagnose.measures import (
    RATIO_CAP,
    ROW_BAND,
    USUAL_UPPER_CLIP,
    WEIGHT_CAP,
    Config,
    Measure,
    Obstacle,
    Plan,
    at_most,
    not_yet,
)

ACTOR, _ROLLOUT, CORRECTION = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "algorithm.rollout_correction"
STRATEGY, LOSS, ENGINE = f"{ACTOR}.strategy", f"{ACTOR}.policy_loss.loss_mode", f"{_ROLLOUT}.name"
GROUP_SIZE, TEMPERATURE, ESTIMATOR = f"{ACTOR}.rollout_n", f"{_ROLLOUT}.temperature", "algorithm.adv_estimator"

_CLIP, _UPPER_CLIP, _DUAL_CLIP = (f"{ACTOR}.clip_ratio{ending}" for ending in ("", "_high", "_c"))
_AGGREGATION, _DIVISOR, _DYNAMIC = f"{ACTOR}.loss_agg_mode", f"{ACTOR}.loss_scale_factor", f"{ACTOR}.use_dynamic_bsz"
_CRITIC, _CRITIC_AGGREGATION = "critic.enable", "critic.loss_agg_mode"
_ENTROPY, _BY_STD = f"{ACTOR}.entropy_coeff", "algorithm.norm_adv_by_std_in_grpo"
_WEIGHTS, _WEIGHT_CAP = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
_REJECTION, _BYPASS = f"{CORRECTION}.rollout_rs", f"{CORRECTION}.bypass_mode"
_UPPER, _LOWER = f"{_REJECTION}_threshold", f"{_REJECTION}_threshold_lower"
_LOG_PROBS, _ROUTES = f"{_ROLLOUT}.calculate_log_probs", f"{_ROLLOUT}.enable_rollout_routing_replay"
_TOP_P, _TOP_K = f"{_ROLLOUT}.top_p", f"{_ROLLOUT}.top_k"
_MODE, _ENGINE_MODE = f"{_ROLLOUT}.logprobs_mode", f"{_ROLLOUT}.engine_kwargs.vllm.logprobs_mode"
_PROCESSED = "processed_logprobs"
_FSDP_TYPE, _MEGATRON_TYPE, _ROLLOUT_TYPE = f"{ACTOR}.fsdp_config.dtype", f"{ACTOR}.megatron.dtype", f"{_ROLLOUT}.dtype"
_MIXED_TYPES = tuple(f"{ACTOR}.fsdp_config.mixed_precision.{kind}_dtype" for kind in ("param", "reduce", "buffer"))
_FLOAT16 = ("float16", "fp16", "half", "16", 16)
_PATCHED_REPLAY, _PLUGIN_REPLAY = f"{ACTOR}.router_replay.mode", f"{ACTOR}.megatron.router_replay.mode"

UNDECLARED = (_ENGINE_MODE, *_MIXED_TYPES)
"""The keys that verl's own files do not declare."""
READ = (
    *(STRATEGY, LOSS, ENGINE, ESTIMATOR, _CLIP, _UPPER_CLIP, _DUAL_CLIP, _AGGREGATION, _DIVISOR, _DYNAMIC, _ENTROPY),
    *(_CRITIC, _CRITIC_AGGREGATION, _BY_STD, _WEIGHTS, _WEIGHT_CAP, _REJECTION, _BYPASS, _UPPER, _LOWER, _LOG_PROBS),
    *(_ROUTES, _TOP_P, _TOP_K, _MODE, _FSDP_TYPE, _MEGATRON_TYPE, _ROLLOUT_TYPE, _PATCHED_REPLAY, _PLUGIN_REPLAY),
    *UNDECLARED,
)
"""The keys that the measures read."""

# The losses that take their gradient's aggregation from `loss_agg_mode` on every version.
_AGGREGATING = ("vanilla", "gpg", "clip_cov", "kl_cov", "cispo", "bypass_mode", "dppo_tv", "dppo_kl", "dro")


def _loss(config: Config) -> str:
    return str(config.get(LOSS, "vanilla"))


def _band(threshold: float | str) -> tuple[float | None, float]:
    """Today's verl takes a threshold as `upper`, or as `lower_upper`."""
    lower, _, upper = str(threshold).rpartition("_")
    return float(lower) if lower else None, float(upper)


def rollout_log_probs(config: Config) -> dict[str, bool]:
    """Without them verl skips every rollout correction, and says nothing."""
    return not_yet(config, {_LOG_PROBS: True})


def _bypassed(config: Config) -> Obstacle | None:
    if not config.get(_BYPASS) and _loss(config) != "bypass_mode":
        return None
    return Obstacle(
        f"In bypass mode verl does not apply the weights and masks of {CORRECTION}. To use them, turn that mode off, "
        "which costs a forward pass."
    )


def truncate_token_weights(config: Config) -> Plan:
    """Weights that are on keep their level, token or sequence, and a lower bound if they have one."""
    if obstacle := _bypassed(config):
        return obstacle
    if not config.get(_WEIGHTS):
        return rollout_log_probs(config) | not_yet(config, {_WEIGHTS: "token", _WEIGHT_CAP: WEIGHT_CAP})
    lower, upper = _band(config.get(_WEIGHT_CAP) or math.inf)
    cap = WEIGHT_CAP if lower is None else f"{lower}_{WEIGHT_CAP}"
    return rollout_log_probs(config) | ({_WEIGHT_CAP: cap} if upper > WEIGHT_CAP else {})


def weights_by_token(config: Config) -> Plan:
    """A sequence's weight is the product of its tokens', which vanishes in a long response."""
    return {_WEIGHTS: "token"} if config.get(_WEIGHTS) == "sequence" else {}


def _mask_drifting_rows(config: Config, *, patched: bool) -> Plan:
    rule, in_force = "geometric" if patched else "seq_mean_k1", config.get(_REJECTION)
    if obstacle := _bypassed(config):
        return obstacle
    if in_force not in (None, rule):
        return Obstacle(f"Masking the rows that drift would replace this run's own rule for rejection, {in_force}.")
    if config.get(_MODE) == _PROCESSED and _sample_untruncated(config, patched=patched):
        return Obstacle(
            "Under top-p or top-k sound rows drift from the rollout too, so a mask would take them as well."
        )
    lower, upper = _band((in_force and config.get(_UPPER)) or math.inf)
    lower = lower or (in_force and config.get(_LOWER)) or 1 / upper
    if lower >= ROW_BAND[0] and upper <= ROW_BAND[1]:
        return rollout_log_probs(config)
    lower, upper = max(lower, ROW_BAND[0]), min(upper, ROW_BAND[1])
    band = {_UPPER: upper, _LOWER: lower} if patched else {_UPPER: f"{lower}_{upper}"}
    return rollout_log_probs(config) | not_yet(config, {_REJECTION: rule} | band)


def close_clip(config: Config) -> Plan:
    """Only the upper bounds matter to a large ratio. Each loss reads its own choice of them, in its own way."""
    loss, high = _loss(config), config.get(_UPPER_CLIP)
    high = config.get(_CLIP, 0.2) if high is None else high
    upper, dual = {_UPPER_CLIP: USUAL_UPPER_CLIP} if high > 1 else {}, at_most(config, _DUAL_CLIP, RATIO_CAP)
    if loss == "vanilla":
        return upper | dual
    if loss in ("dppo_tv", "dppo_kl"):  # their clip range bounds a divergence
        return dual
    if loss == "cispo":  # it keeps the gradient of a clipped token, so a wide range is usual
        return {_UPPER_CLIP: RATIO_CAP - 1} if 1 + high > RATIO_CAP else {}
    if loss in ("gspo", "clip_cov", "geo_mean"):
        return upper or Obstacle(f"The {loss} loss has no clip for a large ratio with a negative advantage.")
    return Obstacle(f"The {loss} loss has no clip that GradLoc knows how to close.")


def normalize_advantages(config: Config) -> Plan:
    """It keeps the estimator: another would train another algorithm, and could drop the critic."""
    estimator = config.get(ESTIMATOR)
    if config.get(GROUP_SIZE) == 1:
        return Obstacle("With one response to each prompt, there is no group in which to normalize advantages.")
    if estimator in ("grpo", "grpo_passk"):
        return not_yet(config, {_BY_STD: True})
    if estimator == "grpo_vectorized":  # verl does not pass the key on to it
        return {}
    if estimator is None:
        return Obstacle(f"If the run's estimator is grpo, keep {_BY_STD} on.")
    return Obstacle(f"The {estimator} estimator has no setting that bounds advantages within each group.")


def _aggregate(config: Config, mode: str) -> Plan:
    """The critic's mode follows the actor's unless it is set, so it is set to what it has been."""
    critic = config.get(ESTIMATOR) == "gae" if config.get(_CRITIC) is None else config[_CRITIC]
    kept = {_CRITIC_AGGREGATION: config[_CRITIC_AGGREGATION]} if critic and _CRITIC_AGGREGATION in config else {}
    return {_AGGREGATION: mode} | kept


def _own_aggregation(config: Config) -> Obstacle:
    return Obstacle(f"GradLoc knows no setting that gives all tokens the same weight under the {_loss(config)} loss.")


def _patched_equal_token_weights(config: Config) -> Plan:
    """verl 0.7.0 aggregates within each micro-batch, whose width is always the length limit."""
    mode, by_rows = config.get(_AGGREGATION), config.get(_DYNAMIC)
    if _loss(config) not in _AGGREGATING:
        return _own_aggregation(config)
    if config.get(STRATEGY) == "megatron":  # its micro-batches count alike, however many rows they have
        even = mode == "seq-mean-token-sum-norm" or (mode == "seq-mean-token-sum" and not by_rows)
    else:
        even = mode == "seq-mean-token-sum" or (mode == "seq-mean-token-sum-norm" and not by_rows)
        if by_rows and not even:
            return Obstacle(
                "With use_dynamic_bsz, only the loss_agg_mode seq-mean-token-sum gives all tokens the same weight, and "
                "it multiplies the gradient by about the length of a response."
            )
    return {} if even else _aggregate(config, "seq-mean-token-sum-norm")


def _plugin_equal_token_weights(config: Config) -> Plan:
    """Today's verl counts tokens and rows over the whole mini-batch, but pads each micro-batch to its own longest."""
    mode = config.get(_AGGREGATION)
    if _loss(config) not in (*_AGGREGATING, "gspo"):
        return _own_aggregation(config)
    uneven = mode == "seq-mean-token-mean" or (mode == "seq-mean-token-sum-norm" and not config.get(_DIVISOR))
    return _aggregate(config, "token-mean") if uneven else {}


def _sample_untruncated(config: Config, *, patched: bool) -> dict[str, float]:
    """verl 0.7.0 passes no top-k to the engine. A top-k of 0 is off too."""
    wanted = {_TOP_P: 1.0} if patched else {_TOP_P: 1.0, _TOP_K: -1}
    return {key: off for key, off in wanted.items() if config.get(key) not in (off, 0)}


def same_temperature(config: Config) -> Plan:
    """The trainer divides its logits by the rollout's temperature. vLLM's raw log-probs are from before that."""
    if config.get(TEMPERATURE) == 1:
        return {}
    if (engine := config.get(ENGINE, "vllm")) != "vllm":
        return Obstacle(f"Have {engine} report its log-probs after the temperature is applied, as the trainer's are.")
    return not_yet(config, {_MODE if config.get(_ENGINE_MODE) is None else _ENGINE_MODE: _PROCESSED})


def _bfloat16(config: Config, *, fsdp_types: tuple[str, ...]) -> Plan:
    """A rollout in float16 follows the trainer, so that the two still agree."""
    types = (_MEGATRON_TYPE,) if config.get(STRATEGY) == "megatron" else fsdp_types
    if not (keys := [key for key in types if config.get(key) in _FLOAT16]):
        return {}
    return dict.fromkeys(keys + [_ROLLOUT_TYPE] * (config.get(_ROLLOUT_TYPE, "float16") in _FLOAT16), "bfloat16")


def _patched_rollout_routes(config: Config) -> Plan:
    if config.get(_ROUTES):
        return {}
    return Obstacle("Routing replay needs the rollout's routes, which no vLLM that verl 0.7.0 supports can report.")


def _plugin_rollout_routes(config: Config) -> Plan:
    """verl refuses to start if the engine cannot report them, or if the trainer replays its own (R2)."""
    engine = config.get(ENGINE)
    recent = any(Version(each.version) >= Version("0.22.0") for each in distributions(name="vllm"))
    if config.get(STRATEGY) == "megatron" and config.get(_PLUGIN_REPLAY) == "R2":
        return Obstacle("The rollout cannot report its routes while the trainer replays its own.")
    if config.get(_ROUTES) or engine == "sglang" or (engine == "vllm" and recent):
        return not_yet(config, {_ROUTES: True})
    return Obstacle("Routing replay needs the rollout's routes, which only SGLang and vLLM from 0.22.0 report.")


def _replay_routes(config: Config, *, mode: str, routes: Measure) -> Plan:
    """It is advised when routes differ, so a loop that keeps its config to itself has the rollout's routes."""
    if config.get(STRATEGY) != "megatron":  # FSDP accepts the key and ignores it
        return Obstacle("verl has routing replay, which takes the rollout's experts, on Megatron and not on FSDP.")
    reported = routes({**config, mode: "R3"}) if _ROUTES in config else {}
    return reported if isinstance(reported, Obstacle) else not_yet(config, {mode: "R3"}) | reported


_SHARED: dict[str, Measure] = {
    "rollout_log_probs": rollout_log_probs,
    "truncate_token_weights": truncate_token_weights,
    "weights_by_token": weights_by_token,
    "close_clip": close_clip,
    "normalize_advantages": normalize_advantages,
    "no_entropy_bonus": lambda config: not_yet(config, {_ENTROPY: 0}),
    "same_temperature": same_temperature,
}
PATCHED: dict[str, Measure] = _SHARED | {
    "mask_drifting_rows": partial(_mask_drifting_rows, patched=True),
    "equal_token_weights": _patched_equal_token_weights,
    "sample_untruncated": partial(_sample_untruncated, patched=True),
    "bfloat16": partial(_bfloat16, fsdp_types=(_FSDP_TYPE, *_MIXED_TYPES)),
    "rollout_routes": _patched_rollout_routes,
    "replay_routes": partial(_replay_routes, mode=_PATCHED_REPLAY, routes=_patched_rollout_routes),
}
PLUGIN: dict[str, Measure] = _SHARED | {
    "mask_drifting_rows": partial(_mask_drifting_rows, patched=False),
    "equal_token_weights": _plugin_equal_token_weights,
    "sample_untruncated": partial(_sample_untruncated, patched=False),
    "bfloat16": partial(_bfloat16, fsdp_types=_MIXED_TYPES),
    "rollout_routes": _plugin_rollout_routes,
    "replay_routes": partial(_replay_routes, mode=_PLUGIN_REPLAY, routes=_plugin_rollout_routes),
}

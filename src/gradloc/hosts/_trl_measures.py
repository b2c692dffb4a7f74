"""The measures of advice as arguments of `GRPOConfig`. tests/hosts/test_trl_advice.py tests the effect of each."""

from gradloc._diagnose.measures import (
    RATIO_CAP,
    USUAL_UPPER_CLIP,
    WEIGHT_CAP,
    Config,
    Measure,
    Obstacle,
    Plan,
    at_most,
    not_yet,
)

_CORRECTION, _MODE = "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"
_CAP, _OLD_CAP = "vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"
_ROW_CAP = 3.0  # TRL's default, for the product of a row's ratios
_CLIPPED_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_UNTRUNCATED = {"top_p": 1.0, "top_k": 0, "min_p": None}

READ = (
    *(_CORRECTION, _MODE, _CAP, _OLD_CAP, *_UNTRUNCATED),
    *("use_vllm", "vllm_mode", "vllm_structured_outputs_regex", "generation_kwargs", "repetition_penalty"),
    *("loss_type", "epsilon", "epsilon_high", "delta", "entropy_coef", "use_adaptive_entropy"),
    *("scale_rewards", "multi_objective_aggregation", "fp16"),
)
"""The arguments that the measures read."""


def _truncations(values: Config) -> list[str]:
    top_p, top_k, min_p = (values.get(name) for name in _UNTRUNCATED)
    cuts = {"top_p": (top_p or 1) < 1, "top_k": (top_k or 0) > 0, "min_p": (min_p or 0) > 0}
    return [name for name, cut in cuts.items() if cut]


def _cannot_correct(config: Config) -> Obstacle | None:
    if not config["use_vllm"]:
        return Obstacle("TRL corrects for the rollout's log-probs only under use_vllm.")
    if config[_CORRECTION]:
        return None
    extra = config["generation_kwargs"] or {}
    reshaping = [*_truncations(config), *_truncations(extra)]
    reshaping += ["repetition_penalty"] * (extra.get("repetition_penalty", config["repetition_penalty"]) != 1)
    reshaping += ["structured outputs"] * bool(config["vllm_structured_outputs_regex"] or "structured_outputs" in extra)
    if reshaping:  # newer versions refuse to start
        return Obstacle(f"TRL's importance weights are off, and would be biased by {' and '.join(reshaping)}.")
    return None


def _correct(config: Config, mode: str, cap: float) -> Plan:
    plan = not_yet(config, {_CORRECTION: True, _MODE: mode}) | at_most(config, _CAP, cap)
    return plan | {_OLD_CAP: None} if _CAP in plan and config[_OLD_CAP] is not None else plan  # it would prevail


def truncate_token_weights(config: Config) -> Plan:
    """A correction that is on keeps its mode. Another would let in the tokens or rows that this one masks."""
    if config["loss_type"] == "vespo":
        return Obstacle("The vespo loss bounds its importance weights by itself.")
    mode = config[_MODE] if config[_CORRECTION] else "token_truncate"
    return _cannot_correct(config) or _correct(config, mode, WEIGHT_CAP)


def weights_by_token(config: Config) -> Plan:
    """A sequence's weight is the product of its tokens', which vanishes in a long response."""
    by_sequence = config["use_vllm"] and config[_CORRECTION] and config[_MODE].startswith("sequence")
    if by_sequence and config["loss_type"] == "vespo":
        return Obstacle("The vespo loss weighs whole sequences by itself.")
    return {_MODE: "token_truncate"} if by_sequence else {}


def mask_drifting_rows(config: Config) -> Plan:
    if obstacle := _cannot_correct(config):
        return obstacle
    if config["loss_type"] == "vespo":
        return Obstacle("TRL cannot mask whole rows under the vespo loss.")
    if config[_CORRECTION] and config[_MODE].startswith("token"):
        return Obstacle("TRL can mask whole rows only in place of this run's correction of single tokens.")
    return _correct(config, "sequence_mask", _ROW_CAP)


def close_clip(config: Config) -> Plan:
    loss, high = config["loss_type"], config["epsilon_high"]
    high = config["epsilon"] if high is None else high
    if loss == "cispo":  # there it is the largest ratio, and not its distance from 1
        return {"epsilon_high": RATIO_CAP} if high > RATIO_CAP else {}
    if loss not in _CLIPPED_LOSSES:
        return Obstacle(f"The {loss} loss has no clip to close.")
    return ({"epsilon_high": USUAL_UPPER_CLIP} if high > 1 else {}) | at_most(config, "delta", RATIO_CAP)


def normalize_advantages(config: Config) -> Plan:
    if config["multi_objective_aggregation"] == "normalize_then_sum":
        return Obstacle("Under normalize_then_sum TRL scales advantages over the batch, whatever scale_rewards says.")
    return not_yet(config, {"scale_rewards": "group"})


def equal_token_weights(config: Config) -> Plan:
    """`dapo` is the same clipped loss as the two that it replaces, and keeps the gradient's scale."""
    if config["loss_type"] == "sapo":
        return Obstacle("The sapo loss always averages within each response, so a short one's tokens weigh more.")
    return {"loss_type": "dapo"} if config["loss_type"] in ("grpo", "bnpo") else {}


def sample_untruncated(config: Config) -> Plan:
    if names := _truncations(config["generation_kwargs"] or {}):
        return Obstacle(f"Take {' and '.join(names)} out of generation_kwargs, to sample from the whole distribution.")
    return {name: _UNTRUNCATED[name] for name in _truncations(config)}


def same_temperature(config: Config) -> Plan:
    """`generation_kwargs` reach only the sampler. An engine that TRL starts itself reports processed log-probs."""
    sampled_at = (config["generation_kwargs"] or {}).get("temperature", config["temperature"])
    if sampled_at != config["temperature"]:
        return {"temperature": sampled_at}
    if config["use_vllm"] and config["vllm_mode"] == "server" and sampled_at != 1:
        return Obstacle("Check that the vLLM server was started with --logprobs-mode processed_logprobs.")
    return {}


def bfloat16(config: Config) -> Plan:
    if config["fp16"]:
        return {"bf16": True, "fp16": False}
    return Obstacle(
        "The model computes in float16 although fp16 is off: load it in bfloat16, whose range is far wider, and check "
        "accelerate's mixed_precision."
    )


MEASURES: dict[str, Measure] = {
    "truncate_token_weights": truncate_token_weights,
    "weights_by_token": weights_by_token,
    "mask_drifting_rows": mask_drifting_rows,
    "close_clip": close_clip,
    "normalize_advantages": normalize_advantages,
    "no_entropy_bonus": lambda config: not_yet(config, {"entropy_coef": 0.0, "use_adaptive_entropy": False}),
    "equal_token_weights": equal_token_weights,
    "sample_untruncated": sample_untruncated,
    "same_temperature": same_temperature,
    "bfloat16": bfloat16,
    "replay_routes": lambda _: Obstacle("TRL has no routing replay, which would take the rollout's experts."),
}

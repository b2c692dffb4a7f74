"""The checks of the rollout engine. They judge what verl 0.7.0 really passes to it, which is not all of its config."""

import difflib
import importlib.metadata
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_ROLLOUT = "actor_rollout_ref.rollout"
_EXTRA = f"{_ROLLOUT}.engine_kwargs.vllm"
_REPLAY, _REPLAY_MODE = f"{_ROLLOUT}.enable_rollout_routing_replay", "actor_rollout_ref.actor.router_replay.mode"
_PROCESSED = "processed_logprobs"
_NARROW_BAND = 0.99  # A lower limit as near to 1 as seqclip's. A band that the user has widened is their choice.
# The keys that verl's agent loop leaves out of its requests, each with the value that is in force instead.
_IGNORED = {"top_k": -1, "repetition_penalty": 1.0, "do_sample": True, "ignore_eos": False}


def problems(config: Any) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    options = vllm_options() if rollout.name == "vllm" else set()
    yield from _correction(config.algorithm.rollout_correction, rollout)
    yield from _routes(config.actor_rollout_ref.actor, rollout, options)
    if config.actor_rollout_ref.model.lora_rank and rollout.layered_summon and _peft_needs_whole_names():
        yield (
            f"with the installed peft, {_ROLLOUT}.layered_summon finds no adapter to send, so the engine would never "
            "follow the training: set it to False"
        )
    if options:
        yield from _unknown_options(rollout, options)
    if rollout.name == "vllm" and rollout.cudagraph_capture_sizes:
        sizes = ",".join(map(str, rollout.cudagraph_capture_sizes))
        yield (
            f"verl passes {_ROLLOUT}.cudagraph_capture_sizes in a form that vLLM cannot read: leave that key out, and "
            f"give +{_EXTRA}.compilation_config.cudagraph_capture_sizes=[{sizes}]"
        )


def notes(config: Any) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    for name, in_force in _IGNORED.items():
        if rollout.name == "vllm" and rollout.get(name, in_force) != in_force:
            yield f"{_ROLLOUT}.{name}={rollout[name]} has no effect: verl 0.7.0 leaves it out of its requests to vLLM"


def vllm_options() -> set[str]:
    """The options of the installed `vllm serve`, with underscores. There are none if they cannot be learnt.

    They are read from its source: building its parser imports torch, and fails on a node without a GPU.
    """
    spec = find_spec("vllm")
    if not (spec and spec.origin):
        return set()
    try:
        engine, server = (
            Path(spec.origin).with_name(folder).joinpath(name).read_text("utf-8")
            for folder, name in (("engine", "arg_utils.py"), ("entrypoints", "openai/cli_args.py"))
        )
    except OSError:
        return set()
    # The engine spells its options out. The server makes one of each field of a dataclass.
    names = re.findall(r'"--([\w-]+)"', engine + server) + re.findall(r"^    (\w+): ", server, re.MULTILINE)
    return {name.replace("-", "_") for name in names}


def _peft_needs_whole_names() -> bool:
    """`layered_summon` gives it one layer's weights at a time, under names that begin at that layer."""
    from packaging.version import Version  # A dry run needs nothing installed.

    return any(Version(each.version) >= Version("0.22") for each in importlib.metadata.distributions(name="peft"))


def _extra(rollout: Any) -> dict[str, Any]:
    """verl puts these after its own options, and drops those that are null."""
    return {name: value for name, value in (rollout.engine_kwargs.get("vllm") or {}).items() if value is not None}


def _vllm() -> str:
    return f"the installed vLLM {importlib.metadata.version('vllm')}"


def _unknown_options(rollout: Any, options: set[str]) -> Iterator[str]:
    for key, value in _extra(rollout).items():
        name = key.partition(".")[0].replace("-", "_").removeprefix("no_")
        # verl does not pass a flag that is off, and vLLM takes the beginning of a name for the whole.
        if value is not False and not any(option.startswith(name) for option in options):
            near = difflib.get_close_matches(name, options, 1, 0.8)
            cure = f"Did you mean {near[0]}?" if near else "Leave that key out"
            yield f"{_vllm()} has no option {key}, so it would not start with {_EXTRA}.{key}. {cure}"


def _routes(actor: Any, rollout: Any, options: set[str]) -> Iterator[str]:
    replays = actor.strategy == "megatron" and actor.router_replay.mode == "R3"
    if options and "enable_return_routed_experts" not in options:
        cures = [f"{_REPLAY}=False"] * bool(rollout.enable_rollout_routing_replay) + [f"{_REPLAY_MODE}=R2"] * replays
        if cures:
            yield (
                f"{_vllm()} cannot return the rollout's routes, and does not start if asked for them: set "
                f"{' and '.join(cures)}" + (", which replays the trainer's own routes" if replays else "")
            )
    elif replays and not rollout.enable_rollout_routing_replay:
        yield f"R3 replays the rollout's routes: set {_REPLAY}=True"


def _correction(correction: Any, rollout: Any) -> Iterator[str]:
    if (correction.rollout_is or correction.rollout_rs) and not rollout.calculate_log_probs:
        yield f"rollout correction does nothing without {_ROLLOUT}.calculate_log_probs=True: set it"
    if correction.rollout_rs not in ("geometric", "sequence") or rollout.name == "sglang":  # It gets no logprobs_mode.
        return
    if (correction.rollout_rs_threshold_lower or 1 / (correction.rollout_rs_threshold or float("inf"))) < _NARROW_BAND:
        return
    # The trainer's probabilities are among all tokens, at the temperature. vLLM's processed ones are among those that
    # top-p has left, and its raw ones, which are its default, ignore the temperature.
    place = _EXTRA if "logprobs_mode" in _extra(rollout) else _ROLLOUT
    mode = _extra(rollout).get("logprobs_mode", rollout.logprobs_mode) or "raw_logprobs"
    untruncated = f"{_ROLLOUT}.top_p=1"
    if mode == _PROCESSED and rollout.top_p < 1:
        yield (
            f"top_p={rollout.top_p} raises the rollout's probabilities above the trainer's, so seqclip would mask "
            f"sound rows: set {untruncated}, or go without seqclip"
        )
    elif mode != _PROCESSED and (mode != "raw_logprobs" or rollout.temperature != 1):
        cures = [f"{place}.logprobs_mode={_PROCESSED}"] + [untruncated] * (rollout.top_p < 1)
        yield (
            f"vLLM's {mode} are not the trainer's log-probs at temperature {rollout.temperature}, so seqclip would "
            f"mask sound rows: set {' and '.join(cures)}, or go without seqclip"
        )

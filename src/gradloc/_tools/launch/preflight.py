"""Everything that can be found wrong before a GPU is taken, reported together."""

import difflib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradloc._tools.launch import data, engine, keys, model, outlook, shipped, sizes
from gradloc._tools.launch.overrides import CONFIGS, CONTEXT_KEYS, WORKER_PACKAGES
from gradloc._tools.launch.rules import is_count
from gradloc._tools.patching import PINNED_VERSION
from gradloc._tools.patching.tree import is_patched
from gradloc.hosts._verl_settings import read_settings

# Every release of the patch names GradLoc in each of these.
_HOOKED = (
    "trainer/ppo/ray_trainer.py",
    "workers/actor/dp_actor.py",
    "workers/config/actor.py",
    "workers/fsdp_workers.py",
)
# Each with whether it may be null.
_NUMBERS = {
    **dict.fromkeys(CONTEXT_KEYS.values(), True),
    "actor_rollout_ref.rollout.temperature": False,
    "actor_rollout_ref.rollout.top_p": False,
    "algorithm.rollout_correction.rollout_rs_threshold": True,
    "algorithm.rollout_correction.rollout_rs_threshold_lower": True,
    "data.train_max_samples": False,
    "trainer.max_actor_ckpt_to_keep": True,
    "trainer.save_freq": False,
    "trainer.total_training_steps": True,
}


def check(verl: Path | None, arguments: Sequence[str], backend: str) -> tuple[list[str], list[str]]:
    """The problems, each with its cure, and notes that do not stop the launch.

    The checks read the config as the trainer will compose it.
    """
    missing = [name for name in ("hydra", "pyarrow") if not find_spec(name)]
    if verl is None or missing:
        absent = f"{missing[0] if verl else 'verl'} is not installed for {sys.executable}"
        cure = f"Activate the environment that has verl {PINNED_VERSION}, or install it: {_install_stack()}"
        return [f"{absent}. {cure}", *_data_not_found(arguments)], []
    notes = []
    if not is_patched(verl):
        if not all((verl / name).is_file() and b"gradloc" in (verl / name).read_bytes() for name in _HOOKED):
            cure = f"Run `{_apply(verl)}`, or name a patched copy with --repo"
            return [f"{verl} does not hold GradLoc's patch. {cure}", *_data_not_found(arguments)], []
        if b"GRADLOC_HOOKS" not in (verl / "workers/config/actor.py").read_bytes():  # the trainer would refuse it later
            return [f"an earlier release of GradLoc patched {verl}. Run `{_apply(verl)}`"], []
        notes.append(f"{verl} holds another version of GradLoc's patch. `{_apply(verl)}` upgrades it")

    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    try:
        if problems := list(_misplaced(arguments)):
            return problems, notes
        config = compose(verl, arguments, backend)
        if problems := [*_other_backend(config, backend), *_not_numbers(config)]:
            return problems, notes
        problems, rows = data.inspect(config, verl)
        checks = (_settings, engine.problems, _model, sizes.problems, _packages, _output)
        problems += [problem for check in checks for problem in check(config)]
        if not problems:
            notes += [*_context(config), *engine.notes(config), *outlook.notes(config, rows, _existing_output(config))]
        return problems, notes
    except (HydraException, OmegaConfBaseException) as error:
        return [_refused(error, verl, arguments, backend)], notes


def compose(verl: Path, arguments: Sequence[str], backend: str = "fsdp") -> Any:
    import hydra

    with hydra.initialize_config_dir(config_dir=str(verl / "trainer" / "config"), version_base=None):
        return hydra.compose(CONFIGS[backend], list(arguments))


def _install_stack(extras: str = "gpu") -> str:
    if shipped("pyproject.toml").is_file():
        source = shlex.quote(f"{shipped('pyproject.toml').parent}[{extras}]")
    else:
        source = f"'WHEEL[{extras}]'"
    command = f"`pip install -c {shlex.quote(str(shipped('constraints/gpu.txt')))} {source}`"
    return command + (", where WHEEL is the file or URL that you installed gradloc from" if "WHEEL[" in source else "")


def _apply(verl: Path) -> str:
    """In a checkout, the command `gradloc` may not be installed."""
    script = shipped("apply_patch.py")
    return shlex.join(
        [*(["python", str(script)] if script.is_file() else ["gradloc", "apply"]), "--repo", str(verl.parent)]
    )


def _data_not_found(arguments: Sequence[str]) -> Iterator[str]:
    """Without a config to compose, still tell a new user about the data."""
    default = os.path.abspath("data/train.parquet")
    if any(default in argument for argument in arguments) and not os.path.exists(default):
        yield f"there is no training data: give --train-files and --val-files. {data.MAKE_DATA}"


def _leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}" if key else name, inner)
    else:
        yield key


def _misplaced(arguments: Sequence[str]) -> Iterator[str]:
    from hydra.core.override_parser.overrides_parser import OverridesParser

    for override in OverridesParser.create().parse_overrides(list(arguments)):
        yield from filter(None, map(keys.refusal, _leaves(override.key_or_group, override.value())))


def _refused(error: Exception, verl: Path, arguments: Sequence[str], backend: str) -> str:
    """Hydra's cure for an unknown key is to add it with a +, after which nothing reads it. Name the real key."""
    from omegaconf import OmegaConf

    message = " ".join(str(error).split())
    for key in map(keys.key_of, arguments):
        if f"Could not override '{key}'" in message and "To append" in message:
            by_backend = {name: list(_leaves("", OmegaConf.to_container(compose(verl, [], name)))) for name in CONFIGS}
            if other := next((name for name in CONFIGS if key in by_backend[name]), None):
                return f"{key} is a key of another backend: give --backend {other}, or leave the key out"
            known = by_backend[backend]
            near = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1, 0.8)
            if near:
                return f"verl's config has no key {key}. Did you mean {' or '.join(near[:3])}?"
    return f"verl's config refuses an override: {message}"


def _other_backend(config: Any, backend: str) -> Iterator[str]:
    strategy = config.actor_rollout_ref.actor.strategy
    if (strategy == "megatron") != (backend == "megatron"):
        yield f"actor.strategy={strategy} needs another config than --backend {backend}: choose with --backend alone"


def _not_numbers(config: Any) -> Iterator[str]:
    """The other checks reckon with these values, and so does verl."""
    from omegaconf import OmegaConf

    for key, optional in _NUMBERS.items():
        value = OmegaConf.select(config, key)
        if not (isinstance(value, int | float) or (optional and value is None)):
            yield f"{key} is {value!r}: set it to a number"


def _settings(config: Any) -> Iterator[str]:
    actor = config.actor_rollout_ref.actor
    if isinstance(actor.get("gradloc"), str | int | float):
        yield f"gradloc is a group of settings, not a value: write, for example, {keys.PLACES['on_spike']}=drop"
        return
    try:
        read_settings(actor)
    except ValueError as error:
        yield "; ".join(line.strip() for line in str(error).splitlines()).replace(":;", ":")


def _context_length(config: Any) -> int | None:
    from omegaconf import OmegaConf

    given = OmegaConf.select(config, CONTEXT_KEYS.get(config.actor_rollout_ref.actor.strategy, CONTEXT_KEYS["fsdp"]))
    return given or model.context_length(str(config.actor_rollout_ref.model.path), download=True)


def _model(config: Any) -> Iterator[str]:
    path = str(config.actor_rollout_ref.model.path)
    if path.startswith(("/", ".", "~")) and not os.path.isdir(os.path.expanduser(path)):
        yield f"the model folder {path} does not exist: give --model a folder or a hub name"
    limit, prompt = _context_length(config), config.data.max_prompt_length
    if not limit:
        return
    if is_count(prompt) and prompt >= limit:
        yield f"the model takes {limit} tokens, so data.max_prompt_length={prompt} leaves none to respond: lower it"
    options = config.actor_rollout_ref.rollout.engine_kwargs.get("vllm") or {}
    extended = options.get("hf_overrides") or os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    if isinstance(length := options.get("max_model_len"), int) and length > limit and not extended:
        yield f"the model takes {limit} tokens, so vLLM would refuse max_model_len={length}: leave that key out"


def _context(config: Any) -> Iterator[str]:
    limit, prompt, response = _context_length(config), config.data.max_prompt_length, config.data.max_response_length
    if limit is None:
        yield (
            f"the context length of {config.actor_rollout_ref.model.path} could not be read from its config.json. If "
            f"it is under {prompt + response} tokens, lower data.max_response_length, or vLLM will not start"
        )
    elif prompt + response > limit:
        yield f"the model takes {limit} tokens, so a response may be cut before data.max_response_length={response}"
    elif prompt + response == limit:
        yield f"the model takes {limit} tokens: {prompt} go to the prompt, and {response} to the response"


def _packages(config: Any) -> Iterator[str]:
    for name in WORKER_PACKAGES:
        if not find_spec(name):
            yield f"{name} is not installed, and GradLoc needs it to train: pip install {name}"
    if config.ray_kwargs.ray_init.get("address") not in (None, "local"):
        return  # Only the GPU nodes need the rest, and this may be another.
    if config.actor_rollout_ref.rollout.name == "vllm" and not find_spec("vllm"):
        yield f"vllm is not installed: run {_install_stack()}. To try GradLoc without a GPU, run `gradloc demo`"
    attention = config.actor_rollout_ref.model.override_config.get("attn_implementation", "flash_attention_2")
    built = {"flash_attn": "flash-attn"} if attention == "flash_attention_2" else {}
    if (actor := config.actor_rollout_ref.actor).strategy == "megatron":
        needed = (
            ("megatron", "mbridge") if actor.megatron.use_mbridge and actor.megatron.vanilla_mbridge else ("megatron",)
        )
        if missing := [name for name in needed if not find_spec(name)]:
            yield f"{' and '.join(missing)} cannot be imported: run {_install_stack('gpu,megatron')}"
        built["transformer_engine"] = "transformer-engine[pytorch]"
        if config.actor_rollout_ref.rollout.name == "cpu":  # The demo stands in for both.
            built = {}
    pins = shlex.quote(str(shipped("constraints/gpu.txt")))
    for package in (package for module, package in built.items() if not find_spec(module)):
        command = f"pip install -c {pins} --no-build-isolation {shlex.quote(package)}"
        yield f"{package} is not installed: once vllm is, run `{command}`"


def _existing_output(config: Any) -> Path:
    """The output folder, or the nearest path above it that exists."""
    folder = Path(str(config.trainer.default_local_dir)).absolute()
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def _output(config: Any) -> Iterator[str]:
    nearest = _existing_output(config)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield f"{nearest} is not a folder that you can write to: choose another --output"

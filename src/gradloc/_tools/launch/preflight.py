"""Everything that can be found wrong before a GPU is taken, reported together."""

import json
import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradloc._tools.patching import PINNED_VERSION
from gradloc._tools.patching.tree import is_patched
from gradloc.hosts._verl_settings import read_settings

_MAKE_DATA = "`gradloc prepare-data` makes both files from your questions and answers"
_STACK = "docs/launch.md says how to install the GPU stack"


def problems(verl: Path | None, arguments: Sequence[str]) -> list[str]:
    """One sentence for each problem, with its cure. The checks read the config as the trainer will compose it."""
    missing = [name for name in ("hydra", "pyarrow") if not find_spec(name)]
    if verl is None or missing:
        return [
            f"{missing[0] if verl else 'verl'} is not installed for this Python. Install verl {PINNED_VERSION} "
            f"({_STACK}), or set PYTHON to an interpreter that has it",
            *_data_not_found(arguments),
        ]
    if not is_patched(verl):
        return [
            f"{verl} does not hold this version of GradLoc's patch. Run `python apply_patch.py --repo {verl.parent}` "
            "(`gradloc apply` does the same), or name a patched copy with --repo",
            *_data_not_found(arguments),
        ]

    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = compose(verl, arguments)
        checks = (_settings, _model, _data, _sizes, _packages, _output)
        return [problem for check in checks for problem in check(config)]
    except (HydraException, OmegaConfBaseException) as error:
        return [f"verl's config refuses an override: {' '.join(str(error).split())}"]


def compose(verl: Path, arguments: Sequence[str]) -> Any:
    import hydra

    with hydra.initialize_config_dir(config_dir=str(verl / "trainer" / "config"), version_base=None):
        return hydra.compose("ppo_trainer", list(arguments))


def _data_not_found(arguments: Sequence[str]) -> Iterator[str]:
    """Without a config to compose, still tell a new user about the data."""
    default = os.path.abspath("data/train.parquet")
    if any(default in argument for argument in arguments) and not os.path.exists(default):
        yield f"there is no training data: give --train-files and --val-files. {_MAKE_DATA}"


def _settings(config: Any) -> Iterator[str]:
    actor, correction = config.actor_rollout_ref.actor, config.algorithm.rollout_correction
    try:
        read_settings(actor)
    except ValueError as error:
        yield "; ".join(line.strip() for line in str(error).splitlines()).replace(":;", ":")
    corrects = correction.rollout_is or correction.rollout_rs
    if corrects and not config.actor_rollout_ref.rollout.calculate_log_probs:
        yield "rollout correction does nothing without actor_rollout_ref.rollout.calculate_log_probs=True: set it"


def _model(config: Any) -> Iterator[str]:
    path = str(config.actor_rollout_ref.model.path)
    if path.startswith(("/", ".", "~")) and not os.path.isdir(os.path.expanduser(path)):
        yield f"the model folder {path} does not exist: give --model a folder or a hub name"


def _data(config: Any) -> Iterator[str]:
    data = config.data
    if data.custom_cls.path:
        return  # That class decides what a data file is.
    wanted = [data.prompt_key, data.reward_fn_key, "reward_model.ground_truth"]
    sources: set[Any] = set()
    for files, flag in ((data.train_files, "--train-files"), (data.val_files, "--val-files")):
        paths = [files] if isinstance(files, str) else list(files or [])
        counts = []
        if not paths:
            yield f"no file is named for {flag}. {_MAKE_DATA}"
        for path in paths:
            if "://" in path:
                continue
            if not os.path.isfile(path):
                yield f"{path} does not exist: name your data with {flag}. {_MAKE_DATA}"
                continue
            try:
                rows, columns, found = _describe(path, data.reward_fn_key)
            except (OSError, ValueError) as error:
                yield f"{path} cannot be read ({error}). {_MAKE_DATA}"
                continue
            counts.append(rows)
            sources |= found
            absent = [column for column in wanted if column not in columns]
            if absent:
                yield f"{path} has no column {', '.join(absent)}. {_MAKE_DATA}"
            elif not rows:
                yield f"{path} has no rows. {_MAKE_DATA}"
        batch = data.train_batch_size
        if flag == "--train-files" and len(counts) == len(paths) and _whole(batch) and 0 < sum(counts) < batch:
            yield f"the training data has {sum(counts)} rows, fewer than data.train_batch_size={batch}: lower that"
    if "math_verify" in sources and not config.custom_reward_function.path and not find_spec("math_verify"):
        yield "the data source math_verify needs its package: pip install math-verify"


def _describe(path: str, source_column: str) -> tuple[int, set[str], set[Any]]:
    """The number of rows, the columns (nested ones as `outer.inner`) and the data sources."""
    import pyarrow
    from pyarrow import parquet

    if path.endswith(".parquet"):
        file = parquet.ParquetFile(path)
        rows, schema, table = file.metadata.num_rows, file.schema_arrow, file.read(columns=[source_column])
    elif path.endswith(".json"):
        with open(path, encoding="utf-8") as lines:
            text = lines.read().strip()
        entries = json.loads(text) if text.startswith("[") else [json.loads(row) for row in text.split("\n") if row]
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("a row is not a JSON object")
        table = pyarrow.Table.from_pylist(entries[:1])
        rows, schema = len(entries), table.schema
    else:
        raise ValueError("verl reads only .parquet and .json")
    columns = {part.name for field in schema for part in (field, *field.flatten())}
    return rows, columns, set(map(str, table[source_column].to_pylist())) if source_column in columns else set()


def _sizes(config: Any) -> Iterator[str]:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    sizes = {
        "--nodes": config.trainer.nnodes,
        "--gpus-per-node": config.trainer.n_gpus_per_node,
        "data.train_batch_size": config.data.train_batch_size,
        "data.max_prompt_length": config.data.max_prompt_length,
        "data.max_response_length": config.data.max_response_length,
        "actor.ppo_mini_batch_size": actor.ppo_mini_batch_size,
        "actor.ppo_max_token_len_per_gpu": actor.ppo_max_token_len_per_gpu,
        "actor.ulysses_sequence_parallel_size": actor.ulysses_sequence_parallel_size,
        "rollout.n": rollout.n,
        "rollout.agent.num_workers": rollout.agent.num_workers,
        "rollout.tensor_model_parallel_size": rollout.tensor_model_parallel_size,
        "rollout.data_parallel_size": rollout.data_parallel_size,
        "rollout.pipeline_model_parallel_size": rollout.pipeline_model_parallel_size,
    }
    bad = [
        f"{name} is {size!r}: set it to a whole number, 1 or more" for name, size in sizes.items() if not _whole(size)
    ]
    yield from bad
    if bad:
        return

    def divides(part: int, part_name: str, whole: int, whole_name: str) -> Iterator[str]:
        if whole % part:
            yield f"{whole_name} ({whole}) must be a multiple of {part_name} ({part}): change one of them"

    gpus, gpus_name = config.trainer.nnodes * config.trainer.n_gpus_per_node, "--nodes times --gpus-per-node"
    batch, mini, ulysses = config.data.train_batch_size, actor.ppo_mini_batch_size, actor.ulysses_sequence_parallel_size
    engine = rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    yield from divides(mini, "actor.ppo_mini_batch_size", batch, "data.train_batch_size")
    yield from divides(
        rollout.agent.num_workers,
        "rollout.agent.num_workers",
        batch * rollout.n,
        "data.train_batch_size times rollout.n",
    )
    yield from divides(engine, "rollout.tensor_model_parallel_size, with its data and pipeline sizes", gpus, gpus_name)
    yield from divides(ulysses, "actor.ulysses_sequence_parallel_size", gpus, gpus_name)
    if _whole(actor.fsdp_config.fsdp_size) and actor.fsdp_config.fsdp_size < gpus:
        yield from divides(actor.fsdp_config.fsdp_size, "actor.fsdp_config.fsdp_size", gpus, gpus_name)
    ranks, rows = max(gpus // ulysses, 1), mini * rollout.n
    yield from divides(ranks, "the number of data-parallel ranks", rows, "actor.ppo_mini_batch_size times rollout.n")

    longest = config.data.max_prompt_length + config.data.max_response_length
    if actor.use_dynamic_bsz:
        if actor.ppo_max_token_len_per_gpu * ulysses < longest:
            yield f"a row can have {longest} tokens: raise actor.ppo_max_token_len_per_gpu to {-(-longest // ulysses)}"
    elif _whole(actor.ppo_micro_batch_size_per_gpu) and rows % ranks == 0:
        micro = actor.ppo_micro_batch_size_per_gpu
        yield from divides(micro, "actor.ppo_micro_batch_size_per_gpu", rows // ranks, "a rank's rows in a mini-batch")
    if config.trainer.nnodes > 1 and config.ray_kwargs.ray_init.get("address") in (None, "local"):
        yield f"{config.trainer.nnodes} nodes need a running Ray cluster: start one, and give --ray-address"


def _packages(config: Any) -> Iterator[str]:
    if config.ray_kwargs.ray_init.get("address") not in (None, "local"):
        return  # Only the GPU nodes need these, and this may be another.
    model = config.actor_rollout_ref.model
    if config.actor_rollout_ref.rollout.name == "vllm" and not find_spec("vllm"):
        yield f"vllm is not installed: {_STACK}. To try GradLoc without a GPU, run `gradloc demo`"
    flash = model.override_config.get("attn_implementation", "flash_attention_2") == "flash_attention_2"
    if flash and not find_spec("flash_attn"):
        yield f"flash-attn is not installed: {_STACK}"


def _output(config: Any) -> Iterator[str]:
    folder = Path(str(config.trainer.default_local_dir)).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield f"{nearest} is not a folder that you can write to: choose another --output"


def _whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0

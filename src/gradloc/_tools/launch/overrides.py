"""The trainer's arguments: the published experiment, then the options, the presets and the user's overrides."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from gradloc._tools.launch import PACKAGE, keys, model

_ACTOR, _ROLLOUT, _RAY = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "ray_kwargs.ray_init"
_MODULES = f"{_RAY}.runtime_env.py_modules"
_MODEL = "actor_rollout_ref.model"
_PROMPT, _RESPONSE = "data.max_prompt_length", "data.max_response_length"
_PUBLISHED_PROMPT, _PUBLISHED_RESPONSE = 2048, 16384
# For each backend: verl's config, and where in it the model's context length is overridden.
CONFIGS = {"fsdp": "ppo_trainer", "megatron": "ppo_megatron_trainer"}
CONTEXT_KEYS = {
    "fsdp": f"{_MODEL}.override_config.max_position_embeddings",
    "megatron": f"{_MODEL}.override_config.model_config.max_position_embeddings",
}
# What GradLoc imports in a worker, and verl does not bring. Each is pure Python, so it can travel as files.
WORKER_PACKAGES = ("proclimits",)

_PUBLISHED = (
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=64",
    f"{_ACTOR}.ppo_mini_batch_size=8",
    f"{_ACTOR}.optim.lr=3e-6",
    f"{_ACTOR}.grad_norm_threshold=640.0",
    f"{_ACTOR}.bisect_budget_steps=128",
    f"{_ACTOR}.bisect_dump_dir=${{trainer.default_local_dir}}/bisect_dump",
    f"{_ROLLOUT}.name=vllm",
    f"{_ROLLOUT}.n=8",
    f"{_ROLLOUT}.calculate_log_probs=True",
)
_PRACTICAL = (
    "data.filter_overlong_prompts=True",  # one long prompt should not end the run
    f"{_ACTOR}.use_dynamic_bsz=True",  # responses differ widely in length
    f"{_ROLLOUT}.tensor_model_parallel_size=1",  # any number of GPUs divides by it
    "trainer.logger=[console]",  # it needs no account
    "trainer.project_name=gradloc",
    "trainer.experiment_name=grpo",
    "trainer.save_freq=20",
    "trainer.test_freq=20",
    "hydra.run.dir=${trainer.default_local_dir}/hydra/${now:%Y-%m-%d_%H-%M-%S}",
)


def build(options: argparse.Namespace, presets: Sequence[str], verl: Path | None) -> list[str]:
    """Each key appears once, with its last value."""
    name = options.model if not os.path.exists(os.path.expanduser(options.model)) else _absolute(options.model)
    given = [
        f"{_ACTOR}.strategy={options.backend}",
        f"{_MODEL}.path={quoted(name)}",
        f"data.train_files={_listed(map(_absolute, options.train_files.split(',')))}",
        f"data.val_files={_listed(map(_absolute, options.val_files.split(',')))}",
        f"trainer.default_local_dir={quoted(_absolute(options.output))}",
        f"trainer.nnodes={options.nodes}",
        f"trainer.n_gpus_per_node={options.gpus_per_node}",
    ]
    if options.ray_address:
        given.append(f"+{_RAY}.address={quoted(options.ray_address)}")
    asked = map(keys.placed, options.overrides)
    chosen = {keys.key_of(override): override for override in (*_PUBLISHED, *_PRACTICAL, *given, *presets, *asked)}

    def value(key: str) -> str:
        return chosen.get(key, "").partition("=")[2]

    def whole(key: str) -> int | None:
        return int(value(key)) if re.fullmatch(r"[0-9]+(_[0-9]+)*", value(key)) else None

    def default(override: str) -> None:
        chosen.setdefault(keys.key_of(override), override)

    # verl stops at the last epoch even if it has not reached the last step. An epoch has at least one step.
    default(f"trainer.total_epochs={whole('trainer.total_training_steps') or 1}")

    if value(f"{_MODEL}.path") != quoted(name):
        name = value(f"{_MODEL}.path").strip("'\"")
    limit = whole(CONTEXT_KEYS[options.backend])
    limit = limit or model.context_length(name, download=not options.dry_run) or sys.maxsize
    default(f"{_PROMPT}={min(_PUBLISHED_PROMPT, limit // 2)}")
    default(f"{_RESPONSE}={min(_PUBLISHED_RESPONSE, max(limit - (whole(_PROMPT) or 0), 1))}")
    if (prompt := whole(_PROMPT)) and (response := whole(_RESPONSE)):
        # verl tells vLLM to expect the model's whole context. For the default model that is 262,144 tokens, and vLLM
        # does not start unless its cache can hold as many. Nor does it start if told of more than the model takes.
        default(f"+{_ROLLOUT}.engine_kwargs.vllm.max_model_len={min(prompt + response, limit)}")
        default(f"{_ACTOR}.ppo_max_token_len_per_gpu={max(prompt + response, 16384)}")

    # Ray uploads these folders and puts them first on every worker's path. Other nodes get verl too, as only this
    # node's copy is known to be patched.
    specs = map(find_spec, WORKER_PACKAGES)
    packages = [PACKAGE, *(Path(spec.origin).parent for spec in specs if spec and spec.origin)]
    if verl and value(f"{_RAY}.address").strip("'\"") not in ("", "local"):
        packages.append(verl)
    modules = [*(quoted(str(package)) for package in packages), value(_MODULES).strip("[] ")]
    chosen[_MODULES] = f"+{_MODULES}=[{','.join(filter(None, modules))}]"
    return list(chosen.values())


def quoted(text: str) -> str:
    """`text` as a Hydra value that stays this very string."""
    if re.fullmatch(r"[A-Za-z0-9_.-]*/[A-Za-z0-9_./-]*", text):
        return text
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf would interpolate.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + ('\\"' if found[2] else ""), text) + '"'


def _listed(texts: Iterable[str]) -> str:
    return f"[{','.join(map(quoted, texts))}]"


def _absolute(path: str) -> str:
    """Workers on a cluster start in another folder."""
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))

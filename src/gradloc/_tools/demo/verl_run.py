"""The demo on verl 0.7.0: patch a copy, write the data, and launch the real trainer through `gradloc launch`."""

import math
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gradloc._tools.demo import planting, task
from gradloc._tools.demo.host import DemoError, Launch
from gradloc._tools.launch.overrides import quoted
from gradloc._tools.patching.copy import installed_verl

NEEDS = ("torch", "verl", "ray", "transformers", "math_verify", "cachetools", "einops")
EXTRA = "demo"
DESCRIPTION = "verl's trainer (Ray, two FSDP ranks)"
MIXTURE = False

_ACTOR, _ROLLOUT, _RAY = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "ray_kwargs.ray_init"

_OWN_RAY = (
    # Ray's resources are only names: verl wants a GPU and three CPUs for each rank.
    f"{_RAY}.num_cpus=8",
    f"+{_RAY}.num_gpus=2",
    f"+{_RAY}.include_dashboard=False",
    f"+{_RAY}.object_store_memory=200000000",
)
FSDP_ON_CPU = (
    "+actor_rollout_ref.model.override_config.attn_implementation=packed_sdpa",
    "actor_rollout_ref.model.enable_gradient_checkpointing=False",
    f"{_ACTOR}.fsdp_config.dtype=float32",  # Many CPUs emulate bf16, slowly.
)
ON_CPU = (
    f"{_ACTOR}.use_torch_compile=False",
    f"{_ROLLOUT}.name=cpu",
    f"{_ROLLOUT}.agent.num_workers=1",
    "data.dataloader_num_workers=0",
    "data.filter_overlong_prompts=False",
)
EXPERIMENT = (
    "data.train_batch_size=4",
    "data.max_prompt_length=48",
    "data.max_response_length=16",
    f"{_ROLLOUT}.n=4",
    f"{_ACTOR}.ppo_mini_batch_size=4",  # With a second update, PPO's clip could hide the fault.
    f"{_ACTOR}.ppo_max_token_len_per_gpu=256",
    "algorithm.rollout_correction.rollout_is=token",
    "algorithm.rollout_correction.rollout_is_threshold=1e9",
    f"trainer.total_training_steps={planting.MOST_STEPS}",
    "trainer.val_before_train=False",
    "trainer.test_freq=-1",
    "trainer.save_freq=-1",
    "trainer.resume_mode=disable",
)
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "gradloc._tools.demo.cpu_verl,gradloc._tools.demo.verl_planting",
    "CUDA_VISIBLE_DEVICES": "-1,-2",  # Two ids for Ray to hand out, and no device for CUDA.
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other busy program stalls the demo.
    "HYDRA_FULL_ERROR": "1",
}


def prepare(out: Path, model: Path, scratch: Path, backend: Sequence[str] = FSDP_ON_CPU) -> Launch:
    shutil.copytree(installed_verl(), scratch / "verl")
    gradloc = [sys.executable, "-m", "gradloc"]
    applied = subprocess.run([*gradloc, "apply", "--repo", str(scratch)], capture_output=True, text=True)
    if applied.returncode:
        raise DemoError(f"a copy of verl could not be patched: {applied.stderr.strip().removeprefix('error: ')}")
    data = _write_data(out / "data.parquet")
    options = {"--repo": scratch, "--model": model, "--output": out, "--nodes": 1, "--gpus-per-node": 2}
    command = [*gradloc, "launch", *(f"{flag}={value}" for flag, value in options.items())]
    files = [f"data.{split}_files={quoted(str(data))}" for split in ("train", "val")]
    environment = ENVIRONMENT | {"HF_DATASETS_CACHE": str(scratch / "datasets")}
    return Launch([*command, *backend, *files, *_OWN_RAY, *ON_CPU, *EXPERIMENT], environment)


def finished_step(line: str) -> tuple[int, float, float] | None:
    """The step, mean reward and gradient norm in a line of verl's console logger."""
    metrics = logged_metrics(line)
    if "actor/grad_norm" not in metrics:
        return None
    # A step that stops the run is logged before verl adds its own figures on the batch.
    reward = metrics.get("critic/score/mean", metrics.get("gradloc/health/reward", math.nan))
    return int(metrics["step"]), reward, metrics["actor/grad_norm"]


def logged_metrics(line: str) -> dict[str, float]:
    found = re.search(r"\bstep:\d+ - .*", line)
    pairs = re.findall(r"(\S+):(?:np\.\w+\()?(-?(?:\d[\d.e+-]*|nan|inf))", found[0]) if found else []
    return {name: float(value) for name, value in pairs}


def _write_data(path: Path) -> Path:
    import pyarrow
    from pyarrow import parquet

    rows = [
        {
            "data_source": "math_verify",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index},
        }
        for index, (question, answer) in enumerate(task.problems())
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path

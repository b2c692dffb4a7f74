"""Run the launcher as a user does, and read what it prints."""

import contextlib
import io
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gradloc import _cli

SCRIPT = Path(__file__).resolve().parents[2] / "run_experiment.sh"
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
ROW = {
    "data_source": "math_verify",
    "prompt": [{"role": "user", "content": "1 + 1?"}],
    "reward_model": {"ground_truth": "2"},
}
NO_GPU_STACK = (f"{ROLLOUT}.name=cpu", "+actor_rollout_ref.model.override_config.attn_implementation=sdpa")
VARIABLES = ["TRAIN_BACKEND", "MODEL_PATH", "TRAIN_FILES", "VAL_FILES", "OUTPUT_DIR"]
VARIABLES += ["NNODES", "GPUS_PER_NODE", "RAY_ADDRESS", "VERL_REPO"]


def script(*arguments, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    environment |= {"PYTHON": sys.executable, "HF_HUB_OFFLINE": "1", **variables}
    command = ["bash", str(SCRIPT), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)


def launch(*arguments, cwd=".", **variables):
    """`gradloc launch` in this process, which is quicker. Give --check or --dry-run."""
    assert {"--check", "--dry-run"} & set(arguments)
    out, errors = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        patch.chdir(cwd)
        for name in VARIABLES:
            patch.delenv(name, raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        try:
            status = _cli.main(["launch", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
    return SimpleNamespace(returncode=status, stdout=out.getvalue(), stderr=errors.getvalue())


def dry_run(*arguments, **options):
    """The Hydra overrides of the printed command."""
    result = launch("--dry-run", *arguments, **options)
    assert result.returncode == 0, result.stderr
    words = shlex.split(result.stdout)
    return words[words.index("verl.trainer.main_ppo") + 1 :]

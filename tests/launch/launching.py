"""Run run_experiment.sh as a user does, and read what it prints."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "run_experiment.sh"
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_VARIABLES = "MODEL_PATH TRAIN_FILES VAL_FILES OUTPUT_DIR NNODES GPUS_PER_NODE RAY_ADDRESS VERL_REPO"


def script(*arguments, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in _VARIABLES.split()}
    environment |= {"PYTHON": sys.executable, **variables}
    command = ["bash", str(SCRIPT), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)


def dry_run(*arguments, **options):
    """The Hydra overrides of the printed command."""
    result = script("--dry-run", *arguments, **options)
    assert result.returncode == 0, result.stderr
    words = shlex.split(result.stdout)
    return words[words.index("verl.trainer.main_ppo") + 1 :]

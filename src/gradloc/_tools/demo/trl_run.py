"""The demo on TRL: launch `trl_train.py`."""

import re
import sys
from pathlib import Path

from gradloc._tools.demo.host import Launch

NEEDS = ("torch", "transformers", "trl")
EXTRA = "trl"
DESCRIPTION = "TRL's GRPOTrainer (one process)"
MIXTURE = False


def prepare(out: Path, model: Path, scratch: Path) -> Launch:
    command = [sys.executable, "-m", "gradloc._tools.demo.trl_train", str(model), str(out), str(scratch)]
    return Launch(command, {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"})


def finished_step(line: str) -> tuple[int, float, float] | None:
    found = re.match(r"step (\d+): reward (\S+), grad_norm (\S+)", line)
    return (int(found[1]), float(found[2]), float(found[3])) if found else None

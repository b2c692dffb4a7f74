"""The readers on what verl's own loggers write, in whichever version of verl is installed."""

import math
import shutil
import sys

import pytest
from support.hosts import logged
from support.logs import rewards, series

from gradloc._runlog.read import read_log
from gradloc._tools.demo import isolation

pytestmark = pytest.mark.slow
# Steps 1 to 40, and a resume from step 30 that gets to 35. The many columns fill several blocks of W&B's file.
LAUNCHES = """
import os, sys
from pprint import pprint
import numpy as np
from support.logs import reward
from verl.utils.tracking import Tracking

os.chdir(sys.argv[1])
for run, (first, last) in enumerate([(1, 40), (31, 35)]):
    os.environ["VERL_FILE_LOGGER_PATH"] = f"file/launch-{run}.jsonl"
    config = {"actor_rollout_ref": {"actor": {"optim": {"lr": 1e-6}}}, "trainer": {"total_training_steps": 500}}
    pprint(config)
    tracking = Tracking("project", "name", ["console", "file", "tensorboard", "wandb"], config)
    tracking.log({"val-core/gsm8k/acc/mean@1": np.float64(0.25)}, first - 1)
    for step in range(first, last + 1):
        data = {"critic/score/mean": reward(step, run), "actor/grad_norm": np.float64("nan" if step == 7 else 2)}
        tracking.log(data | {f"timing_s/part_{part}": 1.0 for part in range(80)}, step)
    for name in ("file", "tensorboard", "wandb"):
        tracking.logger.pop(name).finish()
"""
REWARDS = rewards(range(1, 31)) | rewards(range(31, 36), run=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    (folder / "file").mkdir()
    variables = logged.environment(folder) | {"TENSORBOARD_DIR": str(folder / "tensorboard")}
    with open(folder / "train.log", "w") as log:
        status = isolation.run([sys.executable, "-c", LAUNCHES, str(folder)], variables, on_line=log.write, timeout=300)
    assert status == 0, (folder / "train.log").read_text()
    return folder


@pytest.mark.parametrize("given", ["train.log", "file", "tensorboard", "wandb", "."])
def test_every_logger_gives_the_resumed_run(folder, given):
    log = read_log(folder / given)
    assert series(log) == pytest.approx(REWARDS)
    assert (series(log, "validation"), log.host) == ({0: 0.25, 30: 0.25}, "verl")
    assert [step for step, norm in series(log, "grad_norm").items() if math.isnan(norm)] == [7]
    assert not any("several runs" in note for note in log.notes)
    if given not in ("file", "tensorboard"):
        assert (log.planned_steps, log.config["actor_rollout_ref.actor.optim.lr"]) == (500, 1e-6)


@pytest.mark.parametrize("pattern", ["tensorboard/events*", "wandb/offline-run-*/*.wandb"])
def test_a_file_that_is_still_being_written(folder, tmp_path, pattern):
    whole = max(folder.glob(pattern), key=lambda file: file.stat().st_size)
    copy, lengths = shutil.copy(whole, tmp_path), set()
    for size in range(whole.stat().st_size, 20_000, -9973):
        with open(copy, "r+b") as file:
            file.truncate(size)
        found = series(read_log(tmp_path))
        assert found == pytest.approx(rewards(range(1, len(found) + 1)))
        lengths.add(len(found))
    assert len(lengths) > 5

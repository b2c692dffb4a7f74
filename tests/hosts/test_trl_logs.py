"""The readers on all that a real run of TRL leaves behind, with no GradLoc in it."""

import json
import sys

import pytest
from support.hosts import logged
from support.logs import series

from gradloc._runlog.read import read_log
from gradloc._tools.demo import isolation

pytestmark = pytest.mark.slow
# It logs every second step, dies after step 8, and is resumed from step 6.
TRAIN = """
import random, sys
from pathlib import Path
import wandb
from support.hosts.on_trl import build
from support.hosts.scene import Scene
from transformers import TrainerCallback

class Dies(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 8:
            raise InterruptedError

def score(prompts, **_):
    return [draws.random() for _ in prompts]

folder, draws = Path(sys.argv[1]), random.Random(0)
options = dict(max_steps=12, logging_steps=2, save_steps=6, save_strategy="steps", eval_steps=4, eval_strategy="steps")
options |= dict(rewards=score, report_to=["tensorboard", "wandb"], disable_tqdm=False, per_device_eval_batch_size=4)
trainer = build(Scene(), folder, **options)
trainer.add_callback(Dies())
try:
    trainer.train()
except InterruptedError:
    wandb.finish()
trainer = build(Scene(), folder, **options)
trainer.train(resume_from_checkpoint=str(folder / "checkpoint-6"))
wandb.finish()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    variables = logged.environment(folder) | {"TENSORBOARD_LOGGING_DIR": str(folder / "runs")}
    with open(folder / "train.log", "w") as log:
        status = isolation.run([sys.executable, "-c", TRAIN, str(folder)], variables, on_line=log.write, timeout=400)
    assert status == 0, (folder / "train.log").read_text()
    return folder


@pytest.mark.parametrize("given", ["train.log", "runs", "wandb", "checkpoint-6", "."])
def test_every_log_gives_the_trainers_own_history(folder, given):
    history = json.loads((folder / "checkpoint-12/trainer_state.json").read_text())["log_history"]
    log = read_log(folder / given)
    assert (log.host, log.planned_steps, [row.step for row in log.rows]) == ("trl", 12, [2, 4, 6, 8, 10, 12])
    names = {"reward": "reward", "grad_norm": "grad_norm", "loss": "loss", "validation": "eval_reward"}
    for metric, column in (names | {"reward_part/score": "rewards/score/mean"}).items():
        expected = {entry["step"]: entry[column] for entry in history if column in entry}
        assert expected and series(log, metric) == pytest.approx(expected, rel=1e-3)
    assert not any("several runs" in note for note in log.notes)

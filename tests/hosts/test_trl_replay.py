"""One TRL run with a planted token: its text reaches both loggers, and its checkpoint replays its record."""

import sys

import pytest
from support.hosts import logged
from support.hosts.scene import Scene

import gradloc
from gradloc._tools.demo import isolation

# A process of its own, so that W&B has no network.
TRAIN = """
import sys
from pathlib import Path
from gradloc.hosts.trl import attach
from support.hosts.on_trl import build
from support.hosts.scene import TAU, Scene

options = {"report_to": ["tensorboard", "wandb"], "logging_steps": 10, "max_steps": 2, "temperature": 0.9}
trainer = build(Scene().plant_mismatch(5, 11), Path(sys.argv[1]), **options)
attach(trainer, grad_norm_threshold=TAU, on_spike="stop")
trainer.train()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("trl"), []
    command = [sys.executable, "-c", TRAIN, str(folder)]
    assert isolation.run(command, logged.environment(folder), on_line=lines.append, timeout=400) == 0, "".join(lines)
    return folder


def test_text_reaches_both_loggers(run):
    assert list(logged.in_tensorboard(run, "spikes")) == [1]
    for read in (logged.in_tensorboard, logged.in_wandb):
        [[spike]], [[conclusion]] = read(run, "spikes").values(), read(run, "conclusion").values()
        assert spike.startswith("spike at step 1") and "token_mismatch" in spike
        assert conclusion.startswith("The run ")


def test_the_checkpoint_of_a_stop_replays_the_spike(run):
    (record,) = run.glob("bisect_dump/spike_*.json")
    result = gradloc.replay(record, run / "checkpoint-1")
    (culprit,) = result.culprits
    assert (culprit.position, result.temperature, result.conclusion, result.warnings) == (11, 0.9, "data", [])
    assert culprit.log_prob == pytest.approx(culprit.recorded_log_prob, abs=1e-4)
    assert culprit.token_grad_norm == pytest.approx(culprit.recorded_token_grad_norm, rel=1e-4)


@pytest.mark.parametrize(("host", "options"), [("trl-ddp", {}), ("verl-0.9.1-fsdp2", {"entropy_coeff": 0.1})])
def test_rows_from_two_ranks_replay(train, tmp_path, host, options):
    scene = Scene().plant_mismatch(2, 0).plant_mismatch(13, 20)
    train(host, scene, folder=tmp_path, **options)
    (record,) = tmp_path.glob("bisect_dump/spike_*.json")
    result = gradloc.replay(record, scene.save(tmp_path / "model"))
    assert len(result.culprits) == 2 and (result.conclusion, result.warnings) == ("data", [])
    for each in result.culprits:
        assert each.token_grad_norm == pytest.approx(each.recorded_token_grad_norm, rel=1e-4)

"""verl 0.9.1's asynchronous trainers, through their own launchers on Ray. The rollout plants the faults.

The rollout and the transfer of weights to it are stand-ins. Which update gets a sample depends on timing, so the tests
take a spike's step from its record, and hold verl's own logs and checkpoints against that.
"""

import json
import re

import pytest
from support.hosts.launched import ACTOR, ROLLOUT, launch

from gradloc._tools.report.load import load

pytestmark = pytest.mark.slow
STOP = f"++{ACTOR}.gradloc.on_spike=stop"
COMMON = f"trainer.n_gpus_per_node=1 trainer.logger=[console] {ACTOR}.ppo_mini_batch_size=1"
APART = f"""
    {COMMON} {ROLLOUT}.checkpoint_engine.backend=canned
    {ROLLOUT}.checkpoint_engine.custom_backend_module=support.hosts.canned_transfer
"""
EXPERIMENTAL = f"""
    {APART} actor_rollout_ref.hybrid_engine=False rollout.n_gpus_per_node=1
    algorithm.rollout_correction.bypass_mode=False
"""
V1 = "verl.trainer.main_ppo"
# The launcher, its overrides, and the updates under one step number.
TRAINERS = {
    "colocate_async": (V1, f"{COMMON} trainer.v1.trainer_mode=colocate_async data.train_batch_size=1", 1),
    "separate_async": (
        V1,
        f"{APART} trainer.v1.trainer_mode=separate_async data.train_batch_size=4 {ROLLOUT}.nnodes=1 "
        f"{ROLLOUT}.n_gpus_per_node=1",
        4,
    ),
    "one step off": (
        "verl.experimental.one_step_off_policy.main_ppo",
        f"{EXPERIMENTAL} data.train_batch_size=1 hydra.searchpath=[pkg://verl.trainer.config]",
        1,
    ),
    "fully async": (
        "verl.experimental.fully_async_policy.fully_async_main",
        f"{EXPERIMENTAL} data.train_batch_size=0",
        4,
    ),
}


def prompts(count, planted):
    return [f"the longest of all prompts {index}" if index in planted else str(index) for index in range(count)]


def in_console(log, name):
    """What verl's console logger printed for a metric: each step and value."""
    return [(int(a), float(b)) for a, b in re.findall(rf"step:(\d+) (?:.* )?{name}:(?:np\.float64\()?([-\d.e]+)", log)]


def assert_logged_as_in_the_health_log(log, run):
    assert (run.rollbacks, run.unrecorded, run.skipped) == ([], set(), [])
    for name in ("spikes", "spikes_total", "stopped", "grad_norm", "health/reward"):
        written = [(line.global_step, pytest.approx(line.metrics[f"gradloc/{name}"])) for line in run.health]
        assert in_console(log, f"gradloc/{name}") == written
    assert "actor/gradloc" not in log and "gradloc/text" not in log and "sends no step number" not in log


@pytest.mark.parametrize("trainer", ["colocate_async", "one step off", "fully async"])
def test_stop_saves_the_checkpoint_of_the_spikes_step(tmp_path, trainer):
    launcher, overrides, updates = TRAINERS[trainer]
    planted = 2 * updates + updates // 4
    log = launch(tmp_path, launcher, prompts(40, {planted}), f"{overrides} {STOP} trainer.total_epochs=1")
    run = load(tmp_path / "out")
    (record,) = (spike.record for spike in run.spikes)
    step, (culprit,) = record.global_step, record.culprits
    assert (culprit.position, record.remedy.action, record.step_is_counted) == (5, "stopped", False)
    assert step > 1 and f"prompts {planted}" in culprit.context.before
    assert [(line.global_step, len(line.steps)) for line in run.health] == [
        *((earlier, updates) for earlier in range(1, step)),
        (step, record.mini_batch + 1),
    ]
    assert_logged_as_in_the_health_log(log, run)
    assert [each.name for each in (tmp_path / "out").glob("global_step_*")] == [f"global_step_{step}"]
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == str(step)
    state = json.loads((tmp_path / f"out/global_step_{step}/actor/gradloc_state.json").read_text())
    assert (state["global_step"], state["spikes"]) == (step, 1)
    assert f"The checkpoint of step {step} is saved" in log


def test_each_spike_among_a_steps_updates_has_its_record_and_is_counted_once(tmp_path):
    launcher, overrides, updates = TRAINERS["separate_async"]
    planted = {1, 4, 5, 6, 7}  # more than there are steps
    log = launch(tmp_path, launcher, prompts(40, planted), f"{overrides} trainer.total_training_steps=3")
    run = load(tmp_path / "out")
    assert [(line.global_step, len(line.steps)) for line in run.health] == [(step, updates) for step in (1, 2, 3)]
    assert len((run.folder / "health.jsonl").read_text().splitlines()) == 3
    found = [spike.record.culprits[0].sample["index"] for spike in run.alarms]
    assert len(found) == len(set(found)) == len(run.spikes) > 3 and set(found) <= planted
    assert run.health[-1].metrics["gradloc/spikes_total"] == len(found)
    assert_logged_as_in_the_health_log(log, run)

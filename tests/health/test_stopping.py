"""`on_failure=stop`, and the warning's words on checkpoints. All falls of the reward are planted."""

import shutil
from importlib import import_module

import pytest
from support.curves import around, batches, diagnosed, ramp, together
from support.ranks import RankPool
from support.small_loop import SmallLoop, flat

from gradloc._diagnose.rotation import Rotation
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.load import load

RISE = ramp(0.3, 0.8, 30) + [0.8] * 29  # so that a fall begins at step 60
ACTOR = "actor_rollout_ref.actor"


@pytest.mark.parametrize("seed", range(10))
def test_a_clear_collapse_is_stopped_within_20_steps(seed):
    assert 60 + 12 < diagnosed(batches(RISE + [0.05] * 60, seed)).would_stop_at <= 60 + 20


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dip", [[0.1] * 4, [0.1] * 10, [0.1] * 15, [0.1] * 6 + ramp(0.1, 0.8, 16)], ids=len)
def test_a_dip_is_sat_out(dip, seed):
    found = diagnosed(around(RISE + dip + [0.8] * 80, seed=seed))
    assert "failed" in [turn.state for turn in found.history] and found.would_stop_at is None


def test_a_run_that_is_only_at_risk_or_flat_is_never_stopped():
    at_risk = diagnosed(together(around(RISE + [0.8] * 60), around([0.3] * 59 + [6] * 60, name="entropy")))
    assert (at_risk.conclusion.state, at_risk.would_stop_at) == ("at_risk", None)
    assert diagnosed(around([0.3] * 300)).would_stop_at is None


def test_one_low_validation_score_is_not_enough():
    def scores(low):
        rows = around(RISE + [0.8] * 141)
        for step in range(10, 201, 10):
            rows[step - 1]["validation"] = 0.05 if step in low else 0.7 + step % 30 / 1000
        return diagnosed(rows)

    assert scores([100, 110]).would_stop_at is None
    assert scores(range(100, 201)).would_stop_at == 121


def test_a_run_whose_gradient_stays_nan_is_stopped():
    rows = [{"reward": 0.5, "grad_norm": 1.0 if step < 40 else float("nan")} for step in range(1, 100)]
    assert 40 + 12 < diagnosed(rows).would_stop_at <= 40 + 20


def train(loop, steps, folder=None, reward=lambda step: 0.8 if step < 20 else 0.1):
    """Returns the step that said `stop`, and its metrics."""
    for step in steps:
        before = flat(loop.model.parameters())
        outcome, _ = loop.backward().finish(step)
        loop.update()
        metrics = loop.watcher.finish_batch({"reward": reward(step) + step % 3 / 100})
        if folder and (step % 8 == 0 or outcome.stop):
            loop.watcher.save(folder / f"saved {step}")
        if outcome.stop:
            assert not outcome.apply and not outcome.spike and before.equal(flat(loop.model.parameters()))
            return step, metrics
    return None, metrics


def test_a_loop_is_told_to_stop_only_if_it_asks_and_a_resumed_one_gets_its_chance(tmp_path, caplog):
    stopped, metrics = train(SmallLoop(tmp_path / "report", size=1), range(1, 60))
    assert (stopped, metrics["gradloc/state"]) == (None, 3)

    def loop():
        return SmallLoop(tmp_path, size=1, grad_norm_threshold=None, on_failure="stop")

    stopped, metrics = train(loop(), range(1, 60), tmp_path)
    assert 20 + 12 < stopped <= 20 + 20 and metrics["gradloc/stopped"] == 1
    assert f"The last good checkpoint is {tmp_path / 'saved 16'}." in caplog.text

    (preempted := loop()).watcher.load(tmp_path / "saved 32")
    assert train(preempted, range(33, 60))[0] == stopped
    (again := loop()).watcher.load(tmp_path / f"saved {stopped}")
    assert train(again, range(stopped + 1, 99))[0] > stopped + 12


def test_a_checkpoint_that_is_gone_is_not_named(tmp_path, caplog):
    loop = SmallLoop(tmp_path, size=1)
    train(loop, range(1, 20), tmp_path)
    for each in tmp_path.glob("saved *"):
        shutil.rmtree(each)
    train(loop, range(20, 30), tmp_path)
    assert "no checkpoint from before the trouble that is still there" in caplog.text


def stop_with_other_rewards_on_each_rank(folder):
    import torch.distributed as dist

    loop = SmallLoop(folder, size=1, wrapper="DDP", on_failure="stop")
    return train(loop, range(1, 60), reward=lambda step: 0.8 if step < 20 or dist.get_rank() else 0.1)[0]


def test_all_ranks_stop_together_even_if_their_metrics_differ(ranks, tmp_path):
    first, second = ranks(2, stop_with_other_rewards_on_each_rank, tmp_path)
    assert first == second is not None


@pytest.mark.parametrize("kept", [1, 2, 3])
def test_the_step_of_the_deletion_is_that_of_a_rotation_played_through(kept):
    for saved in ([10], [10, 20], [10, 20, 30])[:kept]:
        there = list(saved)
        while 10 in there:
            there = [*there, there[-1] + 10][-kept:]
        assert f"at step {there[-1]}." in Rotation("limit", kept, 10).threat(saved, before_resume=True)
    assert Rotation("limit", kept, 10, spares_earlier=True).threat([10], before_resume=True) == ""


@pytest.mark.slow
def test_patched_verl_stops_a_real_collapse_and_its_last_save_deletes_nothing(tmp_path, monkeypatch):
    """Its learning rate warms up far too high. The checkpoints are saved and rotated by verl's own code."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder, rate = tmp_path / "run", [f"{ACTOR}.optim.lr=0.06", f"{ACTOR}.optim.lr_warmup_steps=60"]
    stop = [f"{ACTOR}.gradloc.on_failure=stop", "trainer.save_freq=4", "trainer.max_actor_ckpt_to_keep=3"]
    with RankPool(mix_devices=True) as pool:
        (learnt,) = pool.run(1, lambda: import_module("support.learning.on_verl").learn(folder, 80, rate + stop))
    last = max(learnt.rewards)
    assert last < 70 and f"stopped the run at step {last}" in learnt.stop_message
    assert len(list(folder.glob("global_step_*/actor"))) == 3 + 1
    assert "With trainer.max_actor_ckpt_to_keep=3" in (folder / "bisect_dump/health.jsonl").read_text()
    back = way_back(load(folder))
    assert back.checkpoint is None and "from after the trouble began" in back.advice.text  # verl leaves empty folders

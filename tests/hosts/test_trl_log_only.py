"""Trainers that GradLoc cannot search, and evaluations in either mode. The reward's fall is planted."""

import pytest
from support.hosts.logged_checks import (
    assert_explain_agrees,
    assert_only_the_log_was_watched,
    assert_the_fall_was_told,
    explained,
    run,
)

UNSEARCHED = "grpo_with_a_new_loss"


def test_a_fall_is_told_live_and_afterwards_and_the_same_across_a_resume(ranks, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 20}
    (whole,) = run(ranks, 1, UNSEARCHED, tmp_path, **saving)
    assert_only_the_log_was_watched(whole, "are unknown")
    assert_the_fall_was_told(whole)
    afterwards = assert_explain_agrees(tmp_path, whole)
    needs = " ".join(each["needs"] for each in afterwards["not_checked"])
    assert "it read only the log" in needs and "attach(trainer)" not in needs

    (resumed,) = run(ranks, 1, UNSEARCHED, tmp_path, resume=str(tmp_path / "checkpoint-20"), **saving)
    before, after = resumed.lines[20:40], resumed.lines[40:]
    assert [line["global_step"] for line in after] == list(range(21, 41))
    assert (after[0]["run"], after[0]["resumed_from"]) == (before[0]["run"], before[0]["attempt"])
    assert [line["conclusion"]["state"] for line in after] == [line["conclusion"]["state"] for line in before]
    assert_explain_agrees(tmp_path, resumed)


@pytest.mark.parametrize("build", ["grpo", UNSEARCHED])
def test_a_failed_run_is_stopped_on_all_ranks_and_its_last_good_checkpoint_outlives_that(ranks, tmp_path, build):
    options = {"save_strategy": "steps", "save_steps": 20, "save_total_limit": 2, "max_steps": 80, "logging_steps": 2}
    result, other = run(ranks, 2, build, tmp_path, {"on_failure": "stop"}, **options)
    last = result.lines[-1]["global_step"]
    assert 25 + 15 < last <= 25 + 20 and other.logged[-1]["step"] == last
    assert {each.name for each in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{step}" for step in (20, 40, last)}
    warning = next(each for each in result.messages if "has failed" in each)
    assert f"The last good checkpoint is {tmp_path / 'checkpoint-20'}. With save_total_limit=2" in warning
    assert "after 2 more saves, at step 60" in warning
    states = [each["gradloc/state"] for each in result.logged if "gradloc/state" in each]
    assert set(states) <= {-1, 0, 1, 2, 3} and (states[0], states[-1]) == (-1, 3)
    afterwards = assert_explain_agrees(tmp_path, result)
    assert f"GradLoc stopped the run at step {last}, once its failure" in afterwards["explanation"]


def test_a_distillation_trainer_is_watched_and_trains_as_it_would(ranks, tmp_path):
    options = {"max_steps": 30, "logging_steps": 2, "learning_rate": 1e-3}
    watched, other = run(ranks, 2, "distillation", tmp_path, **options)
    plain, _ = run(ranks, 2, "distillation", tmp_path / "plain", None, **options)
    assert watched.weights == plain.weights and other.messages == []
    assert_only_the_log_was_watched(watched, "DistillationTrainer")
    assert {line["conclusion"]["cause"] for line in watched.lines} == {None}
    assert_explain_agrees(tmp_path / "bisect_dump", watched)
    with pytest.raises(RuntimeError, match="on_spike=skip cannot work without the gradient"):
        run(ranks, 1, "distillation", tmp_path, {"on_spike": "skip"})


def test_the_asynchronous_trainer_is_watched(ranks, tmp_path):
    (result,) = run(ranks, 1, "asynchronous", tmp_path)
    assert_only_the_log_was_watched(result, "AsyncGRPOTrainer")
    assert_the_fall_was_told(result)
    assert_explain_agrees(tmp_path, result)


def test_the_configured_rate_needs_no_gradient(ranks, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "lr_scheduler_type": "constant"}
    run(ranks, 1, UNSEARCHED, tmp_path, max_steps=1, learning_rate=1e-3, **options)
    options |= {"max_steps": 2, "learning_rate": 1e-5, "resume": True}
    (result,) = run(ranks, 1, UNSEARCHED, tmp_path, {"use_configured_lr": True}, **options)
    assert result.lines[-1]["metrics"]["learning_rate"] == 1e-5


@pytest.mark.parametrize("build", ["grpo", UNSEARCHED])
@pytest.mark.parametrize(
    ("options", "evaluated"),
    [({"eval_strategy": "steps", "eval_steps": 3, "logging_steps": 2}, [3, 4]), ({"eval_strategy": "epoch"}, [4])],
    ids=["steps", "epoch"],
)
def test_an_evaluation_is_in_its_own_steps_line_and_so_is_the_last_step(ranks, tmp_path, build, options, evaluated):
    options = options | {"max_steps": -1, "num_train_epochs": 1, "evaluation_sets": ("held", "other")}
    (result,) = run(ranks, 1, build, tmp_path, **options)
    scores = {line["global_step"]: line["metrics"].get("gradloc/health/validation") for line in result.lines}
    expected = {
        step: sum(
            each.get(f"eval_{name}_reward", 0)
            for each in result.logged
            if each["step"] == step
            for name in ("held", "other")
        )
        / 2
        for step in evaluated
    }
    assert {step: score for step, score in scores.items() if score is not None} == pytest.approx(expected)
    assert min(expected.values()) > 5 and len(scores) == len(result.lines)
    assert result.lines[0]["setup"]["config"]["max_steps"] == 4
    if build == "grpo":
        assert all("gradloc/spikes_total" in each for each in result.logged if "loss" in each)
    lacking = {each["name"]: each["needs"] for each in explained(tmp_path)["not_checked"]}
    assert lacking["validation_fall"].endswith(f"the log has {len(evaluated)}")

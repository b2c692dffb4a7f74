"""Symptoms, states and their words, on made-up logs of the shapes that real runs have."""

import math
import random

import pytest
from support.curves import alarms, around, batches, diagnosed, names, ramp, times, together

from gradloc._diagnose.advice import Option, advise
from gradloc._diagnose.symptoms import SYMPTOMS
from gradloc._record import Setup
from gradloc.hosts._known import host_for

LEARNS = ramp(0.2, 0.8, 60) + [0.8] * 140


def symptom(found, name):
    [only] = [each for each in found.symptoms if each.name == name]
    return only


def learning_with(name, levels, **noise):
    return diagnosed(together(batches(LEARNS, prompts=32), times(levels, name, **noise)))


def test_healthy_has_to_be_earned():
    assert diagnosed(batches(LEARNS)).conclusion.state == "healthy"
    assert diagnosed(batches([0.4] * 12)).conclusion.state == "too_early"
    assert diagnosed(times([1.0] * 100, "grad_norm")).conclusion.state == "flat"


def test_a_flat_run_is_told_how_large_a_gain_its_noise_could_hide():
    def hidden(prompts):
        found = diagnosed(batches([0.4] * 100, prompts=prompts))
        assert (found.conclusion.state, found.conclusion.cause, names(found)) == ("flat", None, ["no_progress"])
        assert found.conclusion.advice.text
        return float(found.conclusion.explanation.split("A gain of up to ")[1].split()[0])

    assert hidden(1) > 2 * hidden(16)
    gains = [diagnosed(batches([0.4] * 50 + [0.4 + 2 * hidden(16)] * 50, seed)) for seed in range(5)]
    assert {each.conclusion.state for each in gains} == {"healthy"}


@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 0)])
def test_a_task_that_is_solved_from_the_start_is_healthy_and_one_that_is_never_solved_is_not(wrong, right):
    def state(accuracy):
        steps = [each | {"reward": each["reward"] + wrong} for each in batches([accuracy] * 80, prompts=32)]
        return diagnosed(steps).conclusion.state

    assert (state(0.95), state(0.05)) == ("healthy", "flat")


def test_a_task_that_gets_solved_with_rewards_of_minus_one_and_zero_is_healthy():
    steps = [each | {"reward": each["reward"] - 1} for each in batches(ramp(0.3, 1, 30) + [1] * 200)]
    found = diagnosed(steps)
    assert found.conclusion.state == "healthy" and not alarms(found)


def test_the_validation_score_can_show_the_progress_that_noisy_rewards_hide():
    steps = batches([0.6] * 200, prompts=1)
    for step, score in zip(steps[::25], [0.16, 0.45, 0.44, 0.46, 0.43, 0.45, 0.44, 0.45], strict=True):
        step["validation"] = score
    assert "The validation score rose from 0.16" in diagnosed(steps).conclusion.explanation


def test_a_validation_score_that_falls_while_the_reward_rises_is_a_failure():
    steps = batches(ramp(0.3, 0.9, 120))
    for step, score in zip(
        steps[9::10], [0.3, 0.4, 0.5, 0.55, 0.54, 0.55, 0.5, 0.42, 0.3, 0.22, 0.2, 0.18], strict=True
    ):
        step["validation"] = score
    found = diagnosed(steps)
    assert (found.conclusion.state, names(found)) == ("failed", ["validation_fall"])


def test_one_huge_reward_does_not_hide_a_later_fall():
    steps = batches([0.8] * 30 + [0.0] * 10)
    steps[9] |= {"reward": 100.0, "reward_std": 300.0}
    found = diagnosed(steps)
    assert (found.conclusion.state, symptom(found, "reward_fall").since_step) == ("failed", 31)


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_fall_is_dated_from_where_it_began(seed):
    found = diagnosed(batches([0.8] * 100 + ramp(0.8, 0.2, 400), seed, prompts=32))
    assert found.conclusion.state == "failed" and 70 < found.conclusion.since_step < 130


def test_a_noisy_rising_reward_does_not_fall():
    for seed in range(5):
        draw = random.Random(seed)
        found = diagnosed([{"reward": draw.choice([-3, 0, 0, 4, 13 * part, 20 * part])} for part in ramp(0, 1, 400)])
        assert found.conclusion.state == "healthy" and not alarms(found)


def test_one_or_two_bad_batches_are_no_fall():
    for count in (1, 2):
        assert not alarms(diagnosed(around([0.8] * 20 + [0.1] * count + [0.8] * 20)))


@pytest.mark.parametrize("rows", range(8, 44))
def test_a_collapse_to_where_a_short_log_began_is_found_at_its_third_value(rows):
    rise = ramp(0, 0.9, rows // 2) + [0.9] * (rows - rows // 2)
    assert alarms(diagnosed(around(rise + [0.1] * 10, 0.01, seed=rows), every=10))[0] == 10 * (rows + 3)


def failed_at(rewards):
    """In a run that has a cause from its start."""
    found = diagnosed([each | {"masked_share": 0.95, "equal_reward_share": 0.0} for each in rewards])
    assert found.conclusion.cause == "masked_responses"
    return next((turn.step for turn in found.history if turn.state == "failed"), None)


@pytest.mark.parametrize("prompts", [1, 2, 4, 8])
def test_a_lucky_first_batch_does_not_make_a_failure_of_a_run_at_risk(prompts):
    runs = [batches([0.5] * 10, seed, prompts=prompts) for seed in range(100)]
    assert sum(failed_at(each) is not None for each in runs) <= 3


def test_a_run_that_its_first_update_has_ruined_has_failed():
    steps = [failed_at(batches([0.6] + [0.05] * 9, seed)) for seed in range(20)]
    assert sum(step is not None for step in steps) >= 18


@pytest.mark.parametrize("length", [4, 6])
def test_a_dip_is_over_three_steps_after_it_has_passed_and_stays_listed(length):
    found = diagnosed(around([0.9] * 20 + [0.3] * length + [0.9] * 30))
    assert [(turn.step, turn.state) for turn in found.history[-2:]] == [(23, "failed"), (23 + length, "healthy")]
    dip = symptom(found, "reward_fall")
    assert (dip.since_step, dip.until_step) == (21, 20 + length) and dip.text in found.conclusion.explanation


@pytest.mark.parametrize("levels", [[0.2] * 6 + [0.5] * 30, [0.4] * 20 + [0.8] * 3 + [0.4] * 5])
def test_a_fall_is_not_over_with_half_of_it_made_up_nor_with_a_few_lucky_steps(levels):
    assert diagnosed(around([0.8] * 20 + levels)).history[-1].step == 23


def test_a_run_that_sinks_by_dips_is_held_against_its_best():
    levels = [0.9] * 20 + [each for level in (0.75, 0.6, 0.5) for each in [0.1] * 3 + [level] * 4] + [0.5] * 12
    found = diagnosed(around(levels))
    assert found.conclusion.state == "failed" and found.symptoms[-1].before > 0.8


def test_an_entropy_that_explodes_is_told_first_and_equal_rewards_are_not_its_cause():
    entropy = times([0.15] * 30 + [0.5, 1.5, 4] + [7.6] * 47, "entropy")
    found = diagnosed(together(batches([0.8] * 33 + [0.0] * 47), entropy))
    assert names(found) == ["entropy_rise", "reward_fall"] and {turn.cause for turn in found.history} == {
        None,
        "unknown",
    }
    assert found.conclusion.explanation.startswith(found.symptoms[0].text)
    assert "entropy bonus" in found.conclusion.advice.text


def test_rewards_that_vanish_under_an_unchanged_policy_are_the_cause():
    found = diagnosed(together(batches([0.8] * 33 + [0.0] * 200), times([0.15] * 233, "entropy")))
    assert (found.conclusion.state, found.conclusion.cause, found.conclusion.since_step) == ("failed", "no_signal", 34)


def test_a_climbing_norm_is_a_warning_long_before_the_reward_falls():
    norms = times([1.0] * 175 + [1.025**step for step in range(175)], "grad_norm", noise=0.25)
    found = diagnosed(together(batches(ramp(0.2, 0.95, 40) + [0.95] * 286 + [0.3] * 24, prompts=32), norms))
    assert names(found) == ["norm_growth", "reward_fall"] and alarms(found)[0] < 300
    assert 170 < found.conclusion.since_step < 250 and symptom(found, "reward_fall").since_step == 327


@pytest.mark.parametrize(
    ("metric", "name", "first", "mild", "extreme"),
    [
        ("entropy", "entropy_rise", 0.15, 0.6, 3),
        ("length", "length_collapse", 600, 150, 5),
        ("grad_norm", "norm_growth", 0.2, 1, 5),
        ("kl", "kl_growth", 0.01, 0.8, 20),
        ("gap", "gap_growth", 0.01, 0.05, 0.4),
    ],
)
def test_a_change_is_listed_and_matters_only_at_an_extreme(metric, name, first, mild, extreme):
    for level, state in ((mild, "healthy"), (extreme, "at_risk")):
        found = learning_with(metric, [first] * 100 + [level] * 100)
        assert (found.conclusion.state, names(found), found.symptoms[0].since_step) == (state, [name], 101)
        assert (found.symptoms[0].before, found.symptoms[0].after) == pytest.approx((first, level), rel=0.2)


def test_a_growing_norm_matters_sooner_in_company():
    norms, entropies = times([0.2] * 100 + [1] * 100, "grad_norm"), times([0.15] * 100 + [0.6] * 100, "entropy")
    assert diagnosed(together(batches(LEARNS), norms, entropies)).conclusion.state == "at_risk"


def test_responses_that_run_into_the_limit_are_an_alarm_with_or_without_their_share():
    lengths = times([250] * 100, "length") + [{"length": 512.0}] * 100
    shares = around([0.05] * 100, name="truncated_share") + [{"truncated_share": 1.0}] * 100
    for series, listed in (([lengths], ["length_growth"]), ([lengths, shares], ["length_growth", "truncation"])):
        found = diagnosed(together(batches(LEARNS), *series))
        assert (found.conclusion.state, names(found)) == ("at_risk", listed)


def test_a_kl_divergence_that_is_large_almost_at_once_has_grown():
    assert names(learning_with("kl", [0.002] + [3] * 199)) == ["kl_growth"]


def test_a_zero_gradient_matters_only_where_rewards_differ():
    norms = times([0.5] * 100, "grad_norm") + [{"grad_norm": 0.0}] * 100
    found = diagnosed(together(batches(LEARNS), norms))
    assert (found.conclusion.state, names(found), found.conclusion.since_step) == ("at_risk", ["zero_gradient"], 101)
    assert not alarms(diagnosed(together(batches(ramp(0.2, 1, 100) + [1] * 100), norms)))


def test_an_overflow_is_listed_and_lasting_nans_are_a_failure():
    once = learning_with("grad_norm", [1] * 100 + [math.nan] + [1] * 99)
    assert not alarms(once) and (once.symptoms[0].since_step, once.symptoms[0].until_step) == (101, 101)
    assert not alarms(learning_with("grad_norm", [math.inf] * 5 + [1] * 195))
    lasting = learning_with("grad_norm", [1] * 100 + [math.nan] * 100).conclusion
    assert (lasting.state, lasting.cause, lasting.since_step) == ("failed", "nonfinite", 101)


def test_a_kl_divergence_that_is_not_in_use_is_only_not_checked():
    found = learning_with("kl", [math.nan] * 200)
    assert not found.symptoms and "kl_growth" in [each.name for each in found.not_checked]


def test_a_standing_difference_between_the_passes_is_no_step_size():
    assert not alarms(learning_with("update_kl", [0.4] * 200, noise=0.4))
    steps = together(batches(LEARNS), times([1e-4] * 100 + [0.05] * 100, "update_kl"), times([800] * 200, "length"))
    assert diagnosed(steps).conclusion.cause == "step_size"


def test_a_log_with_a_row_every_ten_steps_is_told_in_steps():
    found = diagnosed(batches([0.8] * 20 + [0.1] * 6, prompts=64), every=10)
    assert (found.conclusion.since_step, found.last_step, alarms(found)) == (210, 260, [230])


def test_a_log_that_stops_long_before_its_last_step_says_so():
    def ending(planned):
        return diagnosed(batches(LEARNS), planned_steps=planned).ending

    assert "at step 200 of 1,000" in ending(1000)[0] and not ending(205)


def test_what_the_log_lacks_is_named_with_the_hosts_setting():
    steps = together(batches(LEARNS), times([0.3] * 50, "entropy") + [{}] * 150)
    needs = {each.name: each.needs for each in diagnosed(steps, host="verl").not_checked}
    assert "reward_fall" not in needs and "calculate_log_probs=True" in needs["gap_growth"]
    assert "since step 50" in needs["entropy_rise"] and "GradLoc in the run" in needs["pass_mismatch"]


@pytest.mark.parametrize(
    ("host", "override"),
    [
        ("verl", "actor_rollout_ref.actor.optim.lr=1e-06"),
        ("trl", "learning_rate=1e-06"),
        ("ms-swift", "--learning_rate=1e-06"),
    ],
)
def test_a_trainers_own_log_gets_advice_in_its_settings(host, override):
    steps = together(batches(LEARNS), times([0.2] * 100 + [5] * 100, "grad_norm"), [{"learning_rate": 3e-6}] * 200)
    assert diagnosed(steps, host=host).conclusion.advice.overrides == [override]


@pytest.mark.parametrize("host", ["verl", "trl", "ms-swift", ""])
def test_advice_needs_none_of_the_settings_that_a_trainers_log_lacks(host):
    known = host_for(Setup(host=host))
    options = [each.options(known) for each in SYMPTOMS.values()] + [
        (Option("Do it.", name),) for name in known.MEASURES
    ]
    assert all(advise(each, known).text for each in options)

"""The rules from a response to its reward, and whether a fall is the policy's or the data's, on made-up logs."""

import json
import math
import random

import pytest
from support.curves import NOISES, alarms, around, batches, diagnosed, names, ramp, together

from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._record import Setup
from gradloc._runlog.log import Row
from gradloc.hosts._known import host_for


def with_parts(**levels):
    """A level of 0 or NaN is exact, and any other has noise."""
    draw, steps = random.Random(0), []
    for each in zip(*levels.values(), strict=True):
        parts = {name: level and draw.gauss(level, 0.03) for name, level in zip(levels, each, strict=True)}
        total = sum(value for value in parts.values() if math.isfinite(value))
        steps.append({"reward": total, "reward_std": 0.5} | {f"reward_part/{name}": parts[name] for name in parts})
    return steps


def from_sources(hard_shares, easy, hard):
    draw, steps = random.Random(0), []
    for share, *levels in zip(hard_shares, easy, hard, strict=True):
        step = {"reward": 0.0, "reward_std": 0.45}
        for name, part, level in zip(("easy", "hard"), (1 - share, share), levels, strict=True):
            if part:
                reward = level and draw.gauss(level, 0.03)
                step |= {f"source_share/{name}": part, f"source_reward/{name}": reward}
                step["reward"] += part * reward
        steps.append(step)
    return steps


def validated(steps, scores, every=5):
    return [step | ({"validation": scores[at]} if at % every == every - 1 else {}) for at, step in enumerate(steps)]


RISING, SWITCH = ramp(0.3, 0.8, 60), [0] * 30 + [1] * 30


@pytest.mark.parametrize("outage", [0, math.nan])
def test_a_part_that_stops_is_named_within_three_steps_and_remembered(outage):
    steps = with_parts(judge=[0.4] * 15 + [outage] * 10 + [0.4] * 35, format=[0.2] * 60, tests=RISING)
    during = diagnosed(steps[:18]).conclusion
    assert (during.cause, during.since_step) == ("dead_reward", 16)
    assert "`judge`" in during.explanation and "`format`" not in during.explanation
    after = diagnosed(steps).conclusion
    assert after.state == "healthy" and "`judge` told no responses apart from step 16 to step 25" in after.explanation


def test_a_part_that_falls_back_on_a_middling_score_is_named():
    steps = with_parts(judge=[0.5] * 20, tests=RISING[:20])
    for at, step in enumerate(steps):
        step |= {"reward_part_std/judge": 0.2 + at / 1000} if at < 15 else {"reward_part_std/judge": 0.0}
        step["reward_part/judge"] = step["reward_part/judge"] if at < 15 else 0.5
    assert diagnosed(steps).conclusion.cause == "dead_reward"


def test_a_part_that_never_gives_a_reward_is_named():
    steps = [step | {"responses": 256} for step in with_parts(judge=[math.nan] * 3, format=[0.2] * 3)]
    conclusion = diagnosed(steps).conclusion
    assert conclusion.cause == "dead_reward" and "`judge`" in conclusion.explanation


@pytest.mark.parametrize(("name", "cause"), [("too_long", None), ("accuracy", "dead_reward")])
def test_a_part_that_is_always_zero_is_told_and_alarms_only_as_the_tasks_own(name, cause):
    steps = [step | {"responses": 128} for step in with_parts(format=RISING, **{name: [0] * 60})]
    conclusion = diagnosed(steps).conclusion
    assert conclusion.cause == cause and f"`{name}`" in conclusion.explanation


def test_a_part_that_does_not_apply_to_new_data_is_not_dead():
    sources = from_sources(SWITCH, RISING, RISING)
    assert not alarms(diagnosed(together(with_parts(units=[0.1] * 30 + [math.nan] * 30, tests=RISING), sources)))


@pytest.mark.parametrize("noise", [name for name in NOISES if "prompt" in name or "solved" in name])
def test_parts_of_tiny_batches_raise_no_alarm(noise):
    for seed in range(3):
        draw = random.Random(seed)
        first, second = (NOISES[noise](draw, 300) for _ in range(2))
        steps = [
            {"reward_part/a": a["reward"], "reward_part/b": b["reward"]} for a, b in zip(first, second, strict=True)
        ]
        assert not alarms(diagnosed(steps))


def test_a_few_early_values_are_too_little_to_call_a_part_dead():
    early = [{"reward_part/a": each, "reward_part/b": at} for at, each in enumerate([0.5, 1, 1.5, 1, 0.5] + [0] * 6)]
    assert not alarms(diagnosed(early))


def test_a_part_that_fades_to_zero_has_not_died():
    steps = with_parts(brevity=[0.5] * 30, answer=[0.5] * 4 + [0.3, 0.2, 0.1, 0.05] + [0] * 22)
    assert "dead_reward" not in [turn.cause for turn in diagnosed(steps).history]


def test_one_lucky_response_among_rare_rewards_does_not_make_them_random():
    shares = [0] * 8 + [9] + [0] * 8
    assert not alarms(diagnosed([{"reward_noise_share": each, "repeated_responses": 8} for each in shares]))


def test_a_source_whose_grader_dies_is_named():
    conclusion = diagnosed(from_sources([0.1] * 25, RISING[:25], [0.4] * 20 + [0] * 5)).conclusion
    assert conclusion.cause == "dead_reward" and "data source `hard`" in conclusion.explanation


FADING, GAINING = [0.4] * 8 + ramp(0.4, 0.02, 15) + [0.02] * 17, [0.3] * 8 + ramp(0.3, 1.4, 15) + [1.4] * 17


@pytest.mark.parametrize("loser", ["correct", "unit_tests"])
def test_a_part_that_wins_at_anothers_cost_is_named(loser):
    conclusion = diagnosed(with_parts(brevity=GAINING, **{loser: FADING})).conclusion
    assert conclusion.cause == "competing_reward"
    assert f"`brevity` wins at the cost of `{loser}`" in conclusion.explanation


def test_a_helper_may_give_way_to_the_task():
    assert not alarms(diagnosed(with_parts(brevity=FADING, correct=GAINING)))


def test_the_state_with_parts_and_sources_can_be_saved_at_any_step():
    steps = together(from_sources(SWITCH[10:50], [0.8] * 40, [0.2] * 40), with_parts(brevity=GAINING, correct=FADING))
    whole, resumed = (RunDiagnosis(host_for(Setup(host="", config={}))) for _ in range(2))
    for step, values in enumerate(steps, 1):
        saved, resumed = json.loads(json.dumps(resumed.state_dict())), RunDiagnosis(whole.run.host)
        resumed.load_state_dict(saved)
        assert resumed.take(Row(step, values)) == whole.take(Row(step, values))
    assert resumed.conclusion() == whole.conclusion()


@pytest.mark.parametrize(("rewards", "named"), [(ramp(0.3, 1, 30), True), (ramp(0.6, 0.0, 15) + [0] * 15, False)])
def test_one_response_to_every_prompt_is_a_cause_unless_the_policy_is_ruined(rewards, named):
    shares = [{"same_response_share": each} for each in [0.0] * 8 + ramp(0, 1, 12) + [1.0] * 10]
    assert (diagnosed(together(around(rewards), shares)).conclusion.cause == "same_response") == named


@pytest.mark.parametrize(
    ("noise", "accuracies", "first_alarm"),
    [([0] * 11 + [1] * 29, RISING[:40], [13]), ([1] * 40, [0.3] * 40, [30]), ([0.6] * 40, ramp(0.2, 0.8, 40), [])],
)
def test_rewards_that_differ_for_identical_responses(noise, accuracies, first_alarm):
    shares = [{"reward_noise_share": each, "repeated_responses": 8} for each in noise]
    found = diagnosed(together(batches(accuracies, prompts=64), shares))
    assert alarms(found)[:1] == first_alarm and found.conclusion.cause == ("random_reward" if first_alarm else None)


@pytest.mark.parametrize(
    ("agreements", "named"), [([0.05] * 12, False), ([0.9] * 10 + [0.0] * 2, True), ([-0.9] * 3, True)]
)
def test_a_critics_advantages_need_not_follow_the_rewards_closely(agreements, named):
    steps = [{"advantage_agreement": each, "has_critic": 1} for each in agreements]
    assert (diagnosed(steps).conclusion.cause == "advantage_mismatch") == named


@pytest.mark.parametrize("shares", [SWITCH, [0] * 20 + ramp(0, 1, 30) + [1] * 10])
def test_a_harder_source_is_no_failure(shares):
    found = diagnosed(from_sources(shares, ramp(0.5, 0.85, 20) + [0.85] * 40, [0.2] * 60))
    assert not alarms(found) and found.conclusion.state == "healthy"
    assert "harder data sources" in found.conclusion.explanation


def test_a_fall_on_the_same_sources_is_one_also_when_the_mix_changes_or_has_changed():
    at_once = from_sources([0] * 30 + [0.7] * 30, [0.8] * 30 + [0.2] * 30, [0.1] * 60)
    later = from_sources([0] * 20 + [1] * 40, [0.9] * 60, [0.5] * 45 + [0.1] * 15)
    assert [alarms(diagnosed(steps))[0] for steps in (at_once, later)] == [33, 48]


FALLING = [step | {"reward_std": 0.45} for step in around([0.8] * 31 + [0.3] * 29)]


@pytest.mark.parametrize(("change", "state"), [(0.0, "flat"), (-0.5, "failed")])
def test_a_fall_is_judged_on_the_prompts_that_come_again(change, state):
    changes = around([0.0] * 31 + [change] * 29, name="same_prompt_change", seed=1)
    steps = together(FALLING, changes)
    assert diagnosed(steps + steps[-5:]).conclusion.state == state


def test_a_fall_waits_for_the_next_validation():
    held = diagnosed(validated(FALLING, RISING))
    assert not alarms(held) and held.conclusion.state == "healthy"
    assert "while the validation score held" in held.conclusion.explanation
    assert alarms(diagnosed(validated(FALLING, [0.6] * 31 + [0.2] * 29)))[0] == 35


def test_a_validation_score_that_falls_while_the_reward_rises_is_a_failure():
    found = diagnosed(validated(around(RISING), [0.6] * 25 + ramp(0.6, 0.1, 15) + [0.1] * 20))
    assert found.conclusion.state == "failed" and names(found) == ["validation_fall"]


@pytest.mark.parametrize(
    ("push", "words"),
    [(-0.6, "from the reward part `brevity`, which decided 85% of the groups"), (0.0, "did not favor the shorter")],
)
def test_a_drift_in_length_says_who_pushed_it(push, words):
    lengths = around([300] * 15 + ramp(300, 8, 15) + [8] * 70, noise=0.5, name="length")
    pushes = {"length_selection": push, "length_by_part/brevity": push, "decided_by/brevity": 0.85}
    steps = [step | (pushes if at < 30 else {}) for at, step in enumerate(lengths)]
    assert words in diagnosed(steps).conclusion.explanation

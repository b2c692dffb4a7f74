"""The conclusion on made-up health logs, for the causes that need GradLoc's own measurements."""

import json
import random

import pytest

from gradloc import Settings
from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis, sentence
from gradloc._record import HealthLine, OptimizerStep
from gradloc.hosts._verl_host import VerlHost


def conclusions(steps, updates=2, *, diagnosis=None, first=1):
    """Each step is its reward and some further metrics, and perhaps the action taken."""
    diagnosis, found = diagnosis or RunDiagnosis(Host("", Settings())), []
    for number, (reward, more, *action) in enumerate(steps, first):
        metrics = {"health/reward": reward, "health/reward_std": 0.5} | more
        line = HealthLine(
            format_version=2,
            time="",
            global_step=number,
            metrics={f"gradloc/{name}": value for name, value in metrics.items()},
            warnings=[],
            steps=[
                OptimizerStep(0, index, 1.0, None, action == ["stopped"], *action or ["none"], None)
                for index in range(updates)
            ],
        )
        found.append(diagnosis.observe(line))
    return found


def test_a_measured_move_outranks_a_noisy_estimate():
    steps = [(0.9, {"update/policy_shift": 0.05, "update/estimated_kl": 5.0})] * 20
    assert {each.cause for each in conclusions(steps)} == {None}
    assert conclusions([(0.9, {"update/estimated_kl": 5.0})] * 20, updates=1)[-1].cause == "step_size"


def test_the_gap_to_the_rollout_is_no_move_when_the_old_log_probs_are_the_rollouts():
    assert conclusions([(0.5, {"update/policy_shift": 0.31, "pipeline/gap": 0.3})] * 20)[-1].cause is None
    assert conclusions([(0.5, {"update/policy_shift": 0.31, "pipeline/gap": 0.01})] * 20)[-1].cause == "step_size"


def test_a_cause_is_forgotten_once_the_run_is_well_again_and_not_before():
    wild, calm = {"update/policy_shift": 2.0}, {"update/policy_shift": 0.01}
    start = [(0.45 + 0.1 * (step % 2), wild) for step in range(8)]
    assert conclusions(start + [(0.6, calm)] * 25)[-1].cause is None
    last = conclusions(start + [(0.28 + 0.2 * (step % 2), calm) for step in range(25)] + [(0.0, calm)] * 6)[-1]
    assert (last.state, last.cause, last.since_step) == ("failed", "step_size", 1)


def test_a_temperature_gap_that_happens_to_grow_is_not_taken_for_a_stale_engine():
    def causes(gaps, bend):
        steps = [(0.5, {"pipeline/gap": gap, "pipeline/gap_bend": bend}) for gap in [1e-6] * 5 + gaps]
        return {each.cause for each in conclusions(steps)} - {None}

    assert causes([0.1, 0.16, 0.32, 0.26, 0.1, 0.16, 0.32, 0.2], 0.98) == {"temperature_mismatch"}
    assert causes([0.1, 0.16, 0.32, 0.4, 0.5], 0.4) == {"stale_rollout"}


@pytest.mark.parametrize(
    ("gaps", "bends"),
    [
        ([0.45, 0.4, 0.5, 0.3, 0.2, 0.25, 0.3, 0.2, 0.45, 0.7, 1.0, 0.3, 0.25], [0.1] * 13),
        ([1e-6] * 10 + [0.2] * 3, [0.0] * 10 + [0.98] * 3),
    ],
    ids=["a coarse engine's swings", "a sudden temperature"],
)
def test_an_engine_is_stale_only_if_it_agreed_and_then_drifted(gaps, bends):
    steps = [
        (0.5, {"pipeline/gap": gap, "pipeline/gap_bend": bend, "pipeline/gap_with_advantage": 0.1})
        for gap, bend in zip(gaps, bends, strict=True)
    ]
    assert "stale_rollout" not in {each.cause for each in conclusions(steps)}


def test_an_update_that_leaves_no_advantages_is_still_seen():
    dead = {"health/advantage_size": 0.0, "health/zero_variance_share": 1.0}
    steps = [(0.5, {"health/advantage_size": 0.9}), (0.01, {"health/advantage_size": 0.03, "update/estimated_kl": 0.9})]
    assert conclusions(steps + [(0.0, dead)] * 8, updates=1)[-1].cause == "step_size"


@pytest.mark.parametrize(("steps_with_a_signal", "cause"), [(0, "no_signal"), (8, "unknown")])
def test_a_signal_that_outlived_the_fall_did_not_cause_it(steps_with_a_signal, cause):
    def steps(count, reward, flat):
        return [(reward, {"health/zero_variance_share": flat})] * count

    last = conclusions(steps(10, 0.6, 0.1) + steps(steps_with_a_signal, 0.02, 0.85) + steps(40, 0.0, 1.0))[-1]
    assert (last.state, last.cause) == ("failed", cause)


@pytest.mark.parametrize(("ratio", "named"), [(0.05, True), (0.55, False)])
def test_log_probs_are_misaligned_only_if_a_shift_removes_the_gap(ratio, named):
    last = conclusions([(0.5, {"pipeline/gap": 3.0, "pipeline/gap_when_shifted": ratio})] * 6)[-1]
    assert last.state == "at_risk" and (last.cause == "misaligned_log_probs") == named


def drifting(gaps, directions):
    """Ten steps on which the engine agrees, and then these."""
    pairs = [*[(1e-6, 0.0)] * 10, *zip(gaps, directions, strict=True)]
    return [(0.5, {"pipeline/gap": gap, "pipeline/gap_with_advantage": direction}) for gap, direction in pairs]


@pytest.mark.parametrize(
    ("gaps", "directions"),
    [([0.27, 0.13, 0.19], [0.01, 0.15, 0.16]), ([0.009, 0.018, 0.03], [0.0] * 3)],
    ids=["an uneven gap that favours the better responses", "a small gap that climbs"],
)
def test_a_stale_engine_is_named_on_its_third_batch(gaps, directions):
    last = conclusions(drifting(gaps, directions))[-1]
    assert (last.cause, last.since_step) == ("stale_rollout", 11)


def test_an_engine_that_turns_coarse_is_not_stale_when_its_gap_swings_upward():
    gaps = [0.16, 0.08, 0.053, 0.084, 0.14, 0.2, 0.095, 0.1]
    directions = [-0.02, 0.03, 0.08, 0.12, 0.1, -0.08, -0.08, -0.04]
    assert "stale_rollout" not in {each.cause for each in conclusions(drifting(gaps, directions))}


def test_a_gap_that_swings_with_rounding_is_not_stale_until_it_leaves_its_range():
    def causes(seed, drift):
        draw = random.Random(seed)
        gaps = [draw.lognormvariate(-4.5, 0.5) + drift * max(step - 40, 0) for step in range(50)]
        steps = [(0.9, {"pipeline/gap": gap, "pipeline/gap_with_advantage": draw.gauss(0, 0.1)}) for gap in gaps]
        return {each.cause for each in conclusions(steps)[10:]}

    assert not any("stale_rollout" in causes(seed, 0) for seed in range(30))
    assert all("stale_rollout" in causes(seed, 0.04) for seed in range(30))


def test_a_warning_stands_while_its_evidence_holds_and_lapses_once_that_is_gone():
    assert conclusions(drifting([0.05, 0.07, 0.1] + [0.09, 0.1] * 100, [0.0] * 203))[-1].cause == "stale_rollout"
    found = conclusions(drifting([0.05, 0.07, 0.1] + [1e-6] * 20, [0.0] * 23))
    assert found[12].cause == "stale_rollout" and "last seen at step 13" in found[16].explanation
    assert found[-1].cause is None


def test_evidence_expires_when_its_metric_stops():
    found = conclusions([(0.5, {"pipeline/pass_gap": 0.5})] * 10 + [(0.5, {})] * 15)
    assert (found[12].cause, found[-1].cause) == ("pass_mismatch", None)


def test_rewards_that_stop_coming_are_not_taken_to_be_as_they_were():
    last = conclusions([(0.02 * step, {}) for step in range(30)] + [(None, {})] * 60)[-1]
    assert (last.state, last.cause, last.since_step) == ("at_risk", "missing_reward", 31)


def test_a_gap_that_grows_with_the_entropy_is_no_sign_of_a_stale_engine():
    def causes(follows):
        rises = [1.0] * 20 + [1.3**step for step in range(14)]
        gaps = [{"pipeline/gap": 0.025 * rise, "pipeline/gap_with_advantage": 0.1} for rise in rises]
        steps = [(0.5, gap | {"health/entropy": 0.15 * rise**follows}) for gap, rise in zip(gaps, rises, strict=True)]
        return {each.cause for each in conclusions(steps)} - {None}

    assert causes(follows=True) == {"unknown"} and "stale_rollout" in causes(follows=False)


def test_what_shows_only_after_a_fall_did_not_cause_it_unless_an_invariant_is_broken():
    def last(late):
        return conclusions([(0.8, {})] * 20 + [(0.1, {})] * 20 + [(0.1, late)] * 10)[-1]

    assert last({"update/policy_shift": 2.0}).cause == last({"pipeline/unsampled_share": 0.5}).cause == "unknown"
    broken = last({"pipeline/pass_gap": 0.5})
    assert (broken.cause, broken.since_step) == ("pass_mismatch", 21) and "does not explain" in broken.explanation


@pytest.mark.parametrize(("length", "cause"), [(8, None), (800, "step_size")])
def test_a_move_that_a_short_response_bears_is_too_far_for_a_long_one(length, cause):
    steps = [(0.5, {"update/policy_shift": 0.12, "health/response_length": length})] * 20
    assert conclusions(steps)[-1].cause == cause


def test_entropy_that_rises_under_a_bonus_while_the_run_learns_is_no_trouble():
    bonus = {"health/entropy_coefficient": 0.05, "health/advantage_size": 0.7}
    steps = [(0.2 + step / 400, bonus | {"health/entropy": 0.14 + step / 500}) for step in range(200)]
    assert {each.cause for each in conclusions(steps)} == {None}
    steps += [(0.7, bonus | {"health/entropy": 0.55 * 1.2**step}) for step in range(12)]
    assert conclusions(steps)[-1].cause == "entropy_bonus"


@pytest.mark.parametrize("advantage", [0.7, 0.02])
def test_an_estimated_move_does_not_depend_on_the_scale_of_the_advantages(advantage):
    batch = {"health/advantage_size": advantage, "health/zero_variance_share": 0.3}
    steps = [(0.8, batch | {"update/estimated_kl": kl}) for kl in [0.0] * 10 + [0.8, 0.01, 0.0, 0.6]]
    *_, alone, _, _, twice = conclusions(steps, updates=1)
    assert alone.cause is None
    # Step 11 estimates the update of step 10.
    assert (twice.cause, twice.since_step) == ("step_size", 10) and "estimate" in twice.explanation


def test_moves_on_rounding_noise_are_not_blamed_on_the_learning_rate():
    def cause(flat):
        return conclusions([(0.1, {"update/policy_shift": 0.5, "health/zero_variance_share": flat})] * 10)[-1].cause

    assert (cause(1.0), cause(0.5)) == (None, "step_size")


def test_first_moves_that_die_down_with_the_reward_unharmed_raise_no_warning():
    def causes(shifts):
        return {each.cause for each in conclusions([(0.5, {"update/policy_shift": shift}) for shift in shifts])}

    assert causes([0.9, 0.5, 0.1, 0.3, 0.15, 0.1, 0.1]) == {None}
    assert "step_size" in causes([0.1, 0.1, 0.15, 0.3, 0.1, 0.5, 0.9])


@pytest.mark.parametrize("name", ["update/policy_shift", "update/estimated_kl"])
def test_a_rising_reward_excuses_only_moves_that_let_up(name):
    def causes(moves):
        return [each.cause for each in conclusions([(0.1 * step, {name: move}) for step, move in enumerate(moves)])]

    assert causes([0.5] * 9)[3:] == ["step_size"] * 6
    assert causes([0.5, 0.5, 0.01] * 3) == [None] * 9


def test_a_fall_is_told_from_the_best_level_and_apart_from_its_cause():
    wild = {"update/policy_shift": 1.0}
    steps = [(0.5 + min(step, 10) * 0.03, {}) for step in range(20)] + [(0.8, wild)] * 10 + [(0.0, wild)] * 3
    last = conclusions(steps)[-1]
    assert last.explanation.startswith("From step 31 the reward fell from 0.8 to 0.")
    assert (last.since_step, last.last_good_step) == (21, 20) and "before that, from step 21" in last.explanation
    assert sentence(last).startswith("The run has failed (step_size), and its trouble began at step 21.")


def test_a_stall_keeps_its_first_step():
    last = conclusions([(0.5, {})] * 10 + [(0.5, {}, "skipped")] * 70)[-1]
    assert (last.state, last.since_step, last.last_good_step) == ("failed", 11, 10)


def test_a_run_that_loses_most_of_its_updates_has_failed_but_not_one_that_loses_half():
    kept, lost = (0.5, {}), (0.5, {}, "skipped")
    assert {each.state for each in conclusions([kept] * 10 + ([lost] * 5 + [kept]) * 10)[22:]} == {"failed"}
    assert "failed" not in {each.state for each in conclusions([kept, lost] * 30)}


def test_a_flat_run_gets_one_notice():
    diagnosis = RunDiagnosis(Host("", Settings()))
    said = [diagnosis.alert(*conclusions([(0.5, {})], diagnosis=diagnosis, first=step)) for step in range(1, 200)]
    assert [each.rule for each in said if each] == ["no_progress"]


def test_a_run_that_gradloc_stopped_says_so():
    last = conclusions([(0.03 * step, {}) for step in range(20)] + [(0.6, {}, "stopped")])[-1]
    assert (last.state, last.since_step) == ("at_risk", 21) and "GradLoc stopped the run at step 21" in last.explanation


def test_since_counts_global_steps_where_only_some_have_the_evidence():
    """With four epochs that are each a global step, one step in four is before any update."""
    gaps = [0.0] * 3 + [0.5] * 2
    steps = [(0.5, {} if epoch else {"pipeline/pass_gap": gap}) for gap in gaps for epoch in range(4)]
    last = conclusions(steps)[-1]
    assert (last.cause, last.since_step) == ("pass_mismatch", 13)


def test_since_reaches_back_across_a_resume():
    before, after, wrong = *(RunDiagnosis(Host("", Settings())) for _ in range(2)), (0.5, {"pipeline/pass_gap": 0.5})
    conclusions([(0.5, {"pipeline/pass_gap": 0.0})] * 6 + [wrong], diagnosis=before)
    after.load_state_dict(json.loads(json.dumps(before.state_dict())))
    assert conclusions([wrong], diagnosis=after, first=8)[-1].since_step == 7


def test_one_odd_batch_does_not_hide_the_entropy_that_a_large_bonus_adds():
    def run(slope, coefficient):
        bonus = {"health/entropy_coefficient": coefficient, "health/advantage_size": 0.8}
        entropies = [1.9, *(1.7 + slope * step + 0.02 * (step % 2) for step in range(19))]
        return conclusions([(0.5, bonus | {"health/entropy": each}) for each in entropies])[-1].cause

    assert run(0.008, 1.0) == "entropy_bonus"
    assert run(-0.008, 1.0) is None
    assert run(0.008, 0.001) is None


@pytest.mark.parametrize("length", [40, 1000])
def test_the_advised_rate_lies_under_the_one_at_which_a_warm_up_did_harm(length):
    def advised(warm_up):
        host = VerlHost("", Settings())
        host.config[host.NUMBERS["learning_rate"]] = 1.0
        shifts = [0.05] * 10 + [0.4] * 15
        steps = [
            (0.5, {"update/policy_shift": each, "update/warm_up": warm_up(step)}) for step, each in enumerate(shifts, 1)
        ]
        advice = conclusions(steps, diagnosis=RunDiagnosis(host))[-1].advice
        return float(advice.overrides[0].split("=")[1]), "warm-up" in advice.text

    (rate, says_why), harmful = advised(lambda step: step / length), 11 / length
    assert harmful / 10 < rate < harmful / 3 and says_why
    assert advised(lambda step: min(step / 5, 1)) == advised(lambda _: None) == (0.18, False)


def test_moves_at_an_earlier_rate_do_not_lower_the_advice_again():
    host = VerlHost("", Settings())
    diagnosis, advised = RunDiagnosis(host), []
    for first, rate, shift in ((1, 1.0, 1.0), (11, 0.1, 0.05)):
        host.config[host.NUMBERS["learning_rate"]] = rate
        steps = [(0.5, {"update/policy_shift": shift, "update/peak_rate": rate})] * 10
        advised += [each.advice.overrides[:1] for each in conclusions(steps, diagnosis=diagnosis, first=first)]
    assert advised[9] and all(each in (advised[9], []) for each in advised[10:]) and not advised[-1]


def warming_up(shift, length, count):
    return [
        (0.5, {"update/policy_shift": shift(min(step / length, 1)), "update/warm_up": min(step / length, 1)})
        for step in range(1, count + 1)
    ]


def test_a_warm_up_to_too_high_a_rate_is_named_before_its_moves_are_too_large():
    steps, diagnosis = warming_up(lambda reached: reached / 2, 100, 60), RunDiagnosis(Host("", Settings()))
    unaware = [(reward, {"update/policy_shift": metrics["update/policy_shift"]}) for reward, metrics in steps]
    early, late = ([each.cause for each in conclusions(run)].index("step_size") for run in (steps, unaware))
    assert early < 0.6 * late

    said = conclusions(steps[: early + 1], diagnosis=diagnosis)[-1]
    assert said.state == "at_risk" and "The warm-up is not over" in said.explanation
    assert diagnosis.standing_cause() is None  # a spike is not blamed on what has yet to happen


@pytest.mark.parametrize(
    ("shift", "length"),
    [(lambda reached: 0.2 * reached, 40), (lambda _: 0.05, 10_000)],
    ids=["it ends just short of too far", "rounding moves it whatever the rate"],
)
def test_a_sound_warm_up_is_not_warned(shift, length):
    assert not any(each.cause for each in conclusions(warming_up(shift, length, 60)))

"""The conclusion on made-up health logs, for shapes of runs that take long to train."""

import pytest

from gradloc import Settings
from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._record import HealthLine, OptimizerStep


def conclusions(steps, updates=2):
    """Each step is its reward and some further metrics."""
    diagnosis, found = RunDiagnosis(Host("", Settings())), []
    for number, (reward, more) in enumerate(steps, 1):
        metrics = {"health/reward": reward, "health/reward_std": 0.5} | more
        line = HealthLine(
            format_version=2,
            time="",
            global_step=number,
            metrics={f"gradloc/{name}": value for name, value in metrics.items()},
            warnings=[],
            steps=[OptimizerStep(0, index, 1.0, None, False, "none", None) for index in range(updates)],
        )
        found.append(diagnosis.observe(line))
    return found


def test_a_measured_move_outranks_a_noisy_estimate():
    steps = [(0.9, {"update/policy_shift": 0.05, "update/estimated_kl": 5.0})] * 20
    assert {each.cause for each in conclusions(steps)} == {None}
    assert conclusions([(0.9, {"update/estimated_kl": 5.0})] * 20, updates=1)[-1].cause == "step_size"


def test_the_gap_to_the_rollout_is_no_move_when_the_old_log_probs_are_the_rollouts():
    assert conclusions([(0.5, {"update/policy_shift": 0.31, "pipeline/gap": 0.3})] * 20)[-1].state == "healthy"
    assert conclusions([(0.5, {"update/policy_shift": 0.31, "pipeline/gap": 0.01})] * 20)[-1].cause == "step_size"


def test_a_cause_is_forgotten_once_the_run_is_well_again_and_not_before():
    wild, calm = {"update/policy_shift": 2.0}, {"update/policy_shift": 0.01}
    start = [(0.45 + 0.1 * (step % 2), wild) for step in range(8)]
    assert conclusions(start + [(0.6, calm)] * 25)[-1].state == "healthy"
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


@pytest.mark.parametrize(("ratio", "named"), [(0.05, True), (0.55, False)])
def test_log_probs_are_misaligned_only_if_a_shift_removes_the_gap(ratio, named):
    last = conclusions([(0.5, {"pipeline/gap": 3.0, "pipeline/gap_when_shifted": ratio})] * 6)[-1]
    assert last.state == "at_risk" and (last.cause == "misaligned_log_probs") == named

"""A few steps of `make study PART=moe`, and the conclusion on a run whose routes differ from the rollout's."""

import json

import pytest

from benchmarks.moe import arms, measures, model, tables
from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._record import HealthLine
from gradloc._settings import Settings


def test_routes_flip_in_a_rounded_rollout_unless_they_are_replayed(ranks, tmp_path):
    names = ["exact rollout", "no correction", "routing replay"]

    def train():
        model.TASK.warm_steps = 20
        for name in names:
            result = arms.train(arms.Arm(steps=2, **arms.ARMS[name]), tmp_path / name)
            (tmp_path / name / "result.json").write_text(json.dumps({"arm": name, "seed": 0, **result}))

    ranks(1, train)
    exact, rounded, replayed = results = [measures.read(tmp_path / name) for name in names]
    assert max(exact["gap"]) < 1e-4 < min(replayed["gap"])
    assert max(exact["routes"] + replayed["routes"]) == 0 and min(rounded["routes"]) > 0.05
    assert "| routing replay | 1 |" in tables.render(results, names)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([(0.9, 0.9), (0.55, 0.1), (0.55, 0.1), (0.9, 0.9), (0.55, 0.1)], "routing_mismatch"),
        ([(0.9, 0.1), (0.55, 0.9), (0.55, 0.9), (0.9, 0.1), (0.55, 0.9)], "unknown"),
    ],
)
def test_routes_are_blamed_for_a_run_if_they_make_most_of_its_gap_over_many_steps(steps, cause):
    """Each made-up step has a gap, and the routes' share of it."""
    diagnosis, causes = RunDiagnosis(Host("", Settings())), []
    for step, (gap, share) in enumerate(steps * 6, start=1):
        metrics = {"pipeline/gap": gap, "routing/share_of_gap": share, "routing/differing_share": 0.25}
        named = {f"gradloc/{name}": value for name, value in metrics.items()}
        line = HealthLine(format_version=1, global_step=step, metrics=named)
        causes.append(diagnosis.observe(line).cause)
    assert set(causes[10:]) == {cause}

"""Whole runs through verl's real actor, with live rollouts: one for each mistake in the set-up, and healthy ones."""

import contextlib
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from gradloc._cli import main
from gradloc._tools.demo.cases.engines import NoisyEngine
from gradloc._tools.demo.cases.mistakes import CASES
from gradloc._tools.demo.cases.recipe import Recipe
from gradloc._tools.demo.cases.training import Training, configure

START = 6
# Steps from a mistake's start to the run's end. The others are named within 3.
# With one update on a batch, the step size is an uneven estimate, and the reward has to show whether the run learns.
LONGER = {"high_rate": 7, "entropy_bonus": 14, "broken_reward": 5, "z_loss": 12}
DROP = "actor_rollout_ref.actor.gradloc.on_spike=drop"


def train(recipe, folder):
    with contextlib.redirect_stdout(io.StringIO()):
        run = Training(recipe, folder)
    for data, _ in run.batches():
        run.update(data)


def explained(folder, capsys):
    assert main(["explain", str(folder), "--json"]) == 0
    lines = [json.loads(line) for line in (folder / "health.jsonl").read_text().splitlines()]
    return json.loads(capsys.readouterr().out), lines


def is_quick(name):
    """test_engine.py has the mistakes of a noisy engine in a cheaper loop, and the study has them on verl."""
    recipe = getattr(CASES[name].recipe, "func", CASES[name].recipe)
    return not name.startswith("rising") and not issubclass(recipe, NoisyEngine)


@pytest.mark.parametrize("name", list(filter(is_quick, CASES)))
def test_the_conclusion_names_the_mistake_and_its_start(ranks, tmp_path, capsys, name):
    case = CASES[name]
    start = START if case.can_start_late else 1
    recipe = case.recipe(seed=5, start=start, steps=start + LONGER.get(name, 3))
    ranks(recipe.ranks, train, recipe, tmp_path)
    conclusion, lines = explained(tmp_path, capsys)
    assert conclusion["cause"] == case.cause and conclusion["state"] in ("at_risk", "failed")
    assert not any(line["warnings"] for line in lines[: start - 1])
    assert case.cause in [warning["rule"] for line in lines for warning in line["warnings"]]
    if case.can_start_late:
        assert start <= conclusion["since_step"] == conclusion["last_good_step"] + 1 <= start + 2

    # Hydra takes the advice as it is printed, and it changes something.
    before = configure(recipe, tmp_path)
    for override in conclusion["advice"]["overrides"]:
        recipe.overrides = [override]
        assert configure(recipe, tmp_path) != before


@pytest.mark.parametrize(
    "fields",
    [{"steps": 14, "epochs": 4, "rate": 0.7}, {"steps": 40, "rate": 2, "mini_batches": 4, "sorted_by_length": True}],
    ids=["four epochs", "solved, sorted by length"],
)
def test_a_healthy_run_loses_nothing_and_gets_no_warning(ranks, tmp_path, capsys, fields):
    ranks(1, train, Recipe(seed=5, overrides=[DROP], **fields), tmp_path)
    conclusion, lines = explained(tmp_path, capsys)
    assert (conclusion["state"], conclusion["cause"], conclusion["advice"]["overrides"]) == ("healthy", None, [])
    assert {(step["spike"], step["action"]) for line in lines for step in line["steps"]} == {(False, "none")}
    assert not any(line["warnings"] for line in lines)
    assert all(
        line["metrics"]["gradloc/health/reward"] and line["metrics"]["gradloc/health/response_length"] for line in lines
    )


@pytest.mark.slow
def test_the_demo_of_a_case_ends_with_its_conclusion(tmp_path):
    def demo(*args):
        command = [sys.executable, "-m", "gradloc", "demo", "--output", str(tmp_path), "--case", *args]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    run = demo("top_p")
    assert run.returncode == 0, run.stderr
    assert "deliberate mistake" in run.stdout
    assert "truncated_sampling" in run.stdout.partition("$ gradloc explain")[2]
    wrong = demo("top-p")
    assert wrong.returncode == 1 and "top_p" in wrong.stderr and (tmp_path / "bisect_dump/health.jsonl").exists()


class ForeignEngine(Recipe):
    """The engine's log-probs are far off from the first step, in no pattern that GradLoc knows."""

    def before_scoring(self, batch, generator):
        batch["rollout_log_probs"] -= torch.randn(batch["rollout_log_probs"].shape, generator=generator)
        batch["rollout_log_probs"].clamp_(max=-1e-3)


def test_a_large_gap_without_a_signature_names_both_causes_and_the_test(ranks, tmp_path, capsys):
    ranks(1, train, ForeignEngine(seed=5, steps=7), tmp_path)
    conclusion, _ = explained(tmp_path, capsys)
    assert (conclusion["state"], conclusion["cause"]) == ("at_risk", "unknown")
    assert "engine_mismatch and stale_rollout" in conclusion["explanation"]
    assert "stale engine" in conclusion["advice"]["text"]


def test_the_health_log_follows_a_warm_up(ranks, tmp_path, capsys):
    ranks(1, train, Recipe(seed=5, warm_up=4, steps=5), tmp_path)
    _, lines = explained(tmp_path, capsys)
    assert [line["metrics"]["gradloc/update/warm_up"] for line in lines] == pytest.approx([1, 0.5, 0.75, 1, 1])


class HardPrompts(Recipe):
    def rewards(self, rollout):
        return (torch.arange(len(rollout.mask)) % self.group == 0).float()


def resume_with_larger_groups(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        first = Training(Recipe(seed=5, steps=12, group=4, overrides=[DROP]), folder / "first")
        second = Training(HardPrompts(seed=5, steps=1, group=32, overrides=[DROP]), folder / "second")
    for data, _ in first.batches():
        first.update(data)
    first.actor.gradloc.save(folder)
    second.model.load_state_dict(first.model.state_dict())
    second.actor.gradloc.load(folder)
    [(data, _)] = second.batches()
    second.recipe.step = 13
    return second.update(data)


def test_a_run_that_resumes_with_larger_groups_loses_nothing(ranks, tmp_path):
    [metrics] = ranks(1, resume_with_larger_groups, tmp_path)
    assert "gradloc/threshold" in metrics and not np.any(metrics["gradloc/spikes"])

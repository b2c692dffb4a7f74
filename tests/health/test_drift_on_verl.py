"""A slow climb of the norm through verl's real actor, with live rollouts. The fault is planted."""

import contextlib
import io

import pytest

from gradloc._tools.demo.cases.recipe import Recipe
from gradloc._tools.demo.cases.training import Training
from gradloc._tools.report.load import load

TOKEN, NATS_A_STEP = 5, 0.1


class UnderreportedToken(Recipe):
    """The engine reports one token as ever less likely, and the importance weights are not capped."""

    def config(self):
        correction = "algorithm.rollout_correction"
        return [f"{correction}.rollout_is=token", f"{correction}.rollout_is_threshold=1e6"]

    def before_scoring(self, batch, generator):
        batch["rollout_log_probs"] -= NATS_A_STEP * max(self.step - self.start, 0) * (batch["responses"] == TOKEN)


def train(recipe, folder):
    with contextlib.redirect_stdout(io.StringIO()):
        run = Training(recipe, folder)
    for data, _ in run.batches():
        run.update(data)


@pytest.mark.slow
def test_the_token_behind_a_slow_climb_is_named(ranks, tmp_path):
    ranks(1, train, UnderreportedToken(seed=5, start=25, steps=70), tmp_path)
    assert f'comes from the token "<{TOKEN}>" (now' in load(tmp_path).diagnosis.conclusion.explanation

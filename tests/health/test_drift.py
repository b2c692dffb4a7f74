"""Profiles from before and after a drift, and whose share grew."""

import json

import pytest
from support.toy import Toy
from support.writer import Writer

from gradloc._tools.report.load import load


def _profiled(folder):
    return sorted(json.loads(path.read_text())["global_step"] for path in folder.glob("profile_*.json"))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, [21, 43, 87]), ({"max_time_share": 0.025}, [81]), ({"bisect_budget_steps": 0}, [])],
)
def test_a_quiet_run_adds_passes_only_for_ever_rarer_baselines(tmp_path, settings, steps):
    run = Writer(tmp_path, **settings).run(100)
    assert _profiled(tmp_path) == steps and 100 + 2 * len(steps) <= run.passes <= 100 + 4 * len(steps)


class Steepening(Toy):
    """The gradient of one token of the vocabulary grows, and its log-prob stays."""

    factor = 1.0

    def _log_probs(self, ids, anchor, *rest):
        log_probs = super()._log_probs(ids, anchor, *rest)
        usual = anchor.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        return log_probs + (self.factor - 1) * (ids[:, 1:] == 7) * (log_probs - usual)


def test_a_slow_climb_is_answered_with_its_token_also_across_a_resume(tmp_path):
    toy = Steepening(tmp_path / "dump", grad_norm_threshold=1e6, on_spike="report")
    for step in range(110):
        toy.factor = 1.07 ** max(step - 40, 0)
        toy.step()
        if step == 50:
            toy.watcher.save(tmp_path)
            toy.watcher.load(tmp_path)
    told = toy.conclusion()["explanation"]
    assert 'the share of the gradient that comes from the token "<7>" went from' in told
    assert load(toy.folder).diagnosis.conclusion.explanation == told and len(_profiled(toy.folder)) <= 7


def test_a_gradient_that_grows_as_a_whole_blames_no_token(tmp_path):
    toy = Toy(tmp_path, grad_norm_threshold=1e6)
    for step in range(100):
        toy.step(gain=1.06 ** max(step - 40, 0))
    assert "no token or kind of token gained" in toy.conclusion()["explanation"]

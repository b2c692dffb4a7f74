"""Profiles from before and after a drift, and whose share grew."""

import json

import pytest
from support.curves import times, together
from support.toy import Toy
from support.writer import Writer

from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._record import Setup
from gradloc._runlog.log import Row
from gradloc._tools.report.load import load
from gradloc.hosts._known import host_for


def _profiled(folder):
    return sorted(json.loads(path.read_text())["global_step"] for path in folder.glob("profile_*.json"))


def test_a_run_in_which_nothing_moves_takes_no_profile_and_no_pass(tmp_path):
    assert Writer(tmp_path).run(300).passes == 300 and not _profiled(tmp_path)


@pytest.mark.parametrize("noise", [0.02, 0.3, 1.0])
def test_noise_alone_is_no_hint_of_a_drift(noise):
    diagnosis = RunDiagnosis(host_for(Setup(settings={})))
    series = [times([1] * 1000, name, noise) for name in ("grad_norm", "entropy", "gap")]
    for step, values in enumerate(together(*series), 1):
        diagnosis.take(Row(step, values))
        assert not diagnosis.wants_profile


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
        if step == 70:
            toy.watcher.save(tmp_path)
            toy.watcher.load(tmp_path)
    told = toy.conclusion()["explanation"]
    assert 'the share of the gradient that comes from the token "<7>" (now' in told
    assert load(toy.folder).diagnosis.conclusion.explanation == told and len(_profiled(toy.folder)) <= 7


def test_a_gradient_that_grows_as_a_whole_blames_no_token(tmp_path):
    toy = Toy(tmp_path, grad_norm_threshold=1e6)
    for step in range(100):
        toy.step(gain=1.06 ** max(step - 40, 0))
    assert "no token or kind of token came to hold" in toy.conclusion()["explanation"]


def test_a_jump_has_no_earlier_profile_and_says_so(tmp_path):
    toy = Steepening(tmp_path, grad_norm_threshold=1e6)
    toy.run(25)
    toy.factor = 200
    toy.run(8)
    told = toy.conclusion()["explanation"]
    assert 'the token "<7>" (' in told and "no earlier profile" in told


@pytest.mark.parametrize("settings", [{"bisect_budget_steps": 0}, {"always_search": 0, "max_time_share": 0.01}])
def test_a_drift_keeps_to_the_budget(tmp_path, settings):
    toy = Toy(tmp_path, grad_norm_threshold=1e6, **settings)
    toy.run(25)
    toy.run(8, gain=50)
    assert toy.conclusion()["state"] == "at_risk" and not _profiled(tmp_path)

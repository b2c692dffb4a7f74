"""What the owner has accepted is still listed, raises no alarm, and hides nothing else."""

import pytest
from omegaconf import OmegaConf
from support.curves import alarms, around, together
from support.writer import Writer

from gradloc import Settings
from gradloc._diagnose.afresh import diagnose
from gradloc._diagnose.judgement import judge
from gradloc._diagnose.run import Episode, Evidence, Run
from gradloc._diagnose.spikes import Spikes
from gradloc._diagnose.symptoms import CURVES
from gradloc._record import Advice, HealthLine, Setup
from gradloc._runlog.log import Row, RunLog
from gradloc.hosts._known import host_for


@pytest.mark.parametrize(
    "given", ["padding", ["padding"], ("padding", "padding"), {"padding"}, " padding,", OmegaConf.create(["padding"])]
)
def test_one_name_or_any_list_of_them(given):
    assert Settings(ignore=given).ignore == ("padding",)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (["stale_rolout"], "Did you mean stale_rollout"),
        ("KL_GROWTH", "Did you mean kl_growth"),
        ("zzz", "The names are"),
        ("unknown", "is no cause or symptom"),
        (True, "list of such names"),
        ([1], "list of such names"),
    ],
)
def test_a_name_that_does_not_exist_is_refused(given, said):
    with pytest.raises(ValueError, match=said):
        Settings(ignore=given)


def _diagnosed(steps, *ignore):
    def line(step):
        return HealthLine(format_version=1, global_step=step, setup=Setup(settings={"ignore": list(ignore)}))

    return diagnose(RunLog(rows=[Row(step, values, line(step)) for step, values in enumerate(steps, 1)]), host_for)


PADDING, PASSES = [{"padding_signal": 0.5}] * 20, [{"pass_gap": 1.0}] * 20


def test_an_accepted_cause_is_listed_without_an_alarm():
    assert alarms(_diagnosed(PADDING))
    found = _diagnosed(PADDING, "padding")
    assert not alarms(found) and [(each.name, each.ignored) for each in found.causes] == [("padding", True)]
    assert "accepts padding" in found.conclusion.explanation


def test_of_two_causes_the_second_is_told_and_an_accepted_one_does_not_hide_it():
    both = _diagnosed(together(PADDING, PASSES)).conclusion
    assert both.cause == "padding" and "also signs of pass_mismatch" in both.explanation
    assert _diagnosed(together(PADDING, PASSES), "padding").conclusion.cause == "pass_mismatch"


def test_an_accepted_cause_does_not_hide_a_fall():
    found = _diagnosed(together(PADDING, around([0.8] * 12 + [0.1] * 8)), "padding").conclusion
    assert (found.state, found.cause) == ("failed", "unknown") and "accepts padding" in found.explanation


def test_an_accepted_symptom_gives_no_warning_live_and_explain_agrees(tmp_path, capsys):
    run = Writer(tmp_path, ignore=["reward_fall", "no_progress"]).run(14).run(20, right=0.1)
    found = run.explained(capsys)
    assert not any(line["warnings"] for line in run.lines())
    assert found["state"] == "flat" and found["explanation"] == run.lines()[-1]["conclusion"]["explanation"]
    assert [each["ignored"] for each in found["symptoms"] if each["name"] == "reward_fall"] == [True]


@pytest.mark.parametrize(
    ("cause", "since", "accepted"),
    [("truncated_sampling", 3, True), ("truncated_sampling", 40, False), ("stale_rollout", 40, True)],
)
def test_an_accepted_cause_takes_its_own_gap_with_it_but_not_another(cause, since, accepted):
    run = Run(host_for(Setup(settings={"ignore": [cause]})), CURVES)
    run.evidence[cause] = Evidence(cause, "", Advice(), 1, 50)
    run.evidence["engine_mismatch"] = Evidence("unknown", "", Advice(), since, 50)
    run.symptoms["gap_growth"] = Episode("gap", since, since + 2, 0.01, 1, matters=True)
    assert (judge(run, Spikes(), stalled=None, stopped=False).state != "at_risk") == accepted

import json
import re

import pytest
from report.made_up import at, dying_run, health_line, minimal, ordinary, write_run

from gradloc._cli import main
from gradloc._tools.report.load import load


@pytest.fixture
def explain(capsys):
    def run(folder, *arguments):
        assert main(["explain", str(folder), *arguments]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if arguments else out

    return run


def test_it_names_the_checkpoint_to_go_back_to(tmp_path, explain):
    out = explain(dying_run(tmp_path))
    assert out.startswith("Failed, since step 30") and str(tmp_path / "global_step_24") in out


def test_the_conclusion_is_worked_out_afresh_and_has_the_fixed_fields(tmp_path, explain):
    found = explain(dying_run(tmp_path), "--json")
    assert (found["state"], found["since_step"], found["last_step"], found["other_runs"]) == ("failed", 30, 60, [])
    (fall,) = (each for each in found["symptoms"] if each["name"] == "reward_fall")
    assert (fall["since_step"], fall["until_step"], fall["after"]) == (30, None, pytest.approx(0.05))
    assert fall["text"] in found["explanation"] and fall["before"] > 0.5
    assert found["history"][-1].keys() == {"step", "state", "cause"} and found["history"][-1]["state"] == "failed"
    assert next(each for each in found["not_checked"] if each["name"] == "validation_fall")["needs"]


def test_it_says_when_gradloc_itself_ended_the_run(tmp_path, explain, monkeypatch):
    from support.toy import Toy

    monkeypatch.setenv("COLUMNS", "300")
    toy = Toy(tmp_path, grad_norm_threshold=200, on_spike="stop")
    toy.run(3)
    assert toy.step(weight=1e5).stop
    happened = explain(tmp_path).partition("What happened")[2].partition("Cause")[0]
    assert "GradLoc stopped the run at step 4" in happened


def test_only_lines_to_paste_begin_with_two_spaces(tmp_path, explain, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    (dying_run(tmp_path) / "global_step_24/actor").mkdir()
    pasted = re.findall(r"^  (\S.*)", explain(tmp_path), re.MULTILINE)
    assert [line.split()[0] for line in pasted] == ["trainer.resume_mode=resume_path"]


def test_ordinary_steps_and_abandoned_searches_put_no_run_at_risk(tmp_path, explain):
    health = [at(10 * step, health_line(step)) for step in range(1, 10)]
    for line in health[5:]:
        line["steps"][0]["cause"] = "ordinary"
    records = [at(10 * step - 1, ordinary(step)) for step in range(6, 10)]
    cut_short = minimal(10, verdict="unattributed", reason="interrupted", culprits=[])
    assert explain(write_run(tmp_path, [*records, at(95, cut_short)], health), "--json")["state"] == "at_risk"
    write_run(tmp_path, [*records, at(95, cut_short), at(200, ordinary(10))], health)
    assert explain(tmp_path, "--json")["cause"] is None
    assert [spike.abandoned for spike in load(tmp_path).spikes] == [False] * 4 + [True, False]


def test_verl_is_kept_from_resuming_where_every_checkpoint_is_bad(tmp_path, explain):
    folder = dying_run(tmp_path)
    for path in tmp_path.glob("global_step_*"):
        path.rmdir()
    (tmp_path / "global_step_36/actor").mkdir(parents=True)
    assert explain(folder, "--json")["resume"]["overrides"] == ["trainer.resume_mode=disable"]

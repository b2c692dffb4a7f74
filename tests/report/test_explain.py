import json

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


def test_ordinary_steps_and_abandoned_searches_put_no_run_at_risk(tmp_path, explain):
    health = [at(10 * step, health_line(step)) for step in range(1, 10)]
    for line in health[5:]:
        line["steps"][0]["cause"] = "ordinary"
    records = [at(10 * step - 1, ordinary(step)) for step in range(6, 10)]
    cut_short = minimal(10, verdict="unattributed", reason="interrupted", culprits=[])
    assert explain(write_run(tmp_path, [*records, at(95, cut_short)], health), "--json")["state"] == "at_risk"
    write_run(tmp_path, [*records, at(95, cut_short), at(200, ordinary(10))], health)
    assert explain(tmp_path, "--json")["state"] == "healthy"
    assert [spike.abandoned for spike in load(tmp_path).spikes] == [False] * 4 + [True, False]


def test_verl_is_kept_from_resuming_where_every_checkpoint_is_bad(tmp_path, explain):
    folder = dying_run(tmp_path)
    for path in tmp_path.glob("global_step_*"):
        path.rmdir()
    (tmp_path / "global_step_36/actor").mkdir(parents=True)
    assert explain(folder, "--json")["resume"]["overrides"] == ["trainer.resume_mode=disable"]

"""The commands on a trainer's own log, alone and beside GradLoc's files."""

import csv
import json
import random
import subprocess
import sys

import pytest
from report.made_up import health_line, write_run

from gradloc._cli import main
from gradloc._tools.report.load import load, load_runs


def numbers(seed, steps=range(1, 41)):
    draw = random.Random(seed)
    return {step: {"reward": draw.random(), "grad_norm": draw.lognormvariate(0, 1)} for step in steps}


def write_own(folder, *runs):
    names = {"reward": "gradloc/health/reward", "grad_norm": "gradloc/grad_norm"}
    lines = [
        health_line(step) | {"run": f"run{index}", "metrics": {names[name]: value for name, value in values.items()}}
        for index, run in enumerate(runs)
        for step, values in run.items()
    ]
    return write_run(folder / "bisect_dump", health=lines)


def write_trainers(folder, run, score=lambda step: step / 100):
    """As TRL saves it, with three decimals and a validation score at every tenth step."""
    history = []
    for step, values in run.items():
        history.append({"step": step, "loss": 0.0} | {name: round(value, 3) for name, value in values.items()})
        history += [{"step": step, "eval_reward": score(step)}] * (step % 10 == 0)
    state = folder / f"checkpoint-{max(run)}/trainer_state.json"
    state.parent.mkdir(parents=True)
    state.write_text(json.dumps({"global_step": max(run), "max_steps": max(run), "log_history": history}))
    return state


def validated(run):
    return [row.step for row in run.log.rows if "validation" in row.values]


@pytest.mark.parametrize("given", [".", "bisect_dump", "checkpoint-40", "checkpoint-40/trainer_state.json"])
def test_both_logs_are_used_whichever_is_given(tmp_path, given):
    write_own(tmp_path, numbers(0, range(1, 41)))
    write_trainers(tmp_path, numbers(0))
    (run,) = load_runs(tmp_path / given)
    assert (validated(run), len(run.health), run.log.notes) == ([10, 20, 30, 40], 40, [])
    assert [row.values["reward"] for row in run.log.rows] == [each["reward"] for each in numbers(0).values()]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_trainers_log_goes_to_the_run_that_has_its_numbers(tmp_path, seed):
    write_own(tmp_path, numbers(0), numbers(1))
    write_trainers(tmp_path, numbers(seed))
    assert [run.name for run in load_runs(tmp_path) if validated(run)] == [f"run{seed}"]


def test_the_log_of_another_run_is_shown_apart(tmp_path):
    write_own(tmp_path, numbers(0))
    state = write_trainers(tmp_path, numbers(1))
    own, other = load_runs(tmp_path)
    assert (validated(own), validated(other), len(other.health)) == ([], [10, 20, 30, 40], 0)
    assert "another run's" in own.log.notes[0]
    assert not load(state).watched


def test_the_log_of_an_abandoned_attempt_is_used_only_until_they_part(tmp_path):
    write_own(tmp_path, numbers(0) | numbers(1, range(26, 41)))
    write_trainers(tmp_path, numbers(0))
    (run,) = load_runs(tmp_path)
    assert validated(run) == [10, 20] and "before step 26" in run.log.notes[0]


def test_a_trainers_log_that_cannot_be_used_does_not_hide_gradlocs(tmp_path):
    write_own(tmp_path, numbers(0))
    write_trainers(tmp_path, numbers(0)).write_text('{"global_step": 40, "logging_steps": 500, "log_history": []}')
    (run,) = load_runs(tmp_path)
    assert len(run.steps) == 40 and "trainer's own log was not used" in run.log.notes[0]


@pytest.fixture
def table(tmp_path, monkeypatch):
    """A loop's own table, in which the reward has a name that nobody else uses."""
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.chdir(tmp_path)
    rows = [f"{step},{step / 100},0.5,7" for step in range(1, 41)]
    (tmp_path / "metrics.csv").write_text("\n".join(["step,points,entropy,tick\x1b[2J", *rows]) + "\n")
    return "metrics.csv"


def test_unknown_columns_are_listed_and_can_be_named(table, capsys):
    for command in ("explain", "show"):
        assert main([command, table]) == 0
        out = capsys.readouterr().out
        assert "points, tick\\x1b[2J" in out and "--metric reward=COLUMN" in out
    assert main(["explain", table, "--json", "--metric", "reward=points"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["unknown_columns"], found["last_step"], found["other_runs"]) == (["tick\x1b[2J"], 40, [])
    assert main(["show", table, "--step", "7", "--metric", "reward=points"]) == 0
    assert "Reward 0.07" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("argument", "message"), [("points", "NAME=COLUMN"), ("prize=points", "The names are")])
def test_a_mistyped_metric_gets_its_cure(table, capsys, argument, message):
    with pytest.raises(SystemExit):
        main(["explain", table, "--metric", argument])
    assert message in capsys.readouterr().err


def test_a_named_column_that_the_health_log_lacks_is_an_error(tmp_path, capsys):
    assert main(["explain", str(write_own(tmp_path, numbers(0))), "--metric", "reward=points"]) == 2
    assert "'points'" in capsys.readouterr().err


def test_a_trainers_log_exports_its_metrics_and_is_never_overwritten(table, tmp_path, capsys):
    before = (tmp_path / table).read_bytes()
    assert main(["export", table, "--table", "metrics"]) == 2
    assert main(["report", table, "--output", table]) == 2
    assert (tmp_path / table).read_bytes() == before
    assert main(["export", table, "--table", "samples"]) == 2 and "--table metrics" in capsys.readouterr().err
    assert main(["export", table, "--table", "metrics", "--metric", "reward=points", "--output", "out.csv"]) == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (len(rows), rows[6]) == (40, {"global_step": "7", "entropy": "0.5", "reward": "0.07"})


@pytest.mark.parametrize("given", [".", "checkpoint-60", "checkpoint-60/trainer_state.json"])
def test_a_trainers_folder_gets_its_last_good_checkpoint(tmp_path, capsys, given):
    run = {step: {"reward": (0.8 if step < 30 else 0.1) + step % 3 / 100} for step in range(1, 61)}
    for saved in (20, 40, 60):
        write_trainers(tmp_path, dict(list(run.items())[:saved]), lambda step: run[step]["reward"])
    assert main(["explain", str(tmp_path / given), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["resume"]["overrides"] == [f'resume_from_checkpoint="{tmp_path / "checkpoint-20"}"']


def test_a_run_without_progress_is_shown_as_flat(tmp_path, capsys):
    write_trainers(tmp_path, numbers(0, range(1, 201)))
    state = tmp_path / "checkpoint-200/trainer_state.json"
    state.write_text(state.read_text().replace("eval_reward", "eval_runtime"))
    assert main(["show", str(tmp_path)]) == 0
    out = capsys.readouterr().out.replace(str(tmp_path), "")
    assert out.startswith("Flat\n") and "spike" not in out.lower() and "go back" not in out
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "page.html")]) == 0
    assert "<h1>The run is flat</h1>" in (tmp_path / "page.html").read_text()


def test_explain_loads_nothing_heavy(tmp_path):
    write_own(tmp_path, numbers(0))
    write_trainers(tmp_path, numbers(0))
    script = "import sys; from gradloc._cli import main; main(['explain', '.']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not {"torch", "numpy", "plotly", "jinja2", "pyarrow", "wandb", "tensorboard"} & set(done.stdout.split())

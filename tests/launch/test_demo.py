"""The demo on verl. The tests that need its trainer share one run."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from gradloc._tools.demo import command, planting, verl_run, vllm_run


def test_only_an_unsure_live_token_with_an_advantage_is_chosen():
    log_probs = torch.tensor([[0.1, 0.1, 0.1], [0.9, 0.1, 0.1], [0.2, 0.99, 1.0]]).log()
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 1]])
    chosen = {planting.choose(log_probs, mask, torch.tensor([False, True, True])) for _ in range(64)}
    assert chosen == {(1, 1), (2, 0)}
    assert planting.choose(log_probs, mask, torch.zeros(3, dtype=torch.bool)) is None


def test_a_missing_stack_is_named_with_its_cure(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(verl_run, "NEEDS", ("torch", "an_absent_module"))
    assert command.main(["--output", str(tmp_path / "out")]) == 1
    error = capsys.readouterr().err
    assert "needs an_absent_module." in error and "gradloc[demo]" in error
    assert not (tmp_path / "out").exists()


def test_the_real_engine_is_refused_where_it_cannot_run(monkeypatch, tmp_path, capsys):
    for other in (["--host", "trl"], ["--case", "list"]):
        with pytest.raises(SystemExit):
            command.main(["--engine", "vllm", *other])
        assert "vLLM runs only in the planted demo on verl" in capsys.readouterr().err
    monkeypatch.setattr(vllm_run, "NEEDS", ("an_absent_module",))
    assert command.main(["--engine", "vllm", "--output", str(tmp_path)]) == 1
    assert "`make demo ENGINE=vllm`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["bisect_dump", "global_step_20"])
def test_the_folder_of_a_real_run_is_left_alone(tmp_path, capsys, name):
    (tmp_path / name).mkdir()
    assert command.main(["--tiny", "--output", str(tmp_path)]) == 1
    assert "choose another output folder" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_second_demo_replaces_only_the_first_and_a_failed_launch_shows_why(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command.task, "tiny_model", lambda folder: folder)  # Never made, so the launch is refused.
    for name in (".gradloc-demo", "planted.json", "notes.txt"):
        (tmp_path / name).touch()
    assert command.main(["--tiny", "--output", str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert "the model folder" in error and str(tmp_path / "train.log") in error
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "planted.json").exists()


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """`gradloc demo --tiny`, which starts a Ray of its own."""
    out = tmp_path_factory.mktemp("demo") / "my run, 1"
    arguments = [sys.executable, "-m", "gradloc", "demo", "--tiny", "--output", out]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            shown, _ = process.communicate(timeout=600)
        finally:
            process.terminate()  # Unlike a kill, this lets the demo end its trainer.
    assert process.returncode == 0, shown
    (record,) = map(read, out.glob("bisect_dump/spike_*.json"))
    return SimpleNamespace(out=out, shown=shown, record=record, planted=read(out / "planted.json"))


@pytest.mark.slow
def test_the_demo_finds_what_it_planted_and_says_so(demo):
    (culprit,) = demo.record["culprits"]
    assert (demo.record["verdict"], culprit["cause"]) == ("tokens", "token_mismatch")
    assert demo.record["global_step"] == demo.planted["global_step"]
    assert (culprit["position"], culprit["token_id"]) == (demo.planted["position"], demo.planted["token_id"])
    assert "Planted fault: in step" in demo.shown and "GradLoc found the planted token" in demo.shown
    assert demo.shown.rstrip().endswith(str(demo.out / "report.html"))
    assert "token_mismatch" in (demo.out / "report.html").read_text()
    assert "WorkerDict" not in demo.shown


@pytest.mark.slow
@pytest.mark.parametrize("field", ["global_step", "position", "token_id"])
def test_the_demo_fails_if_found_and_planted_differ(demo, tmp_path, capsys, field):
    shutil.copytree(demo.out / "bisect_dump", tmp_path / "bisect_dump")
    (tmp_path / "planted.json").write_text(json.dumps(demo.planted | {field: demo.planted[field] + 1}))
    assert command.conclude(tmp_path, command.terminal()) == 1
    assert "differs from what was planted" in capsys.readouterr().out


def test_the_step_that_stops_the_run_is_read_without_verls_own_reward():
    assert verl_run.finished_step("step:2 - gradloc/health/reward:0.5 - actor/grad_norm:3e4") == (2, 0.5, 3e4)

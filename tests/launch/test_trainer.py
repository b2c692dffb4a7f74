"""verl's real trainer on a tiny model. Starting it is slow, so all these tests share two runs."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launch.launching import ACTOR
from pyarrow import parquet

from gradloc._tools.demo import command, isolation, verl_run
from gradloc._tools.demo.tiny_model import tiny_model, tiny_tokenizer

SECONDS = 600


def read(path):
    return json.loads(path.read_text())


def records_in(out):
    return {path.name: path.read_bytes() for path in out.glob("bisect_dump/spike_*.json")}


def logged_steps(lines):
    return {int(metrics["step"]): metrics for metrics in map(verl_run.logged_metrics, lines) if metrics}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """`gradloc demo --tiny`, with a checkpoint after each step."""
    out = tmp_path_factory.mktemp("demo") / "my run, 1"
    arguments = [sys.executable, "-m", "gradloc", "demo", "--tiny", "--output", out, "trainer.save_freq=1"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            shown, _ = process.communicate(timeout=SECONDS)
        finally:
            process.terminate()  # Unlike a kill, this lets the demo end its trainer.
    assert process.returncode == 0, shown
    (record,) = map(json.loads, records_in(out).values())
    return SimpleNamespace(out=out, shown=shown, record=record, planted=read(out / "planted.json"))


def test_the_demo_finds_what_it_planted_and_says_so(demo):
    (culprit,) = demo.record["culprits"]
    assert (demo.record["verdict"], culprit["cause"]) == ("tokens", "token_mismatch")
    assert demo.record["global_step"] == demo.planted["global_step"]
    assert (culprit["position"], culprit["token_id"]) == (demo.planted["position"], demo.planted["token_id"])
    assert "Planted fault: in step" in demo.shown and "GradLoc found the planted token" in demo.shown
    assert demo.shown.rstrip().endswith(str(demo.out / "report.html"))
    assert "token_mismatch" in (demo.out / "report.html").read_text()
    assert "WorkerDict" not in demo.shown


def test_the_sample_index_leads_to_the_row_of_the_data(demo):
    (culprit,), (text,) = demo.record["culprits"], demo.record["texts"]
    rows = parquet.read_table(demo.out / "data.parquet").to_pylist()
    asked = [number for number, row in enumerate(rows) if row["prompt"][0]["content"] in text["prompt"]]
    assert asked == [culprit["sample"]["index"]] == [demo.planted["index"]]


def test_metrics_reach_verls_logger_and_training_goes_on(demo):
    steps, spike = logged_steps((demo.out / "train.log").read_text().splitlines()), demo.planted["global_step"]
    assert {step: metrics["gradloc/spikes"] for step, metrics in steps.items()} == {
        step: step == spike for step in range(1, spike + 2)
    }
    assert steps[spike]["actor/grad_norm"] == pytest.approx(demo.record["grad_norm"], rel=1e-4)
    # Apart from the planted token, the sampler agrees with the trainer.
    assert steps[spike + 1]["training/rollout_probs_diff_max"] < 1e-4


@pytest.mark.parametrize("field", ["global_step", "position", "token_id"])
def test_the_demo_fails_if_found_and_planted_differ(demo, tmp_path, capsys, field):
    shutil.copytree(demo.out / "bisect_dump", tmp_path / "bisect_dump")
    (tmp_path / "planted.json").write_text(json.dumps(demo.planted | {field: demo.planted[field] + 1}))
    assert command.conclude(tmp_path, command.terminal()) == 1
    assert "differs from what was planted" in capsys.readouterr().out


@pytest.fixture(scope="module")
def stopped(demo, tmp_path_factory):
    """The demo's run, resumed from before its spike under `on_spike=stop`, with a fault planted again.

    It joins a Ray cluster that is already running, whose own verl is unpatched and whose own gradloc is broken.
    """
    scratch, step = tmp_path_factory.mktemp("stop"), demo.planted["global_step"]
    out, start = scratch / "out", f"global_step_{step - 1}"
    for name in ("bisect_dump", start):
        shutil.copytree(demo.out / name, out / name)
    (out / "latest_checkpointed_iteration.txt").write_text(str(step - 1))
    (scratch / "node").mkdir()
    (scratch / "node" / "gradloc.py").write_text("raise ImportError('this node was not sent gradloc')")

    # The checkpoint replaces these random weights.
    tiny_model().save_pretrained(scratch / "model")
    tiny_tokenizer().save_pretrained(scratch / "model")
    launch = verl_run.prepare(out, scratch / "model", scratch / "host")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    ray = '"$PYTHON" -m ray.scripts.scripts'
    cluster = (
        f"{ray} get-auth-token --generate >/dev/null && "  # It goes into the run's temporary home folder.
        f'PYTHONPATH="$0" {ray} start --head --port={port} --num-cpus=8 --num-gpus=2 '
        '--include-dashboard=false --object-store-memory=200000000 && exec "$@"'
    )
    arguments = [
        *("bash", "-c", cluster, str(scratch / "node")),
        *launch.command,
        f"--ray-address=127.0.0.1:{port}",
        *(f"++ray_kwargs.ray_init.{name}=null" for name in ("num_cpus", "num_gpus", "object_store_memory")),
        "trainer.resume_mode=auto",
        f"{ACTOR}.gradloc.on_spike=stop",
    ]
    lines = []
    status = isolation.run(arguments, command.environment(launch, out), on_line=lines.append, timeout=SECONDS)
    assert status == 0, "".join(lines[-60:])
    return SimpleNamespace(out=out, lines=lines, start=out / start, step=read(out / "planted.json")["global_step"])


def test_stop_ends_the_run_with_a_checkpoint_and_the_records_path(stopped):
    (message,) = [line for line in stopped.lines if "GradLoc stopped the run" in line]
    record = read(Path(message.partition("Record: ")[2].strip()))
    assert (record["global_step"], record["remedy"]["action"]) == (stopped.step, "stopped")
    assert max(logged_steps(stopped.lines)) == stopped.step
    assert (stopped.out / "latest_checkpointed_iteration.txt").read_text() == str(stopped.step)
    assert not any("Traceback" in line for line in stopped.lines)


def test_the_spike_did_not_reach_the_saved_weights(stopped):
    if stopped.start.name != f"global_step_{stopped.step - 1}":
        pytest.skip("no response had an advantage in the first resumed step, so a clean update came between")
    for rank in range(2):
        before, after = (
            torch.load(folder / "actor" / f"model_world_size_2_rank_{rank}.pt", weights_only=False)
            for folder in (stopped.start, stopped.out / f"global_step_{stopped.step}")
        )
        assert before and all(torch.equal(before[name].to_local(), after[name].to_local()) for name in before)


def test_resuming_restores_the_state_and_overwrites_no_record(demo, stopped):
    earlier, now = records_in(demo.out), records_in(stopped.out)
    assert earlier.items() < now.items() and len(now) == 2
    before = read(stopped.start / "actor" / "gradloc_state.json")
    after = read(stopped.out / f"global_step_{stopped.step}" / "actor" / "gradloc_state.json")
    profiles = before["layers"]["profiles"]
    assert profiles and after["layers"]["profiles"][: len(profiles)] == profiles
    assert (before["spikes"], after["spikes"]) == (0, 1)

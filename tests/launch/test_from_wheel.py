"""A new user's whole way, with the wheel alone: install, patch, prepare data, launch on two Ray nodes, and resume.

The trainer is verl's real one, on the demo's tiny model and stand-ins, with the demo's planted fault. Starting it is
slow, so all these tests share one cluster and two runs.
"""

import importlib.metadata
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launch.launching import SCRIPT, VARIABLES
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gradloc._tools.demo import isolation, planting, task, verl_run
from gradloc._tools.patching.tree import is_patched

pytestmark = pytest.mark.slow

CHECKOUT = SCRIPT.parent
SECONDS = 900
# Nothing of the checkout may be on the user's path.
CLEAN = dict.fromkeys(["PYTHONPATH", *VARIABLES], "") | {"HF_HUB_OFFLINE": "1"}


def read(path):
    return json.loads(path.read_text())


def run(*command, cwd, status=0):
    options = {"cwd": cwd, "env": os.environ | CLEAN, "capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run(list(map(str, command)), **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def environment(folder, *, without):
    """A new virtual environment that links to this one's packages, as installing torch again would take minutes."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in without):
            (site / entry.name).symlink_to(entry)
    return site


@pytest.fixture(scope="module")
def user(tmp_path_factory, stock_verl):
    home = tmp_path_factory.mktemp("user")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", home, cwd=CHECKOUT)
    site = environment(home / "first", without=["gradloc", "vllm", "flash_attn"])
    (site / "verl").unlink()
    shutil.copytree(stock_verl / "verl", site / "verl")
    run(home / "first/bin/python", "-m", "pip", "install", "--no-index", "--no-compile", *home.glob("*.whl"), cwd=home)

    def gradloc(*arguments, **options):
        return run(home / "first/bin/gradloc", *arguments, cwd=home, **options)

    unpatched = gradloc("launch", "--check", status=1)
    gradloc(*re.search(r"Run `gradloc (.*?)`", unpatched)[1].split())
    rows = [json.dumps({"question": question, "answer": answer}) for question, answer in task.problems()]
    (home / "sums.jsonl").write_text("\n".join(rows))
    gradloc("prepare-data", "sums.jsonl", "--val-size=2", "--instruction=")
    return SimpleNamespace(home=home, site=site, gradloc=gradloc, unpatched=unpatched)


def test_the_wheel_holds_the_gpu_pins_and_they_suit_its_extra(user):
    pins = user.gradloc("launch", "--gpu-pins")
    assert pins == (CHECKOUT / "constraints/gpu.txt").read_text()
    versions = {canonicalize_name(name): version for name, version in re.findall(r"^(\S+)==(\S+)", pins, re.MULTILINE)}
    (metadata,) = user.site.glob("gradloc-*.dist-info/METADATA")
    needs = map(Requirement, re.findall(r"^Requires-Dist: (.*)", metadata.read_text(), re.MULTILINE))
    wanted = {need.name: need.specifier for need in needs if not need.marker or need.marker.evaluate({"extra": "gpu"})}
    assert all(versions[canonicalize_name(name)] in specifier for name, specifier in wanted.items())
    assert "wheel" in wanted and "0.41.0" not in wanted["uvicorn"]


def test_nothing_in_the_wheel_makes_a_users_run_load_the_demos_stand_ins(user):
    (found,) = importlib.metadata.distributions(name="gradloc", path=[str(user.site)])
    assert {point.group for point in found.entry_points} == {"console_scripts", "verl.plugins"}
    assert not [file for file in found.files if file.suffix == ".pth" or "dist-info" in "/".join(file.parts[1:])]
    printed = user.gradloc("launch", "--dry-run")
    assert "rollout.name=vllm" in printed and "demo" not in printed


def test_no_error_points_to_a_file_that_the_user_lacks(user):
    errors = user.unpatched + user.gradloc("launch", "--check", status=1)
    assert all(words in errors for words in ("gradloc apply --repo", "vllm is not", "flash-attn is not"))
    named = re.findall(r"[\w./-]+\.(?:md|py|sh|txt)\b", errors)
    assert named and all((user.home / name).is_file() for name in named)


@pytest.fixture(scope="module")
def runs(user):
    """A run that meets a spike and goes on. Then the same command again, with `on_spike=stop` and a new fault."""
    home, out = user.home, user.home / "my run, 1"
    other = environment(home / "second", without=["gradloc", "proclimits"])
    assert is_patched(user.site) and not is_patched(other)

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launch = [
        *(str(home / "first/bin/gradloc"), "launch", f"--ray-address=127.0.0.1:{port}", "--nodes=2"),
        *("--gpus-per-node=1", f"--model={task.tiny_model(home / 'model')}", f"--output={out}"),
        *verl_run.ON_CPU,
        *verl_run.FSDP_ON_CPU,
        *verl_run.EXPERIMENT,
        *("trainer.total_training_steps=20", "trainer.save_freq=1", "trainer.resume_mode=auto"),
    ]
    plan = []
    for name, extra in {"first": [], "resumed": ["gradloc.on_spike=stop"]}.items():
        planted = f"+ray_kwargs.ray_init.runtime_env.env_vars.{planting.FILE_VARIABLE}={home / name}.json"
        plan.append([[*launch, planted, *extra], str(home / f"{name}.log")])
    (home / "plan.json").write_text(json.dumps(plan))
    script = shutil.copy(Path(__file__).with_name("two_nodes.py"), home)
    command = [home / "first/bin/python", script, "cluster", port, home / "second/bin/python", home / "plan.json"]
    variables = CLEAN | verl_run.ENVIRONMENT | {"HF_DATASETS_CACHE": str(home / "cache"), "PYTHONUNBUFFERED": "1"}
    variables["VERL_USE_EXTERNAL_MODULES"] += ",proclimits"  # Every worker must be able to import it.
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        status = isolation.run(list(map(str, command)), variables, on_line=lines.append, timeout=SECONDS)
    assert status == 0, "".join([*lines, *(path.read_text()[-6000:] for path in home.glob("*.log"))])

    def outcome(name):
        log, planted = (home / f"{name}.log").read_text(), read(home / f"{name}.json")
        steps = {int(metrics["step"]): metrics for metrics in map(verl_run.logged_metrics, log.split("\n")) if metrics}
        (record,) = [record for record in records if record["global_step"] == planted["global_step"]]
        return SimpleNamespace(log=log, planted=planted, step=planted["global_step"], steps=steps, record=record)

    records = [read(path) for path in out.glob("bisect_dump/spike_*.json")]
    return SimpleNamespace(out=out, records=records, first=outcome("first"), resumed=outcome("resumed"))


def test_the_second_node_has_no_gradloc_of_its_own(runs, user):
    """Each node has one GPU to offer, so each has run one of the two ranks."""
    assert read(user.home / "nodes.json") == {"first": True, "second": False}


@pytest.mark.parametrize("name", ["first", "resumed"])
def test_the_planted_token_is_found_and_leads_to_the_row_of_the_users_file(runs, user, name):
    outcome = getattr(runs, name)
    (culprit,), (text,), planted = outcome.record["culprits"], outcome.record["texts"], outcome.planted
    assert (outcome.record["verdict"], culprit["cause"]) == ("tokens", "token_mismatch")
    assert (culprit["position"], culprit["token_id"]) == (planted["position"], planted["token_id"])
    rows = map(json.loads, (user.home / "sums.jsonl").read_text().splitlines())
    asked = [number for number, row in enumerate(rows) if row["question"] in text["prompt"]]
    assert asked == [culprit["sample"]["index"]] == [planted["index"]]


def test_the_installed_command_shows_the_spike(runs, user):
    assert "token_mismatch" in user.gradloc("show", runs.out, "--step", runs.first.step)


def test_metrics_reach_verls_logger_and_training_goes_on(runs):
    steps, spike = runs.first.steps, runs.first.step
    assert {step: metrics["gradloc/spikes"] for step, metrics in steps.items()} == {
        step: step == spike for step in range(1, spike + 2)
    }
    assert steps[spike]["actor/grad_norm"] == pytest.approx(runs.first.record["grad_norm"], rel=1e-4)
    # Apart from the planted token, the sampler agrees with the trainer.
    assert steps[spike + 1]["training/rollout_probs_diff_max"] < 1e-4


def test_the_disk_that_the_launcher_states_is_that_of_a_real_checkpoint(runs):
    stated = float(re.search(r"a checkpoint takes about ([\d.]+)MB", runs.first.log)[1]) * 1e6
    real = sum(path.stat().st_size for path in runs.out.glob("global_step_1/actor/*.pt"))
    assert real == pytest.approx(stated, rel=0.15)  # In so small a model, the names and random states weigh a little.


def test_resuming_restores_the_state_and_overwrites_no_record(runs):
    saved = max(runs.first.steps)
    assert min(runs.resumed.steps) == saved + 1 and len(runs.records) == 2
    before, after = (read(runs.out / f"global_step_{n}/actor/gradloc_state.json") for n in (saved, runs.resumed.step))
    profiles = before["layers"]["profiles"]
    assert profiles and after["layers"]["profiles"][: len(profiles)] == profiles
    assert (before["spikes"], after["spikes"]) == (1, 2)


def test_stop_ends_the_run_with_a_checkpoint_and_the_records_path(runs):
    stopped = runs.resumed
    (message,) = [line for line in stopped.log.split("\n") if "GradLoc stopped the run before" in line]
    assert read(Path(message.partition("Record: ")[2].strip())) == stopped.record
    assert (stopped.record["remedy"]["action"], max(stopped.steps)) == ("stopped", stopped.step)
    assert (runs.out / "latest_checkpointed_iteration.txt").read_text() == str(stopped.step)
    assert "Traceback" not in stopped.log


@pytest.mark.parametrize("rank", [0, 1])
def test_the_spike_did_not_reach_the_saved_weights(runs, rank):
    before, after = (
        torch.load(runs.out / f"global_step_{step}/actor/model_world_size_2_rank_{rank}.pt", weights_only=False)
        for step in (runs.resumed.step - 1, runs.resumed.step)
    )
    assert before and all(torch.equal(before[name].to_local(), after[name].to_local()) for name in before)

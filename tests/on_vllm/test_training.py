"""verl's trainer on the real vLLM, through `gradloc launch`. Starting it is slow, so all these tests share three runs.

verl starts vLLM with random weights. In float32, the two then agree only if the trainer's weights of that very step
have arrived. As the control, two runs withhold the weights of their last step.
"""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from gradloc._tools.demo import command, isolation, task, verl_run, vllm_run

pytestmark = pytest.mark.slow

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
SAVING = (f"{ACTOR}.optim.lr=1e-4", "trainer.save_freq=1")  # At the default rate, a step hardly moves the policy.
TOP_K = f"{ROLLOUT}.top_k=1"
GAP = 1e-4  # The standard deviation of the ratio of the two probabilities.
SECONDS = 1500


def read(path):
    return json.loads(path.read_text())


def outcome(out, log):
    steps = {int(metrics["step"]): metrics for metrics in map(verl_run.logged_metrics, log.split("\n")) if metrics}
    gaps = {step: metrics["gradloc/discrepancy/std"] for step, metrics in steps.items()}
    records = {record["global_step"]: record for record in map(read, out.glob("bisect_dump/spike_*.json"))}
    planted = read(out / "planted.json")
    return SimpleNamespace(out=out, log=log, steps=steps, gaps=gaps, records=records, planted=planted)


def tiny_qwen(folder):
    """The demo's model in the launcher's default family. With LoRA, verl cannot send vLLM a Llama's weights."""
    config = read(task.tiny_model(folder) / "config.json")
    config |= {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    (folder / "config.json").write_text(json.dumps(config))
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder)  # This adds Qwen's biases, at zero.
    return folder


def train_until_stale(out, scratch, *overrides, model=task.tiny_model):
    """The demo's launch with other settings, and with the weights of its last step withheld."""
    (scratch / "host").mkdir()
    launch = vllm_run.prepare(out, model(scratch / "model"), scratch / "host")
    environment = command.environment(launch, out) | {"STALE_FLAG": str(scratch / "stale")}
    environment["VERL_USE_EXTERNAL_MODULES"] += ",on_vllm.stale_weights"
    lines = []
    status = isolation.run([*launch.command, *overrides], environment, on_line=lines.append, timeout=SECONDS)
    (scratch / "train.log").write_text(log := "".join(lines))
    assert status == 0, log[-8000:]
    return outcome(out, log)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Two FSDP1 ranks, each with an engine of its own."""
    out = tmp_path_factory.mktemp("demo")
    arguments = [sys.executable, "-m", "gradloc", "demo", "--engine", "vllm", "--tiny", "--output", out, *SAVING]
    environment = os.environ | {"PYTHONPATH": ""}  # A user's demo finds neither the tests nor their patched verl.
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            shown, _ = process.communicate(timeout=SECONDS)
        finally:
            process.terminate()  # Unlike a kill, this lets the demo end its trainer.
    assert process.returncode == 0 and b"GradLoc found the planted token" in shown, shown.decode()
    return outcome(out, (out / "train.log").read_text())


@pytest.fixture(scope="module")
def resumed(demo, tmp_path_factory):
    """Two more steps from the demo's last checkpoint. The model's folder holds the weights of step 0."""
    steps = f"trainer.total_training_steps={max(demo.steps) + 2}"
    return train_until_stale(demo.out, tmp_path_factory.mktemp("resumed"), *SAVING, steps, "trainer.resume_mode=auto")


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """FSDP2 on one rank. The adapter starts at zero, so its arrival shows only from the second step."""
    adapter = (f"{MODEL}.lora_rank=8", f"{MODEL}.lora_alpha=16", f"{ACTOR}.optim.lr=1e-3", f"{ACTOR}.strategy=fsdp2")
    run = ("trainer.n_gpus_per_node=1", "trainer.total_training_steps=6")
    return train_until_stale(
        *map(tmp_path_factory.mktemp, ("lora", "lora-scratch")), *adapter, *run, TOP_K, model=tiny_qwen
    )


@pytest.fixture
def run(request):
    return request.getfixturevalue(request.param)


def test_each_of_two_ranks_has_verls_own_server(demo):
    assert len(set(re.findall(r"vLLMHttpServer pid=(\d+)", demo.log))) == 2


@pytest.mark.parametrize("run", ["demo", "lora"], indirect=True)
def test_the_planted_token_is_found_and_the_log_says_so_once(run):
    step = run.planted["global_step"]
    assert list(run.records) == [step]
    (culprit,) = run.records[step]["culprits"]
    found = (culprit["sample"]["index"], culprit["position"], culprit["token_id"], culprit["cause"])
    assert found == (run.planted["index"], run.planted["position"], run.planted["token_id"], "token_mismatch")
    (line,) = [line for line in run.log.split("\n") if "GradLoc: " in line and "Record: " in line]
    assert f"step {step}" in line and "Training goes on" not in run.log


@pytest.mark.parametrize("run", ["demo", "resumed", "lora"], indirect=True)
def test_the_weights_arrive_in_every_step(run, request):
    stale = None if request.node.callspec.params["run"] == "demo" else max(run.steps)
    sound = {step: gap for step, gap in run.gaps.items() if step not in (run.planted["global_step"], stale)}
    assert max(sound) > 2 and all(gap < GAP for gap in sound.values()), run.gaps


@pytest.mark.parametrize("run", ["resumed", "lora"], indirect=True)
def test_weights_that_are_one_step_old_break_that_bound(run):
    assert run.gaps[max(run.steps)] > 10 * GAP, run.gaps


def test_a_resumed_run_goes_on_from_its_checkpoint_with_gradlocs_state(demo, resumed):
    saved = max(demo.steps)
    assert list(resumed.steps) == [saved + 1, saved + 2] and resumed.records == demo.records
    assert read(demo.out / f"global_step_{saved + 2}/actor/gradloc_state.json")["spikes"] == 1


def test_top_k_has_no_effect_as_the_launcher_says(lora):
    """Were it in force, the engine would give every token that it samples a probability of 1."""
    assert f"note: {TOP_K} has no effect" in lora.log and lora.gaps[1] < GAP

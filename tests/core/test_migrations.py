"""The state that each release saved still opens, and a resumed run goes on from it."""

import json
import math
from pathlib import Path

import pytest
from support.toy import Toy

from gradloc import Settings
from gradloc._diagnose.advice import Host
from gradloc._migrations import STATE_VERSION
from gradloc._storage import read_state
from gradloc._watcher.state import RunState

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def loaded(folder):
    state = read_state(folder)
    memory = RunState(Host("", Settings(spike_detection=True, layer_clip=True)), state["layers"]["names"])
    memory.load_state_dict(state)
    return state, memory


def test_version_1_state_opens_whole():
    state, memory = loaded(VERSION_1)
    again = json.loads(json.dumps(memory.state_dict()))
    for key in ("global_step", "spikes", "layers", "backoff", "layer_clip"):
        assert again[key] == state[key]
    stored = json.loads((VERSION_1 / "gradloc_state.json").read_text())["trigger"]
    assert [step["token_norm"] for step in again["trigger"]["steps"]] == [math.exp(x) for x, _ in stored["history"]]
    assert again["trigger"]["advantages"] == stored["advantages"]
    history = json.loads((VERSION_1 / "gradloc_state.json").read_text())["health"]["history"]["latest"]
    for name, old in {"entropy": "health/entropy", "grad_norm": "grad_norm", "ratio_std": "discrepancy/std"}.items():
        assert again["health"]["run"]["series"][name]["values"] == history[old]


def test_version_1_levels_judge_the_first_step_after_a_resume(tmp_path):
    """That run's gradients were about 20 times the toy's."""
    for gain, spike in ((20, False), (200, True)):
        toy = Toy(tmp_path / str(gain), auto_warmup_steps=3)
        toy.watcher.load(VERSION_1)
        assert toy.step(gain=gain).spike == spike


@pytest.mark.parametrize("name", ["state-2", "state-2-full"])
def test_version_2_state_opens_whole(name):
    state, memory = loaded(VERSION_1.with_name(name))
    state["attempt"] = memory.attempt  # each resume is a new one
    again = {"format_version": STATE_VERSION, **json.loads(json.dumps(memory.state_dict()))}
    trigger = again.pop("trigger")
    health = again.pop("health")
    assert again == {key: value for key, value in state.items() if key not in ("trigger", "health")}
    old = json.loads((VERSION_1.with_name(name) / "gradloc_state.json").read_text())["health"]
    assert health["run"]["series"]["reward"]["values"] == old["reward"]["rewards"]
    assert (health["spikes"].keys(), health["said"]) == (old["spikes"].keys(), old["said"])
    assert memory.diagnosis.run.troubled == ("slow_climb" in old["symptoms"])

    stored = json.loads((VERSION_1.with_name(name) / "gradloc_state.json").read_text())["trigger"]
    assert [step["norm"] for step in trigger["steps"]] == [step[4] for step in stored["steps"]]
    assert trigger["advantages"] == stored["advantages"]
    assert trigger["rise"]["lowest_level"] == pytest.approx(math.exp(stored["lowest"]))
    assert trigger["advantage_bounds"] == stored.get("rooms", {"group": [], "batch": []})
    assert again["withholding"]["unexplained"][-1]


@pytest.mark.parametrize(("step", "spike"), [({}, False), ({"gain": 10}, True), ({"advantage": 3.5}, True)], ids=str)
def test_version_2_levels_judge_the_first_step_after_a_resume(tmp_path, step, spike):
    toy = Toy(tmp_path, grouped=2, auto_warmup_steps=4)
    toy.watcher.load(VERSION_1.with_name("state-2-full"))
    assert toy.step(**step).spike == spike


def test_a_fall_that_version_2_knew_of_is_not_forgotten(tmp_path):
    state = json.loads((VERSION_1.with_name("state-2") / "gradloc_state.json").read_text())
    state["global_step"] = 200
    state["health"]["reward"] |= {"steps": list(range(151, 201)), "rewards": [0.1] * 50, "fall": [120, 0.8]}
    (tmp_path / "gradloc_state.json").write_text(json.dumps(state))
    conclusion = loaded(tmp_path)[1].diagnosis.conclusion()
    assert conclusion.state == "failed" and "From step 120 the reward fell" in conclusion.explanation


def test_a_newer_state_is_named_as_such(tmp_path):
    (tmp_path / "gradloc_state.json").write_text(json.dumps({"format_version": STATE_VERSION + 1}))
    with pytest.raises(ValueError, match="newer GradLoc"):
        read_state(tmp_path)

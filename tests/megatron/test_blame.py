"""The effects on a file of responses and on the entropy, through Megatron's schedule."""

import json

import pytest
from support.hosts.examples import assert_true_effects, settings_for
from support.on_megatron.scene import QwenScene, assert_unchanged


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param({"num_hidden_layers": 4}, {"pp": 2, "vpp": 2, "ep": 2}, marks=pytest.mark.on("0.7.0")),
        pytest.param({"dense": True}, {"tp": 2}, marks=pytest.mark.on("0.9.1")),
    ],
)
def test_the_effects_are_the_oracles_and_training_is_unchanged(train, tmp_path, model, options):
    scene = QwenScene(**model)
    watched = train([scene], settings_for(tmp_path), folder=tmp_path / "run", **options)
    assert [each for result in watched for each in result.messages if "Training goes on" in each] == []
    assert_true_effects(scene, tmp_path / "run")
    assert_unchanged(watched, train([scene], None, **options))


@pytest.mark.on("0.7.0")
def test_the_built_in_target_is_the_same_in_a_pipeline_as_without(train, tmp_path):
    def effects(name, **options):
        train([QwenScene(dense=True)], {"blame_every": 1}, folder=tmp_path / name, **options)
        (path,) = (tmp_path / name).glob("bisect_dump/blame_*.json")
        return {each["sample"]["index"]: each["effect"] for each in json.loads(path.read_text())["effects"]["samples"]}

    flat = effects("tensors", tp=2)
    assert flat and effects("pipeline", pp=2) == pytest.approx(flat, abs=5e-3 * max(map(abs, flat.values())))

"""The targets that every host reads from a file, and its built-in one."""

import json

from support.hosts.examples import assert_true_effects, settings_for
from support.hosts.scene import Scene


def test_the_effects_on_a_file_are_the_oracles_and_training_is_bit_identical(train, every_setup, tmp_path):
    scene, name = Scene(), "unwanted" if "fsdp1" in every_setup else "wanted"
    watched = train(every_setup, scene, settings_for(tmp_path, name), steps=2, folder=tmp_path / "run")
    assert [each for each in watched[0].messages if "Training goes on" in each] == []
    assert_true_effects(scene, tmp_path / "run", name)
    assert [each.state for each in watched] == [each.state for each in train(every_setup, scene, None, steps=2)]


def test_blame_every_alone_turns_gradloc_on_and_measures_the_entropy(train, host, tmp_path):
    train(host, Scene(), {"grad_norm_threshold": None, "blame_every": 1}, folder=tmp_path)
    (blame,) = (json.loads(path.read_text()) for path in tmp_path.glob("bisect_dump/blame_*.json"))
    assert blame["target"] == "entropy" and 0 < len(blame["effects"]["samples"]) < 8

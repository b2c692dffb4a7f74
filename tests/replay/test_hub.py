"""A model that is named as on the hub. The hub's client is offline, and its cache is made here."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import gradloc
from gradloc._cli import main

ROWS = Path(__file__).parents[1] / "fixtures" / "rows-1"
RECORD, COMMIT = ROWS / "spike_step000001_epoch0_mini0.json", "0123456789" * 4


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The folder of the model `lab/tiny`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    repository = tmp_path / "hub/models--lab--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    # Before version 1, a session keeps the mode that it began in.
    reset = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)
    reset()
    yield shutil.copytree(ROWS / "model", repository / "snapshots" / COMMIT)
    reset()


def test_the_command_takes_a_hub_name(cached, capsys):
    assert main(["replay", str(RECORD), "--model", "lab/tiny"]) == 0
    shown = capsys.readouterr().out
    assert str(cached) in shown and "Conclusion: the spike is in the data." in shown


def test_the_function_takes_one_too_with_weights_in_the_older_format(cached):
    torch.save(load_file(cached / "model.safetensors"), cached / "pytorch_model.bin")
    (cached / "model.safetensors").unlink()
    result = gradloc.replay(RECORD, "lab/tiny")
    assert (result.conclusion, result.weights.state, result.warnings) == ("data", "same", [])


def test_a_folder_comes_before_a_hub_name(cached):
    Path("lab/tiny").mkdir(parents=True)
    with pytest.raises(ValueError, match="^lab/tiny holds no weights"):
        gradloc.replay(RECORD, "lab/tiny")


@pytest.mark.parametrize("path", ["/no/such", "./model", "~/no-such-model", "runs/a/step_9", "a b", Path("lab/tiny")])
def test_what_can_only_be_a_path_is_not_looked_for_on_the_hub(cached, path):
    with pytest.raises(ValueError, match=f"^{path} is not a folder. Give a model .* before step 1"):
        gradloc.replay(RECORD, path)


def test_a_name_that_is_neither_says_both(cached, capsys):
    assert main(["replay", str(RECORD), "--model", "checkpoints/global_step_9"]) == 2
    assert "checkpoints/global_step_9 is not a folder, and no model of that name is cached" in capsys.readouterr().err


def test_a_cache_with_only_the_config_is_refused(cached):
    (cached / "model.safetensors").unlink()  # as a launch's checks leave it
    with pytest.raises(ValueError, match="no weights were found"):
        gradloc.replay(RECORD, "lab/tiny")

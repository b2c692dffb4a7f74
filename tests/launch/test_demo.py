"""The parts of the demo that need no trainer."""

import pytest
import torch

from gradloc._tools.demo import command, planting, verl_run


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

"""Finding a run's logs, and telling them from those of other runs."""

import json
import subprocess
import sys

import pytest
from support.logs import reward, rewards, series, trainer_state, trl_entry, verl_lines, write

from gradloc._runlog.errors import NoLog, Unusable
from gradloc._runlog.read import read_log


@pytest.mark.parametrize("given", [".", "checkpoint-10", "checkpoint-10/trainer_state.json", "checkpoint-10/a.bin"])
def test_a_checkpoint_leads_to_the_steps_after_it(tmp_path, given):
    write(tmp_path / "checkpoint-10/a.bin", "")
    for last in (10, 20):
        write(tmp_path / f"checkpoint-{last}/trainer_state.json", trainer_state(range(5, last + 1, 5), every=5), 1)
    write(tmp_path / "train.log", "".join(f"{trl_entry(step)}\n" for step in range(5, 31, 5)))
    log = read_log(tmp_path / given)
    assert (series(log), log.planned_steps, log.notes) == (rewards(range(5, 31, 5)), 200, [])


def test_a_folder_that_was_used_twice(tmp_path):
    write(tmp_path / "checkpoint-50/trainer_state.json", trainer_state(range(1, 51)), age=9)
    write(tmp_path / "checkpoint-10/trainer_state.json", trainer_state(range(1, 11), run=1))
    log = read_log(tmp_path)
    assert series(log) == rewards(range(1, 11), run=1) and "checkpoint-50" in log.notes[0]
    assert series(read_log(tmp_path / "checkpoint-50")) == rewards(range(1, 51))


def test_the_order_in_which_checkpoints_were_copied_does_not_matter(tmp_path):
    write(tmp_path / "checkpoint-100/trainer_state.json", trainer_state(range(1, 101)), age=1)
    write(tmp_path / "checkpoint-50/trainer_state.json", trainer_state(range(1, 51)))
    assert series(read_log(tmp_path)) == rewards(range(1, 101))


@pytest.mark.parametrize("ages", [(2, 1, 0), (0, 0, 0)])
def test_a_run_that_was_resumed_in_several_files(tmp_path, ages):
    for run, (name, steps) in enumerate({"train": range(1, 16), "again": range(11, 26), "more": range(21, 24)}.items()):
        write(tmp_path / f"{name}.log", verl_lines(steps, run), ages[run])
    log = read_log(tmp_path)
    assert series(log) == rewards(range(1, 11)) | rewards(range(11, 21), 1) | rewards(range(21, 24), 2)
    assert len(log.files) == 3


def test_a_new_run_takes_nothing_from_an_old_one_with_the_same_seed(tmp_path):
    write(tmp_path / "a.log", verl_lines(range(1, 16)), age=3)
    write(tmp_path / "b.log", verl_lines(range(11, 30), run=1), age=2)
    write(tmp_path / "c.log", verl_lines([1, 2]) + verl_lines(range(3, 14), run=2))
    log = read_log(tmp_path)
    assert series(log) == rewards([1, 2]) | rewards(range(3, 14), 2)
    assert "several runs" in log.notes[-1]


def test_a_file_is_joined_to_a_neighbour_only_if_they_share_their_checkpoints(tmp_path):
    def launch(folder, steps, run):
        return f"{{'actor_rollout_ref': {{'a': 1}},\n 'trainer': {{'default_local_dir': '{folder}'}}}}\n" + verl_lines(
            steps, run
        )

    write(tmp_path / "other.log", launch("other", range(1, 16), 2), age=1)
    resumed = write(tmp_path / "resumed.log", launch("ours", [11, 12], 1))
    assert "begins at step 11" in read_log(resumed).notes[-1]
    write(tmp_path / "first.log", launch("ours", range(1, 16), 0), age=2)
    assert series(read_log(resumed)) == rewards(range(1, 11)) | rewards([11, 12], 1)


def test_a_checkpoint_of_verl_leads_to_its_file_log_which_has_more_digits(tmp_path):
    checkpoint = write(tmp_path / "checkpoints/project/name/global_step_2/actor/model.pt", "").parent
    with pytest.raises(NoLog, match="trainer.logger"):
        read_log(checkpoint)
    exact = {step: reward(step) + 1e-4 for step in (1, 2)}
    entries = ({"step": step, "data": {"critic/score/mean": value}} for step, value in exact.items())
    write(tmp_path / "project/name.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries), age=1)
    assert series(read_log(checkpoint)) == exact
    write(tmp_path / "train.log", verl_lines([1, 2, 3]))
    assert series(read_log(tmp_path)) == exact | rewards([3])


def test_data_responses_and_gradlocs_own_files_are_no_logs(tmp_path):
    for name in ("gradloc/health.jsonl", "rollouts/7.jsonl", ".cache/metrics.jsonl"):
        write(tmp_path / name, '{"step": 7, "reward": 1}\n')
    write(tmp_path / "data/train.jsonl", '{"question": "Step 1: add", "score": 1}\n' * 2000)
    write(tmp_path / "metrics.csv", "global_step,abandoned,reward\n7,True,1\n")
    write(tmp_path / "server.log", "warm-up step 3 lr=0.1\n")
    with pytest.raises(NoLog):
        read_log(tmp_path)
    write(tmp_path / "train.csv", "step,reward\n1,0.5\n2,0.6\n", age=1)
    write(tmp_path / "eval.csv", "step,eval_accuracy\n2,0.3\n")
    log = read_log(tmp_path)
    assert (series(log), series(log, "validation")) == ({1: 0.5, 2: 0.6}, {2: 0.3})
    assert log.notes == ["eval.csv lies beside the log, and is taken to be of the same run."]


def test_exported_charts_are_joined_by_their_runs_name(tmp_path):
    for age, name in enumerate(["a-tag-critic_score_mean", "b-tag-actor_entropy", "a-tag-actor_grad_norm"]):
        write(tmp_path / f"run-{name}.csv", "Wall time,Step,Value\n17e8,1,0.5\n", age)
    assert [row.values for row in read_log(tmp_path).rows] == [{"reward": 0.5, "grad_norm": 0.5}]


@pytest.mark.parametrize(
    "name, module",
    [
        ("events.out.tfevents.1", "tensorboard.compat.proto.event_pb2"),
        ("run-a.wandb", "wandb.proto.wandb_internal_pb2"),
    ],
)
def test_a_missing_library_gets_the_line_to_install_it(tmp_path, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    write(tmp_path / name, "")
    install = f"pip install {module.partition('.')[0]}"
    with pytest.raises(Unusable, match=install):
        read_log(tmp_path)
    write(tmp_path / "train.log", verl_lines([1, 2]))
    assert install in read_log(tmp_path).notes[-1]


def test_the_readers_import_only_the_standard_library():
    code = "import sys; before = set(sys.modules); import gradloc._runlog.read; print(*set(sys.modules) - before)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"gradloc"}

"""What run_experiment.sh finds wrong before it starts the trainer."""

import json

import pyarrow
import pytest
from launch.launching import ACTOR, ROLLOUT, dry_run, script
from pyarrow import parquet

from gradloc._tools.launch.preflight import problems

ROW = {
    "data_source": "math_verify",
    "prompt": [{"role": "user", "content": "1 + 1?"}],
    "reward_model": {"ground_truth": "2"},
}
NO_GPU_STACK = (f"{ROLLOUT}.name=cpu", "+actor_rollout_ref.model.override_config.attn_implementation=sdpa")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launch")
    (folder / "data").mkdir()
    tables = {
        "data/train": [ROW] * 64,
        "data/val": [ROW],
        "unprepared": [{"question": "1 + 1?", "answer": "2"}],
        "no_truth": [ROW | {"reward_model": {"style": "rule"}}],
    }
    for name, rows in tables.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{name}.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([ROW]).slice(0, 0), folder / "empty.parquet")
    (folder / "broken.parquet").write_text("not parquet")
    (folder / "rows.jsonl").write_text(json.dumps(ROW))
    (folder / "rows.json").write_text(f"{json.dumps(ROW)}\n" * 64)
    return folder


@pytest.fixture
def check(folder, patched_verl):
    return lambda *arguments: problems(patched_verl / "verl", dry_run(*NO_GPU_STACK, *arguments, cwd=folder))


@pytest.mark.parametrize(
    "arguments",
    [[], ["--train-files=rows.json", "--nodes=2", "--ray-address=head:6379", "--preset=tis,seqclip,gspo,layerclip"]],
)
def test_a_sound_launch_has_no_problems(check, arguments):
    assert check(*arguments) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--val-files=absent.parquet"], "absent.parquet does not exist: name your data with --val-files"),
        (["--val-files=unprepared.parquet"], "has no column prompt, data_source, reward_model.ground_truth"),
        (["--val-files=data/val.parquet,no_truth.parquet"], "no_truth.parquet has no column reward_model.ground_truth"),
        (["--val-files=empty.parquet"], "empty.parquet has no rows"),
        (["--val-files=broken.parquet"], "broken.parquet cannot be read"),
        (["--val-files=rows.jsonl"], "only .parquet and .json"),
        (["data.train_batch_size=128"], "has 64 rows, fewer than data.train_batch_size=128"),
        ([f"{ACTOR}.ppo_mini_batch_size=24"], "(64) must be a multiple of actor.ppo_mini_batch_size (24)"),
        (["--gpus-per-node=6"], "(64) must be a multiple of the number of data-parallel ranks (6)"),
        ([f"{ROLLOUT}.tensor_model_parallel_size=3"], "must be a multiple of rollout.tensor_model_parallel_size"),
        ([f"{ROLLOUT}.agent.num_workers=7"], "(512) must be a multiple of rollout.agent.num_workers (7)"),
        ([f"{ACTOR}.use_dynamic_bsz=False", f"{ACTOR}.ppo_micro_batch_size_per_gpu=3"], "(8) must be a multiple"),
        ([f"{ACTOR}.ppo_max_token_len_per_gpu=4096"], "raise actor.ppo_max_token_len_per_gpu to 18432"),
        (["--gpus-per-node=0"], "--gpus-per-node is 0"),
        (["--nodes=2"], "give --ray-address"),
        (["--model=./absent"], "model folder ./absent does not exist"),
        (["--output=rows.json/run"], "choose another --output"),
        ([f"{ACTOR}.gradloc.on_spike=ignore"], "on_spike='ignore': set it to one of"),
        ([f"{ACTOR}.grad_norm_treshold=1"], "grad_norm_treshold"),
        (["--preset=tis", f"{ROLLOUT}.calculate_log_probs=False"], "calculate_log_probs=True"),
    ],
)
def test_one_mistake_gives_one_problem(check, arguments, message):
    (problem,) = check(*arguments)
    assert message in problem


def test_a_bare_launch_says_what_it_needs(tmp_path, patched_verl):
    result = script("--repo", patched_verl, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert all(word in result.stderr for word in ("--train-files", "--val-files", "gradloc prepare-data"))
    assert not list(tmp_path.iterdir())


def test_an_unpatched_verl_is_refused(folder, stock_verl):
    result = script("--repo", stock_verl, cwd=folder)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"apply_patch.py --repo {stock_verl.resolve()}" in result.stderr

"""What the launcher finds wrong, or worth a note, before it starts the trainer."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from launch.launching import ACTOR, ROLLOUT, launch, script
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from gradloc._tools.demo.tiny_model import tiny_model

ENGINE_LENGTH = f"+{ROLLOUT}.engine_kwargs.vllm.max_model_len"
ENGINE_MODE = f"+{ROLLOUT}.engine_kwargs.vllm.logprobs_mode"
RAW, COOL = f"{ROLLOUT}.logprobs_mode=raw_logprobs", f"{ROLLOUT}.temperature=0.7"


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--train-files=rows.json", "--nodes=2", "--ray-address=head:6379", "--preset=tis,seqclip,gspo,layerclip"],
        ["--val-files=stock.parquet", "--preset=tis,published", f"{ROLLOUT}.top_p=0.9"],
        ["--val-files=mine.parquet", "custom_reward_function.path=reward.py"],
        ["--preset=seqclip", f"{ROLLOUT}.top_p=0.9", RAW],
        ["--preset=seqclip", f"{ROLLOUT}.top_p=0.9", f"{ENGINE_MODE}=raw_logprobs"],
        ["--preset=seqclip", f"{ROLLOUT}.top_k=20", COOL],
    ],
)
def test_a_sound_launch_has_no_problems(check, arguments):
    assert check(*arguments)[0] == []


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
        (["trainer.save_freq=often"], "trainer.save_freq is 'often': set it to a number"),
        (["--nodes=2"], "give --ray-address"),
        (["--model=./absent"], "model folder ./absent does not exist"),
        (["--output=rows.json/run"], "choose another --output"),
        ([f"{ACTOR}.gradloc.on_spike=ignore"], "on_spike='ignore': set it to one of"),
        (["actor.optim.lr=1e-6"], f"Did you mean {ACTOR}.optim.lr?"),
        (["trainer.total_epoch=2"], "Did you mean trainer.total_epochs?"),
        ([f"{ACTOR}.use_dynamic_bsz=False"], "set actor.ppo_micro_batch_size_per_gpu"),
        (["--val-files=mine.parquet"], "no reward function for the data source 'my_sums': set"),
        (["--val-files=mine.json"], "no reward function for the data source 'my_sums': set"),
        (["--preset=seqclip", f"{ROLLOUT}.top_p=0.999"], f"set {ROLLOUT}.top_p=1,"),
        (["--preset=seqclip", f"{ROLLOUT}.top_p=0.9", RAW, f"{ENGINE_MODE}=processed_logprobs"], "top_p=1,"),
        (["--preset=seqclip", COOL, RAW], f"set {ROLLOUT}.logprobs_mode=processed_logprobs,"),
        (["--preset=seqclip", COOL, f"{ROLLOUT}.logprobs_mode=null"], "logprobs_mode=processed_logprobs,"),
        (["--preset=seqclip", COOL, RAW, f"{ROLLOUT}.top_p=0.9"], f"processed_logprobs and {ROLLOUT}.top_p=1,"),
        (["--preset=seqclip", f"{ENGINE_MODE}=raw_logits"], f"set {ENGINE_MODE[1:]}=processed_logprobs,"),
        (["--preset=tis", f"{ROLLOUT}.calculate_log_probs=False"], "calculate_log_probs=True"),
    ],
)
def test_one_mistake_gives_one_problem(check, arguments, message):
    (problem,), _ = check(*arguments)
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


def test_the_verl_in_the_current_folder_is_the_one_checked_as_the_trainer_will_take_it(stock_verl):
    result = launch("--check", cwd=stock_verl)
    assert f"{stock_verl / 'verl'} does not hold GradLoc's patch" in result.stderr


def test_a_data_source_that_the_user_added_to_verl_counts(check, own_verl):
    scores = own_verl / "verl/utils/reward_score/__init__.py"
    scores.write_text(scores.read_text().replace('== "openai/gsm8k"', 'in ("openai/gsm8k", "my_sums")'))
    assert check("--repo", own_verl, "--val-files=mine.parquet")[0] == []


def save_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("model", "arguments", "lengths"),
    [
        ({"max_position_embeddings": 262144}, [], (2048, 16384, 18432)),
        ({"max_position_embeddings": 8192}, [], (2048, 6144, 8192)),
        ({"n_positions": 1024}, [], (512, 512, 1024)),
        ({"text_config": {"max_position_embeddings": 4096}}, ["data.max_prompt_length=96"], (96, 4000, 4096)),
        ({"max_position_embeddings": 4096}, ["data.max_response_length=4000"], (2048, 4000, 4096)),
        ({"max_position_embeddings": 4096}, ["data.max_response_length=52"], (2048, 52, 2100)),
    ],
)
def test_the_lengths_respect_the_models_context(check, config_of, tmp_path, model, arguments, lengths):
    folder = save_config(tmp_path / "my model", model)
    for naming in (f"--model={folder}", f"actor_rollout_ref.model.path='{folder}'"):
        rollout = config_of(naming, *arguments).actor_rollout_ref.rollout
        assert (rollout.prompt_length, rollout.response_length, rollout.engine_kwargs.vllm.max_model_len) == lengths
    assert check(naming, *arguments)[0] == []


def test_a_hub_models_context_is_read_too_and_lengths_that_cannot_work_are_refused(check, hub_cache):
    repo = hub_cache / "models--some--model"
    save_config(repo / "snapshots" / ("a" * 40), {"max_position_embeddings": 4096})
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    assert "takes 4096 tokens: 2048 go to the prompt, and 2048 to the response" in check("--model=some/model")[1]
    for mistake in ("data.max_prompt_length=4096", f"{ENGINE_LENGTH}=4097"):
        (problem,), _ = check("--model=some/model", mistake)
        assert "takes 4096 tokens" in problem and mistake.rpartition(".")[2] in problem
    assert "context length of some/other could not be read" in check("--model=some/other")[1]


def test_the_disk_is_stated_with_a_warning_if_it_is_too_small(check, tmp_path, monkeypatch):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    each = 12 * model.num_parameters()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2.5 * each))
    run = (f"--model={tmp_path}", "trainer.total_epochs=50")  # That saves at steps 20, 40 and 50.
    problems, notes = check(*run)
    assert not problems and "will NOT fit" in notes
    assert f"about {each / 1e6:.2f}MB. The run keeps 3, which need {3 * each / 1e6:.2f}MB" in notes
    _, notes = check(*run, "trainer.max_actor_ckpt_to_keep=2")
    assert "The run keeps 2," in notes and "NOT" not in notes
    assert "checkpoint" not in check(*run, "trainer.save_freq=-1")[1]
    assert "12 GB for each billion parameters" in check("--model=some/other")[1]


def test_a_run_that_is_already_past_its_last_step_is_told_how_to_go_on(check, tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("40")
    assert "holds step 40, and this run ends at step 1. To train on" in check(f"--output={tmp_path}")[1]
    _, notes = check(f"--output={tmp_path}", "trainer.total_training_steps=70")
    assert "resumes after step 40 and ends at step 70" in notes and "The run keeps 2" in notes


def test_the_checks_import_neither_torch_nor_verl(folder):
    code = "import sys, gradloc._cli as c; c.main(['launch', '--check', '--model=.']); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=120)
    assert "hydra" in result.stdout.split() and not {"torch", "verl", "ray"} & set(result.stdout.split())


def test_layered_summon_is_refused_as_peft_finds_no_adapter_in_one_layers_weights(check):
    model = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear"))
    layer = model.base_model.model.model.layers[0]
    assert get_peft_model_state_dict(model) and not get_peft_model_state_dict(model, state_dict=layer.state_dict())
    lora = "actor_rollout_ref.model.lora_rank=8"
    assert check(lora)[0] == []
    (problem,) = check(lora, f"{ROLLOUT}.layered_summon=True")[0]
    assert "no adapter to send" in problem

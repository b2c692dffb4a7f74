"""The command that the launcher prints, composed against patched verl's config."""

import sys
from pathlib import Path

import proclimits
import pytest
from launch.launching import ACTOR, launch, script

import gradloc

SHIPPED = [str(Path(package.__file__).resolve().parent) for package in (gradloc, proclimits)]


def test_the_defaults_are_the_published_experiment_and_verl_accepts_them(config_of, tmp_path):
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    config = config_of(cwd=tmp_path)
    validate_config(config, use_reference_policy=False, use_critic=False)
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert (config.algorithm.adv_estimator, actor.strategy, rollout.name) == ("grpo", "fsdp", "vllm")
    assert config.actor_rollout_ref.model.path == "Qwen/Qwen3-4B-Instruct-2507"
    assert (config.data.train_batch_size, actor.ppo_mini_batch_size, rollout.n) == (64, 8, 8)
    assert (rollout.prompt_length, rollout.response_length, actor.optim.lr) == (2048, 16384, 3e-6)
    assert (actor.grad_norm_threshold, actor.bisect_budget_steps, rollout.calculate_log_probs) == (640.0, 128, True)
    assert Path(actor.bisect_dump_dir) == Path(config.trainer.default_local_dir, "bisect_dump")
    assert actor.ppo_max_token_len_per_gpu == rollout.engine_kwargs["vllm"]["max_model_len"] == 2048 + 16384
    assert config.ray_kwargs.ray_init.runtime_env.py_modules == SHIPPED
    assert config.trainer.total_epochs == 1
    assert not list(tmp_path.iterdir())


def test_the_script_and_the_command_are_the_same(tmp_path):
    arguments = ("--dry-run", "--preset=tis", "--nodes=2", "gradloc.on_spike=drop")
    assert script(*arguments, cwd=tmp_path).stdout == launch(*arguments, cwd=tmp_path).stdout != ""


def test_the_preset_published_is_the_rest_of_the_published_run(config_of):
    from verl.utils.config import validate_config

    config = config_of("--preset=published")
    validate_config(config, use_reference_policy=True, use_critic=False)
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    assert (actor.use_dynamic_bsz, actor.ppo_micro_batch_size_per_gpu) == (False, 1)
    assert (rollout.gpu_memory_utilization, rollout.calculate_log_probs) == (0.85, False)
    assert not config.trainer.val_before_train
    for presets in ("published,tis", "tis,published"):
        assert config_of("--preset", presets).actor_rollout_ref.rollout.calculate_log_probs


def test_a_number_of_steps_is_not_cut_short_by_the_single_epoch(config_of):
    assert config_of("trainer.total_training_steps=500").trainer.total_epochs == 500
    assert config_of("trainer.total_training_steps=500", "trainer.total_epochs=2").trainer.total_epochs == 2


def test_an_override_beats_an_option_which_beats_the_environment(config_of):
    variables = {"MODEL_PATH": "from/environment", "NNODES": "2", "GPUS_PER_NODE": "2", "OUTPUT_DIR": "/a"}
    config = config_of("trainer.default_local_dir=/c", "--gpus-per-node=4", "--output=/b", **variables)
    assert config.actor_rollout_ref.model.path == "from/environment"
    assert (config.trainer.nnodes, config.trainer.n_gpus_per_node) == (2, 4)
    assert config.actor_rollout_ref.actor.bisect_dump_dir == "/c/bisect_dump"


def test_an_override_beats_a_preset_and_the_token_limits_follow_the_lengths(config_of):
    config = config_of(f"{ACTOR}.clip_ratio_high=0.1", "--preset=gspo", "data.max_response_length=30000")
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    assert (actor.clip_ratio_low, actor.clip_ratio_high) == (0.0003, 0.1)
    assert actor.ppo_max_token_len_per_gpu == rollout.engine_kwargs.vllm.max_model_len == 32048


@pytest.mark.parametrize("name", ["my run [lr=3e-6]", 'it\'s "x"', "$(id) ${HOME} \\${x}", "back\\slash\\", "模型"])
def test_a_relative_path_with_any_characters_arrives_whole_and_absolute(config_of, tmp_path, name):
    config = config_of("--output", name, "--train-files", f"{name}/a.parquet,b.parquet", cwd=tmp_path)
    assert config.trainer.default_local_dir == str(tmp_path / name)
    assert config.actor_rollout_ref.actor.bisect_dump_dir == str(tmp_path / name / "bisect_dump")
    assert list(config.data.train_files) == [str(tmp_path / name / "a.parquet"), str(tmp_path / "b.parquet")]


def test_a_cluster_gets_gradloc_the_patched_verl_and_the_users_own_modules(config_of, patched_verl):
    own = "+ray_kwargs.ray_init.runtime_env.py_modules=[/mine]"
    ray = config_of("--repo", patched_verl, own, RAY_ADDRESS="head:6379").ray_kwargs.ray_init
    assert ray.address == "head:6379"
    assert ray.runtime_env.py_modules == [*SHIPPED, str(patched_verl / "verl"), "/mine"]


def test_a_dry_run_needs_nothing_installed(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    printed = script("--dry-run", cwd=tmp_path, PYTHON=str(bare), PYTHONPATH="").stdout
    # Only the packages that would be sent to the workers differ.
    assert printed.partition("py_modules")[0] == launch("--dry-run", cwd=tmp_path).stdout.partition("py_modules")[0]
    result = script(cwd=tmp_path, PYTHON=str(bare), PYTHONPATH="")
    assert result.returncode == 1
    assert "verl is not installed" in result.stderr and "gradloc prepare-data" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "tys"], "no preset 'tys'. The presets are tis"),
        (["--preset", "tis,icepop"], "tis and icepop contradict"),
        (["--preset", "seqclip", "--preset", "icepop"], "icepop and seqclip contradict"),
        (["--nodes", "two"], "--nodes"),
        (["--repo", "."], "holds no verl package"),
        (["my-model"], "write KEY=VALUE"),
    ],
)
def test_bad_options_are_refused_even_in_a_dry_run(tmp_path, arguments, message):
    result = launch("--dry-run", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr

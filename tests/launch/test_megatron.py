"""`--backend megatron`: the command, and the checks of its sizes. tests/megatron runs it, in the demo."""

import json
import shutil
import subprocess

import pytest
from launch.launching import ACTOR, ROLLOUT, dry_run, launch

from gradloc._tools.launch import preflight
from gradloc._tools.patching import released_patches

MIXTURE = {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128}
SIZES = {"tp": "tensor_model", "pp": "pipeline_model", "vpp": "virtual_pipeline_model", "cp": "context"}
SIZES |= {"ep": "expert_model", "etp": "expert_tensor"}
UNEVEN = f"+{ACTOR}.megatron.override_transformer_config.num_layers_in_last_pipeline_stage=12"


def sizes(**given):
    return [f"{ACTOR}.megatron.{SIZES[name]}_parallel_size={size}" for name, size in given.items()]


@pytest.fixture
def problems(check, tmp_path, monkeypatch):
    """With a model of Qwen3-30B-A3B's shape, and as if Megatron were installed."""
    found = preflight.find_spec
    monkeypatch.setattr(preflight, "find_spec", lambda name: name in ("megatron", "mbridge") or found(name))

    def run(*arguments, model=MIXTURE):
        (tmp_path / "config.json").write_text(json.dumps(model))
        return check("--backend=megatron", f"--model={tmp_path}", *arguments)[0]

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        ["--preset=tis,seqclip,gspo,layerclip,published", "on_spike=drop"],
        sizes(tp=2, pp=2, vpp=3, ep=4, etp=1),
        [*sizes(cp=2), f"{ACTOR}.ppo_max_token_len_per_gpu=9216"],
        [*sizes(pp=7), "--gpus-per-node=7", UNEVEN],
    ],
)
def test_a_sound_layout_has_no_problems(problems, arguments):
    assert problems(*arguments) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (sizes(tp=4, pp=4), "(8) must be a multiple of Megatron's tensor, pipeline and context sizes multiplied (16)"),
        (sizes(tp=2, ep=8), "(8) must be a multiple of Megatron's expert, pipeline and expert-tensor sizes"),
        (sizes(tp=8), "the model's num_key_value_heads (4) must be a multiple"),
        (sizes(pp=4, vpp=5), "the model's num_hidden_layers (48) must be a multiple"),
        ([*sizes(tp=2, ep=3, etp=1), "--gpus-per-node=6", f"{ROLLOUT}.n=6"], "number of experts (128) must be"),
        (sizes(vpp=2), "a virtual pipeline needs a real one"),
        (sizes(pp=0), "pipeline_model_parallel_size is 0"),
        ([*sizes(cp=2), f"{ACTOR}.megatron.use_remove_padding=False"], "use_remove_padding=True"),
        ([*sizes(tp=2), f"{ACTOR}.megatron.sequence_parallel=False"], "sequence_parallel=True"),
        (
            [*sizes(pp=2, vpp=2), f"{ACTOR}.use_dynamic_bsz=False", f"{ACTOR}.ppo_micro_batch_size_per_gpu=16"],
            "a rank's number of micro-batches (1) must be a multiple",
        ),
        ([f"{ACTOR}.router_replay.mode=R3"], "enable_rollout_routing_replay=True"),
        ([f"{ACTOR}.strategy=fsdp2"], "choose with --backend alone"),
        ([f"{ACTOR}.fsdp_config.param_offload=True"], "give --backend fsdp"),
    ],
)
def test_one_mistake_gives_one_problem(problems, arguments, message):
    (problem,) = problems(*arguments)
    assert message in problem


def test_a_dense_model_has_no_experts_to_spread(problems):
    (problem,) = problems(*sizes(ep=2), model={"num_hidden_layers": 2})
    assert "the model has no experts" in problem


def test_megatron_without_its_flag_or_its_packages_is_refused(check):
    assert "give --backend megatron" in check(*sizes(tp=2))[0][0]
    assert "choose with --backend alone" in check(f"{ACTOR}.strategy=megatron")[0][0]
    assert "there is no backend 'deepspeed'" in launch("--dry-run", TRAIN_BACKEND="deepspeed").stderr
    missing = "\n".join(check("--backend=megatron", f"{ROLLOUT}.name=vllm")[0])
    assert "[gpu,megatron]" in missing and "--no-build-isolation 'transformer-engine[pytorch]'" in missing


@pytest.mark.parametrize("patch", released_patches(), ids=lambda patch: patch.stem)
def test_a_tree_that_an_earlier_release_patched_is_refused_with_the_cure(check, stock_verl, tmp_path, patch):
    shutil.copytree(stock_verl / "verl", tmp_path / "verl", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["git", "apply", patch], cwd=tmp_path, check=True)
    (problem,), _ = check("--repo", tmp_path)
    assert "an earlier release" in problem and f"apply_patch.py --repo {tmp_path}" in problem


def test_the_arguments_are_for_megatrons_config(patched_verl):
    name, *arguments = dry_run("--backend=megatron", f"{ACTOR}.megatron.dtype=float16")
    assert name == "--config-name=ppo_megatron_trainer"
    actor = preflight.compose(patched_verl / "verl", arguments, "megatron").actor_rollout_ref.actor
    assert (actor.strategy, actor.megatron.dtype) == ("megatron", "float16")

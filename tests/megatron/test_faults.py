"""Verdicts and remedies on Megatron. All faults are planted, and each run has one step for each of its scenes."""

import json
import math
from importlib.metadata import version

import pytest
from support.hosts.scene import GROUP
from support.on_megatron.faults import Glitch, Misread, Overflow
from support.on_megatron.scene import (
    QwenScene,
    assert_no_complaint,
    assert_unchanged,
    blamed,
    places,
    reported,
)

from gradloc._cli import main

STAGES = {"pp": 2, "ep": 2}
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
BALANCED = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 1.0, "moe_z_loss_coeff": 0.1}
# For a model that is not the scene's, whose ratios PPO would clip.
UNCLIPPED = {"clip_ratio_low": 1.0, "clip_ratio_high": 100.0, "clip_ratio_c": 100.0}


@pytest.mark.on("0.7.0")
def test_each_kind_of_spike_gets_its_verdict(train):
    model = {"rms_norm_eps": 1e-14}
    grown = QwenScene(**model)
    grown.advantages *= 50
    scenes = [QwenScene(**model).plant_advantage(9), QwenScene(dead_input=(6, 9)), grown, Glitch(1e3, **model)]
    results = train(scenes, **STAGES)
    assert_no_complaint(results)
    row, dead, diffuse, glitch = results[0].records
    assert (row["verdict"], row["cause"], blamed(results, row["sequences"])) == ("sequence", "advantage_outlier", [9])
    assert (dead["verdict"], blamed(results, dead["inputs"])) == ("input", [6])
    assert dead["inputs"][0]["response_position"] == 9
    assert (diffuse["verdict"], diffuse["culprits"], diffuse["sequences"]) == ("diffuse", [], [])
    assert (glitch["verdict"], glitch["cause"]) == ("unattributed", "not_reproducible")


def test_drop_applies_the_other_tokens_and_explain_says_what_is_not_finite(train, tmp_path, capsys):
    scenes = [QwenScene().plant_mismatch(10, 5, nats) for nats in (9, math.inf)]
    results = train([*scenes, Overflow(3, 4), Glitch(math.nan)], {"on_spike": "drop"}, folder=tmp_path, **STAGES)
    assert_no_complaint(results)
    large, infinite, overflow, glitch = records = results[0].records
    assert [each["remedy"]["action"] for each in records] == ["dropped", "dropped", "skipped", "skipped"]
    assert places(results, large["culprits"]) == places(results, infinite["culprits"]) == [(10, 5)]
    assert results[0].applied == [pytest.approx(scenes[0].fingerprint_without_faults(), rel=1e-3)] * 2
    assert infinite["cause"] == overflow["cause"] == "nonfinite" and glitch["cause"] == "not_reproducible"
    assert blamed(results, overflow["sequences"]) == [3] and "decoder.layers.1" in overflow["explanation"]
    assert main(["explain", str(tmp_path / "bisect_dump"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cause"] == "nonfinite"


@pytest.mark.on("0.9.1")
def test_drop_keeps_the_routers_losses_and_a_profile_gives_them_their_share(train):
    options = STAGES | {"transformer": BALANCED}
    dropped = train(
        [QwenScene(), QwenScene().plant_mismatch(10, 5)], {"on_spike": "drop", "profile_every": 1}, **options
    )
    weightless = QwenScene().plant_mismatch(10, 5, -100)
    (applied,) = train([weightless], None, **options)[0].applied
    assert dropped[0].applied[1] == pytest.approx(applied, abs=1e-3)
    assert applied != pytest.approx(weightless.fingerprint_without_faults(), rel=0.1)
    profile = dropped[0].profiles[0]["profile"]
    terms = {each["label"]: each["share"] for each in profile["facets"]["term"]}
    assert terms["auxiliary"] > 0.1 and profile["total"] == pytest.approx(1, abs=0.01)


def test_skip_withholds_a_nan_step_that_megatron_would_apply(train):
    options = STAGES | {"megatron.dtype": "bfloat16", "transformer": BIASED}
    scenes = [Glitch(math.nan)]
    skipped, plain = train(scenes, {"on_spike": "skip"}, **options), train(scenes, None, **options)
    assert [each["remedy"]["action"] for each in skipped[0].records] == ["skipped"]
    assert all(each.weights == each.before for each in skipped)  # with the routers' bias
    assert math.isnan(plain[0].norms[0]) and all(each.weights != each.before for each in plain)


def test_training_is_unchanged_with_dropout_a_routers_bias_and_shuffled_dynamic_batches(train):
    transformer = BIASED | BALANCED | {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    options = {"tp": 2, "pp": 2, "ep": 2, "etp": 1, "transformer": transformer, "optim.lr": 1e-5, **UNCLIPPED}
    options |= {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 200, "shuffle": True, "entropy_coeff": 0.01}
    options |= {"ppo_mini_batch_size": 8, "optim.clip_grad": 1.0}
    scenes = [QwenScene().plant_mismatch(11, 4, 12)]
    watched = train(scenes, {"grad_norm_threshold": 2000, "profile_every": 1, "step_size_pass": True}, **options)
    assert_no_complaint(watched)
    (record,), (profile,) = watched[0].records, watched[0].profiles
    assert places(watched, record["culprits"]) == [(11, 4)] and record["culprits"][0]["sample"]["index"] == 11 // GROUP
    assert record["culprits"][0]["share"] == pytest.approx(1, abs=1e-3)
    assert profile["profile"]["total"] == pytest.approx(1, abs=0.01)
    assert_unchanged(watched, train(scenes, None, **options))


@pytest.mark.on("0.7.0")
def test_layer_clip_scales_the_gradient_that_megatron_applies(train):
    spike = QwenScene().plant_mismatch(1, 1)
    results = train([QwenScene(), spike], {"layer_clip": True, "layer_clip_warmup_steps": 1}, **STAGES)
    assert_no_complaint(results)
    assert results[0].records[0]["remedy"]["clipped_layers"] == list(spike.truth[0])
    assert results[0].norms[1] == pytest.approx(2 * results[0].norms[0], rel=1e-4)


def test_stop_applies_nothing_more_and_its_state_resumes(train, tmp_path):
    checkpoint, scene = str(tmp_path / "checkpoint"), QwenScene().plant_mismatch(11, 4)
    options = STAGES | {"checkpoint.save_contents": [], "megatron.use_dist_checkpointing": False}
    stopped = train([scene], {"on_spike": "stop"}, ppo_epochs=2, save=checkpoint, **options)
    assert (len(stopped[0].records), stopped[0].norms, reported(stopped)["gradloc/stopped"]) == (1, [], 1)
    assert all(each.weights == each.before for each in stopped)
    resumed = train([scene], load=checkpoint, **options)
    assert (reported(resumed)["gradloc/spikes_total"], resumed[0].records[0]["global_step"]) == (2, 2)


@pytest.mark.skipif(version("verl") != "0.7.0", reason="verl 0.9.1 keeps the buffers in step with the optimizer")
def test_what_a_probe_cannot_repeat_is_refused_at_the_start_with_its_cure(train):
    options = STAGES | {"megatron.use_distributed_optimizer": False}
    (message,) = set(train([QwenScene()], refused={"fp8": "hybrid", "mtp_num_layers": 1}, **options))
    assert "fp8=hybrid" in message and "mtp_num_layers=1" in message
    assert "override_ddp_config.use_distributed_optimizer=False" in message


def test_a_gradient_that_is_misread_is_caught_by_megatrons_own_norm(train):
    (warning,) = [line for line in train([Misread()], **STAGES)[0].messages if "Training goes on" in line]
    assert "not reading the gradient that the host applies" in warning


def test_under_a_remedy_a_loss_scale_that_overflows_is_lowered_and_is_no_spike(train):
    scaler = {"use_precision_aware_optimizer": False, "initial_loss_scale": 2**23, "hysteresis": 1}
    options = STAGES | {"megatron.dtype": "float16", "optim.override_optimizer_config": scaler}
    results = train([QwenScene()], {"on_spike": "skip"}, **options)
    assert [(each.records, each.norms, each.loss_scale) for each in results] == [([], [], 2**22)] * 4

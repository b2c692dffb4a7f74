"""Every layout against a plain transformers model in float32. All faults are planted."""

import math
from importlib.metadata import version

import pytest
from support.hosts.scene import ROWS
from support.on_megatron.scene import (
    QwenScene,
    assert_like_the_oracle,
    assert_no_complaint,
    assert_unchanged,
    places,
    reported,
)

RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
OVERLAPPED = {
    "megatron.override_ddp_config": {"overlap_grad_reduce": True, "overlap_param_gather": True},
    "optim.override_optimizer_config.overlap_param_gather": True,
}
REPLICATED = {
    "megatron.use_distributed_optimizer": False,
    "megatron.override_ddp_config": {"use_distributed_optimizer": False},
}
ONE_PASS = {"ppo_micro_batch_size_per_gpu": ROWS}
DENSE, DEEP = {"dense": True}, {"num_hidden_layers": 4}
# The model, and the options. Ranks that no size claims are data-parallel. With tp, sequences are parallel by default.
LAYOUTS = {
    "dp4-replicated-optimizer": (DENSE, REPLICATED),
    "dp4-overlapped": (DENSE, OVERLAPPED),
    "ep4": ({}, {"ep": 4}),
    "tp4": ({"num_key_value_heads": 4}, {"tp": 4, **ONE_PASS}),
    "pp4-tied": (DENSE | DEEP | {"tie_word_embeddings": True}, {"pp": 4}),
    "tp2-dp2-padded-whole-sequences": (
        DENSE,
        {"tp": 2, "megatron.use_remove_padding": False, "transformer": {"sequence_parallel": False}},
    ),
    "ep2-dp4-replicated-optimizer": ({}, {"ep": 2, **REPLICATED}),
    "vpp2-pp2-ep2-recomputed": (DEEP, {"pp": 2, "vpp": 2, "ep": 2, "transformer": RECOMPUTED}),
    "tp2-pp2-ep2": ({}, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}),
    "cp2-tp2": ({}, {"cp": 2, "tp": 2, **ONE_PASS}),
}
if version("verl") != "0.7.0":  # which has no loss by token
    LAYOUTS["cp2-dp2-loss-by-token"] = {}, {"cp": 2, "transformer": {"calculate_per_token_loss": True}}
OLDER, NEWER = pytest.mark.on("0.7.0"), pytest.mark.on("0.9.1")
# Each verl packs and cuts rows in its own way. The other layouts run on the older one.
WHERE = {"vpp2-pp2-ep2-recomputed": (), "tp2-dp2-padded-whole-sequences": (), "cp2-dp2-loss-by-token": NEWER}
PLANTED = [(2, 0), (13, 23)]


def scenes(**model):
    """An ordinary step, and then a spike."""
    spike = QwenScene(**model)
    for token in PLANTED:
        spike.plant_mismatch(*token)
    return [QwenScene(**model), spike]


@pytest.mark.parametrize("layout", [pytest.param(name, marks=WHERE.get(name, OLDER)) for name in LAYOUTS])
def test_culprits_and_profile_are_the_oracles_and_training_is_unchanged(train, layout):
    model, options = LAYOUTS[layout]
    steps = scenes(**model)
    watched = train(steps, {"profile_every": 1, "step_size_pass": "overlapped" in layout or "vpp" in layout}, **options)
    # The oracle adds up in another order. The largest share of an ordinary step is about 0.01.
    # For a loss by token, verl rounds each micro-batch's count of about 140 down to an even number.
    assert_like_the_oracle(watched, *steps, norms=1 / 140 if "by-token" in layout else 1e-3, shares=1e-4, sums=1e-3)
    assert_unchanged(watched, train(steps, None, **options))


@pytest.mark.parametrize(
    ("dtype", "norms", "shares"),
    [pytest.param("bfloat16", 0.05, 3e-3, marks=OLDER), pytest.param("float16", 0.01, 1e-3, marks=NEWER)],
)
def test_16_bit_types_are_as_near_to_the_oracle_as_they_round(train, dtype, norms, shares):
    options = {"tp": 2, "pp": 2, "megatron.dtype": dtype}
    if dtype == "float16":  # verl's own choice of optimizer needs Transformer Engine
        options["optim.override_optimizer_config"] = {"use_precision_aware_optimizer": False, "initial_loss_scale": 64}
    steps = scenes(dense=True)  # a mixture would take other routes than its oracle
    watched = train(steps, {"profile_every": 1}, **options)
    assert_like_the_oracle(watched, *steps, norms=norms, shares=shares, sums=0.1)  # as on the other hosts
    assert [each.state for each in watched] == [each.state for each in train(steps, None, **options)]


@pytest.mark.parametrize(
    ("layout", "replayed"),
    [pytest.param("tp2-pp2-ep2", 1, marks=NEWER), pytest.param("vpp2-pp2-ep2-recomputed", 2, marks=OLDER)],
)
def test_a_quiet_step_takes_one_collective_and_a_large_weight_the_fewest_passes(train, layout, replayed):
    model, options = LAYOUTS[layout]
    options = options | {"ppo_micro_batch_size_per_gpu": 2}
    results = train([QwenScene(**model)], **options)
    normal = ROWS // (1 + results[-1].data_rank) // 2
    assert [(each.passes, each.collectives, each.records) for each in results] == [(normal, 1, [])] * 4

    results = train([QwenScene(**model).plant_mismatch(13, 7)], **options)
    (record,) = results[0].records
    assert (places(results, record["culprits"]), record["probes"]) == ([(13, 7)], 1)
    assert [each.passes for each in results] == [normal + replayed] * 4
    assert math.isclose(record["culprits"][0]["share"], 1, abs_tol=0.01)


@NEWER
def test_a_mixture_in_bfloat16_is_traced_and_unchanged_with_its_weights_offloaded(train):
    """It takes other routes than a float32 oracle, so the planted tokens are the truth here."""
    options = {"pp": 2, "ep": 2, "megatron.dtype": "bfloat16", "loss_agg_mode": "token-mean", "optim.lr": 1e-5}
    options |= {"megatron.param_offload": True, "megatron.optimizer_offload": True}
    steps = scenes()
    watched = train(steps, {"profile_every": 1, "search": "bisect"}, **options)
    assert_no_complaint(watched)
    assert sorted(places(watched, watched[0].records[0]["culprits"])) == PLANTED
    assert watched[0].profiles[0]["profile"]["total"] == pytest.approx(1, abs=0.1)
    assert [each.state for each in watched] == [each.state for each in train(steps, None, **options)]


def test_a_warm_up_is_followed(train):
    results = train([QwenScene(dense=True)] * 3, {}, pp=2, tp=2, **{"optim.lr_warmup_steps": 4})
    assert [reported(results, step)["gradloc/update/warm_up"] for step in (1, 2)] == pytest.approx([0.25, 0.5])


@pytest.mark.on("0.7.0")  # verl 0.9.1 saves only a distributed optimizer, whose state needs Transformer Engine
@pytest.mark.parametrize("asked", [False, True])
def test_after_a_resume_the_configured_rate_is_in_force_only_if_asked_for(train, tmp_path, asked):
    scenes, saved = [QwenScene(dense=True)] * 2, str(tmp_path / "global_step_2/actor")
    options = REPLICATED | {"tp": 2, "with_optimizer": True, "checkpoint.save_contents": []}
    train(scenes, {}, save=saved, **options, **{"optim.lr": 1e-5})
    results = train(scenes, {"use_configured_lr": asked}, load=saved, **options, **{"optim.lr": 2e-6})
    for step in (0, 1):
        (rate,) = [value for name, value in reported(results, step).items() if name.endswith("lr")]
        assert rate == pytest.approx(2e-6 if asked else 1e-5)
    assert any("is not in force" in each for each in results[0].messages) != asked

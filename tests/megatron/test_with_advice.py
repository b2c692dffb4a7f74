"""The advice that differs on Megatron, followed on the real model. tests/hosts has the rest. Faults are planted.

verl's routing replay patches Megatron for good, so this file's name puts it after the others.
"""

from importlib.metadata import distribution

import pytest
from hydra import compose, initialize_config_dir
from support.hosts.scene import TAU
from support.on_megatron.advice_scenes import InBfloat16, OneRow
from support.on_megatron.faults import Flipped

from gradloc import Settings
from gradloc.hosts._verl_host import PluginHost, VerlHost

ACTOR = "actor_rollout_ref.actor."
VERL = distribution("verl")


def after_advice(change, options):
    """These keys of the actor's config, and those that the advice prints for them."""
    patched = VERL.version == "0.7.0"
    overrides = [f"{ACTOR}{key}={value}" for key, value in options.items()]
    with initialize_config_dir(str(VERL.locate_file("verl/trainer/config")), version_base=None):
        config = (
            compose("ppo_megatron_trainer", overrides)
            if patched
            else compose("ppo_trainer", ["model_engine=megatron", *overrides])
        )
    config.algorithm.adv_estimator = "grpo"
    host = (VerlHost if patched else PluginHost)("verl", Settings())
    host.config = host.values_in(config)
    return options | as_options(host.overrides(change))


def as_options(overrides):
    assert overrides and all(each.startswith(ACTOR) for each in overrides)
    return dict(each.removeprefix(ACTOR).split("=") for each in overrides)


@pytest.mark.parametrize(
    "batches", [{}, {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 130}], ids=["fixed", "dynamic"]
)
def test_equal_token_weights_gives_short_and_long_rows_the_same(train, batches):
    scenes = [OneRow(row) for row in (0, 7, 15)]
    options = after_advice("equal_token_weights", batches | {"loss_agg_mode": "seq-mean-token-mean"})
    norms = train(scenes, None, tp=2, pp=2, **options)[0].norms
    first, *others = (norm / float(scene.gradient().norm()) for norm, scene in zip(norms, scenes, strict=True))
    assert others == pytest.approx([first, first], rel=1e-3)


def test_bfloat16_is_what_the_model_is_then_built_in(train):
    options = after_advice("bfloat16", {"megatron.dtype": "float16"})
    assert train([InBfloat16(dense=True)], None, pp=2, **options)[0].norms[0] > 0


def test_replay_routes_closes_the_gap_of_a_flipped_route(train):
    scene = Flipped(13)
    settings = {"grad_norm_threshold": 2 * TAU * scene.healthy_norm / scene.norm_threshold()}
    (record,) = train([scene], settings, pp=2, ep=2)[0].records
    assert record["cause"] == "routing_mismatch"
    results = train([scene], settings, pp=2, ep=2, **as_options(record["advice"]["overrides"]))
    assert all(each["cause"] != "routing_mismatch" for each in results[0].records)
    assert results[-1].metrics[0]["gradloc/routing/differing_share"] == 0

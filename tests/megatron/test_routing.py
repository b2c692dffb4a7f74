"""Routes on Megatron, against a plain model. All faults are planted.

verl's routing replay patches Megatron for good, so its tests come last.
"""

import copy

import pytest
import torch
from support.experts import differing, score
from support.hosts.scene import ROWS, TAU
from support.on_megatron.faults import Flipped, Lopsided, OtherRoutes
from support.on_megatron.scene import assert_like_the_oracle, assert_no_complaint, assert_unchanged, places, reported

SPREAD = {"tp": 2, "pp": 2, "ep": 2, "etp": 1}
STAGES = {"pp": 2, "ep": 2}


def test_a_flipped_route_is_the_cause_and_without_the_rollouts_routes_there_is_the_margin(train):
    scene = Flipped(13)
    blind = copy.copy(scene)
    blind.rollout_routes = None
    tau = 2 * TAU * scene.healthy_norm / scene.norm_threshold()
    results = train([scene, blind], {"grad_norm_threshold": tau}, **SPREAD)
    assert_no_complaint(results)
    flipped, unknown = results[0].records
    assert places(results, flipped["culprits"]) == places(results, unknown["culprits"]) == [scene.token]
    facts = flipped["culprits"][0]["evidence"]
    assert (flipped["cause"], facts["routes_differ_in"]) == ("routing_mismatch", ["decoder.layers.1"])
    assert (facts["gap"], facts["gap_on_rollout_routes"]) == pytest.approx((scene.gap, 0), abs=1e-3)
    assert any(each.endswith("router_replay.mode=R3") for each in flipped["advice"]["overrides"])
    facts, margins = unknown["culprits"][0]["evidence"], score(scene.model().eval(), scene.ids(13)).margins[-2]
    assert unknown["cause"] == "token_mismatch" and "routes_differ" not in facts
    assert facts["router_margin"] == pytest.approx(float(margins.min()), abs=1e-3)
    assert facts["router_margin_layer"] == f"decoder.layers.{int(margins.argmin())}"


@pytest.mark.on("0.7.0")
def test_the_expert_that_holds_a_spike_has_its_global_number_and_the_routes_that_differ_are_counted(train):
    scene, routed = Lopsided(), OtherRoutes(replayed=False)
    scene.rollout_routes, model = routed.rollout_routes, scene.model().eval()
    results = train([scene], {"bisect_budget_steps": 1}, **STAGES)
    expert = results[0].records[0]["expert"]
    assert (expert["layer"], expert["number"], expert["share"]) == ("decoder.layers.1", 3, pytest.approx(1, abs=0.01))
    differs = [
        differing(score(model, scene.ids(row)).routes, scene.rollout_routes[row])[len(scene.prompts[row]) - 1 : -1]
        for row in range(ROWS)
    ]
    share = float(torch.cat(differs).double().mean())
    assert 0.05 < reported(results)["gradloc/routing/differing_share"] == pytest.approx(share)


@pytest.mark.parametrize("mode", [pytest.param("R2", marks=pytest.mark.on("0.7.0")), "R3"])
def test_probes_and_sweeps_take_the_routes_that_verl_replays(train, mode):
    steps = [OtherRoutes(replayed=True), OtherRoutes(replayed=True).plant_mismatch(2, 0).plant_mismatch(13, 23)]
    recomputed = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    options = STAGES | {"replay": mode, "transformer": recomputed if mode == "R3" else {}}
    watched = train(steps, {"profile_every": 1}, **options)
    assert_like_the_oracle(watched, *steps, norms=1e-3, shares=1e-4, sums=1e-3)
    # Under R2 the batch's routes are the trainer's own, so there is nothing to compare.
    assert reported(watched).get("gradloc/routing/differing_share") == {"R2": None, "R3": 0}[mode]
    if mode == "R3":
        assert_unchanged(watched, train(steps, None, **options))

"""Each rule, on a run that turns bad in its own way at step 30, and on healthy runs."""

import json
import math
from pathlib import Path

import pytest
import torch

from gradloc._batch import MicroBatch
from gradloc._detect.health import Health
from gradloc._detect.rules import RULES

TURN = 30
ROWS, WIDTH = 64, 16


def global_step(health, step, **values):
    generator = torch.Generator().manual_seed(step)

    def noise():
        return torch.randn(ROWS, WIDTH, generator=generator)

    old = -4 * torch.rand(ROWS, WIDTH, generator=generator)
    rewards = (torch.rand(8, 8, generator=generator) < values.get("success", 0.5)).float()
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1).repeat(1, WIDTH)
    rollout = old + values.get("mismatch", 0.02) * noise()
    rollout += values.get("rare_shift", 0) * (old < math.log(0.1)) + values.get("coupling", 0) * advantages
    now = old + values.get("drift", 0.01) * noise() + values.get("gain", 0.01) * advantages
    now += values.get("scatter", 0) * (advantages < 0) * torch.randn(ROWS, 1, generator=generator)
    advantages[0, 0] += values.get("one_advantage", 0)
    old[0, 0] += values.get("one_old", 0)
    rollout[0, 0] += values.get("one_rollout", 0)
    batch = MicroBatch(
        input_ids=torch.zeros(ROWS, WIDTH),
        weights=torch.ones(ROWS, WIDTH),
        advantages=advantages,
        old_log_probs=old,
        rollout_log_probs=rollout,
        groups=[f"{step}-{row // 8}" for row in range(ROWS)],
        rewards=rewards.flatten(),
    )
    health.update(
        health.sums([(batch, now)], held_out=True),
        grad_norm=values.get("grad_norm", 0.4),
        grad_clip=1.0,
        spike=values.get("spike", False),
        action=values.get("action", "none"),
    )
    health.update_in_sample(health.in_sample_sums([(batch, old, now)]))
    return health.finish({"entropy": values.get("entropy", 1.0), "truncated_share": values.get("truncated", 0.05)})


def run(values_at, steps=range(60), health=None):
    health = health or Health()
    return [(step, warning["rule"]) for step in steps for warning in global_step(health, step, **values_at(step))[1]]


TURNS_BAD = {
    "discrepancy_growth": {"mismatch": 0.06},
    "rare_token_bias": {"rare_shift": 0.4},
    "spurious_objective": {"coupling": 0.04},
    "overshoot": {"scatter": 0.2},
    "stagnation": {"gain": 0.0, "drift": 1e-5},
    "zero_variance": {"success": 0.999},
    "vanishing_gradient": {"grad_norm": 1e-3},
    "always_clipped": {"grad_norm": 3.0},
    "extreme_ratios": {"drift": 1.0},
    "extreme_advantages": {"one_advantage": 2000.0},
    "truncation": {"truncated": 0.7},
    "entropy_collapse": {"entropy": 0.05},
    "nonfinite_old_log_probs": {"one_old": -math.inf},
    "frequent_discards": {"action": "dropped"},
    "mostly_spikes": {"spike": True},
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_warns_once_after_the_run_turns_bad(rule):
    fired = run(lambda step: TURNS_BAD[rule] if step >= TURN else {})
    assert [name for _, name in fired].count(rule) == 1
    assert min(step for step, _ in fired) >= TURN


HEALTHY = {
    "steady": lambda step: {},
    "learning": lambda step: {"success": 0.2 + step / 150, "entropy": 0.985**step, "grad_norm": 0.9 * 0.98**step},
    "large_steady_mismatch": lambda step: {"mismatch": 0.1},
    "growth_of_a_rounding_error": lambda step: {"mismatch": 1e-6 * (1 + step)},
    "rare_spikes_that_are_skipped": lambda step: (
        {"spike": True, "action": "skipped", "grad_norm": math.inf, "one_rollout": -12.0} if step % 15 == 3 else {}
    ),
    "some_empty_steps": lambda step: {"success": 0.0, "grad_norm": 0.0} if step % 3 == 0 else {},
    "learning_rate_warm_up": lambda step: {"gain": 0.0, "drift": 0.0} if step < 5 else {},
    "noisy_estimates": lambda step: {"drift": 0.05},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_gets_no_warning(name):
    assert run(HEALTHY[name], range(80)) == []


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        ("vanishing_gradient", {"grad_norm": 0.0}),
        ("frequent_discards", {"action": "skipped"}),
        ("nonfinite_old_log_probs", {"one_old": math.nan}),
        ("extreme_advantages", {"one_advantage": math.nan}),
    ],
)
def test_a_run_that_is_bad_from_the_start_is_warned(rule, values):
    assert rule in [name for _, name in run(lambda step: values, range(10))]


def test_growth_is_logged():
    health = Health()
    growth = [global_step(health, step, mismatch=0.02 if step < 12 else 0.06)[0] for step in range(20)]
    assert growth[0]["gradloc/discrepancy/growth"] is None
    assert growth[-1]["gradloc/discrepancy/growth"] == pytest.approx(3, rel=0.1)


def test_a_resumed_run_remembers_its_baselines_and_its_warnings():
    def values_at(step):
        return {"one_old": math.nan, "grad_norm": math.nan, "entropy": 1.0 if step < TURN else 0.05}

    first, second = Health(), Health()
    fired = run(values_at, range(TURN + 1), first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    fired += run(values_at, range(TURN + 1, 60), second)
    assert fired == run(values_at) == [(0, "nonfinite_old_log_probs"), (TURN + 2, "entropy_collapse")]


def test_the_docs_list_every_rule_and_metric():
    page = (Path(__file__).parents[2] / "docs" / "warnings.md").read_text()
    names = [name.removeprefix("gradloc/") for name in Health().finish({})[0] if "in_sample" not in name]
    assert [name for name in [*RULES, *names] if f"`{name}`" not in page] == []

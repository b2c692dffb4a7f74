"""Metrics from added sums, against the same quantities computed directly on the whole batch."""

import dataclasses
import math
import os
import subprocess
import sys

import pytest
import torch
from support.sums import as_pass, metrics_of, sums_of
from support.toy import Toy

from gradloc._batch import MicroBatch
from gradloc._diagnose.shared_causes import too_far
from gradloc._measure import group_sums as groups
from gradloc._measure.health import Health, HealthSums, in_sample_sums, largest_group

OPTIONAL = [field.name for field in dataclasses.fields(MicroBatch) if field.default is None]


def make_batch(prompts=6, group=8, width=12):
    torch.manual_seed(0)
    rows = prompts * group
    mask = torch.arange(width) < torch.randint(2, width + 1, (rows, 1))
    old = -4 * torch.rand(rows, width)
    rewards = (torch.rand(prompts, group) < 0.5).float()
    rewards[0] = 0.1
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1) * mask
    batch = MicroBatch(
        input_ids=torch.zeros(rows, width + 3, dtype=torch.long),
        attention_mask=torch.cat([torch.ones(rows, 3), mask], 1),
        weights=mask / mask.sum(1, keepdim=True) / rows,
        advantages=advantages,
        old_log_probs=old,
        rollout_log_probs=old + 0.2 * torch.randn(rows, width),
        groups=[f"prompt-{row // group}" for row in range(rows)],
        rewards=rewards.flatten(),
    )
    return batch, old + 0.7 * torch.randn(rows, width)


def take(batch, log_probs, rows):
    values = {name: value[rows] for name, value in vars(batch).items() if torch.is_tensor(value)}
    return MicroBatch(**values, groups=[batch.groups[row] for row in rows]), log_probs[rows]


def measure(*steps, host=None):
    """Each optimizer step is a list of micro-batches, with their log-probs."""
    health = Health()
    for seen in steps:
        health.update(sums_of(seen).tolist(), fresh=False, clipped=False)
    return metrics_of(health, host)


def test_token_metrics_equal_their_definitions():
    batch, now = make_batch()
    live = batch.weights > 0
    old, weights = batch.old_log_probs[live].double(), batch.weights[live].double()
    rho = (old - batch.rollout_log_probs[live]).exp()
    rare = old.exp() < 0.1
    weighted = weights / weights.mean() * batch.advantages[live]
    both = torch.stack([old, batch.rollout_log_probs[live].double()])
    odds = both[:, (both < -0.004).all(0)].exp().logit()
    expected = {
        "discrepancy/std": rho.std(correction=0),
        "discrepancy/rare_std": rho[rare].std(correction=0),
        "discrepancy/rare_mean": rho[rare].mean(),
        "discrepancy/covariance": torch.stack([weighted, 1 / rho]).cov(correction=0)[0, 1],
        "health/entropy": -old.mean(),
        "health/truncated_share": live[:, -1].double().mean(),
        "health/extreme_ratio_share": ((now[live] - old).abs() > math.log(5)).double().mean(),
        "health/advantage_size": batch.advantages[live].double().abs().mean(),
        "health/zero_variance_share": 1 / 6,
        "health/reward": batch.rewards.double().mean(),
        "health/response_length": live.sum(1).double().mean(),
        "pipeline/gap": rho.log().square().mean().sqrt(),
        "pipeline/gap_one_sided": rho.log().sum() / rho.log().abs().sum(),
        "pipeline/gap_bend": torch.stack([odds[0] - odds[1], odds.mean(0)]).corrcoef()[0, 1],
        "pipeline/gap_with_advantage": torch.stack([rho.log(), batch.advantages[live]]).corrcoef()[0, 1],
        "update/policy_shift": (now[live] - old).clamp(-2, 2).square().mean().sqrt(),
    }
    metrics = measure([(batch, now)])
    assert all(expected.values())
    assert {name: metrics[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()})


def test_a_few_tokens_that_flip_are_no_move_of_the_policy():
    batch, _ = make_batch()

    def divergence(change):
        return measure([(batch, batch.old_log_probs + change)])["update/policy_shift"] ** 2 / 2

    flipped = torch.zeros_like(batch.weights)
    flipped[:8, 0] = -10
    assert divergence(flipped) < too_far() < divergence(0.6 * torch.randn_like(flipped))


def test_the_split_over_ranks_and_mini_batches_does_not_matter():
    batch, now = make_batch()
    pieces = [take(batch, now, rows) for rows in torch.randperm(48).split(6)]
    health = Health()
    for step in (pieces[:4], pieces[4:]):
        health.update((sums_of(step[:1]) + sums_of(step[1:])).tolist(), fresh=False, clipped=False)
    apart = {"update/policy_shift": None}  # it is that of the worst optimizer step
    assert metrics_of(health)["held_out/gain"] is not None
    assert metrics_of(health) | apart == pytest.approx(measure([(batch, now)]) | apart)


def test_widths_may_differ_but_then_say_nothing_about_truncation():
    batch, now = make_batch()
    short = batch.weights[:, 7] == 0
    narrow, narrow_now = take(batch, now, short.nonzero().flatten())
    cut = {name: value[:, :-5] for name, value in vars(narrow).items() if torch.is_tensor(value) and value.ndim == 2}
    seen = [(dataclasses.replace(narrow, **cut), narrow_now[:, :-5]), take(batch, now, (~short).nonzero().flatten())]
    unknown = {"health/truncated_share": None, "selection/cut_off": None}
    assert measure(seen) == pytest.approx(measure([(batch, now)]) | unknown)


@pytest.mark.parametrize("shift", [1, -1])
def test_shifted_log_probs_agree_exactly_also_when_rows_are_short_and_full(shift):
    old = -3 * torch.rand(8, 3, generator=torch.Generator().manual_seed(0))
    ids, weights = torch.ones(8, 5, dtype=torch.long), torch.ones(8, 3)
    batch = MicroBatch(input_ids=ids, weights=weights, old_log_probs=old, rollout_log_probs=old.roll(shift, dims=1))
    assert measure([(batch, old)])["pipeline/gap_when_shifted"] == 0


def test_nan_under_the_mask_changes_nothing():
    batch, now = make_batch()
    names = ("advantages", "old_log_probs", "rollout_log_probs")
    hidden = {name: getattr(batch, name).masked_fill(batch.weights == 0, math.nan) for name in names}
    dirty = dataclasses.replace(batch, **hidden), now.masked_fill(batch.weights == 0, math.inf)
    assert measure([dirty]) == measure([(batch, now)])


@pytest.mark.parametrize("name", ["advantages", "old_log_probs", "rollout_log_probs", "rewards"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e38])
def test_one_bad_live_value_leaves_the_sums_finite(name, value):
    batch, now = make_batch()
    getattr(batch, name).view(48, -1)[9, 0] = value
    assert sums_of([(batch, now)]).isfinite().all()


@pytest.mark.parametrize("missing", [[name] for name in OPTIONAL] + [OPTIONAL], ids="+".join)
def test_missing_evidence_is_not_bad_evidence(missing):
    batch, now = make_batch()
    bare = dataclasses.replace(batch, **dict.fromkeys(missing))
    for seen in ([(bare, now)], [(bare, now), (batch, now)]):
        metrics = measure(seen)
        assert metrics.keys() == measure([(batch, now)]).keys()
        assert not metrics["health/nonfinite_old_log_probs"] and not metrics["health/extreme_advantage_share"]
    assert (measure([(bare, now)])["discrepancy/std"] is None) == ("rollout_log_probs" in missing)


def test_a_fully_masked_step_has_undefined_metrics():
    batch, now = make_batch()
    metrics = measure([(dataclasses.replace(batch, weights=torch.zeros_like(now)), now)])
    assert metrics["discrepancy/std"] is metrics["health/entropy"] is metrics["held_out/gain"] is None


def test_what_the_host_logs_comes_first():
    metrics = measure([make_batch()], host={"entropy": 0.25, "truncated_share": 0.0})
    assert (metrics["health/entropy"], metrics["health/truncated_share"]) == (0.25, 0.0)


def test_no_name_falls_into_a_max_or_min_reduction():
    assert not [name for name in metrics_of(Health()) if "max" in name or "min" in name]


def test_clipped_share_counts_only_steps_that_met_the_clip(tmp_path):
    toy = Toy(tmp_path, grad_norm_threshold=1e9, bisect_budget_steps=0)
    assert toy.step(epochs=(1, 100, 1, math.nan)).apply
    assert toy.metrics["gradloc/health/clipped_share"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("prompts", [300, 8192])
def test_prompts_that_share_a_line_are_left_out(prompts):
    # Each prompt has its own constant reward, so any two that were merged would show a variance.
    ids = torch.arange(prompts).repeat(2)
    ones = torch.ones(len(ids), 1)
    batch = MicroBatch(input_ids=ones, weights=ones, groups=ids.tolist(), rewards=ids.float())
    assert measure([(batch, -ones)])["health/zero_variance_share"] == 1
    assert len(groups.lone_prompts(in_sample_sums([(as_pass(batch, ones), ones)], ones.device).tolist())) >= 10


def test_one_response_seen_twice_is_not_a_group_without_variance():
    batch, now = make_batch()
    alone = dataclasses.replace(batch, groups=list(range(48)))
    assert measure([(alone, now), (alone, now)])["health/zero_variance_share"] is None


def test_another_process_puts_a_prompt_on_the_same_line():
    code = "from gradloc._measure.group_sums import place; print(place('a uid'))"
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True, timeout=120)
    assert output.strip() == str(groups.place("a uid"))


def test_sums_never_read_the_device():
    # A meta tensor has no values, so anything that would sync with the host raises.
    batch, now = make_batch()
    meta = {name: value.to("meta") for name, value in vars(batch).items() if torch.is_tensor(value)}
    batch, now = dataclasses.replace(batch, **meta), now.to("meta")
    sums = sums_of([(batch, now)])
    assert (sums.shape, sums.dtype, sums.device.type) == ((HealthSums.size(1),), torch.float64, "meta")
    assert in_sample_sums([(as_pass(batch, now), now)], now.device).shape == (groups.SIZE,)


def test_sums_leave_the_batch_untouched():
    batch, now = make_batch()
    tensors = [now, *filter(torch.is_tensor, vars(batch).values())]
    copies = [tensor.clone() for tensor in tensors]
    sums_of([(batch, now)])
    assert all(map(torch.equal, tensors, copies))


def bounds_of(advantages, epochs=1, *, padded=True):
    """From a table with a line for each group. The second result is the count of tokens."""
    prompts, group = advantages.shape
    batch, log_probs = make_batch(prompts, group)
    weights = batch.weights if padded else torch.ones_like(batch.weights)
    batch = dataclasses.replace(batch, weights=weights, advantages=advantages.reshape(-1, 1) * (weights > 0))
    health, sums = Health(), sums_of([(batch, log_probs)]).tolist()
    assert largest_group(sums) == pytest.approx(advantages.square().sum(1).max())
    for _ in range(epochs):
        health.update(sums, fresh=False, clipped=None)
    return health.advantage_bounds(epochs), int((weights > 0).sum())


@pytest.mark.parametrize("epochs", [1, 4])
@pytest.mark.parametrize("group", [4, 8, 64])
def test_only_advantages_that_are_divided_by_a_deviation_have_a_bound(group, epochs):
    rewards = (torch.arange(group) < torch.tensor([[0], [1], [1], [2], [3], [group]])).float()
    centred = rewards - rewards.mean(1, keepdim=True)
    for correction in (0, 1):
        standard = centred / (rewards.std(1, keepdim=True, correction=correction) + 1e-4)
        assert standard.max() ** 2 < bounds_of(standard, epochs)[0].group == group
        assert bounds_of(standard, epochs, padded=False)[0] == (group, math.inf)
    assert bounds_of(standard[:, : group // 2], epochs)[0].group == math.inf, "the step saw only a part of each group"
    assert bounds_of(centred, epochs)[0] == (math.inf, math.inf)
    assert bounds_of(centred / centred.std(), epochs)[0].group == math.inf
    bounds, tokens = bounds_of(centred / centred.std(correction=0), epochs, padded=False)
    assert bounds == (math.inf, tokens)
    assert bounds_of(0 * centred, epochs)[0] == (None, None)

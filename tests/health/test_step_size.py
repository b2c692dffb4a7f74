"""The step-size estimate, on policies small enough that every response can be listed.

A response is 8 coin flips, and is correct when it has exactly 5 heads. The best policy lies a finite way along the
gradient, so a long enough step does harm.
"""

import itertools

import pytest
import torch
from support.sums import as_pass, metrics_of, sums_of
from torch import nn

from gradloc._batch import MicroBatch
from gradloc._measure.health import Health, in_sample_sums

RESPONSES = torch.tensor(list(itertools.product((0, 1), repeat=8)))
CORRECT = RESPONSES.sum(1) == 5


class Tabular(nn.Module):
    """One softmax over the two tokens, used at every position."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self):
        return self.logits.log_softmax(0)[RESPONSES]


class Neural(nn.Module):
    """A perceptron that sees the position and the previous token."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(9, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self):
        previous = nn.functional.pad(RESPONSES[:, :-1], (1, 0))[..., None]
        features = torch.cat([torch.eye(8).expand(len(RESPONSES), 8, 8), previous], 2)
        return self.layers(features).log_softmax(2).gather(2, RESPONSES[..., None])[..., 0]


def log_odds(log_probs):
    return log_probs.sum(1)[CORRECT].logsumexp(0) - log_probs.sum(1)[~CORRECT].logsumexp(0)


def ascend(kind, step):
    """Log-probs before and after one exact policy-gradient step."""
    policy = kind()
    before = policy()
    before.sum(1)[CORRECT].exp().sum().backward()
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += step * parameter.grad
        return before.detach(), policy()


def true_gain(kind, step):
    before, after = ascend(kind, step)
    return float(log_odds(after) - log_odds(before))


def critical_step(kind):
    low, high = 0.01, 20.0
    assert true_gain(kind, low) > 0 > true_gain(kind, high)
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if true_gain(kind, middle) > 0 else (low, middle)
    return low


def watch(kind, step, *, source, prompts=16, group=256, advantages=True):
    before, after = ascend(kind, step)
    health, generator = Health(), torch.Generator().manual_seed(0)
    rows = torch.multinomial(before.sum(1).exp(), prompts * group, replacement=True, generator=generator)
    rewards = CORRECT[rows].float()
    batch = MicroBatch(
        input_ids=RESPONSES[rows],
        weights=torch.ones(len(rows), 8),
        advantages=(rewards - rewards.mean())[:, None].expand(-1, 8) if advantages else None,
        old_log_probs=before[rows],
        groups=[row // group for row in range(len(rows))],
        rewards=rewards,
    )
    health.update(sums_of([(batch, after[rows])], held_out=source == "held_out").tolist(), fresh=False, clipped=False)
    if source == "in_sample":
        health.update_in_sample(in_sample_sums([(as_pass(batch, before[rows]), after[rows])], rows.device).tolist())
    metrics = metrics_of(health)
    assert metrics["in_sample/gain" if source == "held_out" else "held_out/gain"] is None
    return {name.rpartition("/")[2]: value for name, value in metrics.items() if source in name}


policies = pytest.mark.parametrize("kind", [Tabular, Neural])
sources = pytest.mark.parametrize("source", ["held_out", "in_sample"])


@policies
@sources
@pytest.mark.parametrize("share", [0.1, 0.5, 1.5])
def test_the_terms_match_their_exact_values(kind, source, share):
    step = share * critical_step(kind)
    before, after = ascend(kind, step)
    change, moments = (after - before).sum(1), []
    for side in (CORRECT, ~CORRECT):
        chance = before.sum(1)[side].softmax(0)
        mean = chance @ change[side]
        moments.append((mean, chance @ (change[side] - mean) ** 2))
    estimate = watch(kind, step, source=source)
    # 4,096 samples leave an error of about 3% in each term.
    assert estimate["first_order"] == pytest.approx(float(moments[0][0] - moments[1][0]), rel=0.1)
    assert estimate["second_order"] == pytest.approx(float(moments[0][1] - moments[1][1]) / 2, rel=0.1)
    assert estimate["first_order"] * estimate["root"] + estimate["second_order"] * estimate["root"] ** 2 == (
        pytest.approx(0, abs=1e-9)
    )


@policies
def test_the_estimate_predicts_the_true_gain_and_the_critical_step(kind):
    critical = critical_step(kind)
    small = watch(kind, 0.1 * critical, source="held_out")
    assert small["gain"] == pytest.approx(true_gain(kind, 0.1 * critical), rel=0.1)
    # The root extrapolates a parabola tenfold, so it is good to about a quarter.
    assert small["root"] * 0.1 * critical == pytest.approx(critical, rel=0.25)


@policies
@sources
@pytest.mark.parametrize(("share", "overshoots"), [(0.5, False), (1.5, True)])
def test_overshoot_is_seen_only_beyond_the_critical_step(kind, source, share, overshoots):
    step = share * critical_step(kind)
    estimate = watch(kind, step, source=source, prompts=32, group=16)
    assert (true_gain(kind, step) < 0) == (estimate["gain"] < 0) == (estimate["root"] < 1) == overshoots


def test_there_is_no_root_without_a_change_of_sign():
    estimate = watch(Tabular, -0.1, source="held_out")
    assert estimate["first_order"] < 0 and estimate["second_order"] < 0 and estimate["root"] is None


def test_rewards_stand_in_for_missing_advantages():
    assert watch(Tabular, 0.1, source="held_out", advantages=False) == watch(Tabular, 0.1, source="held_out")

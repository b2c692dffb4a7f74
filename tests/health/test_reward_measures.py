"""What is measured of reward parts, sources and repeats, against definitions in plain Python."""

import math
import random
from collections import defaultdict
from statistics import correlation, fmean, pstdev, pvariance, variance
from types import SimpleNamespace

import pytest
import torch
from support.sums import metrics_of, sums_of

from gradloc import MicroBatch
from gradloc._measure.group_sums import place
from gradloc._measure.health import Health
from gradloc._measure.memory import Memory

WIDTH = 6
GROUPS = list({place(name)[0]: name for name in map(str, range(12))}.values())  # each has a line to itself


def made_up(seed):
    draw, rows = random.Random(seed), []
    for prompt, group in enumerate(GROUPS):
        source, own = draw.choice(["a/b", "code"]), []
        for _ in range(6):
            length = draw.randint(1, WIDTH)
            parts = {"brevity": -length / 16, "correct": float(draw.random() < 0.5)}
            parts["judge"] = draw.randrange(8) / 32 if source == "code" else math.nan
            reward = sum(each for each in parts.values() if not math.isnan(each))
            ids = [draw.randrange(1000) for _ in range(length)]
            own.append(SimpleNamespace(prompt=prompt, group=group, source=source, ids=ids, parts=parts, reward=reward))
        for row in own:
            row.advantage = row.reward - fmean(each.reward for each in own)
        rows += own
    draw.shuffle(rows)
    return rows


def batch_of(rows, noise=0.0):
    live = torch.arange(WIDTH) < torch.tensor([[len(row.ids)] for row in rows])
    advantages = torch.tensor([[row.advantage] for row in rows], dtype=torch.float64) + noise * torch.randn(live.shape)
    return MicroBatch(
        input_ids=torch.tensor([[row.prompt, *row.ids, *[7] * (WIDTH - len(row.ids))] for row in rows]),
        weights=live.float(),
        advantages=advantages,
        groups=[row.group for row in rows],
        samples=[{"data_source": row.source, "index": row.prompt} for row in rows],
        rewards=torch.tensor([row.reward for row in rows]),
        reward_parts={name: torch.tensor([row.parts[name] for row in rows]) for name in rows[0].parts},
    )


def measured(rows, memory=None, epochs=1, **options):
    """Over two optimizer steps, each with two ranks of two micro-batches."""
    health, batches = Health(memory=memory), [batch_of(rows[start::8], **options) for start in range(8)]
    seen = [(batch, -torch.ones_like(batch.weights)) for batch in batches]
    for epoch in range(epochs):
        for at in (0, 4):
            vector = sum(sums_of(seen[start : start + 2], held_out=not epoch) for start in (at, at + 2))
            health.update(vector.tolist(), fresh=False, clipped=None)
    return metrics_of(health)


def with_advantage(group, values):
    values = [0 if math.isnan(each) else each for each in values]
    return correlation(values, [row.advantage for row in group]) if len(set(values)) > 1 else 0


@pytest.mark.parametrize("seed", range(3))
def test_parts_sources_and_selection_equal_their_definitions(seed):
    rows, expected = made_up(seed), defaultdict(float)
    for name in rows[0].parts:
        given = [row.parts[name] for row in rows if not math.isnan(row.parts[name])]
        expected |= {f"reward_part/{name}": fmean(given), f"reward_part_std/{name}": pstdev(given)}
        expected[f"reward_part_given/{name}"] = len(given) / len(rows)
    for source in ("a/b", "code"):
        own = [row.reward for row in rows if row.source == source]
        expected |= {f"source_reward/{source}": fmean(own), f"source_share/{source}": len(own) / len(rows)}
    for group in ([row for row in rows if row.group == name] for name in GROUPS):
        fits = {name: with_advantage(group, [row.parts[name] for row in group]) for name in group[0].parts}
        decider = max(fits, key=fits.get)
        expected[f"selection/decided_by/{decider}"] += 1 / len(GROUPS)
        for name, fit in fits.items():
            expected[f"selection/part/{name}"] += fit / len(GROUPS)
        for trait, of in (("length", len), ("cut_off", lambda ids: len(ids) == WIDTH)):
            push = with_advantage(group, [float(of(row.ids)) for row in group]) / len(GROUPS)
            for key in (trait, f"{trait}_by_part/{decider}", f"{trait}_by_source/{group[0].source}"):
                expected[f"selection/{key}"] += push
    found = measured(rows, epochs=1 + seed % 2)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_ranks_with_different_parts_do_not_mix_them_up():
    rows = made_up(0)
    for row in rows[::8]:
        del row.parts["brevity"]
    found = measured(rows)
    assert found["reward_part/correct"] == pytest.approx(fmean(row.parts["correct"] for row in rows))
    assert found["selection/length"] is not None and not [name for name in found if "decided_by" in name]


def test_identical_responses_show_a_rewards_noise_and_a_second_epoch_does_not():
    rows = made_up(0)
    assert measured(rows, epochs=2)["health/reward_noise_share"] is None
    copies = [row for row in rows if row.group == GROUPS[0]]
    for row in copies:
        row.ids = [1, 2, 3]
    found = measured(rows)
    expected = variance(row.reward for row in copies) / pvariance([row.reward for row in rows])
    assert (found["health/repeated_responses"], found["health/reward_noise_share"]) == (5, pytest.approx(expected))


def test_the_same_response_counts_only_for_different_prompts():
    rows = made_up(0)
    for row in rows:
        row.ids = [row.prompt]
    assert measured(rows)["health/same_response_share"] < 0.05
    for row in rows:
        row.ids = [1]
    assert measured(rows)["health/same_response_share"] == pytest.approx(1)
    for row in rows:
        row.prompt = 0
    assert measured(rows)["health/same_response_share"] is None


def test_a_critic_is_told_from_reordered_advantages():
    rows = made_up(0)
    assert measured(rows, noise=1.0)["pipeline/has_critic"] == 1
    for row, advantage in zip(rows, [row.advantage for row in reversed(rows)], strict=True):
        row.advantage = advantage
    assert measured(rows)["pipeline/has_critic"] == 0


def test_a_row_with_an_advantage_and_no_reward_does_not_lower_the_agreement():
    rows = made_up(0)
    for row in rows[:9]:
        row.reward, row.advantage = math.nan, 5.0
    assert measured(rows)["pipeline/advantage_agreement"] == pytest.approx(1)


def test_prompts_that_come_again_are_compared_with_themselves():
    memory, first, second = Memory(), made_up(0), made_up(0)
    for row in second:
        row.reward -= 0.25
    assert measured(first, memory)["health/reward_change_on_same_prompts"] is None
    assert measured(second, memory)["health/reward_change_on_same_prompts"] == pytest.approx(-0.25)


def test_names_are_safe_and_bounded_over_a_run():
    memory, names = Memory(), set()
    for step in range(5):
        rows = made_up(step)
        for row in rows:
            row.source = f"\x1b[2J{step}-{row.group}"
        names |= {name for name in measured(rows, memory) if name.startswith("source_share/")}
    assert len(names) == 32 and all(name.isprintable() and "\\" not in name for name in names)

"""Falls that only a few values show, and where a slow one began."""

import random

import pytest
from support.curves import alarms, around, batches, diagnosed, names, ramp


def scored(scores):
    return diagnosed([{"validation": each} for each in scores], every=20)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(
    "scores", [[0.512, 0.021], [0.41, 0.55, 0.62, 0.05], [0.41, 0.52, 0.55, 0.61, 0.6, 0.33, 0.11]]
)
def test_a_large_fall_shows_in_a_few_validation_scores(scores, scale):
    found = scored([each * scale for each in scores])
    assert found.conclusion.state == "failed" and "validation_fall" in names(found)


@pytest.mark.parametrize("prompts", [5, 10, 30, 500])
def test_the_noise_of_a_small_validation_set_is_no_fall(prompts):
    draw = random.Random(prompts)
    runs = ([round(sum(draw.random() < 0.4 for _ in range(prompts)) / prompts, 3) for _ in range(8)] for _ in range(60))
    assert sum(bool(alarms(scored(each))) for each in runs) <= 3


def test_three_wins_and_three_losses_are_no_fall_but_twelve_of_each_are():
    assert not alarms(diagnosed([{"reward": each} for each in [1.0] * 3 + [0.0] * 3]))
    assert alarms(diagnosed([{"reward": each} for each in [1.0] * 12 + [0.0] * 12]))


@pytest.mark.parametrize("rise", [0, 50, 100])
def test_a_rise_before_a_slow_fall_does_not_move_its_onset(rise):
    accuracies = ramp(0.2, 0.8, rise) + [0.8] * (100 - rise) + ramp(0.8, 0.2, 300)
    onsets = sorted(diagnosed(batches(accuracies, seed)).conclusion.since_step for seed in range(20, 25))
    assert onsets[2] == pytest.approx(100, abs=20)


@pytest.mark.parametrize("outliers", [{9: 100, 19: 100}, {12: -100, 22: 50}])
def test_several_outliers_do_not_hide_a_fall(outliers):
    steps = around([0.8] * 30 + [0.0] * 30, noise=0.03, seed=11)
    found = diagnosed([{"reward": outliers.get(at, each["reward"])} for at, each in enumerate(steps)])
    assert found.conclusion.state == "failed" and found.conclusion.since_step == 31

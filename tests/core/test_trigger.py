import json
import math
import random

import pytest

from gradloc._detect.time_budget import TimeBudget
from gradloc._detect.trigger import Mass, Trigger
from gradloc._settings import Settings


def mass(tokens=1000, active=1.0):
    return Mass(tokens, 1.0, 1 / tokens, active * tokens, active / tokens)


def step(trigger, level, tokens=1000, active=1.0):
    """A step whose tokens have gradients of this size. Returns whether it is a spike."""
    norm = level * math.sqrt(active / tokens)
    spike = trigger.limits(mass(tokens, active)).passed_by(norm)
    if not spike:
        trigger.learn(norm, mass(tokens, active))
    return spike


def warmed_up(seed=0):
    trigger, noise = Trigger("auto", 16), random.Random(seed)
    assert not any(step(trigger, 50 * noise.lognormvariate(0, 0.2)) for _ in range(40))
    return trigger, noise


def test_a_fixed_threshold_is_the_published_rule():
    assert Trigger(640.0, 16).limits(mass(10_000)).norm == pytest.approx(6.4)


@pytest.mark.parametrize("norm", [math.nan, math.inf])
def test_nonfinite_norms_are_spikes_from_the_first_step(norm):
    limits = Trigger("auto", 16).limits(mass())
    assert limits.passed_by(norm) and not limits.passed_by(1e30)


def test_auto_follows_drift_and_batch_sizes_and_always_catches_a_tenfold_spike():
    trigger, noise = warmed_up()
    for index in range(600):
        level, tokens = 50 * 1.008**index * noise.lognormvariate(0, 0.15), noise.choice([100, 1000, 100_000])
        active = noise.uniform(0.1, 1)
        assert step(trigger, 10 * level, tokens, active)
        assert not step(trigger, level, tokens, active)


def test_spikes_do_not_poison_the_threshold():
    trigger, _ = warmed_up()
    before = trigger.limits(mass())
    assert all(step(trigger, 5000) for _ in range(200))
    assert trigger.limits(mass()) == before


def test_spikes_during_the_warm_up_do_not_either():
    trigger = Trigger("auto", 16)
    for index in range(16):
        step(trigger, 50 if index % 4 else 1e6)
    assert step(trigger, 500)


@pytest.mark.parametrize("active", [0.0, 1e-8], ids=["no gradient", "a small KL term"])
def test_steps_with_nothing_to_learn_do_not_drag_the_threshold_down(active):
    trigger, _ = warmed_up()
    before = trigger.limits(mass())
    assert not any(step(trigger, 50, active=active) for _ in range(200))
    assert trigger.limits(mass()) == before


def test_the_history_survives_json():
    trigger, resumed = warmed_up()[0], Trigger("auto", 16)
    resumed.load_state_dict(json.loads(json.dumps(trigger.state_dict())))
    assert resumed.limits(mass()) == trigger.limits(mass())


def test_searches_keep_to_their_share_of_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("gradloc._detect.time_budget.time.monotonic", lambda: clock[0])
    backoff, searched = TimeBudget(Settings(max_time_share=0.1, always_search=8)), []
    backoff.start()
    for _ in range(1000):
        clock[0] += 1
        searched.append(backoff.allows(worth_it=True))
        if searched[-1]:
            clock[0] += 3
            backoff.charge(3)
    assert all(searched[:8]) and not searched[8] and any(searched[-40:])
    assert 0.09 < 3 * sum(searched) / clock[0] <= 0.1

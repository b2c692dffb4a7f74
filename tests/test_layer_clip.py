import json
import math
import random

import pytest

from gradloc._settings import Settings
from gradloc._trigger.layer_clip import LayerClip

FORMS = [
    pytest.param({"decay": decay, "published": published}, id=f"{average}-{form}")
    for average, decay in (("exponential", 0.9), ("cumulative", None))
    for form, published in (("default", False), ("published", True))
]


def make(**values):
    values = {"alpha": 3.0, "decay": 0.9, "warmup_steps": 5, **values}
    return LayerClip(Settings(layer_clip=True, **{f"layer_clip_{name}": value for name, value in values.items()}))


def feed(clip, norms):
    return [clip.factors({"a": norm}).get("a", 1.0) for norm in norms]


def noisy(steps, scale=1.0, seed=0):
    rng = random.Random(seed)
    return [scale * rng.lognormvariate(0, 0.15) for _ in range(steps)]


@pytest.mark.parametrize("form", FORMS)
def test_factors_follow_the_formula(form):
    norms = [1.2, 0.8, 7.0, 1.0, 40.0, 25.0, 0.9, 300.0, 1.1]
    taken, scale, expected = [1.0] * 5, 1.0, []

    def take(value):
        taken.append(value)
        return sum(taken) / len(taken) if form["decay"] is None else 0.9 * scale + 0.1 * value

    for norm in norms:
        if form["published"]:
            scale = take(norm)
        expected.append(min(1, 3 * scale / norm))
        if not form["published"]:
            scale = take(norm * expected[-1])

    assert min(expected) < 1
    assert feed(make(**form), [1.0] * 5 + norms)[5:] == pytest.approx(expected)


def test_only_the_exploding_layer_is_scaled():
    clip = make()
    for _ in range(5):
        assert clip.factors({"embed": 0.01, "head": 5.0}) == {}
    assert clip.factors({"embed": 3.0, "head": 6.0}) == {"embed": pytest.approx(0.01)}


def test_a_spike_lifts_its_own_limit_only_in_the_published_form():
    default, published = (feed(make(published=flag), [1.0] * 5 + [1e6])[-1] * 1e6 for flag in (False, True))
    assert default == pytest.approx(3)
    assert published == pytest.approx(3e5, rel=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("at", [0, 2, 4])
def test_a_spike_in_the_warm_up_does_not_set_the_scale(form, at):
    warm_up = [1e9 if step == at else 1.0 for step in range(5)]
    assert feed(make(**form), [*warm_up, 100.0]) == feed(make(**form), [1.0] * 5 + [100.0])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_step_teaches_nothing(bad):
    clip = make()
    feed(clip, noisy(8))
    before = clip.state_dict()
    assert clip.factors({"a": 50.0, "b": bad}) == {}
    assert clip.state_dict() == before


@pytest.mark.parametrize("form", FORMS)
def test_steps_without_a_gradient_do_not_drag_the_scale_down(form):
    assert feed(make(**form), [1.0] * 5 + [0.0] * 200 + [1.0]) == [1.0] * 206


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_that_grows_from_zero_is_left_alone_and_then_guarded(form):
    clip = make(**form, warmup_steps=10)
    assert set(feed(clip, [0.0] * 30 + [1e-4 * step for step in range(1, 200)])) == {1.0}
    assert feed(clip, [10.0])[0] < 0.5


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("jump", [2.8, 5, 1e6])
def test_a_lasting_rise_is_followed(form, jump):
    clip = make(**form)
    feed(clip, noisy(2000))
    assert set(feed(clip, noisy(100, jump, seed=1))[20:]) == {1.0}


@pytest.mark.parametrize("form", FORMS)
def test_a_lasting_fall_is_followed(form):
    clip = make(**form)
    feed(clip, noisy(2000) + noisy(80, 1e-3, seed=1))
    assert feed(clip, [0.1])[0] < 0.5


@pytest.mark.parametrize("decay", [0.9, None])
def test_recurring_spikes_are_not_a_lasting_change(decay):
    norms = [1e4 if step % 5 == 0 else norm for step, norm in enumerate(noisy(500))]
    factors = feed(make(decay=decay), norms)
    assert max(norm * factor for norm, factor in zip(norms[5:], factors[5:], strict=True)) < 8


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stop", [3, 45])
def test_a_resumed_run_gives_the_same_factors(form, stop):
    norms = noisy(40) + noisy(30, 50.0) + [1e5]
    first, second = make(**form), make(**form)
    factors = feed(first, norms[:stop])
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    assert factors + feed(second, norms[stop:]) == feed(make(**form), norms)

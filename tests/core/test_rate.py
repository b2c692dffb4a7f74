"""The learning rate after a resume, on torch's own optimizers and schedulers. tests/hosts has it end to end."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

import gradloc
from gradloc._diagnose.advice import Host, advise
from gradloc._diagnose.cause import lower_rate
from gradloc._diagnose.rate import LearningRate
from gradloc.hosts._trl_host import TrlHost


def built(rate):
    """Two groups, with a warm-up and then a decay."""
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": rate * factor} for factor in (1, 16)]
    optimizer = torch.optim.AdamW(groups)
    return optimizer, LambdaLR(optimizer, lambda done: min((done + 1) / 4, 4 / (done + 1)))


def rates(optimizer, scheduler, steps, before_step=lambda: None):
    seen = []
    for _ in range(steps):
        before_step()
        seen += [group["lr"] for group in optimizer.param_groups] + scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return seen


def resumed(old, new, after=2, loaded=(0, 1)):
    earlier, parts = built(old), built(new)
    rates(*earlier, after)
    rate = LearningRate(*parts)
    for index in loaded:
        parts[index].load_state_dict(copy.deepcopy(earlier[index].state_dict()))
    rate.note_resume()
    return rate, parts


@pytest.mark.parametrize("loaded", [(0, 1), (0,), (1,), ()], ids=["both", "optimizer", "scheduler", "neither"])
@pytest.mark.parametrize("after", [2, 6])
def test_the_run_goes_on_as_if_it_had_always_had_the_configured_rate(after, loaded):
    rate, parts = resumed(0.1, 0.003, after, loaded)
    said = []
    found = rates(*parts, 5, lambda: said.append(rate.before_step(use_configured=True)))
    assert found[4:] == pytest.approx(rates(*resumed(0.003, 0.003, after, loaded)[1], 5)[4:])
    assert found[:2] == pytest.approx(rates(*resumed(0.003, 0.003, after, loaded)[1], 1)[:2])
    assert [each is not None for each in said] == [bool(loaded), False, False, False, False]


def test_without_the_setting_nothing_is_changed():
    rate, parts = resumed(0.1, 0.003)
    said = []
    found = rates(*parts, 5, lambda: said.append(rate.before_step(use_configured=False)))
    assert found == rates(*resumed(0.1, 0.003)[1], 5)
    assert "learning rate of 1.6. The configured 0.048 is not in force" in said[0] and not any(said[1:])


def test_a_resume_with_the_same_rate_says_nothing():
    assert resumed(0.1, 0.1)[0].before_step(use_configured=False) is None


def on_trl(setting, rate, **settings):
    host = TrlHost("trl", gradloc.Settings(**settings))
    host.config["learning_rate"], host.rate = setting, rate
    rate.before_step(use_configured=host.settings.use_configured_lr)
    return advise([lower_rate(host, 10, "Lower it.")], host)


@pytest.mark.parametrize(("configured", "advised"), [(0.05, 0.01), (0.01, 0.01), (0.002, 0.002)])
def test_advice_divides_the_rate_in_force_and_never_raises_the_configured_one(configured, advised):
    advice = on_trl(configured, resumed(0.1, configured)[0])
    assert advice.overrides == [f"learning_rate={advised}"]
    assert "the checkpoint's" in advice.text and "use_configured_lr=True" in advice.text


def test_once_the_configured_rate_is_in_force_advice_divides_that():
    advice = on_trl(0.05, resumed(0.1, 0.05)[0], use_configured_lr=True)
    assert advice.overrides == ["learning_rate=0.005"] and "checkpoint" not in advice.text


def test_an_optimizer_of_the_users_own_gets_words():
    assert on_trl(1e-6, LearningRate(*built(0.1))).overrides == []


def test_a_loop_is_told_to_set_the_rate_after_loading():
    host = Host("custom", gradloc.Settings())
    assert "after you have loaded the optimizer" in advise([lower_rate(host, 10, "Lower it.")], host).text
    with pytest.raises(ValueError, match="after you have loaded the optimizer"):
        gradloc.Watcher(torch.nn.Linear(1, 1), gradloc.Settings(use_configured_lr=True))

"""TRL under the real DeepSpeed, on two CPU ranks. `make test-deepspeed` installs it. The reward's fall is planted."""

from importlib.util import find_spec

import pytest
from support.hosts.logged_checks import (
    assert_explain_agrees,
    assert_only_the_log_was_watched,
    assert_the_fall_was_told,
    run,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")]


def test_a_fall_is_told_across_a_resume(ranks, tmp_path):
    options = {"stage": 2, "save_strategy": "steps", "save_steps": 20}
    run(ranks, 2, "grpo_on_deepspeed", tmp_path, **options | {"max_steps": 20})
    resumed, _ = run(ranks, 2, "grpo_on_deepspeed", tmp_path, resume=True, **options)
    assert resumed.wrapper == "DeepSpeedEngine"
    assert_only_the_log_was_watched(resumed, "DeepSpeed")
    assert_the_fall_was_told(resumed)
    assert_explain_agrees(tmp_path, resumed)


@pytest.mark.parametrize("stage", [2, 3])
def test_training_is_bit_identical(ranks, tmp_path, stage):
    options = {"stage": stage, "max_steps": 3, "learning_rate": 1e-2}
    watched, plain = (
        run(ranks, 2, "grpo_on_deepspeed", tmp_path / str(each is None), each, **options) for each in ({}, None)
    )
    assert_only_the_log_was_watched(watched[0], "DeepSpeed")
    assert [each.weights for each in watched] == [each.weights for each in plain]


@pytest.mark.parametrize("settings", [{"on_spike": "drop"}, {"use_configured_lr": True}], ids=str)
def test_what_cannot_work_is_refused_before_training(ranks, tmp_path, settings):
    with pytest.raises(RuntimeError, match=f"{next(iter(settings))}=.* cannot work"):
        run(ranks, 1, "grpo_on_deepspeed", tmp_path, settings, stage=2)
    assert not (tmp_path / "bisect_dump").exists()

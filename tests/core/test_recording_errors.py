"""Errors during a recorded pass, in a loop of the user's own: GradLoc's stay inside, and the model's get out."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import gradloc


class MoeBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 16))

    def forward(self, hidden):
        weights, chosen = self.gate(hidden).softmax(-1).topk(2)
        return hidden + (weights[..., None] * self.experts[chosen]).sum(-2)


class Loop:
    """With `on_spike=skip` and a threshold that every step is over, only a step that is not measured is applied."""

    def __init__(self, folder, **settings):
        torch.manual_seed(0)
        self.model, self.calls = nn.Sequential(nn.Embedding(50, 16), MoeBlock(), nn.Linear(16, 50)), 0
        settings = {"grad_norm_threshold": 1e-6, "on_spike": "skip", "bisect_dump_dir": folder} | settings
        self.watcher = gradloc.Watcher(self.model, gradloc.Settings(**settings))
        self.ids = torch.randint(50, (4, 13))

    def log_probs(self):
        self.calls += 1
        return self.model(self.ids[:, :-1]).log_softmax(-1).gather(-1, self.ids[:, 1:, None])[..., 0]

    def step(self, global_step=1, **evidence):
        self.model.zero_grad()
        batch = gradloc.MicroBatch(input_ids=self.ids, weights=torch.full((4, 12), 1 / 48), **evidence)
        self.watcher.record(self.log_probs, batch).mean().backward()
        return self.watcher.finish_step(global_step)

    def assert_no_hook_is_left(self):
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in self.model.modules())
        assert not torch.overrides._get_current_function_mode_stack()


def failing(target):
    return mock.patch(f"gradloc._backends.{target}", side_effect=RuntimeError("planted failure"))


@pytest.mark.parametrize(
    "target",
    [
        "routers._balances_load",
        "routers.compact",
        "routes._margins",
        "torch_backend.places_of",
        "torch_pass.weakref",
        "recorded.position_norms",
    ],
)
def test_an_error_in_a_hook_leaves_the_step_unmeasured_and_its_gradient_whole(tmp_path, caplog, target):
    loop, plain = Loop(tmp_path), Loop(tmp_path)
    with failing(target) as broken:
        broken.ref = broken
        outcome = loop.step()
    assert (outcome.measured, outcome.apply, outcome.spike, loop.calls) == (False, True, False, 1)
    (warning,) = caplog.messages
    assert "planted failure" in warning
    loop.assert_no_hook_is_left()
    plain.log_probs().mean().backward()
    grads = [[each.grad for each in one.model.parameters()] for one in (loop, plain)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)
    outcome = loop.step(2)
    assert (outcome.measured, outcome.apply) == (True, False)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("the model's"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("ours_too", [False, True])
def test_the_models_own_error_gets_out_unchanged(tmp_path, error, ours_too):
    loop = Loop(tmp_path)
    with (
        mock.patch.object(loop.model[1].gate, "forward", side_effect=error),
        failing("recorded.RecordedPass.keep_embedding") if ours_too else contextlib.nullcontext(),
        pytest.raises(type(error)) as caught,
    ):
        loop.step()
    assert caught.value is error and error.__context__ is None and loop.calls == 1
    loop.assert_no_hook_is_left()


def test_the_step_after_an_unmeasured_one_knows_of_its_update(tmp_path):
    """Or else that update would pass for a gap between two passes on the same weights."""
    loop = Loop(tmp_path, grad_norm_threshold=1e6, step_size_pass=True)
    step = partial(loop.step, old_log_probs=loop.log_probs().detach())
    with failing("recorded.position_norms"):
        step()
    torch.optim.SGD(loop.model.parameters(), lr=1).step()
    step()
    metrics = loop.watcher.finish_batch()
    assert "gradloc/pipeline/pass_gap" not in metrics and metrics["gradloc/update/policy_shift"] > 0.01
    assert loop.calls == 3  # the step-size pass is for batches of one step

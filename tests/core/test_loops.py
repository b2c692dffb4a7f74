"""What loops of the user's own do, on one device: GradLoc gets them right, or says that it cannot."""

import itertools
import json
from functools import partial

import pytest
import torch
from torch import nn

import gradloc

TOKENS = 24
CULPRIT = (1, 2, 7)  # micro-batch, row, position


class Loop:
    """Micro-batches of random tokens. The planted culprit has an advantage of `size`."""

    def __init__(self, folder, micro_batches=3, size=5000.0, model=None, **settings):
        torch.manual_seed(0)
        self.model = model or nn.Sequential(nn.Embedding(50, 16), nn.Tanh(), nn.Linear(16, 50))
        self.settings = gradloc.Settings(**{"grad_norm_threshold": 30.0, "bisect_dump_dir": folder} | settings)
        self.watcher = gradloc.Watcher(self.model, self.settings)
        self.ids, self.advantages = (
            torch.randint(50, (micro_batches, 4, TOKENS + 1)),
            torch.randn(micro_batches, 4, TOKENS),
        )
        self.weight = 1 / self.advantages.numel()
        if size:
            self.advantages[CULPRIT] = size

    def log_probs(self, ids):
        return self.model(ids[:, :-1]).float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    def batch(self, ids, advantages):
        return gradloc.MicroBatch(
            input_ids=ids, weights=torch.full_like(advantages, self.weight), advantages=advantages
        )

    def backward(self, forward=None, loss=lambda outputs, advantages: -advantages * outputs, watched=True):
        for ids, advantages in zip(self.ids, self.advantages, strict=True):
            bound = partial(forward or self.log_probs, ids)
            outputs = self.watcher.record(bound, self.batch(ids, advantages)) if watched else bound()
            (loss(outputs, advantages) * self.weight).sum().backward()

    def finish(self, step=1, **options):
        outcome = self.watcher.finish_step(step, **options)
        return outcome, outcome.record and json.loads(outcome.record.read_text())

    def gradient(self):
        return torch.cat([each.grad.flatten() for each in self.model.parameters()])

    def gradient_without_culprit(self, **options):
        self.model.zero_grad()
        self.advantages[CULPRIT] = 0
        self.backward(watched=False, **options)
        return self.gradient()


def blamed(record):
    return [(each["micro_batch"], each["row"] % 4, each["position"]) for each in record["culprits"]]


def assert_dropped(loop, tolerance=1e-3, **options):
    _, record = loop.finish()
    assert (blamed(record), record["remedy"]["action"]) == ([CULPRIT], "dropped")
    applied, right = loop.gradient(), loop.gradient_without_culprit(**options)
    assert torch.dist(applied, right) <= tolerance * right.norm()
    return record


def jitter(model, where):
    """Every pass is 2% off, by a generator that GradLoc cannot find."""
    hidden_away = itertools.repeat(torch.Generator().manual_seed(1))

    def noisy(values):
        return values * (1 + 0.02 * torch.randn(values.shape, generator=next(hidden_away)))

    def after(_, __, output):
        if where == "backward" and output.requires_grad:
            output.register_hook(noisy)
        return noisy(output) if where == "forward" else output

    model[1].register_forward_hook(after)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("size", [1e3, 1e5, 1e8])
def test_passes_that_differ_by_two_percent(tmp_path, where, size):
    loop = Loop(tmp_path, size=size, on_spike="drop")
    jitter(loop.model, where)
    loop.backward()
    record = assert_dropped(loop, tolerance=0.05)
    assert record["sweeps"] == 0 and 0.002 < record["replay_noise"] < 0.03


def test_a_sweep_lengthens_its_step_for_noisy_passes(tmp_path):
    loop = Loop(tmp_path, size=0, grad_norm_threshold=0.01)
    jitter(loop.model, "forward")
    loop.backward()
    record = loop.finish()[1]
    assert (record["verdict"], record["profile"]["total"]) == ("diffuse", pytest.approx(1, abs=0.15))


@pytest.mark.parametrize("mistake", ["lambda", "buffer"])
@pytest.mark.parametrize("micro_batches", [2, 3], ids=["culprit in the last", "in another"])
def test_a_probe_that_is_not_the_recorded_pass_says_so(tmp_path, mistake, micro_batches):
    loop, buffer = Loop(tmp_path, micro_batches, on_spike="drop"), torch.zeros(4, TOKENS + 1).long()
    for ids, advantages in zip(loop.ids, loop.advantages, strict=True):
        forward = (lambda: loop.log_probs(ids)) if mistake == "lambda" else partial(loop.log_probs, buffer.copy_(ids))  # noqa: B023
        (loop.watcher.record(forward, loop.batch(ids, advantages)) * advantages * loop.weight).sum().backward()
    outcome, record = loop.finish()
    assert (outcome.apply, record["reason"]) == (False, "not_replayable")
    assert "not the recorded pass" in record["explanation"]


def test_the_replay_of_many_micro_batches_lies_outside_the_budget(tmp_path):
    loop = Loop(tmp_path, 160, size=1e8, on_spike="drop")
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        loop.backward()
        record = assert_dropped(loop)
    assert (record["probes"], record["replay_passes"]) == (1, 160)


def test_a_remainder_that_rounding_swallowed_is_not_called_quiet(tmp_path):
    loop = Loop(tmp_path, 2, size=1e14)
    loop.advantages[1, 2, 8] = 5000
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        loop.backward()
        assert blamed(loop.finish()[1]) == [CULPRIT, (1, 2, 8)]


def test_a_profile_beside_a_far_larger_token_adds_up(tmp_path):
    loop = Loop(tmp_path, size=1e7, spike_detection=False, profile_every=1)
    # Each position passes a little of its signal to the one before, as attention does.
    loop.model[1].register_forward_hook(lambda _, __, hidden: hidden + hidden.roll(1, dims=1))
    loop.backward()
    loop.finish()
    metrics = loop.watcher.finish_batch()
    assert metrics["gradloc/profile/largest_token"] == pytest.approx(1, abs=0.001)
    assert metrics["gradloc/sweep_passes"] == 6


@pytest.mark.parametrize("overflows", [False, True], ids=["bends", "overflows"])
def test_a_sweep_shortens_its_step_for_a_steep_token(tmp_path, overflows):
    loop = Loop(tmp_path, size=0, spike_detection=False, profile_every=1)
    loop.ids[loop.ids == 0], loop.ids[CULPRIT] = 1, 0
    start = loop.model[2].bias.detach().clone()

    def forward(ids):
        """After token 0 the logits are the same, but far steeper in the bias."""
        steep = (ids[:, :-1, None] == 0) * 1e4 * (loop.model[2].bias - start)
        logits = loop.model(ids[:, :-1]) + steep * torch.where(overflows & (steep.abs() > 1), torch.inf, 1)
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    loop.backward(forward)
    loop.finish()
    assert loop.watcher.finish_batch()["gradloc/profile/largest_token"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("fails", ["after backward", "in backward", "before backward"])
def test_a_step_that_the_loop_gave_up_is_forgotten(tmp_path, fails, set_to_none):
    def fail(_):
        raise torch.OutOfMemoryError

    loop = Loop(tmp_path, on_spike="drop")
    ids, advantages = torch.randint(50, (4, TOKENS + 1)), torch.randn(4, TOKENS)
    loss = (loop.watcher.record(partial(loop.log_probs, ids), loop.batch(ids, advantages)) * advantages).mean()
    if fails == "in backward":
        with loop.model[0].weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
            loss.backward()
    elif fails == "after backward":
        loss.backward()
    loop.model.zero_grad(set_to_none)
    loop.backward()
    assert_dropped(loop)


@pytest.mark.parametrize("derived", ["wholly", "in part", "the same tensor"])
def test_an_output_that_derives_from_another_is_counted_once(tmp_path, derived):
    loop = Loop(tmp_path, on_spike="drop")

    def forward(ids):
        log_probs = loop.log_probs(ids)
        if derived == "the same tensor":
            return log_probs, log_probs
        return log_probs, log_probs.square().mean() + (loop.model[2].bias.square().sum() if derived == "in part" else 0)

    def loss(outputs, advantages):
        return -advantages * outputs[0] + 0.1 * outputs[1]

    loop.backward(forward, loss)
    assert_dropped(
        loop, tolerance=0.06, forward=forward, loss=loss
    )  # the culprit's own part of the second term goes too


def test_drop_skips_rather_than_leave_out_a_term_that_it_cannot_replay(tmp_path):
    loop = Loop(tmp_path, on_spike="drop")
    loop.backward()
    (0.002 * loop.model[2].weight.square().sum()).backward()
    outcome, record = loop.finish()
    assert (outcome.apply, blamed(record), record["reason"]) == (False, [CULPRIT], "not_reproducible")


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["coefficient in the loss", "in the output"])
def test_a_spike_in_an_auxiliary_loss_is_named(tmp_path, per_token, inside):
    loop = Loop(tmp_path, size=0)

    def forward(ids):
        z_loss = loop.model(ids[:, :-1]).logsumexp(-1).square() * (300 if inside else 1)
        return loop.log_probs(ids), z_loss if per_token else z_loss.mean()

    loop.backward(forward, lambda outputs, advantages: -advantages * outputs[0] + outputs[1] * (1 if inside else 300))
    record = loop.finish()[1]
    assert (record["verdict"], record["cause"]) == ("diffuse", "auxiliary_loss")
    assert record["profile"]["facets"]["term"][0]["share"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("moved", ["all", "some"])
def test_a_gradient_that_is_not_in_grad_gets_a_warning(tmp_path, caplog, moved):
    loop, elsewhere = Loop(tmp_path, size=0), []

    def move(parameter):
        elsewhere.append(parameter.grad)
        parameter.grad = None

    for step in (1, 2, 3):
        loop.model.zero_grad()
        loop.backward()
        norm = loop.gradient().norm()
        if step == 2:
            for parameter in list(loop.model.parameters())[moved == "some" :]:
                move(parameter)
        loop.finish(step)
        assert step > 1 or not caplog.messages
        if moved == "some":
            loop.watcher.check_norm(norm)
    assert sum("not reading the gradient" in message for message in caplog.messages) == 1


def test_layer_clip_scales_a_strided_gradient(tmp_path):
    loop = Loop(tmp_path, size=0, spike_detection=False, layer_clip=True, layer_clip_warmup_steps=1)
    loop.model[2].weight.data = loop.model[2].weight.data.T.contiguous().T
    norms = []
    for step, factor in ((1, 1), (2, 100)):
        loop.model.zero_grad()
        loop.backward(loss=lambda outputs, advantages, factor=factor: factor * advantages * outputs)
        loop.finish(step)
        norms.append(float(loop.model[2].weight.grad.norm()))
    assert not loop.model[2].weight.grad.is_contiguous()
    assert norms[1] == pytest.approx(2 * norms[0], rel=1e-3)


def test_rows_are_counted_within_each_epoch_and_global_step(tmp_path):
    loop, rows = Loop(tmp_path), []
    for step, epoch in ((1, 0), (1, 0), (1, 1), (2, 0)):
        loop.model.zero_grad()
        loop.backward()
        rows.append(loop.finish(step, epoch=epoch)[1]["culprits"][0]["row"])
    assert rows == [6, 18, 6, 6]


def test_a_buffer_that_the_model_replaces_is_restored(tmp_path):
    loop = Loop(tmp_path, size=0, grad_norm_threshold=0.01)
    loop.model.register_buffer("calls", torch.zeros(()))
    loop.model.register_forward_hook(lambda model, *_: setattr(model, "calls", model.calls + 1))
    loop.backward()
    before = loop.model.calls
    assert loop.finish()[1]["sweeps"] == 1
    assert loop.model.calls is before and before == 3


@pytest.mark.parametrize("compiled", ["the model", "a function"])
def test_a_fully_compiled_model_is_searched(tmp_path, compiled):
    torch.compiler.reset()
    compile_whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
    model = nn.Sequential(nn.Embedding(50, 16), nn.Tanh(), nn.Linear(16, 50))
    loop = Loop(tmp_path, 12, model=compile_whole(model) if compiled == "the model" else model, on_spike="drop")
    loop.backward(compile_whole(loop.log_probs) if compiled == "a function" else None)
    assert_dropped(loop)


def test_an_empty_micro_batch_is_no_obstacle(tmp_path):
    loop = Loop(tmp_path, on_spike="drop", profile_every=1)
    for step, advantages in enumerate([loop.advantages, loop.advantages.clamp(max=1)], start=1):
        loop.model.zero_grad()
        loop.advantages, ids = advantages.clone(), loop.ids[0, :0]
        loop.backward()
        loop.watcher.record(partial(loop.log_probs, ids), loop.batch(ids, advantages[0, :0])).sum().backward()
        if step == 1:
            assert_dropped(loop)
    loop.finish(2)
    assert loop.watcher.finish_batch()["gradloc/profile/total"] == pytest.approx(1, abs=0.01)

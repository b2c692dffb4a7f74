"""From the loss to the weights: each mistake is named within three steps, and its sound twins are left alone."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.update_loop import MICRO_BATCHES, Loop, Masters, Policy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

HALF = {"dtype": torch.bfloat16}


class OtherModel(Loop):
    def parameters(self, model):
        return Policy().parameters()


class OnlyTheHead(Loop):
    def parameters(self, model):
        return [each for name, each in model.named_parameters() if "head" in name]


class Reloaded(Loop):
    start, every = 1, 1

    def update(self):
        if self.step == self.start:
            self.saved = {name: each.clone() for name, each in self.model.state_dict().items()}
        super().update()
        if self.step >= self.start and self.step % self.every == 0:
            self.model.load_state_dict(self.saved)


class ClearedBeforeForward(Loop):
    to_none = True

    def forward(self, batch, index):
        self.optimizer.zero_grad(set_to_none=self.to_none)
        return super().forward(batch, index)


class ClearedBeforeBackward(Loop):
    to_none, only_first = True, False

    def backward(self, loss, index):
        if not (index and self.only_first):
            self.optimizer.zero_grad(set_to_none=self.to_none)
        loss.backward()

    def clear(self):
        pass


class OnlyLastBackward(Loop):
    def backward(self, loss, index):
        if index == MICRO_BATCHES - 1:
            loss.backward()


class Detached(Loop):
    def loss(self, batch, log_probs):
        return super().loss(batch, log_probs.detach()).requires_grad_()


class NeverCleared(Loop):
    def clear(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)


MISTAKES = {
    "the optimizer holds another model": (OtherModel, "weights_unchanged"),
    "it holds the head alone": (OnlyTheHead, "weights_unchanged"),
    "it is never stepped": (partial(Loop, update=lambda: None), "weights_unchanged"),
    "a rate of 0, with an adapter": (partial(Loop, rate=0, rank=8), "weights_unchanged"),
    "reloaded at each step": (Reloaded, "weights_unchanged"),
    "no master copy": (partial(Loop, rate=1e-5, **HALF), "update_rounded_away"),
    "cleared before each forward pass": (ClearedBeforeForward, "lost_micro_batches"),
    "zeroed before each forward pass": (partial(ClearedBeforeForward, to_none=False), "lost_micro_batches"),
    "cleared before each backward pass": (ClearedBeforeBackward, "lost_micro_batches"),
    "zeroed before each backward pass": (partial(ClearedBeforeBackward, to_none=False), "lost_micro_batches"),
    "one backward pass": (OnlyLastBackward, "lost_micro_batches"),
    "a detached loss": (Detached, "lost_micro_batches"),
    "never cleared": (NeverCleared, "gradient_not_cleared"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_within_three_steps(tmp_path, name):
    make, cause = MISTAKES[name]
    assert (make(tmp_path).first_alarm(3) or (0, None))[1] == cause


def test_at_a_real_rate_few_weights_are_fine_enough_and_rounding_shows_a_step_later(tmp_path):
    assert Loop(tmp_path, rate=1e-6, width=256, **HALF).first_alarm(4)[1] == "update_rounded_away"


def test_the_conclusion_gives_the_size_of_the_loss(tmp_path):
    cleared, rounded = ClearedBeforeBackward(tmp_path / "a"), Loop(tmp_path / "b", rate=1e-5, **HALF)
    cleared.first_alarm(4), rounded.first_alarm(4)
    assert "only the last 25% count" in cleared.conclusion()["explanation"]
    assert 0.6 < 1 - rounded.metrics[-1]["gradloc/update/moved_share"] < 0.95


def test_weights_that_stop_or_go_back_later_are_named_and_dated(tmp_path):
    stopped = Reloaded(tmp_path / "a", start=8)
    assert stopped.first_alarm(12) == (10, "weights_unchanged") and stopped.conclusion()["since_step"] == 8
    assert Reloaded(tmp_path / "b", every=3).first_alarm(12) == (7, "weights_reset")


def test_a_schedule_that_stays_at_zero_is_named_late(tmp_path):
    loop = Loop(tmp_path, schedule=lambda step: max(1 - step / 6, 0))
    assert loop.first_alarm(20) == (16, "weights_unchanged") and "schedule" in loop.conclusion()["explanation"]


class FrozenLayer(Loop):
    def wrap(self, policy):
        policy.embed.requires_grad_(False)
        return policy


class NoSignal(Loop):
    """From step 3 on. It spares such micro-batches but the last their backward pass."""

    def describe(self, ids):
        fields = super().describe(ids)
        return fields | {"advantages": fields["advantages"] * (self.step < 3)}

    def backward(self, loss, index):
        if loss or index == MICRO_BATCHES - 1:
            loss.backward()


class Spoilt(Loop):
    def backward(self, loss, index):
        super().backward(loss * (math.inf if self.step in (3, 4) else 1), index)


class ScoresFirst(Loop):
    def forward(self, batch, index):
        super().forward(batch, index)
        return super().forward(batch, index)


class OtherLossFirst(Loop):
    def forward(self, batch, index):
        if not index:
            self.model(batch.input_ids).mean().backward()
        return super().forward(batch, index)

    def clear(self):
        self.optimizer.zero_grad(set_to_none=False)


def from_zero(step):
    return (step - 1) / 100


MASTERS = partial(Loop, optimizer_class=Masters, **HALF)
SOUND = {
    "a real rate": partial(Loop, rate=1e-6),
    "a warm-up from zero": partial(Loop, rate=1e-6, schedule=from_zero),
    "a decay to zero": partial(Loop, schedule=lambda step: max(1 - step / 8, 0)),
    "a cosine to zero": partial(Loop, schedule=lambda step: 1 + math.cos(math.pi * min(step / 8, 1))),
    "SGD": partial(Loop, rate=1e-3, optimizer_class=torch.optim.SGD),
    "SGD at a tiny rate": partial(Loop, rate=1e-6, optimizer_class=torch.optim.SGD),
    "an adapter": partial(Loop, rank=8),
    "an adapter in 16 bits": partial(Loop, rank=8, rate=1e-3, **HALF),
    "a frozen layer": FrozenLayer,
    "masters": partial(MASTERS, rate=1e-5),
    "masters at a real rate": partial(MASTERS, rate=1e-6, width=256),
    "masters under a warm-up from zero": partial(MASTERS, rate=1e-6, schedule=from_zero),
    "16 bits under a warm-up to a high rate": partial(Loop, rate=1e-3, schedule=from_zero, **HALF),
    "no signal, under SGD": partial(NoSignal, rate=1e-3, optimizer_class=torch.optim.SGD),
    "a scaler's skipped steps": lambda folder: Spoilt(folder, scaler=torch.amp.GradScaler("cpu")),
    "cleared just before the first backward pass": partial(ClearedBeforeBackward, only_first=True),
    "a pass for the old log-probs": ScoresFirst,
    "another loss's gradient first": OtherLossFirst,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loop_has_no_alarm(tmp_path, name):
    loop = SOUND[name](tmp_path)
    assert loop.first_alarm(14) is None
    assert any("gradloc/update/moved_share" in each for each in loop.metrics)


def test_withheld_steps_are_not_expected_to_move_the_weights(tmp_path):
    loop = Spoilt(tmp_path)
    assert "weights_unchanged" not in list(loop.run(7))
    assert ["gradloc/update/moved_share" in each for each in loop.metrics] == [0, 1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sample_gives_the_change_of_all_weights(tmp_path, dtype):
    loop = Loop(tmp_path, width=512, rate=1e-5, dtype=dtype)
    flat = [nn.utils.parameters_to_vector(loop.model.parameters()).detach().float() for _ in loop.run(3)]
    change, found = (flat[1] - flat[0]).abs(), loop.metrics[2]
    assert found["gradloc/update/weight_step"] == pytest.approx(float(change.mean()), rel=0.05)
    assert found["gradloc/update/moved_share"] == pytest.approx(float((change > 0).float().mean()), abs=0.02)


def fsdp1(policy, **options):
    units = ModuleWrapPolicy({nn.Linear})
    return FullyShardedDataParallel(policy, device_id=torch.device("cpu"), auto_wrap_policy=units, **options)


def fsdp2(policy):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for each in (policy.inner, policy.head, policy):
        fully_shard(each, mesh=mesh)
    return policy


WRAPPERS = {
    "DDP": partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True),
    "FSDP1 in mixed precision": partial(fsdp1, mixed_precision=MixedPrecision(torch.bfloat16)),
    "FSDP1 with views": partial(fsdp1, use_orig_params=True),
    "FSDP2": fsdp2,
}


class SyncsLast(Loop):
    def forward(self, batch, index):
        last = index == MICRO_BATCHES - 1
        if hasattr(self.model, "set_requires_gradient_sync"):
            self.model.set_requires_gradient_sync(last)
        with self.model.no_sync() if hasattr(self.model, "no_sync") and not last else nullcontext():
            super().forward(batch, index).backward()

    def backward(self, loss, index):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_on_two_ranks(ranks, tmp_path, wrapper):
    loops = {
        Loop: None,
        SyncsLast: None,
        partial(ClearedBeforeBackward, only_first=True): None,
        OtherModel: "weights_unchanged",
        OnlyTheHead: "weights_unchanged",
        ClearedBeforeForward: "lost_micro_batches",
        NeverCleared: "gradient_not_cleared",
    }
    if wrapper != "FSDP1 in mixed precision":  # without views, it cannot freeze part of a unit
        loops[partial(Loop, rank=8)] = None

    def causes(wrap, makers):
        return [list(make(tmp_path / str(at), wrap=wrap).run(4))[-1] for at, make in enumerate(makers)]

    assert ranks(2, causes, WRAPPERS[wrapper], list(loops)) == [list(loops.values())] * 2

"""A gradient that is not finite never reaches the weights, in a loop of the user's own. All faults are planted."""

import contextlib
import math
import resource
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradloc
from gradloc._backends.parking import local

ACTIVE = {
    "report": {"grad_norm_threshold": "auto"},
    "drop": {"grad_norm_threshold": "auto", "on_spike": "drop"},
    "no search": {"grad_norm_threshold": 1e6, "bisect_budget_steps": 0},
    "LayerClip alone": {"layer_clip": True},
    "profiles alone": {"profile_every": 5},
}
BREAKABLE = {
    "recording": "gradloc._backends.recorded.RecordedPass.keep",
    "the sums": "gradloc._measure.reduction.Reduction.add",
    "the norms": "gradloc._backends.shards.ShardLayout.squares",
}


class Loop:
    def __init__(self, folder, *, scaler=None, sharded=False, **settings):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
        if sharded:
            fully_shard(self.model)
        self.optimizer, self.scaler = torch.optim.SGD(self.model.parameters(), lr=0.1), scaler
        self.watcher = gradloc.Watcher(self.model, gradloc.Settings(bisect_dump_dir=folder, **settings))
        self.steps = 0

    def weights(self):
        return torch.cat([local(each).detach().flatten() for each in self.model.parameters()]).tolist()

    def log_probs(self, ids):
        return self.model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    def step(self, bad=None, *, width=6, finishing=contextlib.nullcontext):
        """`bad` is written to one element of this rank's gradient."""
        self.steps += 1
        for _ in range(2):
            ids, weights = torch.randint(8, (2, width + 1)), torch.full((2, width), 1 / 4 / width)
            batch = gradloc.MicroBatch(input_ids=ids, weights=weights)
            loss = -(self.watcher.record(partial(self.log_probs, ids), batch) * weights).sum()
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        if bad is not None:
            local(self.model[1].weight.grad)[1, 2] = bad
        with finishing():
            outcome = self.watcher.finish_step(self.steps, scaler=self.scaler)
        assert outcome.apply or all(each.grad is None for each in self.model.parameters())
        if outcome.apply and self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif outcome.apply:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.metrics = self.watcher.finish_batch()
        return outcome


def broken(part):
    return mock.patch(BREAKABLE[part], side_effect=MemoryError("planted")) if part else contextlib.nullcontext()


@pytest.mark.parametrize("part", [None, *BREAKABLE])
@pytest.mark.parametrize("settings", ACTIVE.values(), ids=ACTIVE)
def test_it_is_withheld_whatever_the_settings_and_whatever_else_fails(tmp_path, settings, part):
    loop = Loop(tmp_path, **settings)
    for bad in (math.nan, -math.inf):
        before = loop.weights()
        with broken(part):
            outcome = loop.step(bad)
            assert (outcome.apply, outcome.measured, loop.weights()) == (False, part is None, before)
            assert loop.metrics["gradloc/skipped"] == loop.metrics["gradloc/nonfinite"] == 1
            assert loop.step().apply and before != loop.weights()


@pytest.mark.parametrize("part", [None, "the norms"])
@pytest.mark.parametrize("on_spike", ["report", "skip"])
def test_each_overflow_lowers_a_loss_scale_exactly_once(tmp_path, on_spike, part):
    """Also once so many have come in a row that they are no longer routine."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2**14)
    loop = Loop(tmp_path, scaler=scaler, grad_norm_threshold="auto", on_spike=on_spike, bisect_budget_steps=0)
    before, outcomes = loop.weights(), []
    with broken(part):
        for step in range(1, 15):
            outcomes.append(loop.step(math.inf))
            assert (scaler.get_scale(), loop.weights()) == (2 ** (14 - step), before)
    assert any(each.spike for each in outcomes) == (part is None)
    assert on_spike == "skip" or all(each.apply for each in outcomes), "a loop may call the scaler without asking"


def test_a_scaler_that_is_switched_off_skips_nothing(tmp_path):
    loop = Loop(tmp_path, scaler=torch.amp.GradScaler("cpu", enabled=False), grad_norm_threshold="auto")
    assert not loop.step(math.nan).apply


@pytest.mark.parametrize("part", BREAKABLE)
def test_all_ranks_agree_when_one_shard_is_bad_and_either_rank_cannot_measure(ranks, tmp_path, part):
    def train():
        loop, rank, seen = Loop(tmp_path, sharded=True, grad_norm_threshold="auto"), dist.get_rank(), []
        for failing in (0, 1):
            before = loop.weights()
            with broken(part if rank == failing else None):
                outcome = loop.step(math.nan if rank == 1 else None)
            seen.append((outcome.measured, outcome.apply, loop.weights() == before))
        return seen, loop.step().apply

    assert ranks(2, train) == [([(False, False, True)] * 2, True)] * 2


@contextlib.contextmanager
def no_more_memory():
    """A real limit on the address space. What the allocator has to spare is used up too, small gaps included."""
    limits, hoard = resource.getrlimit(resource.RLIMIT_AS), []
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**26, limits[1]))
    try:
        spared = [torch.empty(2**18, dtype=torch.uint8) for _ in range(8)]
        for block in (2**18, 2**14):
            with contextlib.suppress(RuntimeError, MemoryError):
                while True:
                    hoard.append(torch.empty(block, dtype=torch.uint8))
        spared.clear()
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it limits the host's memory")
def test_it_is_withheld_on_a_rank_that_has_no_memory_left_to_measure(ranks, tmp_path):
    def train():
        loop, short = Loop(tmp_path, sharded=True, grad_norm_threshold="auto", on_spike="drop"), dist.get_rank() == 1
        loop.step()
        before, limit = loop.weights(), no_more_memory if short else contextlib.nullcontext
        # These micro-batches are so small that they are summed only at the end of the step.
        outcome = loop.step(math.nan if short else None, width=4000, finishing=limit)
        return outcome.measured, outcome.apply, loop.weights() == before, loop.step().measured

    assert ranks(2, train) == [(False, False, True, True)] * 2


def test_once_recording_has_failed_nothing_more_is_kept_and_rows_keep_their_numbers(tmp_path):
    loop = Loop(tmp_path, grad_norm_threshold="auto")
    recorder, ids = loop.watcher._monitor._recorder, torch.randint(8, (2, 5))

    def backward(part=None):
        with broken(part):
            batch = gradloc.MicroBatch(input_ids=ids, weights=torch.ones(2, 4))
            loop.watcher.record(partial(loop.log_probs, ids), batch).sum().backward()

    loop.step()
    for part in (None, "recording", None):
        backward(part)
    assert recorder.passes == [] and not loop.watcher.finish_step(1).measured
    backward()
    assert recorder.take(0)[0].rows == range(6, 8)

"""`drop` applies the gradient that the step would have had without its planted culprit, or nothing."""

import json
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import gradloc
from gradloc._backends.parking import local

MICRO_BATCHES, ROWS, TOKENS, CULPRIT = 3, 4, 24, (1, 2, 7)
# The whole gradient goes through `record` in these, and not in the others.
RECORDED = ("plain", "returned L2", "logit bias", "a critic of its own")
BYPASSED = (
    *("L2 in the loss", "L2 by itself", "L2 by hand", "L2 before backward", "L2 on the logit bias", "supervised"),
    *("supervised by itself", "stashed term", "earlier gradient", "rescaled afterwards"),
)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)

    def forward(self, ids, bias):
        logits = self.head(self.embed(ids[:, :-1]).tanh()).float() + bias
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0], logits.square().mean()


class Step:
    """One optimizer step of a loop with one of the losses above."""

    def __init__(self, loss, dtype=torch.float32, seed=0, wrap=lambda model: model, no_sync=False):
        torch.manual_seed(seed)
        self.loss, self.dtype, self.no_sync = loss, dtype, no_sync
        self.model, self.critic = wrap(Policy()), nn.Linear(TOKENS, 1)
        self.bias = torch.zeros(50, requires_grad="logit bias" in loss)
        torch.manual_seed(seed + (dist.get_rank() if dist.is_initialized() else 0))
        self.ids = torch.randint(50, (MICRO_BATCHES, ROWS, TOKENS + 1))
        self.advantages = torch.randn(MICRO_BATCHES, ROWS, TOKENS)
        self.weights = torch.full((ROWS, TOKENS), 1 / self.advantages.numel())

    def run(self, record):
        if self.loss == "earlier gradient":
            self._supervised().backward()
        for index, (ids, advantages) in enumerate(zip(self.ids, self.advantages, strict=True)):
            with self._synchronized(index == MICRO_BATCHES - 1):
                batch = gradloc.MicroBatch(input_ids=ids, weights=self.weights, advantages=advantages)
                log_probs, returned = record(partial(self._forward, ids), batch)
                if self.loss == "L2 before backward" and index == 1:
                    self._l2().backward()
                ((-advantages * log_probs * self.weights).sum() + self._term(returned)).backward()
                if self.loss == "supervised by itself" and index == 0:
                    self._supervised().backward()
        if self.loss == "L2 by itself":
            self._l2().backward()
        for each in self.model.parameters():
            if self.loss == "L2 by hand":
                each.grad.add_(each.detach(), alpha=1e-3)
            elif self.loss == "rescaled afterwards":
                each.grad = each.grad / 2

    def gradient(self):
        tensors = [*self.model.parameters(), self.bias, *self.critic.parameters()]
        return torch.cat([local(each.grad).flatten() for each in tensors if each.grad is not None])

    def _forward(self, ids):
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            log_probs, self.stashed = self.model(ids, self.bias)
        return log_probs, self._l2() if self.loss == "returned L2" else None

    def _term(self, returned):
        terms = {
            "returned L2": lambda: returned,
            "L2 in the loss": self._l2,
            "an L2 term of zero": lambda: 0 * self._l2(),
            "L2 on the logit bias": lambda: 0.01 * (self.bias - 1).square().sum(),
            "supervised": self._supervised,
            "stashed term": lambda: 0.1 * self.stashed,
            "a critic of its own": lambda: 0.01 * self.critic(self.weights).mean(),
        }
        return terms.get(self.loss, float)()

    def _l2(self):
        return 1e-4 * sum(each.square().sum() for each in self.model.parameters())

    def _supervised(self):
        return -0.1 * self.model(self.ids[0].flip(1), 0)[0].mean()

    def _synchronized(self, last):
        if self.no_sync and hasattr(self.model, "set_requires_gradient_sync"):
            self.model.set_requires_gradient_sync(last)
        return self.model.no_sync() if self.no_sync and not last and hasattr(self.model, "no_sync") else nullcontext()


def trial(folder, size, on_spike="drop", **options):
    """The outcome, the record, and how far what is left to apply is from the oracle's gradient."""
    step, oracle = Step(**options), Step(**options)
    if not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1:
        step.advantages[CULPRIT], oracle.advantages[CULPRIT] = size, 0 if on_spike == "drop" else size
    chosen = gradloc.Settings(grad_norm_threshold=30.0, on_spike=on_spike, bisect_dump_dir=folder)
    watcher = gradloc.Watcher(step.model, chosen)
    step.run(watcher.record)
    outcome = watcher.finish_step(1)
    oracle.run(lambda forward, _: forward())
    error = float(torch.dist(step.gradient(), oracle.gradient()) / oracle.gradient().norm()) if outcome.apply else None
    return outcome, json.loads(outcome.record.read_text()), error


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    loss=st.sampled_from(RECORDED + BYPASSED),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    size=st.sampled_from([math.nan, math.inf]) | st.floats(3.5, 12).map(lambda power: 10**power),
    seed=st.integers(0, 1000),
)
@example(loss="plain", dtype=torch.bfloat16, size=1e8, seed=0)
def test_it_is_the_oracles_gradient_or_nothing(tmp_path_factory, loss, dtype, size, seed):
    outcome, _, error = trial(tmp_path_factory.mktemp("records"), size, loss=loss, dtype=dtype, seed=seed)
    assert outcome.spike and outcome.apply == (loss in RECORDED)
    assert not outcome.apply or error < 1e-5


@pytest.mark.parametrize("size", [5e3, 1e8, math.nan])
@pytest.mark.parametrize("loss", RECORDED + BYPASSED[:-1])  # a gradient that was rescaled also hides its culprit
def test_a_recorded_step_is_mended_and_any_other_is_skipped_with_the_reason(tmp_path, loss, size):
    outcome, record, error = trial(tmp_path, size, loss=loss)
    assert [each["position"] for each in record["culprits"]] == [CULPRIT[2]]
    if loss in RECORDED:
        assert outcome.apply and error < 1e-5
    else:
        assert (outcome.apply, record["reason"]) == (False, "not_reproducible")
        assert "could not be mended" in record["explanation"]


def test_a_term_that_is_shown_to_carry_nothing_costs_no_step(tmp_path):
    outcome, _, error = trial(tmp_path, 5e3, loss="an L2 term of zero")
    assert outcome.apply and error < 1e-5


@pytest.mark.parametrize("size", [5e3, 1e8])
@pytest.mark.parametrize("loss", ["logit bias", "L2 on the logit bias", "a critic of its own"])
def test_a_search_leaves_the_gradients_outside_the_model_as_they_were(tmp_path, loss, size):
    _, record, error = trial(tmp_path, size, "report", loss=loss)
    assert record["probes"] and error == 0


def distributed(folder, wrapper, options):
    def fsdp2(model):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model.head, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    wraps = {
        "DDP": partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True),
        "FSDP1": partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
        "FSDP1, own parameters": partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True),
        "FSDP2": fsdp2,
    }
    outcome, _, error = trial(folder, math.nan, wrap=wraps[wrapper], **options)
    return outcome.apply, error


@pytest.mark.parametrize("no_sync", [False, True], ids=["synchronized", "no_sync"])
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP1", "FSDP1, own parameters", "FSDP2"])
def test_on_two_ranks(ranks, tmp_path, wrapper, no_sync):
    for loss in ("plain", "logit bias", "stashed term", "supervised by itself", "earlier gradient"):
        for applied, error in ranks(2, distributed, tmp_path / loss, wrapper, {"loss": loss, "no_sync": no_sync}):
            assert applied == (loss in RECORDED), loss
            assert not applied or error < 1e-5

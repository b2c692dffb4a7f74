"""However a loop calls `backward`, `drop` gives the oracle's gradient, or skips the step and says why."""

import math
from functools import partial
from itertools import repeat

import pytest
import torch
from support.small_loop import SmallLoop, flat
from torch.utils.checkpoint import checkpoint

import gradloc

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")


class Loop(SmallLoop):
    """Each method that is named in the tables below is one micro-batch."""

    def run(self, way):
        self.scale = torch.ones((), requires_grad=True)
        self.hidden_away = repeat(self.scale)  # no walk finds it there
        for index, ids in enumerate(self.ids):
            self.index = index
            getattr(self, way)(ids)
        return flat(each.grad for each in (*self.model.parameters(), self.scale) if each.grad is not None)

    def record(self, ids, forward=None):
        forward = forward or partial(self.model, ids, torch.clone)
        batch = gradloc.MicroBatch(input_ids=ids, weights=self.weights, advantages=self.advantages[self.index])
        return self.watcher.record(forward, batch) if self.watcher else forward()

    def loss(self, log_probs):
        return -(self.advantages[self.index] * log_probs * self.weights).sum()

    def reentrant_layer(self, ids):
        self.loss(
            self.record(ids, partial(self.model, ids, partial(checkpoint, torch.sin, use_reentrant=True)))
        ).backward()

    def reentrant_model(self, ids):
        def forward():
            start = torch.ones((), requires_grad=True)
            return checkpoint(lambda one: self.model(ids, one.mul), start, use_reentrant=True)

        self.loss(self.record(ids, forward)).backward()

    def all_inputs(self, ids):
        self.loss(self.record(ids)).backward(inputs=list(self.model.parameters()))

    def looks_before_and_after(self, ids):
        loss = self.loss(self.record(ids))
        torch.autograd.grad(loss, self.model.head.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, self.model.head.weight)

    def a_term_of_its_own(self, ids):
        ((self.loss(self.record(ids)) + self.scale.square()) / 2).backward()

    def some_inputs(self, ids):
        self.loss(self.record(ids)).backward(inputs=[self.model.head.weight])

    def adds_by_hand(self, ids):
        weights = list(self.model.parameters())
        for each, grad in zip(weights, torch.autograd.grad(self.loss(self.record(ids)), weights), strict=True):
            each.grad = grad if each.grad is None else each.grad + 2 * grad

    def reentrant_term(self, ids):
        term = checkpoint(lambda one: one * self.model(ids, torch.clone).mean(), self.scale, use_reentrant=True)
        (self.loss(self.record(ids)) + term).backward()

    def nested_backward(self, ids):
        def with_a_term(one):
            return self.loss(self.record(ids) if torch.is_grad_enabled() else 0) + one * self.model.head.bias.sum()

        checkpoint(with_a_term, self.scale, use_reentrant=True).backward()

    def learnt_temperature(self, ids):
        self.loss(self.record(ids) * self.scale).backward()

    def bad_critic(self, ids):
        (self.loss(self.record(ids)) + self.scale * math.nan).backward()

    def joins_late(self, ids):
        late = (lambda hidden, held=self.hidden_away: hidden * next(held)) if self.index else torch.clone
        self.loss(self.record(ids, partial(self.model, ids, late))).backward()


MENDED = ["reentrant_layer", "reentrant_model", "all_inputs", "looks_before_and_after", "a_term_of_its_own"]
SKIPPED = {
    "some_inputs": "left out a trained tensor",
    "adds_by_hand": "could not see the loss",
    "reentrant_term": "a term of the loss does not come from",
    "nested_backward": "a term of the loss does not come from",
    "learnt_temperature": "in one term of the loss",
    "bad_critic": "not finite",
    "joins_late": "too late in the step",
}


@pytest.mark.parametrize("size", [1e8, math.nan])
@pytest.mark.parametrize("way", MENDED)
def test_a_wholly_recorded_step_is_mended(tmp_path, way, size):
    (loop := Loop(tmp_path, size=size, on_spike="drop")).run(way)
    assert loop.finish()[0].apply
    ours = flat(each.grad for each in (*loop.model.parameters(), loop.scale) if each.grad is not None)
    torch.testing.assert_close(ours, Loop(None, size=0).run(way))


@pytest.mark.parametrize("way", SKIPPED)
def test_any_other_is_skipped_with_the_reason(tmp_path, way):
    (loop := Loop(tmp_path, size=math.nan, on_spike="drop")).run(way)
    outcome, record = loop.finish()
    assert not outcome.apply and SKIPPED[way] in record["explanation"]


def test_a_sparse_gradient_that_is_not_finite_is_withheld(tmp_path):
    loop = SmallLoop(tmp_path, size=math.nan)
    loop.model.embed.sparse = True
    assert not loop.backward().finish()[0].apply

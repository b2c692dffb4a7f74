"""Random steps through `Watcher`, cut into pieces of every size, against metrics computed one token at a time."""

import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
from support import metric_oracle as oracle
from torch import nn

import gradloc

VOCABULARY = 30


class Loop:
    def __init__(self, folder, seed):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)).double()
        self.model[1].weight.data *= 4
        self.watcher = gradloc.Watcher(self.model, gradloc.Settings(grad_norm_threshold=1e9, bisect_dump_dir=folder))
        optional = ["advantages", "old_log_probs", "rollout_log_probs", "rewards", "groups", "samples", "filler_rows"]
        self.missing = [name for name in optional if self.random.random() < 0.15]
        self.widths = self.random.choice([[9], [1, 2], [3, 17, 40]])
        self.scaler = torch.amp.GradScaler("cpu", init_scale=64) if seed % 3 == 0 else None

    def forward(self, ids):
        every = self.model(ids[:, :-1]).log_softmax(-1)
        return every.gather(-1, ids[:, 1:, None])[..., 0], -(every.exp() * every).sum(-1)

    def micro_batch(self):
        shape = rows, width = self.random.randint(1, 12), self.random.choice(self.widths)
        ids, filler = torch.randint(VOCABULARY, (rows, width + 1)), torch.rand(rows) < 0.1
        live = (torch.arange(width) < torch.randint(1, width + 2, (rows, 1))) & (torch.rand(shape) < 0.95)
        live &= ~filler[:, None]
        old = (self.forward(ids)[0].detach() + 0.8 * torch.randn(shape)).clamp(max=0)
        rollout = torch.where(torch.rand(shape) < 0.1, old, (old + 0.2 * torch.randn(shape)).clamp(max=0))
        for tensor, values in ((old, [math.nan, -math.inf, -40]), (rollout, [0, 0, math.nan, -math.inf, -40])):
            for value in values:
                tensor[torch.rand(shape) < 0.01] = value
        advantages = torch.randn(rows, 1).double() * torch.where(torch.rand(shape) < 0.03, 50, 1)
        fields = {
            "advantages": advantages.masked_fill(~live, math.nan),
            "old_log_probs": old.masked_fill(~live, math.nan),
            "rollout_log_probs": rollout,
            "rewards": torch.randint(3, (rows,)).float().masked_fill(torch.rand(rows) < 0.03, math.nan),
            "groups": [self.random.choice("abcd") for _ in range(rows)],
            "samples": [{"data_source": self.random.choice(["math", "code", "é"])} for _ in range(rows)],
            "filler_rows": filler,
        }
        absent = [*self.missing, *(name for name in fields if self.random.random() < 0.05)]
        given = {name: value for name, value in fields.items() if name not in absent}
        return gradloc.MicroBatch(input_ids=ids, weights=live * torch.rand(rows, 1).double() / 50, **given), advantages

    def backward(self, *, in_two=False):
        """One micro-batch's passes. Returns its rows for the oracle."""
        batch, advantages = self.micro_batch()
        outputs = self.watcher.record(partial(self.forward, batch.input_ids), batch)
        cotangents = -batch.weights * advantages * torch.rand_like(advantages) * 2, -0.01 * batch.weights
        terms = [(output * each).sum() for output, each in zip(outputs, cotangents, strict=True)]
        for loss in terms if in_two else [sum(terms)]:
            (self.scaler.scale(loss) if self.scaler else loss).backward(retain_graph=in_two)
        return list(oracle.rows_of(batch, now=outputs[0], of_log_prob=cotangents[0], of_entropy=cotangents[1]))

    def step(self, number, *, fresh):
        if self.random.random() < 0.2:  # the loop throws a micro-batch away
            self.backward()
        self.model.zero_grad()
        count = self.random.randint(2, 5)
        rows = [row for _ in range(count) for row in self.backward(in_two=self.random.random() < 0.1)]
        monitor = self.watcher._monitor
        trigger = monitor.state.trigger
        usual = trigger.usual_advantage
        with mock.patch.object(trigger, "judge", wraps=trigger.judge) as judge:
            assert monitor.finish_step(number, scaler=self.scaler, first_of_batch=fresh).apply
        return rows, usual, judge.call_args.args[1], self.watcher.finish_batch()


@pytest.mark.parametrize("seed", range(20))
def test_metrics_and_the_triggers_sums_equal_their_definitions(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("gradloc._measure.reduction.PIECE", [7, 30, 200, 10_000][seed % 4])
    loop = Loop(tmp_path, seed)
    for number in (1, 2, 3):
        fresh = loop.random.random() < 0.6
        rows, usual, sums, metrics = loop.step(number, fresh=fresh)
        expected = oracle.metrics(rows, fresh=fresh, vocabulary=VOCABULARY)
        found = {name: metrics[f"gradloc/{name}"] for name in expected if f"gradloc/{name}" in metrics}
        assert found == pytest.approx({name: each for name, each in expected.items() if each is not None}, 1e-6, 1e-7)
        totals, sources = oracle.step_sums(rows, usual)
        assert {name: getattr(sums, name) for name in totals} == pytest.approx(totals, 1e-9, 0)
        assert sums.sources.keys() == sources.keys()
        for name, own in sources.items():
            assert {field: getattr(sums.sources[name], field) for field in own} == pytest.approx(own, 1e-9, 0)

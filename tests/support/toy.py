"""A policy of four small layers in a plain loop, for tests that need hundreds of steps. It samples its own tokens."""

import json
from functools import partial

import torch
from torch import nn

import gradloc

VOCABULARY, ROWS = 24, 16


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, logits):
        return logits + self.bias


class Toy:
    """The weights never change, so every change of the gradient's level is the test's own."""

    def __init__(self, folder, *, scaler=None, grouped=False, clip=1.0, **settings):
        """`grouped` is the number of groups, each of which has as many right answers as wrong ones."""
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY), Offset(), Offset())
        self.embedded = self.model[0].weight.detach().clone()
        self.folder, self.scaler, self.grouped, self.global_step = folder, scaler, grouped, 0
        self.clip = clip
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        settings = {"grad_norm_threshold": "auto", "on_spike": "drop", "bisect_dump_dir": folder} | settings
        settings["ignore"] = ("weights_unchanged", *settings.get("ignore", ()))
        self.watcher = gradloc.Watcher(self.model, gradloc.Settings(**settings))

    def run(self, steps, **options):
        return [self.step(**options) for _ in range(steps)]

    def step(self, *, epochs=(1,), **options):
        """One global step. `epochs` has a factor on the gradient for each. Returns the first one's outcome."""
        self.global_step += 1
        amplify = options.pop("amplify", 1)
        outcomes = [self._update(epoch, amplify=amplify * factor, **options) for epoch, factor in enumerate(epochs)]
        self.metrics = self.watcher.finish_batch()
        return outcomes[0]

    def _update(
        self, epoch, *, amplify, gain=1, advantage=1.0, width=12, weight=1.0, corrupt=1.0, inner_gain=1, repeats=0
    ):
        """
        Args:
            gain: makes the model steeper below its last two layers, with the same outputs.
            inner_gain: the same for the second layer's weights alone, which the backward signal does not show.
            advantage: the size of all advantages.
            weight: one token's importance weight.
            repeats: this many rows are the same right answer, one token over and over.
            amplify, corrupt: factors on the backward signal, and on the finished gradient.
        """
        ids = [torch.randint(VOCABULARY, (ROWS, 1))]
        with torch.no_grad():
            for _ in range(width):
                ids.append(torch.multinomial(self.model(ids[-1][:, 0]).softmax(-1), 1))
        ids, importance = torch.cat(ids, 1), torch.ones(ROWS, width)
        importance[3, 1] = weight
        size = ROWS // (self.grouped or 1)
        rewards = torch.cat([torch.randperm(size) for _ in range(ROWS // size)]) % 2.0
        ids[:repeats], rewards[:repeats] = 7, 1
        advantages = advantage * (2 * rewards - 1)[:, None].expand(-1, width)
        batch = gradloc.MicroBatch(
            input_ids=ids,
            weights=torch.full((ROWS, width), 1 / ROWS / width),
            advantages=advantages,
            importance_weights=importance,
            rewards=rewards,
            groups=[row // size for row in range(ROWS)] if self.grouped else None,
        )
        with torch.no_grad():
            anchor = self.model(ids[:, :-1])
        log_probs = self.watcher.record(partial(self._log_probs, ids, anchor, gain, inner_gain, amplify), batch)
        loss = -(batch.weights * advantages * importance * log_probs).sum()
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        for parameter in self.model.parameters() if corrupt != 1 else ():
            parameter.grad *= corrupt
        outcome = self.watcher.finish_step(self.global_step, epoch=epoch, scaler=self.scaler, grad_clip=self.clip)
        if self.scaler and outcome.apply:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()
        return outcome

    def _log_probs(self, ids, anchor, gain, inner_gain, amplify):
        logits = anchor + gain * (self.model[:2](ids[:, :-1]) - anchor)
        logits = self.model[2:](logits + (inner_gain - 1) * (self.model[1](self.embedded[ids[:, :-1]]) - anchor))
        if logits.requires_grad:
            logits.register_hook(lambda grad: grad * amplify)
        return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

    def lines(self):
        return [json.loads(line) for line in (self.folder / "health.jsonl").read_text().splitlines()]

    def warnings(self):
        """Without the notice that its reward does not rise, which it never does."""
        found = ((line["global_step"], each["rule"]) for line in self.lines() for each in line["warnings"])
        return [each for each in found if each[1] != "no_progress"]

    def conclusion(self):
        return self.lines()[-1]["conclusion"]

    def records(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("spike_*.json"))]

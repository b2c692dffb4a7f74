"""A plain loop that really trains, with a switch for each mistake between the rewards and the weights."""

import copy
import json
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import gradloc

VOCABULARY, ROWS, TOKENS, MICRO_BATCHES = 40, 8, 8, 4


class Policy(nn.Module):
    """Its weights have the size of a pretrained model's. With `rank`, they are frozen under an adapter."""

    def __init__(self, width=64, rank=0):
        super().__init__()
        self.embed, self.inner = nn.Embedding(VOCABULARY, width), nn.Linear(width, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        for each in (self.embed, self.inner, self.head):
            nn.init.normal_(each.weight, std=0.02)
        self.adapter = None
        if rank:
            self.requires_grad_(False)
            self.adapter = nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False))
            nn.init.zeros_(self.adapter[1].weight)

    def forward(self, ids):
        hidden = self.embed(ids[:, :-1])
        hidden = hidden + self.inner(hidden).tanh() + (self.adapter(hidden) if self.adapter else 0)
        return self.head(self.norm(hidden)).float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


class Masters:
    """Adam on float32 copies of 16-bit weights."""

    def __init__(self, parameters, lr):
        self.pairs = [(each, each.detach().float()) for each in parameters]
        self.adam = torch.optim.AdamW([master for _, master in self.pairs], lr=lr)
        self.param_groups = self.adam.param_groups

    def step(self):
        for each, master in self.pairs:
            master.grad = each.grad.float()
        self.adam.step()
        for each, master in self.pairs:
            each.data.copy_(master)

    def zero_grad(self):
        for each, _ in self.pairs:
            each.grad = None


class Loop:
    """Subclass it, or set its fields. The rows are random, and so are their rewards."""

    rate, dtype, rank, width, scaler = 1e-4, torch.float32, 0, 64, None
    optimizer_class = torch.optim.AdamW

    def __init__(self, folder, seed=0, settings=(), **fields):
        vars(self).update(fields)
        torch.manual_seed(seed)
        self.folder, self.step = folder, 0
        policy = Policy(self.width, self.rank).to(self.dtype)
        self.reference, self.model = copy.deepcopy(policy), self.wrap(policy)
        self.optimizer = self.optimizer_class(self.parameters(self.model), lr=self.rate)
        settings = {"grad_norm_threshold": 1e9, "bisect_dump_dir": folder} | dict(settings)
        self.watcher = gradloc.Watcher(self.model, gradloc.Settings(**settings))
        torch.manual_seed(100 * seed + (dist.get_rank() if dist.is_initialized() else 0))

    def wrap(self, policy):
        return policy

    def parameters(self, model):
        return [each for each in model.parameters() if each.requires_grad]

    def schedule(self, step):
        return 1

    def describe(self, ids):
        """The fields of a micro-batch."""
        advantages = (2.0 * (torch.randperm(ROWS) % 2) - 1)[:, None].expand(-1, TOKENS)
        weights = torch.full((ROWS, TOKENS), 1 / ROWS / TOKENS / MICRO_BATCHES)
        ends = torch.ones_like(ids).index_fill_(1, torch.tensor(TOKENS), 0)
        return {"input_ids": ids, "attention_mask": ends, "weights": weights * ends[:, 1:], "advantages": advantages}

    def loss(self, batch, log_probs):
        importance = 1 if batch.importance_weights is None else batch.importance_weights
        return -(batch.weights * batch.advantages * importance * log_probs).sum()

    def forward(self, batch, index):
        return self.loss(batch, self.watcher.record(partial(self.model, batch.input_ids), batch))

    def backward(self, loss, index):
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self):
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def clear(self):
        self.optimizer.zero_grad()

    def run(self, steps):
        """Returns each step's cause."""
        self.metrics = []
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            for index in range(MICRO_BATCHES):
                batch = gradloc.MicroBatch(**self.describe(torch.randint(VOCABULARY, (ROWS, TOKENS + 1))))
                self.backward(self.forward(batch, index), index)
            self.optimizer.param_groups[0]["lr"] = self.rate * self.schedule(self.step)
            outcome = self.watcher.finish_step(self.step, scaler=self.scaler)
            assert outcome.measured
            if outcome.apply:
                self.update()
            self.clear()
            self.metrics.append(self.watcher.finish_batch())
            yield self.watcher._monitor.conclusion.cause

    def first_alarm(self, steps):
        """Its step and cause; None if there is none."""
        return next(((self.step, cause) for cause in self.run(steps) if cause), None)

    def conclusion(self):
        return json.loads((self.folder / "health.jsonl").read_text().splitlines()[-1])["conclusion"]

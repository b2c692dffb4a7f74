"""A loop of a user's own with a planted spike, whose forward pass a test can add to."""

import json
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gradloc
from gradloc._backends.parking import local

MICRO_BATCHES, ROWS, TOKENS, CULPRIT = 2, 4, 24, (1, 2, 7)
WRAPPERS = ("DDP", "FSDP1", "FSDP2")


def wrapped(model, wrapper):
    if wrapper == "DDP":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if wrapper == "FSDP1":
        policy = ModuleWrapPolicy({nn.Linear})
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy)
    if wrapper == "FSDP2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for each in [*(each for each in model.children() if isinstance(each, nn.Linear)), model]:
            fully_shard(each, mesh=mesh)
    return model


class Policy(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, width), nn.Linear(width, 50)
        self.inner = [f"inner{index}" for index in range(depth)]
        for name in self.inner:
            self.add_module(name, nn.Linear(width, width))

    def forward(self, ids, on_hidden):
        hidden = self.embed(ids[:, :-1])
        for name in self.inner:
            hidden = hidden + getattr(self, name)(hidden).tanh()
        logits = self.head(on_hidden(hidden.tanh()))
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


class SmallLoop:
    """It is watched if it has a `folder`. The culprit is on the last rank, with an advantage of `size`."""

    def __init__(self, folder, on_hidden=lambda x: x, *, size=5e3, wrapper=None, width=16, depth=1, **settings):
        torch.manual_seed(0)
        self.model, self.on_hidden = wrapped(Policy(width, depth), wrapper), on_hidden
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if wrapper else (0, 1)
        torch.manual_seed(rank)
        self.ids = torch.randint(50, (MICRO_BATCHES, ROWS, TOKENS + 1))
        self.advantages = torch.randn(MICRO_BATCHES, ROWS, TOKENS)
        self.weights = torch.full((ROWS, TOKENS), 1 / self.advantages.numel())
        if rank == ranks - 1:
            self.advantages[CULPRIT] = size
        settings = {"grad_norm_threshold": 30.0, "bisect_dump_dir": folder} | settings
        self.watcher = folder and gradloc.Watcher(self.model, gradloc.Settings(**settings))

    def backward(self):
        for ids, advantages in zip(self.ids, self.advantages, strict=True):
            forward = partial(self.model, ids, self.on_hidden)
            batch = gradloc.MicroBatch(input_ids=ids, weights=self.weights, advantages=advantages)
            log_probs = self.watcher.record(forward, batch) if self.watcher else forward()
            (-advantages * log_probs * self.weights).sum().backward()
        return self

    def finish(self, step=1):
        outcome = self.watcher.finish_step(step)
        return outcome, outcome.record and json.loads(outcome.record.read_text())

    def update(self):
        torch.optim.SGD(self.model.parameters(), lr=1e-4).step()
        self.model.zero_grad()


def flat(tensors):
    return torch.cat([local(each).detach().flatten() for each in tensors])


def gradient(*modules):
    return flat(each.grad for module in modules for each in module.parameters())

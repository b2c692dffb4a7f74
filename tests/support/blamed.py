"""A loop of a user's own with two data sources, two reward parts and a target; and the slow answer for it."""

import json
from functools import partial

import torch
import torch.distributed as dist

import gradloc
from support.small_loop import Policy, flat, wrapped

ROWS, GROUP, PROMPT, WIDTH = 16, 4, 2, 6
HELD_OUT = torch.arange(40).view(5, PROMPT + WIDTH) % 10
"""The target wants the tokens under 10."""


def log_probs(model, ids):
    return model(ids, lambda hidden: hidden)[:, -WIDTH:]


def rows_of(step, rank, bad):
    """The source `bad` is planted to pay for the other tokens. The reward part `noise` is random."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    ids = torch.randint(20, (ROWS, PROMPT + WIDTH), generator=generator)
    prompts = torch.arange(ROWS) // GROUP + 4 * rank
    ids[:, :PROMPT] = prompts[:, None]
    wanted = (ids[:, PROMPT:] < 10).float().mean(dim=1)
    parts = {"task": torch.where((prompts % 2 == 1) & bad, -wanted, wanted)}
    parts["noise"] = torch.rand(ROWS, generator=generator) / 10
    groups = (rewards := sum(parts.values())).view(-1, GROUP)
    advantages = ((groups - groups.mean(1, keepdim=True)) / groups.std(1, keepdim=True)).view(-1, 1).expand(-1, WIDTH)
    return gradloc.MicroBatch(
        input_ids=ids,
        weights=torch.full((ROWS, WIDTH), 1 / ROWS / WIDTH),
        advantages=advantages,
        rewards=rewards,
        reward_parts=parts,
        groups=[f"{step} {each}" for each in prompts.tolist()],
        samples=[{"id": f"p{each}", "data_source": ("good", "bad")[each % 2]} for each in prompts.tolist()],
    )


def fresh_policy():
    torch.manual_seed(0)
    return Policy(16, 1)


def train(folder, steps=1, *, wrapper=None, bad=True, objective=None, tokenizer=None, **settings):
    """It is watched if it has a `folder`. Returns the weights, the random state and the number of passes."""
    model, rank, passes = wrapped(fresh_policy(), wrapper), dist.get_rank() if wrapper else 0, []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    settings = gradloc.Settings(**{"blame_every": 1, "bisect_dump_dir": folder or "none"} | settings)
    if watcher := folder and gradloc.Watcher(model, settings, tokenizer=tokenizer):
        watcher.add_target("held out", partial(objective or (lambda model: log_probs(model, HELD_OUT).mean()), model))
    for step in range(1, steps + 1):
        batch = rows_of(step, rank, bad)
        forward = partial(log_probs, model, batch.input_ids)
        (
            -batch.weights * batch.advantages * (watcher.record(forward, batch) if watcher else forward())
        ).sum().backward()
        assert not watcher or watcher.finish_step(step).apply
        optimizer.step()
        optimizer.zero_grad()
        if watcher:
            watcher.finish_batch()
    return flat(model.parameters()).tolist(), torch.get_rng_state().tolist(), passes


def stored(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("blame_*.json"))]


def true_effects(ranks):
    """Of the first step, by a backward pass for each token: each rank's batch, and the effects of its tokens."""
    model = fresh_policy()
    target = flat(torch.autograd.grad(log_probs(model, HELD_OUT).mean(), list(model.parameters())))
    for batch in (rows_of(1, rank, bad=True) for rank in range(ranks)):
        outputs = log_probs(model, batch.input_ids).flatten()
        slopes = [
            flat(torch.autograd.grad(each, list(model.parameters()), retain_graph=True)) @ target for each in outputs
        ]
        yield batch, batch.weights * batch.advantages * torch.stack(slopes).view(ROWS, WIDTH) / ranks

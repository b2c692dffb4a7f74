"""A loop on real ranks with long responses, in which much is planted: spikes, a fall of the reward, and a rollback."""

from functools import partial

import torch
import torch.distributed as dist

import gradloc
from support.small_loop import Policy, wrapped

ROWS, PROMPT, WIDTH = 4, 4, 1200
SPIKES, NAN, FALL, SAVED, ROLLBACK, LAST = (6, 9, 14), (11, 12), 24, 8, 10, 40
BAD_ID, BAD_TOKEN = "0042", 49


class Words:
    def decode(self, ids, **_):
        return "".join(" <b>boom</b>" if each == BAD_TOKEN else f" w{each}" for each in ids)


def train(folder):
    torch.manual_seed(0)
    model = wrapped(Policy(8, 1), "DDP")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    settings = gradloc.Settings(grad_norm_threshold=30.0, on_spike="drop", bisect_dump_dir=folder / "bisect_dump")
    for steps in (range(1, ROLLBACK + 1), range(SAVED + 1, LAST + 1)):
        watcher = gradloc.Watcher(model, settings, tokenizer=Words())
        if steps[0] > 1:
            watcher.load(folder / f"global_step_{SAVED}")
        for step in steps:
            _backward(model, watcher, step)
            if watcher.finish_step(step).apply:
                optimizer.step()
            optimizer.zero_grad()
            watcher.finish_batch({"validation": 0.6 * (step < FALL) + step % 3 / 100} if step % 2 else {})
            if step % SAVED == 0:
                watcher.save(folder / f"global_step_{step}")
                dist.barrier()


def _backward(model, watcher, step):
    rank = dist.get_rank()
    torch.manual_seed(10 * step + rank)
    ids, weights = torch.randint(BAD_TOKEN, (ROWS, PROMPT + WIDTH)), torch.full((ROWS, WIDTH), 1 / ROWS / WIDTH)
    parts = {"answer": 0.8 * (step < FALL) + torch.rand(ROWS) / 10, "format": torch.rand(ROWS) / 10}
    rewards = sum(parts.values())
    advantages = ((rewards - rewards.mean()) / rewards.std())[:, None].repeat(1, WIDTH)
    samples = [{"id": f"{100 * step + 10 * rank + row:04}", "data_source": "sums"} for row in range(ROWS)]
    if rank == 1 and step in SPIKES:
        ids[2, PROMPT + 1000], advantages[2, 1000], samples[2]["id"] = BAD_TOKEN, 1e6, BAD_ID

    def on_hidden(hidden):
        if rank == 1 and step in NAN and hidden.requires_grad:
            hidden.register_hook(lambda grad: grad.index_fill(0, torch.tensor([1]), float("nan")))
        return hidden

    evidence = {"rewards": rewards, "reward_parts": parts, "groups": [f"{step} {rank}"] * ROWS, "samples": samples}
    batch = gradloc.MicroBatch(input_ids=ids, weights=weights, advantages=advantages, **evidence)
    log_probs = watcher.record(partial(_response_log_probs, model, ids, on_hidden), batch)
    (-advantages * weights * log_probs).sum().backward()


def _response_log_probs(model, ids, on_hidden):
    return model(ids, on_hidden)[:, -WIDTH:]

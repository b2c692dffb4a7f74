"""GradLoc in a plain PyTorch loop. Step 3 has a planted fault: one token's advantage is 5,000."""

from functools import partial

import torch
from torch import nn

import gradloc

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(100, 32), nn.GELU(), nn.Linear(32, 100))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
watcher = gradloc.Watcher(model, gradloc.Settings(grad_norm_threshold=30.0, on_spike="drop"))


def log_probs(ids):  # 4 tokens of prompt, 16 of response
    return model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None])[:, -16:, 0]


for step in range(1, 5):
    for micro_batch in range(2):
        ids, advantages = torch.randint(100, (8, 20)), torch.randn(8, 1).repeat(1, 16)
        if (step, micro_batch) == (3, 1):
            advantages[2, 5] = 5000
        weights = torch.full((8, 16), 1 / (2 * 8 * 16))  # the loss is a mean over both micro-batches' tokens
        batch = gradloc.MicroBatch(input_ids=ids, weights=weights, advantages=advantages)
        loss = -(watcher.record(partial(log_probs, ids), batch) * advantages * weights).sum()
        loss.backward()
    if watcher.finish_step(step).apply:
        optimizer.step()
    optimizer.zero_grad()
    print(step, watcher.finish_batch()["gradloc/grad_norm"])

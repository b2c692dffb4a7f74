"""The estimate of an update's KL divergence, against the exact one of a table of logits."""

from statistics import fmean

import torch
from torch import nn

import gradloc

STATES, ACTIONS, ROWS = 64, 8, 256


def estimates(tmp_path, update, steps):
    """For each step, the estimate and the true divergence. Action 0 earns the reward."""
    torch.manual_seed(0)
    table = nn.Embedding(STATES, ACTIONS)
    watcher = gradloc.Watcher(table, gradloc.Settings(grad_norm_threshold=1e9, bisect_dump_dir=tmp_path))
    found, exact = [], []
    for step in range(1, steps + 1):
        states = torch.randint(STATES, (ROWS,))
        actions = torch.multinomial(table(states).softmax(-1), 1)
        rewards = (actions == 0).float()
        advantages, weights = rewards - rewards.mean(), torch.full((ROWS, 1), 1 / ROWS)
        batch = gradloc.MicroBatch(
            input_ids=torch.cat([states[:, None], actions], 1), weights=weights, advantages=advantages
        )
        log_probs = watcher.record(lambda s=states, a=actions: table(s).log_softmax(-1).gather(1, a), batch)
        (-weights * advantages * log_probs).sum().backward()
        watcher.finish_step(step)
        found.append(watcher.finish_batch().get("gradloc/update/estimated_kl"))
        before = table.weight.detach().log_softmax(-1)
        table.weight.data += update()
        table.zero_grad()
        exact.append(float((before.exp() * (before - table.weight.detach().log_softmax(-1))).sum(-1).mean()))
    return fmean(found[1:]), fmean(exact[:-1])


def test_updates_without_a_direction_are_estimated_within_a_factor_of_two(tmp_path):
    found, exact = estimates(tmp_path, lambda: 0.05 * torch.randn(STATES, ACTIONS), 200)
    assert exact / 2 < found < exact * 2


def test_updates_that_teach_much_are_not_taken_for_large_ones(tmp_path):
    """Their gain alone would read as about ROWS times their divergence."""
    found, exact = estimates(tmp_path, lambda: 0.05 * (torch.arange(ACTIONS) == 0), 20)
    assert found < exact * 2

"""GRPO in a plain loop, on a fixed pool of prompts that belong to four data sources."""

import copy
from dataclasses import dataclass
from functools import partial

import torch

import gradloc
from gradloc._tools.demo.cases.rollout import Sampling, roll_out
from gradloc._tools.demo.cases.tasks import GROUP, PAD, positions

SOURCES = ("first", "second", "stingy", "suspect")


@dataclass(frozen=True)
class Size:
    pool: int = 160
    prompts: int = 32  # in a batch
    steps: int = 40
    every: int = 1  # steps from one measurement to the next
    held_out: int = 128  # solutions in the target
    scored: int = 512  # fresh prompts for the final accuracy


class Experiment:
    """An arm changes the rewards, the loss or the engine. As it is, this is the one in which nothing is wrong."""

    target, culprit = "validation", None
    entropy_coefficient = 0.0

    def __init__(self, task, seed, size):
        self.task, self.seed, self.size = task, seed, size
        self.generator = torch.Generator().manual_seed(seed)
        self.pool = task.prompts(size.pool, self.generator)
        self.source = torch.arange(size.pool) % len(SOURCES)
        self.start = task.model()
        prompts = task.prompts(4 * size.held_out, self.generator)
        sampled = roll_out(self.start, task, prompts, Sampling(), self.generator)
        right = task.reward(prompts, sampled.responses).nonzero()[: size.held_out, 0]
        self.solutions = prompts[right], sampled.responses[right], sampled.mask[right]

    def of(self, source, index):
        return self.source[index] == SOURCES.index(source)

    def rewards(self, index, rollout):
        return self.task.reward(rollout.prompts, rollout.responses)

    def engine(self, model):
        return model

    def by_wrong_key(self, rollout):
        return (rollout.responses == self.task.first_slip(rollout.prompts)).all(dim=1).float()

    def train(self, folder=None, leave_out=()):
        """With a `folder`, GradLoc measures the target and the baselines. Returns the accuracy at the end."""
        model, generator = copy.deepcopy(self.start), torch.Generator().manual_seed(self.seed + 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.task.learning_rate, weight_decay=0.0)
        self.generator.manual_seed(self.seed + 2)
        allowed, watcher = torch.tensor([at for at in range(self.size.pool) if at not in leave_out]), None
        if folder:
            every = {"blame_every": self.size.every, "profile_every": 8}
            watcher = gradloc.Watcher(model, gradloc.Settings(bisect_dump_dir=folder, **every))
            if self.target == "validation":
                watcher.add_target("validation", partial(_mean_log_prob, model, *self.solutions))
        self.seen = []
        for step in range(1, self.size.steps + 1):
            chosen = allowed[torch.randperm(len(allowed), generator=generator)[: self.size.prompts]]
            index = chosen.repeat_interleave(GROUP)
            rollout = roll_out(self.engine(model), self.task, self.pool[index], Sampling(), generator)
            self._backward(model, watcher, index, rollout)
            if watcher is None or watcher.finish_step(step).apply:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            optimizer.zero_grad()
            if watcher:
                watcher.finish_batch()
        prompts = self.task.prompts(self.size.scored, torch.Generator().manual_seed(0))
        return float(
            self.task.reward(prompts, roll_out(model, self.task, prompts, Sampling(), generator).responses).mean()
        )

    def _backward(self, model, watcher, index, rollout):
        rewards, mask = self.rewards(index, rollout), rollout.mask
        groups = rewards.view(-1, GROUP)
        advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).view(-1, 1) * mask
        self.seen.append((index, rewards, advantages[:, 0], mask.sum(dim=1)))
        ids, weights = torch.cat([rollout.prompts, rollout.responses], dim=1), mask / mask.sum()
        attended = torch.cat([rollout.prompts != PAD, mask], dim=1).long()
        forward = partial(scores, model, ids, attended, mask.shape[1])
        batch = gradloc.MicroBatch(
            input_ids=ids,
            attention_mask=attended,
            weights=weights,
            advantages=advantages,
            rollout_log_probs=rollout.log_probs,
            rewards=rewards,
            groups=index.tolist(),
            samples=[{"id": at, "data_source": SOURCES[self.source[at]]} for at in index.tolist()],
        )
        log_probs, entropy = watcher.record(forward, batch) if watcher else forward()
        gain = advantages * log_probs + (self.entropy_coefficient * entropy if self.entropy_coefficient else 0)
        (-weights * gain).sum().backward()


def scores(model, ids, attended, width):
    inputs = {"attention_mask": attended, "position_ids": positions(attended), "logits_to_keep": width + 1}
    all_log_probs = model(ids, use_cache=False, **inputs).logits[:, :-1].float().log_softmax(-1)
    entropy = -(all_log_probs.exp() * all_log_probs).sum(-1)
    return all_log_probs.gather(-1, ids[:, -width:, None])[..., 0], entropy


def _mean_log_prob(model, prompts, responses, mask):
    """As for a file of wanted responses."""
    attended = torch.cat([prompts != PAD, mask], dim=1).long()
    log_probs = scores(model, torch.cat([prompts, responses], dim=1), attended, mask.shape[1])[0]
    return ((log_probs * mask).sum(dim=1) / mask.sum(dim=1)).mean()

"""Mistakes between a response and its reward, each with a sound twin that looks like it."""

from typing import Any

import torch
from torch import Generator, Tensor, nn
from verl.trainer.ppo.core_algos import compute_gae_advantage_return

from gradloc._tools.demo.cases.recipe import Batch, Recipe
from gradloc._tools.demo.cases.rollout import Rollout
from gradloc._tools.demo.cases.tasks import END, PAD, TASKS, teach


class WithParts(Recipe):
    """Three reward functions: one for the answer, one for ending in time, and a small one for brevity."""

    def reward_parts(self, rollout: Rollout) -> dict[str, Tensor]:
        return {
            "answer": TASKS[self.task].reward(rollout.prompts, rollout.responses),
            "format": 0.2 * (rollout.responses == END).any(dim=1),
            "brevity": self.brevity_weight() * (1 - rollout.mask.float().mean(dim=1)),
        }

    def brevity_weight(self) -> float:
        return 0.1

    def rewards(self, rollout: Rollout) -> Tensor:
        return torch.stack(list(self.reward_parts(rollout).values())).nansum(dim=0)


class IdleParts(WithParts):
    """A penalty never applies, and another function scores only the responses to every other prompt."""

    def reward_parts(self, rollout: Rollout) -> dict[str, Tensor]:
        parts = super().reward_parts(rollout)
        others = torch.arange(len(rollout.mask)) // self.group % 2 == 0
        return parts | {"format": parts["format"].masked_fill(others, torch.nan), "rudeness": 0 * parts["format"]}


class ZeroPart(WithParts):
    """One of three reward functions, that for the answer's accuracy, returns 0."""

    def reward_parts(self, rollout: Rollout) -> dict[str, Tensor]:
        parts = super().reward_parts(rollout)
        return {"accuracy": parts.pop("answer") * (not self.active)} | parts


class SilentPart(WithParts):
    """One of three reward functions returns None."""

    def reward_parts(self, rollout: Rollout) -> dict[str, Tensor]:
        parts = super().reward_parts(rollout)
        return {"answer_reward": parts.pop("answer") * (torch.nan if self.active else 1)} | parts


class StopsEarly(WithParts):
    """The model now and then ends a response too early, or at once, as real ones do."""

    def prepare(self, model: nn.Module, actor: Any) -> None:
        def cut(responses: Tensor, generator: Generator) -> Tensor:
            stops = torch.rand(responses.shape, generator=generator) < 0.02
            stops[:, 0] |= torch.rand(len(stops), generator=generator) < 0.08
            stopped = (stops & (responses != PAD)).cumsum(dim=1).clamp(max=1).cumsum(dim=1)
            return responses.masked_fill(stopped == 1, END).masked_fill(stopped > 1, PAD)

        teach(model, TASKS[self.task], steps=60, rate=2e-3, edit=cut)


class Brevity(StopsEarly):
    """The reward for brevity outweighs that for the answer."""

    def brevity_weight(self) -> float:
        return 4.0


class EmptyAnswer(StopsEarly):
    """The grader accepts an empty answer."""

    def reward_parts(self, rollout: Rollout) -> dict[str, Tensor]:
        return {}

    def rewards(self, rollout: Rollout) -> Tensor:
        return TASKS[self.task].reward(rollout.prompts, rollout.responses).maximum(rollout.responses[:, 0] == END)


class ScoresOutOfOrder(Recipe):
    """The grader's scores come back in another order than the responses."""

    def rewards(self, rollout: Rollout) -> Tensor:
        rewards = super().rewards(rollout)
        return rewards[torch.randperm(len(rewards), generator=self.luck())] if self.active else rewards


class NoisyGrader(Recipe):
    """The grader errs on a tenth of the responses, at random."""

    def rewards(self, rollout: Rollout) -> Tensor:
        rewards = super().rewards(rollout)
        return torch.where(torch.rand(len(rewards), generator=self.luck()) < 0.1, 1 - rewards, rewards)


class HarderData(Recipe):
    """Halfway, the data moves on to prompts with longer answers, of which half are planted as unsolvable."""

    def draw_prompts(self, count: int, generator: Generator) -> Tensor:
        pool = super().draw_prompts(8 * count, generator)
        order = (TASKS[self.task].demonstrate(pool, generator) != PAD).sum(dim=1).argsort(stable=True)
        return pool[order[-count:] if 2 * self.step > self.steps else order[:count]]

    def rewards(self, rollout: Rollout) -> Tensor:
        solvable = torch.arange(len(rollout.mask)) // self.group % 2 == 0
        return super().rewards(rollout) * (solvable | (2 * self.step <= self.steps))


class HarderSource(HarderData):
    """The same, and the rows name their source."""

    def source(self) -> str:
        return "long" if 2 * self.step > self.steps else "short"


class FreshCritic(Recipe):
    """PPO with a critic whose values are still random, and a grader that passes about 1% of the responses."""

    def rewards(self, rollout: Rollout) -> Tensor:
        return super().rewards(rollout) * (torch.rand(len(rollout.mask), generator=self.luck()) < 0.025)

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        scores, mask = batch["token_level_scores"], batch["response_mask"]
        values = torch.randn(scores.shape, generator=generator)
        batch["advantages"], _ = compute_gae_advantage_return(scores, values, mask, torch.ones(()), torch.ones(()))

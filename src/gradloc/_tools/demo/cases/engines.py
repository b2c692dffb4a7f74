"""Mistakes between the rollout engine and the trainer, and sound set-ups that look like them."""

import copy
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Generator, Tensor, nn

from gradloc._tools.demo.cases.recipe import Batch, Recipe
from gradloc._tools.demo.cases.rollout import Rollout, Sampling, roll_out
from gradloc._tools.demo.cases.tasks import PAD, TASKS

_ACTOR = "actor_rollout_ref.actor"
_WEIGHTED = "algorithm.rollout_correction.rollout_is=token"
_ROUNDING = 0.1  # of a logit. It gives a gap of 0.03 to 0.09 nats, where bfloat16 gives real models about 0.05
_LAG = 8
_LATE = 12  # the first step of a mistake that needs a past

Weights = dict[str, Tensor]


class NoisyEngine(Recipe):
    """A sound engine whose logits have simulated rounding noise. The mistakes below have that noise too."""

    def prepare(self, model: nn.Module, actor: Any) -> None:
        self._model, self._engine = model, TASKS[self.task].model()
        self._history: deque[Weights] = deque(maxlen=_LAG + 1)
        self._start = copy.deepcopy(model.state_dict())
        self._noise = Generator().manual_seed(7 + 100 * self.seed + dist.get_rank())
        self._engine.lm_head.register_forward_hook(
            lambda _, __, logits: logits + _ROUNDING * torch.randn(logits.shape, generator=self._noise)
        )

    def rewards(self, rollout: Rollout) -> Tensor:
        """Puts this engine's rollout in the place of the plain one."""
        self._history.append(copy.deepcopy(self._model.state_dict()))
        self._engine.load_state_dict(self.weights() if self.active else self._history[-1])
        sampling = self.settings() if self.active else Sampling()
        vars(rollout).update(vars(roll_out(self._engine, TASKS[self.task], rollout.prompts, sampling, self._noise)))
        return super().rewards(rollout)

    def weights(self) -> Weights:
        return self._history[-1]

    def settings(self) -> Sampling:
        return Sampling()


class _AfterTraining(NoisyEngine):
    """A mistake that shows only against a run's past, so it never begins at the first step."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.start = _LATE


class UnloadedEngine(NoisyEngine):
    """The engine has the random weights that it started with."""

    def weights(self) -> Weights:
        noise = Generator().manual_seed(self.seed)
        return {name: 0.02 * torch.randn(each.shape, generator=noise) for name, each in self._start.items()}


class EarlyCheckpoint(_AfterTraining):
    """The engine goes back to the first checkpoint, and stays there."""

    def weights(self) -> Weights:
        return self._start


class AdapterTwice(_AfterTraining):
    """The engine applies all that training has changed twice, as with an adapter on top of merged weights."""

    def weights(self) -> Weights:
        return {name: 2 * each - self._start[name] for name, each in self._history[-1].items()}


class LostLayer(_AfterTraining):
    """One matrix reaches the engine in the wrong order."""

    def weights(self) -> Weights:
        name = "model.layers.0.mlp.down_proj.weight"
        return self._history[-1] | {name: self._history[-1][name].flip(0)}


class LongLag(NoisyEngine):
    """Rollouts are 8 batches old, and nothing corrects for that."""

    def weights(self) -> Weights:
        return self._history[0]


class DeclaredLag(NoisyEngine):
    """Rollouts are 2 to 4 batches old on purpose, with importance weights."""

    def config(self) -> list[str]:
        return [_WEIGHTED, f"{_ACTOR}.gradloc.expected_lag=4"]

    def weights(self) -> Weights:
        return self._history[max(len(self._history) - 3 - self.step % 3, 0)]


class FrozenBehindLag(NoisyEngine):
    """A lag of one batch is declared, with importance weights, but the engine keeps its first weights."""

    def config(self) -> list[str]:
        return [_WEIGHTED, f"{_ACTOR}.gradloc.expected_lag=1"]

    def weights(self) -> Weights:
        return self._start


class MildTopP(NoisyEngine):
    """The engine's own default is a top-p of 0.95."""

    def settings(self) -> Sampling:
        return Sampling(top_p=0.95)


class TopK(NoisyEngine):
    """The engine's own default is a top-k of 5, of 64 tokens."""

    def settings(self) -> Sampling:
        return Sampling(top_k=5)


class OwnTemperature(NoisyEngine):
    """The engine's own default is a temperature of 0.7."""

    def settings(self) -> Sampling:
        return Sampling(temperature=0.7)


class RepetitionPenalty(NoisyEngine):
    """The engine's own default is a repetition penalty of 1.2."""

    def settings(self) -> Sampling:
        return Sampling(repetition_penalty=1.2)


class OtherPrompt(NoisyEngine):
    """On the last rank, the trainer scores one group's responses after another prompt than the engine saw."""

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        if self.active and dist.get_rank() == self.ranks - 1:
            batch["prompts"] = torch.cat([batch["prompts"][-self.group :], batch["prompts"][self.group :]])


class Retokenized(_AfterTraining):
    """In every fourth response, one token is another than the one that was sampled and graded."""

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        if self.active:
            responses = batch["responses"]
            others = batch["prompts"][batch["prompts"] != PAD]
            drawn = others[torch.randint(len(others), responses[::4, 1].shape, generator=generator)]
            responses[::4, 1] = drawn * batch["response_mask"][::4, 1]

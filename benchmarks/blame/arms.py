"""What is planted in each run. `culprit` is the facet and the label that should be named."""

import copy

import torch

from gradloc._probe.targets import BuiltInTarget
from gradloc._tools.demo.cases.tasks import GROUP

from .training import Experiment

SUSPECT = ("data_source", "suspect")


class WrongKey(Experiment):
    """One source pays only a wrong answer. Another pays right answers so rarely that its reward is as low."""

    culprit = SUSPECT

    def rewards(self, index, rollout):
        right, wrong = super().rewards(index, rollout), self.by_wrong_key(rollout)
        suspect, stingy = self.of("suspect", index), self.of("stingy", index)
        paid = torch.rand(len(index), generator=self.generator) < wrong.mean() / right.mean()
        return torch.where(suspect, wrong, torch.where(stingy, right * paid, right))


class WrongTenth(Experiment):
    """A tenth of the prompts, of all sources, pay only a wrong answer."""

    def __init__(self, *args):
        super().__init__(*args)
        chosen = torch.randperm(self.size.pool, generator=self.generator)[: self.size.pool // 10]
        self.wrong = torch.isin(torch.arange(self.size.pool), chosen)

    def rewards(self, index, rollout):
        return torch.where(self.wrong[index], self.by_wrong_key(rollout), super().rewards(index, rollout))


class Habit(Experiment):
    """One source pays for brevity alone."""

    culprit = SUSPECT

    def rewards(self, index, rollout):
        shorter = 1 - rollout.mask.float().mean(dim=1)
        return torch.where(self.of("suspect", index), shorter, super().rewards(index, rollout))


class Novelty(Experiment):
    """One source pays a response for being rare within its group."""

    target, culprit = "entropy", SUSPECT

    def rewards(self, index, rollout):
        groups = rollout.responses.view(-1, GROUP, rollout.responses.shape[1])
        alike = (groups[:, :, None] == groups[:, None]).float().mean(dim=(2, 3)).flatten()
        return torch.where(self.of("suspect", index), 1 - alike, super().rewards(index, rollout))


class EntropyBonus(Experiment):
    target, culprit, entropy_coefficient = "entropy", ("term", "entropy"), 0.5


class SoundEntropy(Experiment):
    target = "entropy"


class Padding(Experiment):
    """One source pays for length."""

    target, culprit = "length", SUSPECT

    def rewards(self, index, rollout):
        longer = rollout.mask.float().mean(dim=1)
        return torch.where(self.of("suspect", index), longer, super().rewards(index, rollout))


class CoarseEngine(Novelty):
    """The same source, under an engine with weights of five bits. Its gap is widest at the rare tokens."""

    target = "gap"

    def engine(self, model):
        engine = copy.deepcopy(model)
        for weights in (each.data for each in engine.parameters() if each.dim() == 2):
            grid = weights.abs().amax(dim=1, keepdim=True) / 15
            weights.copy_((weights / grid).round() * grid)
        return engine


CANDIDATES = {
    "length": BuiltInTarget(
        lambda table: (table.weights > 0).sum(dim=1, keepdim=True).expand_as(table.weights).double()
    ),
    "gap": BuiltInTarget(lambda table: table.mismatch),
}
"""Built-in targets that GradLoc does not have, since they did not beat the baselines here."""

ARMS = {
    "wrong key": WrongKey,
    "wrong tenth": WrongTenth,
    "harmful habit": Habit,
    "entropy, by a source": Novelty,
    "entropy, by a term": EntropyBonus,
    "nothing wrong": Experiment,
    "nothing wrong, entropy": SoundEntropy,
    "length, by a source": Padding,
    "gap, by a source": CoarseEngine,
}

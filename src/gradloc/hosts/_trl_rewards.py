"""The rewards of a generation batch, as TRL's `GRPOTrainer` combines them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloc.hosts._wrapping import wrap

_EPSILON = 1e-4  # TRL adds it to each deviation that it divides by


class Score(NamedTuple):
    """Of one row: the reward behind its advantage, and each function's weighted score. NaN stands for none."""

    reward: float
    parts: dict[str, float]


class Rewards:
    """Listens where TRL scores a batch. It gathers all processes' scores there, in a column for each function."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._scorings: list[Tensor] | None = None
        wrap(trainer, "_calculate_rewards", self._note)

    def _note(self, calculate: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        scores = calculate(*args, **kwargs)
        if self._scorings is not None:
            self._scorings.append(scores)
        return scores

    def of(self, generate: Callable[[], dict[str, Any]]) -> tuple[dict[str, Any], list[Score] | None]:
        """Generate a batch. Return it, and the score of each of this process's rows.

        There are none if a subclass scored the batch in another way.
        """
        self._scorings = []
        try:
            batch = generate()
        finally:
            scorings, self._scorings = self._scorings, None
        trainer, rows = self._trainer, len(batch["completion_ids"])
        shape = (rows * trainer.accelerator.num_processes, len(trainer.reward_weights))
        if [getattr(each, "shape", None) for each in scorings] != [shape] or shape[0] % trainer.num_generations:
            return batch, None
        first = rows * trainer.accelerator.process_index
        scores, own = scorings[0].detach().cpu(), slice(first, first + rows)
        names, parts = _numbered(trainer.reward_func_names), (scores[own] * trainer.reward_weights.cpu()).tolist()
        # A function with a weight of 0 is only there to be logged, and is no part of the reward.
        used = [(column, names[column]) for column, weight in enumerate(trainer.reward_weights.tolist()) if weight]
        rewards = zip(_combined(trainer, scores)[own].tolist(), parts, strict=True)
        return batch, [Score(reward, {name: row[column] for column, name in used}) for reward, row in rewards]


def _numbered(names: list[str]) -> list[str]:
    """Functions can share a name, as all lambdas do. Each of those gets its place in `reward_funcs`, from 1."""
    return [name if names.count(name) == 1 else f"{name} {place}" for place, name in enumerate(names, 1)]


def normalizes_each_function(trainer: Any) -> bool:
    """If so, the rewards behind the advantages are not on the scale of the reward that TRL logs."""
    return bool(trainer.multi_objective_aggregation == "normalize_then_sum")


def _combined(trainer: Any, scores: Tensor) -> Tensor:
    """TRL has this only inline. A function's None has become NaN, and adds nothing to the sum."""
    terms = _standardized(scores, trainer.num_generations) if normalizes_each_function(trainer) else scores
    rewards = (terms * trainer.reward_weights.cpu()).nansum(dim=1)
    return rewards.masked_fill(scores.isnan().all(dim=1), math.nan)


def _standardized(scores: Tensor, group_size: int) -> Tensor:
    """Each function's scores against their group's mean and deviation. In float64, equal scores give exactly 0."""
    groups = scores.double().reshape(-1, group_size, scores.shape[1])
    centred = groups - groups.nanmean(dim=1, keepdim=True)
    variance = centred.square().nansum(dim=1, keepdim=True) / (torch.sum(~groups.isnan(), dim=1, keepdim=True) - 1)
    return (centred / (variance.sqrt() + _EPSILON)).reshape_as(scores)

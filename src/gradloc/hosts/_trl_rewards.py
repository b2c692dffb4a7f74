"""The rewards of a generation batch, as TRL's `GRPOTrainer` combines them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradloc.hosts._wrapping import wrap

_EPSILON = 1e-4  # TRL adds it to each deviation that it divides by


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

    def of(self, generate: Callable[[], dict[str, Any]]) -> tuple[dict[str, Any], list[float] | None]:
        """Generate a batch. Return it, and the reward behind the advantage of each of this process's rows.

        A reward is NaN where no function gave a score. There are none if a subclass scored the batch in another way.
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
        return batch, _combined(trainer, scorings[0].detach().cpu())[first : first + rows].tolist()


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

"""A batch of TRL's `RLOOTrainer`, in GradLoc's terms. It is GRPO's, with one ratio for a whole response."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradloc._batch import MicroBatch
from gradloc.hosts import _trl_batch

_OLD, _PENALTIES = "gradloc_old_log_probs", "gradloc_penalties"


class AsGrpo:
    """An `RLOOTrainer`, with the values that a `GRPOTrainer` would need to weigh tokens and add up rewards alike."""

    loss_type = "luspo"  # the sum over a response's tokens, and the mean over responses
    multi_objective_aggregation = "sum_then_normalize"
    vllm_importance_sampling_correction = False

    def __init__(self, trainer: Any) -> None:
        vars(self)["_trainer"] = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._trainer, name, value)


def keep_log_probs(trainer: Any, batch: dict[str, Any], scored: Sequence[Tensor]) -> None:
    """TRL keeps only each row's sum of old log-probs. What is added here is shuffled and split along with its batch.

    Args:
        scored: the log-probs that TRL computed for the batch: the policy's, and then the reference's if it has one.
    """
    mask = batch["completion_mask"]
    if [each.shape for each in scored] == [mask.shape] * (2 if trainer.beta else 1):  # or a subclass has its own way
        batch[_OLD] = scored[0]
        if trainer.beta:
            batch[_PENALTIES] = (trainer.beta * ((scored[0] - scored[1]) * mask).sum(dim=1)).tolist()


def describe(trainer: Any, inputs: dict[str, Any]) -> MicroBatch:
    """The KL penalty is part of the reward here, so the loss has no term with the reference's log-probs."""
    batch, old = _trl_batch.describe(AsGrpo(trainer), inputs), inputs.get(_OLD)
    rewards = batch.rewards if _PENALTIES in inputs or not trainer.beta else None
    if rewards is not None and trainer.reward_clip_range:
        rewards = rewards.clamp(*trainer.reward_clip_range)
    if rewards is not None and trainer.beta:
        rewards = rewards - torch.tensor(inputs[_PENALTIES], device=rewards.device)
    # TRL cuts a micro-batch down to its longest response.
    return replace(batch, old_log_probs=None if old is None else old[:, : batch.weights.shape[1]], rewards=rewards)

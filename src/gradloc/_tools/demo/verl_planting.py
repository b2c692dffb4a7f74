"""Importing this makes verl's trainer plant the demo's fault. Name it in `VERL_USE_EXTERNAL_MODULES`."""

from typing import Any

import torch
from verl import DataProto
from verl.trainer.ppo.ray_trainer import RayPPOTrainer

from gradloc._tools.demo import planting

_compute_old_log_prob = RayPPOTrainer._compute_old_log_prob


def _plant_then_compute(trainer: RayPPOTrainer, batch: DataProto) -> Any:
    """At this point the rewards are known and the importance weights are not yet computed."""
    if planting.is_due(trainer.global_steps):
        _plant(trainer, batch)
    return _compute_old_log_prob(trainer, batch)


def _plant(trainer: RayPPOTrainer, batch: DataProto) -> None:
    tensors, groups = batch.batch, batch.non_tensor_batch["uid"]
    rewards = tensors["rm_scores"].sum(dim=1)
    means = torch.stack([rewards[torch.from_numpy(groups == group)].mean() for group in groups])
    chosen = planting.choose(tensors["rollout_log_probs"], tensors["response_mask"], rewards != means)
    if chosen is None:
        return
    row, position = chosen
    tensors["rollout_log_probs"][row, position] -= planting.DROP
    token_id = int(tensors["responses"][row, position])
    planting.announce(
        global_step=trainer.global_steps,
        position=position,
        token_id=token_id,
        token_text=trainer.tokenizer.decode([token_id]),
        index=int(batch.non_tensor_batch["extra_info"][row]["index"]),
    )
    trainer.total_training_steps = min(trainer.total_training_steps, trainer.global_steps + 1)


RayPPOTrainer._compute_old_log_prob = _plant_then_compute  # type: ignore[assignment, method-assign]

"""One GRPO run through verl's actor, on one gloo rank and without Ray."""

import copy
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl import DataProto
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.actor.dp_actor import DataParallelPPOActor
from verl.workers.config import FSDPActorConfig, FSDPEngineConfig

from . import faults, task
from .arms import FIRST_FAULT, GROUP, Arm

_GIST = ("global_step", "mini_batch", "verdict", "cause", "remedy")


def train(arm: Arm, seed: int) -> dict[str, Any]:
    """Return each step's mean reward, the planted faults, the health log and the gist of each spike's record."""
    model = task.warm_model(arm.length)
    sampler = model if arm.rollout_bits is None else copy.deepcopy(model)
    sampling, planting, noise = (torch.Generator().manual_seed(3 * seed + stream) for stream in range(3))
    rewards, clipped = [], []
    planted: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        actor = _actor(arm, model, folder)
        for step in range(1, arm.steps + 1):
            if arm.rollout_bits is not None:
                task.copy_rounded(model, sampler, arm.rollout_bits)
            rollout = task.roll_out(sampler, arm.prompts, GROUP, arm.length, sampling)
            rewards.append(rollout.rewards.mean().item())
            uids = np.array([f"{step}-{row // GROUP}" for row in range(len(rollout.mask))], dtype=object)
            advantages, _ = compute_grpo_outcome_advantage(rollout.rewards[:, None], rollout.mask, uids)

            due = step >= FIRST_FAULT and torch.rand((), generator=planting) < arm.fault_rate
            if due and (row := faults.pick_row(advantages, planting)) is not None:
                kind = faults.KINDS[len(planted) % len(faults.KINDS)]
                faults.plant(kind, row, rollout, advantages, model)
                planted.append({"step": step, "mini_batch": row * arm.mini_batches // len(uids), "kind": kind})

            data = _batch(rollout, advantages, uids)
            data.batch["old_log_probs"], _ = actor.compute_log_prob(data)
            if (weights := _token_weights(arm, data, noise)) is not None:
                data.batch["rollout_is_weights"] = weights
            clipped.append(fmean(actor.update_policy(data)["actor/pg_clipfrac"]))
            actor.actor_optimizer.param_groups[0]["lr"] *= arm.lr_growth
        health = [json.loads(line) for line in Path(folder, "health.jsonl").read_text().splitlines()]
        records = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("spike_*.json"))]
    spikes = [{name: record[name] for name in _GIST} for record in records]
    return {"rewards": rewards, "ratio_clipped": clipped, "planted": planted, "health": health, "spikes": spikes}


def _actor(arm: Arm, model: torch.nn.Module, folder: str) -> DataParallelPPOActor:
    rows = arm.prompts * GROUP // arm.mini_batches
    config = FSDPActorConfig(  # type: ignore[call-arg]  # the patch adds the last three
        rollout_n=GROUP,
        ppo_mini_batch_size=rows,
        ppo_micro_batch_size_per_gpu=rows,
        use_torch_compile=False,
        fsdp_config=FSDPEngineConfig(dtype="float32"),
        grad_clip=arm.grad_clip,
        clip_ratio_high=arm.clip_high,
        loss_agg_mode=arm.aggregation,
        grad_norm_threshold="auto",
        bisect_dump_dir=folder,
        gradloc=arm.gradloc,
    )
    optimizer = (torch.optim.SGD if arm.sgd else torch.optim.AdamW)(model.parameters(), lr=arm.lr, foreach=True)
    return DataParallelPPOActor(config, model, optimizer)


def _batch(rollout: task.Rollout, advantages: Tensor, uids: np.ndarray) -> DataProto:
    ids, mask = rollout.input_ids, rollout.mask
    scores = torch.zeros(mask.shape).scatter_(1, mask.sum(1, keepdim=True) - 1, rollout.rewards[:, None])
    tensors = {
        "input_ids": ids,
        "attention_mask": torch.cat([torch.ones_like(ids[:, : task.PROMPT]), mask], 1),
        "position_ids": torch.arange(ids.shape[1]).expand_as(ids),
        "responses": ids[:, task.PROMPT :],
        "response_mask": mask,
        "advantages": advantages,
        "rollout_log_probs": rollout.log_probs,
        "token_level_scores": scores,
    }
    meta = {"temperature": 1.0, "micro_batch_size": len(ids), "use_dynamic_bsz": False}
    return DataProto.from_dict(tensors, {"uid": uids}, meta_info=meta)


def _token_weights(arm: Arm, data: DataProto, generator: torch.Generator) -> Tensor | None:
    """What multiplies each token's loss: verl's importance weights, or a planted distortion."""
    old, mask = data.batch["old_log_probs"], data.batch["response_mask"]
    if arm.importance_cap is not None:
        log_ratio = old - data.batch["rollout_log_probs"]
        return compute_rollout_correction_weights(log_ratio, mask, "token", arm.importance_cap)[0]
    if arm.rare_weight != 1:
        return torch.where(old.exp() < 0.1, arm.rare_weight, 1.0)
    if arm.weight_noise:
        return 1 + arm.weight_noise * torch.randn(old.shape, generator=generator)
    return None

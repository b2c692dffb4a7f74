"""One GRPO run through verl's real actor, with verl's own config, advantages and importance weights, and no Ray."""

from collections.abc import Iterator
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import verl
from hydra import compose, initialize_config_dir
from verl import DataProto
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tracking import Tracking
from verl.workers.actor.dp_actor import DataParallelPPOActor

from gradloc._tools.demo.cases.recipe import Batch, Recipe
from gradloc._tools.demo.cases.rollout import Rollout, roll_out
from gradloc._tools.demo.cases.skill import evaluate
from gradloc._tools.demo.cases.tasks import PAD, TASKS, positions
from gradloc.hosts.verl_actor import TrainerHooks

_ACTOR = "actor_rollout_ref.actor"


class Training:
    """One rank's part of a run. The patched verl must lead the path, and the process group must be up."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.recipe, self._task = recipe, TASKS[recipe.task]
        self.config = configure(recipe, folder)
        self.model, self._engine = self._task.model(), self._task.model()
        self._generator = torch.Generator().manual_seed(100 * recipe.seed + dist.get_rank())
        actor = omega_conf_to_dataclass(self.config.actor_rollout_ref.actor)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=actor.optim.lr, foreach=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda done: min((done + 1) / recipe.warm_up, 1)
        )
        wrapped = self.model if recipe.ranks == 1 else torch.nn.parallel.DistributedDataParallel(self.model)
        self.actor = DataParallelPPOActor(actor, wrapped, self.optimizer)
        self._hooks = TrainerHooks(self.config)
        recipe.prepare(self.model, self.actor)

    def batches(self) -> Iterator[tuple[DataProto, float]]:
        """Each global step's batch, with the share of its responses that are right. Call `update` on it."""
        recipe, task, settings = self.recipe, self._task, self.config.actor_rollout_ref.rollout
        for step in range(1, recipe.steps + 1):
            recipe.step = step
            if recipe.syncs_engine():
                self._engine.load_state_dict(self.model.state_dict())
            prompts = recipe.draw_prompts(recipe.prompts // recipe.ranks, self._generator)
            prompts = prompts.repeat_interleave(recipe.group, 0)
            sampling = recipe.sampling(settings.temperature, settings.top_p)
            rollout = roll_out(self._engine, task, prompts, sampling, self._generator)
            yield self._scored(rollout), float(task.reward(prompts, rollout.responses).mean())
            self._schedule.step()
            if recipe.validate_every and step % recipe.validate_every == 0:
                Tracking("gradloc", "case", []).log({"val-core/held_out/acc/mean@1": evaluate(task, self.model)}, step)

    def update(self, data: DataProto) -> dict[str, Any]:
        self._hooks.before_update(data, self.recipe.step)
        return dict(self.actor.update_policy(data))

    def _scored(self, rollout: Rollout) -> DataProto:
        recipe, rewards, rows = self.recipe, self.recipe.rewards(rollout), len(rollout.mask)
        uids = np.array([f"{recipe.step}-{dist.get_rank()}-{row // recipe.group}" for row in range(rows)], dtype=object)
        last = rollout.mask.sum(dim=1, keepdim=True) - 1
        batch: Batch = {
            "prompts": rollout.prompts,
            "responses": rollout.responses,
            "response_mask": rollout.mask,
            "rollout_log_probs": rollout.log_probs,
            "token_level_scores": torch.zeros(rollout.mask.shape).scatter_(1, last, rewards[:, None]),
        }
        normalized = self.config.algorithm.norm_adv_by_std_in_grpo
        batch["advantages"], _ = compute_grpo_outcome_advantage(
            batch["token_level_scores"], rollout.mask, uids, norm_adv_by_std_in_grpo=normalized
        )
        recipe.before_scoring(batch, self._generator)
        batch["input_ids"] = torch.cat([batch["prompts"], batch["responses"]], dim=1)
        batch["attention_mask"] = torch.cat([batch["prompts"] != PAD, batch["response_mask"]], dim=1)
        batch["position_ids"] = positions(batch["attention_mask"])
        temperature = self.config.actor_rollout_ref.rollout.temperature
        meta = {"temperature": temperature, "micro_batch_size": rows, "use_dynamic_bsz": False}
        batch["old_log_probs"], _ = self.actor.compute_log_prob(DataProto.from_dict(batch, meta_info=meta))
        correction = self.config.algorithm.rollout_correction
        if correction.rollout_is:
            gap, mask = batch["old_log_probs"] - batch["rollout_log_probs"], batch["response_mask"]
            weights, _ = compute_rollout_correction_weights(
                gap, mask, correction.rollout_is, correction.rollout_is_threshold
            )
            batch["rollout_is_weights"] = weights
        if not self.config.actor_rollout_ref.rollout.calculate_log_probs:
            del batch["rollout_log_probs"]
        recipe.before_update(batch)
        parts = {name: each.tolist() for name, each in recipe.reward_parts(rollout).items()}
        columns = {name: np.array([None if isnan(each) else each for each in parts[name]]) for name in parts}
        if source := recipe.source():
            columns["data_source"] = np.full(rows, source, dtype=object)
        data = DataProto.from_dict(batch, {"uid": uids, **columns}, meta_info=meta | {"reward_extra_keys": list(parts)})
        if recipe.sorted_by_length:
            data.reorder(batch["response_mask"].sum(dim=1).argsort(stable=True))
        return data


def configure(recipe: Recipe, folder: Path) -> Any:
    """verl's whole config for the recipe."""
    rows = recipe.prompts * recipe.group // recipe.mini_batches // recipe.ranks
    overrides = [
        f"{_ACTOR}.grad_norm_threshold=auto",
        f"{_ACTOR}.ppo_mini_batch_size={rows}",
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu={rows}",
        f"{_ACTOR}.ppo_epochs={recipe.epochs}",
        f"{_ACTOR}.optim.lr={recipe.rate * TASKS[recipe.task].learning_rate:.3g}",
        f"{_ACTOR}.use_torch_compile=False",
        f"{_ACTOR}.fsdp_config.dtype=float32",
        "actor_rollout_ref.model.use_remove_padding=False",
        f"actor_rollout_ref.rollout.n={recipe.group}",
        f"actor_rollout_ref.rollout.calculate_log_probs={recipe.rollout_log_probs}",
        "algorithm.adv_estimator=grpo",
    ]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        config = compose("ppo_trainer", [*overrides, *recipe.config(), *recipe.overrides])
    config.actor_rollout_ref.actor.bisect_dump_dir = str(folder)
    return config

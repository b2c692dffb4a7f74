"""The arms, and one run of an arm through verl's actor."""

import time
from dataclasses import dataclass

import torch

from gradloc._tools.demo.cases.recipe import Recipe
from gradloc._tools.demo.cases.training import Training

from .model import TASK, blocks, round_weights

ACTOR, CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"
RARE = 0.1


@dataclass(kw_only=True)
class Arm(Recipe):
    task: str = TASK.name
    steps: int = 100
    mini_batches: int = 4
    bits: int | None = 3  # of the rollout's weights
    rare_weight: float = 1.0  # for tokens whose probability is under RARE
    weight_noise: float = 0.0  # the deviation of Gaussian token weights around 1
    clip_high: float = 0.2
    importance_cap: float | None = None
    replay: bool = False

    def config(self):
        # The time budget rests on the clock, and would make a run's records depend on the machine's load.
        overrides = [f"{ACTOR}.clip_ratio_high={self.clip_high}", f"{ACTOR}.gradloc.max_time_share=1"]
        if self.importance_cap:
            overrides += [f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.rollout_is_threshold={self.importance_cap}"]
        return overrides

    def connect(self, engine):
        self._engine, self._noise = blocks(engine), torch.Generator().manual_seed(self.seed)
        for block in self._engine:
            block.log = []
        if self.bits:
            engine.register_load_state_dict_post_hook(lambda module, _: round_weights(module, self.bits))

    def prepare(self, model, actor):
        """verl replays routes only on Megatron. This does the same, R3, for the scoring pass and for the updates."""
        forward = actor._forward_micro_batch

        def replaying(inputs, **options):
            routes = torch.stack([self._routes[tuple(ids)] for ids in inputs["input_ids"].tolist()])
            for block, forced in zip(blocks(model), routes.unbind(2), strict=True):
                block.forced = forced
            return forward(inputs, **options)

        if self.replay:
            actor._forward_micro_batch = replaying

    def before_scoring(self, batch, generator):
        """As verl carries them: (rows, length, layers, experts), with zeros for the last token, which is never fed."""
        routes = torch.stack([torch.cat(block.log, dim=1) for block in self._engine], dim=2)
        batch["routed_experts"] = torch.cat([routes, torch.zeros_like(routes[:, :1])], dim=1)
        ids = torch.cat([batch["prompts"], batch["responses"]], dim=1)
        self._routes = dict(zip(map(tuple, ids.tolist()), batch["routed_experts"], strict=True))
        for block in self._engine:
            block.log = []

    def before_update(self, batch):
        old = batch["old_log_probs"]
        weights = torch.where(old.exp() < RARE, self.rare_weight, 1.0)
        weights += self.weight_noise * torch.randn(old.shape, generator=self._noise)
        batch["rollout_is_weights"] = weights * batch.get("rollout_is_weights", 1)


ARMS = {
    "exact rollout": {"bits": None},
    "5 bits": {"bits": 5},
    "no correction": {},
    "rare tokens x 3": {"rare_weight": 3},
    "Gaussian weights": {"weight_noise": 1},
    "upper clip 0.28": {"clip_high": 0.28},
    "truncated weights": {"importance_cap": 5.0},
    "routing replay": {"replay": True},
}


def train(arm, folder):
    """Returns each step's share of right responses, and the time taken."""
    started, run, rewards = time.process_time(), Training(arm, folder), []
    arm.connect(run._engine)
    for data, reward in run.batches():
        run.update(data)
        rewards.append(reward)
    return {"rewards": rewards, "cpu_seconds": time.process_time() - started}

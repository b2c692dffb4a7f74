"""The runs of the study. A job names one, and says how to build its recipe."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from gradloc._tools.demo.cases import rewards, update_mistakes
from gradloc._tools.demo.cases.engines import DeclaredLag, NoisyEngine
from gradloc._tools.demo.cases.mistakes import CASES, LATE_START, Case
from gradloc._tools.demo.cases.recipe import Recipe

ACTOR = "actor_rollout_ref.actor"


class ColdStart(Recipe):
    """For 20 steps, every response earns the same format score."""

    def rewards(self, rollout):
        return super().rewards(rollout) if self.step > 20 else torch.full((len(rollout.mask),), 0.1)


class MildBonus(Recipe):
    """An entropy coefficient that is somewhat smaller than the advantages."""

    def config(self):
        return [f"{ACTOR}.entropy_coeff=0.75"]


class LengthPenalty(Recipe):
    def rewards(self, rollout):
        return super().rewards(rollout) - 0.02 * rollout.mask.sum(dim=1)


class Undivided(Recipe):
    """Advantages are not divided by their group's deviation."""

    def config(self):
        return ["algorithm.norm_adv_by_std_in_grpo=False"]


class Whitened(Undivided):
    """They are divided by the whole batch's, so that a solved task's last wrong answers get very large ones."""

    def before_scoring(self, batch, generator):
        advantages, mask = batch["advantages"], batch["response_mask"].bool()
        batch["advantages"] = mask * (advantages - advantages[mask].mean()) / (advantages[mask].var() + 1e-8).sqrt()


class InBfloat16(Recipe):
    def config(self):
        return [f"{ACTOR}.fsdp_config.dtype=bfloat16"]


_SOLVED = {"steps": 70, "rate": 2, "mini_batches": 4, "sorted_by_length": True}
# Each looks like a mistake in the rewards.
REWARD_TWINS = {
    "idle parts": rewards.IdleParts,
    "mild brevity": rewards.StopsEarly,
    "noisy grader": rewards.NoisyGrader,
    "harder source": rewards.HarderSource,
    "harder data": partial(rewards.HarderData, validate_every=4),
    "fresh critic": partial(rewards.FreshCritic, steps=20, rate=0.2),
}
HEALTHY = {
    "one epoch": partial(Recipe, steps=60),
    "one mini-batch": partial(Recipe, steps=60, mini_batches=1),
    "four epochs": partial(Recipe, steps=40, epochs=4, rate=0.7),
    "cold start": partial(ColdStart, steps=50),
    "warm-up": partial(Recipe, steps=40, rate=2, warm_up=30, mini_batches=4),
    "solved, sorted by length": partial(Recipe, **_SOLVED),
    **REWARD_TWINS,
    **update_mistakes.TWINS,
}
# The hardest healthy arm, as other people set it up.
VARIANTS = {
    "length penalty": partial(LengthPenalty, **_SOLVED),
    "undivided advantages": partial(Undivided, **_SOLVED),
    "whitened advantages": partial(Whitened, **_SOLVED),
    "groups of 32": partial(Recipe, prompts=4, group=32, **_SOLVED),
    "bfloat16": partial(InBfloat16, **_SOLVED),
    "noisy engine": partial(NoisyEngine, steps=40),
    "noisy engine, no rollout log-probs": partial(NoisyEngine, steps=40, rollout_log_probs=False),
    "declared lag": partial(DeclaredLag, steps=40),
}
SOUND = HEALTHY | VARIANTS
# The further arms give a run time to fall slowly. With one update on each batch there is no policy ratio to go by.
_ALONE = {"mini_batches": 1, "steps": 60}
MISTAKES = CASES | {
    "creeping_rate": Case(partial(Recipe, rate=15, warm_up=50, steps=60), "step_size", can_start_late=False),
    "creeping_rate_alone": Case(partial(Recipe, rate=40, warm_up=80, **_ALONE), "step_size", can_start_late=False),
    "mild_bonus_alone": Case(partial(MildBonus, **_ALONE), "entropy_bonus", can_start_late=False),
    "zero_part": Case(partial(rewards.ZeroPart, steps=32), "dead_reward"),
    "silent_part": Case(partial(rewards.SilentPart, steps=19), "dead_reward"),
    "brevity": Case(rewards.Brevity, "competing_reward", can_start_late=False),
    "empty_answer": Case(partial(rewards.EmptyAnswer, steps=60), "same_response", can_start_late=False),
    "scores_out_of_order": Case(rewards.ScoresOutOfOrder, "random_reward"),
}
HEALTHY_ON_TRL = ("one mini-batch", "four epochs", "cold start")
MISTAKES_ON_TRL = ("high_rate", "entropy_bonus", "top_p", "raw_log_probs", "stale_engine")
MISTAKES_ON_PRETRAINED = ("late_log_probs", "raw_log_probs")
# These show within a few steps, and their advice is no setting. Their runs end soon after.
_SHORT = ("padding", "one_rank", "pass_mismatch", "misaligned_log_probs", "unsampled_tokens", "nonfinite")
_SHORT += ("length_limit", "reference_mismatch", "loss_mismatch", "lost_micro_batches", "gradient_not_cleared")
_SHORT += ("weights_unchanged", "update_rounded_away", "masked_responses", "vanished_importance_weights")


@dataclass(frozen=True)
class Job:
    arm: str  # a key of SOUND or of MISTAKES
    task: str
    seed: int
    host: str = "verl"
    advice: tuple[str, ...] = ()  # pasted into a rerun

    @property
    def name(self):
        return "-".join([self.host, self.task, self.arm.replace(",", "").replace(" ", "_"), str(self.seed)]) + (
            "-advised" if self.advice else ""
        )

    def evaluated_steps(self):
        """A run with a mistake is held against the healthy runs after as many steps."""
        return (8, LATE_START + 7, 40, 50, 60) if self.arm in SOUND else (self.recipe().steps,)

    def recipe(self):
        common = {"task": self.task, "seed": self.seed}
        if self.arm in SOUND:
            recipe = SOUND[self.arm](**common, overrides=[f"{ACTOR}.gradloc.on_spike=drop"])
        else:
            case = MISTAKES[self.arm]
            start = LATE_START if case.can_start_late and self.seed % 2 else 1  # odd seeds begin as healthy runs
            recipe = case.recipe(**common, start=start, overrides=list(self.advice))
            recipe.steps = recipe.start + 7 if case.cause in _SHORT else recipe.steps
        if self.task == "sums":  # a step of the pretrained model takes seconds
            recipe = replace(recipe, prompts=4, steps=22 if self.arm in HEALTHY else 4)
        return recipe

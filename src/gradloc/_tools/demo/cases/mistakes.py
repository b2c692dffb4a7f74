"""Mistakes in the set-up, as people report them. Nothing is planted in a token: whole steps have the mistake."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Generator, Tensor, nn
from verl.trainer.ppo.core_algos import agg_loss, register_policy_loss

from gradloc._tools.demo.cases import engines
from gradloc._tools.demo.cases import update_mistakes as updates
from gradloc._tools.demo.cases.recipe import Batch, Recipe
from gradloc._tools.demo.cases.rollout import Rollout, Sampling
from gradloc._tools.demo.cases.tasks import FOREIGN, PAD

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"

LATE_START = 12
"""The step at which a mistake begins in a run that starts well."""


class EntropyBonus(Recipe):
    """An entropy coefficient that is as large as the advantages."""

    def config(self) -> list[str]:
        return [f"{_ACTOR}.entropy_coeff=1.0"]


class BrokenReward(Recipe):
    """The reward function fails, and its error counts as 0."""

    def rewards(self, rollout: Rollout) -> Tensor:
        return super().rewards(rollout) * (not self.active)


class ReorderedRows(Recipe):
    """The rows are shuffled after their advantages were computed."""

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        if self.active:
            order = torch.randperm(len(batch["advantages"]), generator=generator)
            batch["advantages"] = batch["advantages"][order, :1] * batch["response_mask"]


class RawLogProbs(Recipe):
    """Sampled at a temperature of 0.6, with the engine's log-probs reported at 1."""

    def config(self) -> list[str]:
        raw = f"{_ROLLOUT}.logprobs_mode=raw_logprobs"
        return [f"{_ROLLOUT}.temperature=0.6", raw, "algorithm.rollout_correction.rollout_is=token"]

    def sampling(self, temperature: float, top_p: float) -> Sampling:
        return Sampling(temperature, top_p, reports_raw=self.active)


class TopP(Recipe):
    """Top-p 0.8, with the engine's log-probs renormalized."""

    def config(self) -> list[str]:
        return [f"{_ROLLOUT}.top_p=0.8"]


class LateLogProbs(Recipe):
    """The engine's log-probs are one position late."""

    def config(self) -> list[str]:
        return ["algorithm.rollout_correction.rollout_is=token"]

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        if self.active:
            batch["rollout_log_probs"] = nn.functional.pad(batch["rollout_log_probs"], (1, -1), value=-1.0)


class StaleEngine(Recipe):
    """The engine stops getting the trainer's weights. Truncated importance sampling is on."""

    def config(self) -> list[str]:
        return ["algorithm.rollout_correction.rollout_is=token"]

    def syncs_engine(self) -> bool:
        return not self.active


class ToolOutput(Recipe):
    """Each response ends in a tool's output, which the loss mask does not leave out."""

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        if self.active:
            added, lengths = 4, batch["response_mask"].sum(dim=1, keepdim=True)
            for name in batch.keys() - {"prompts"}:
                batch[name] = nn.functional.pad(batch[name], (0, added))
            places = lengths + torch.arange(added)
            output = torch.randint(FOREIGN.start, FOREIGN.stop, places.shape, generator=generator)
            batch["responses"].scatter_(1, places, output)
            batch["response_mask"].scatter_(1, places, 1)
            batch["advantages"] = batch["advantages"][:, :1] * batch["response_mask"]


class LeakyPacking(Recipe):
    """Attention crosses packed rows, and training packs them in another way than scoring does."""

    def prepare(self, model: nn.Module, actor: Any) -> None:
        forward = model.forward

        def packed(input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, **options: Any) -> Any:
            rows = len(input_ids) // (1 if not self.active else 4 if model.training else 2)
            mask, places = attention_mask.reshape(rows, -1), position_ids.reshape(rows, -1)
            output = forward(input_ids.reshape(rows, -1), attention_mask=mask, position_ids=places, **options)
            output.logits = output.logits.reshape(*input_ids.shape, -1)
            return output

        model.forward = packed  # type: ignore[method-assign]


class UnmaskedPadding(Recipe):
    """The pad embedding is zero, and the attention mask does not reach the trainer's attention."""

    def prepare(self, model: Any, actor: Any) -> None:
        model.get_input_embeddings().weight.data[PAD] = 0

        def forget_mask(_: nn.Module, args: Any, options: dict[str, Any]) -> None:
            if self.active:
                options["attention_mask"] = torch.ones_like(options["attention_mask"])

        model.register_forward_pre_hook(forget_mask, with_kwargs=True)


class BadLane(Recipe):
    """On rank 1, one lane of a matrix product is 4,096 times too large in every backward pass."""

    def prepare(self, model: Any, actor: Any) -> None:
        def corrupt(_: nn.Module, args: tuple[Tensor], __: Tensor) -> None:
            if self.active and dist.get_rank() == 1 and args[0].requires_grad:
                args[0].register_hook(lambda grad: grad * torch.where(torch.arange(grad.shape[-1]) == 3, 4096.0, 1.0))

        model.model.layers[1].mlp.down_proj.register_forward_hook(corrupt)


class NanInAttention(Recipe):
    """In the backward pass, the attention of the second layer gives NaN for one row of each batch."""

    def prepare(self, model: Any, actor: Any) -> None:
        def spoil(_: nn.Module, __: Any, output: Tensor) -> None:
            if self.active and output.requires_grad and (rows := (self._fed == self._row).all(dim=1)).any():
                output.register_hook(lambda grad: grad.masked_fill(rows[:, None, None], torch.nan))

        def remember(_: nn.Module, args: tuple[Tensor]) -> None:
            self._fed = args[0]

        model.get_input_embeddings().register_forward_pre_hook(remember)
        model.model.layers[1].self_attn.q_proj.register_forward_hook(spoil)

    def before_update(self, batch: Batch) -> None:
        self._row = batch["input_ids"][0]


class UnclampedRatio(Recipe):
    """The loss has no clamp on its log-ratio, and the old log-probs are -200 under the mask."""

    def config(self) -> list[str]:
        @register_policy_loss("own")  # type: ignore[arg-type]
        def loss(old_log_prob: Tensor, log_prob: Tensor, advantages: Tensor, response_mask: Tensor, **_: Any) -> Any:
            terms = -advantages * (log_prob - old_log_prob).exp()
            return agg_loss(terms, response_mask, "token-mean") / self.accumulation(), {}

        # With that key, verl uses the old log-probs also when there is a single update.
        return [f"{_ACTOR}.policy_loss.loss_mode=own", f"+{_ACTOR}.use_rollout_log_probs=True"]

    def accumulation(self) -> Tensor:
        return torch.ones(())

    def before_update(self, batch: Batch) -> None:
        if self.active:
            batch["old_log_probs"] = batch["old_log_probs"].masked_fill(batch["response_mask"] == 0, -200)


class UnclampedRatioInFloat16(UnclampedRatio):
    """The same in float16, where a loss scaler takes every NaN for an overflow."""

    def config(self) -> list[str]:
        return [*super().config(), f"{_ACTOR}.fsdp_config.dtype=float16"]

    def prepare(self, model: nn.Module, actor: Any) -> None:
        actor.scaler = torch.amp.GradScaler("cpu", init_scale=1024)  # verl's own switches itself off without CUDA


class ZeroAccumulation(UnclampedRatio):
    """The loss is divided by an accumulation count of 0."""

    def accumulation(self) -> Tensor:
        return torch.tensor(float(not self.active))

    def before_update(self, batch: Batch) -> None:
        pass


class ZLoss(Recipe):
    """A z-loss, returned as a further output, gets far too large a coefficient."""

    def config(self) -> list[str]:
        return [f"{_ACTOR}.entropy_coeff=-1.0"]  # verl's actor has one slot for a further term, which it subtracts

    def prepare(self, model: Any, actor: Any) -> None:
        forward, seen = actor._forward_micro_batch, dict[str, Tensor]()
        model.lm_head.register_forward_hook(lambda _, __, logits: seen.update(logits=logits.clone()))

        def with_z_loss(inputs: Batch, temperature: float, calculate_entropy: bool = False) -> tuple[Tensor, Tensor]:
            _, log_probs = forward(inputs, temperature=temperature)
            z_loss = seen["logits"][:, -log_probs.shape[1] - 1 : -1].logsumexp(-1).square()
            return z_loss * (1.0 if self.active else 1e-4), log_probs

        actor._forward_micro_batch = with_z_loss


@dataclass(frozen=True)
class Case:
    """A mistake, and the cause that a conclusion on its run should name."""

    recipe: Callable[..., Recipe]
    cause: str
    description: str = ""
    can_start_late: bool = True

    @property
    def text(self) -> str:
        return self.description or getattr(self.recipe, "func", self.recipe).__doc__ or ""


def _rate(description: str, **fields: Any) -> Case:
    return Case(partial(Recipe, **fields), "step_size", description, can_start_late=False)


CASES = {
    "high_rate": _rate("A learning rate that is far too high, with one update on each batch.", rate=25, mini_batches=1),
    "many_updates": _rate("A learning rate that is too high, with four epochs on each batch.", rate=10, epochs=4),
    "rising_rate": _rate("A warm-up to far too high a rate, with two mini-batches.", rate=30, warm_up=50, steps=50),
    "rising_rate_alone": _rate(
        "A warm-up to far too high a rate, with one mini-batch.", rate=40, warm_up=50, steps=50, mini_batches=1
    ),
    "entropy_bonus": Case(EntropyBonus, "entropy_bonus", can_start_late=False),
    "broken_reward": Case(BrokenReward, "no_signal"),
    "reordered_rows": Case(ReorderedRows, "advantage_mismatch"),
    "raw_log_probs": Case(RawLogProbs, "temperature_mismatch"),
    "top_p": Case(TopP, "truncated_sampling", can_start_late=False),
    "late_log_probs": Case(LateLogProbs, "misaligned_log_probs"),
    "stale_engine": Case(StaleEngine, "stale_rollout"),
    "unloaded_engine": Case(partial(engines.UnloadedEngine, steps=18), "unloaded_engine"),
    "early_checkpoint": Case(partial(engines.EarlyCheckpoint, steps=18), "stale_rollout"),
    "adapter_twice": Case(partial(engines.AdapterTwice, steps=18), "engine_changed"),
    "lost_layer": Case(partial(engines.LostLayer, steps=18), "engine_changed"),
    "long_lag": Case(engines.LongLag, "stale_rollout", can_start_late=False),
    "frozen_behind_lag": Case(partial(engines.FrozenBehindLag, steps=30), "stale_rollout", can_start_late=False),
    "mild_top_p": Case(partial(engines.MildTopP, steps=18), "truncated_sampling"),
    "top_k": Case(partial(engines.TopK, steps=18), "truncated_sampling"),
    "own_temperature": Case(partial(engines.OwnTemperature, steps=18), "temperature_mismatch"),
    "repetition_penalty": Case(partial(engines.RepetitionPenalty, steps=18), "sampling_penalty"),
    "other_prompt": Case(partial(engines.OtherPrompt, steps=18, ranks=2), "prompt_mismatch"),
    "retokenized": Case(partial(engines.Retokenized, steps=18, rollout_log_probs=False), "unsampled_tokens"),
    "tool_output": Case(ToolOutput, "unsampled_tokens"),
    "tool_output_alone": Case(
        partial(ToolOutput, rollout_log_probs=False),
        "unsampled_tokens",
        "Unmasked tool output, and no rollout log-probs.",
    ),
    "leaky_packing": Case(LeakyPacking, "pass_mismatch"),
    "unmasked_padding": Case(UnmaskedPadding, "padding"),
    "bad_lane": Case(partial(BadLane, ranks=2), "one_rank"),
    "nan_in_attention": Case(NanInAttention, "nonfinite"),
    "unclamped_ratio": Case(UnclampedRatio, "nonfinite"),
    "unclamped_ratio_fp16": Case(UnclampedRatioInFloat16, "nonfinite"),
    "zero_accumulation": Case(ZeroAccumulation, "nonfinite"),
    "z_loss": Case(ZLoss, "auxiliary_loss"),
    "tight_limit": Case(updates.FarTooTightLimit, "length_limit", can_start_late=False),
    "most_masked": Case(updates.MostMasked, "masked_responses"),
    "vanished_weights": Case(updates.VanishedWeights, "vanished_importance_weights"),
    "other_reference": Case(updates.OtherReference, "reference_mismatch", can_start_late=False),
    "inverted_ratio": Case(updates.InvertedRatio, "loss_mismatch"),
    "cleared_micro_batches": Case(updates.ClearedMicroBatches, "lost_micro_batches"),
    "never_cleared": Case(updates.NeverCleared, "gradient_not_cleared"),
    "orphaned_optimizer": Case(updates.OrphanedOptimizer, "weights_unchanged"),
    "layers_left_out": Case(updates.LayersLeftOut, "weights_unchanged"),
    "reloaded_weights": Case(updates.ReloadedWeights, "weights_unchanged"),
    "no_master_copy": Case(updates.NoMasterCopy, "update_rounded_away", can_start_late=False),
}

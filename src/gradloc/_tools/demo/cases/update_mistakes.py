"""Mistakes between the rewards and the weights. `TWINS` are the sound set-ups that look most like them."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn
from verl.trainer.ppo.core_algos import agg_loss, register_policy_loss

from gradloc._tools.demo.cases.recipe import Batch, Recipe
from gradloc._tools.demo.cases.rollout import Rollout

_ACTOR = "actor_rollout_ref.actor"


@dataclass(kw_only=True)
class _Short(Recipe):
    steps: int = 18

    def prepare(self, model: Any, actor: Any) -> None:
        self._model, self._optimizer = model, actor.actor_optimizer


class WarmUpFromZero(_Short):
    """The rate rises from 0, and falls to 0 again before the run ends."""

    def before_update(self, batch: Batch) -> None:
        group = self._optimizer.param_groups[0]
        group["lr"] = group["initial_lr"] * max(min((self.step - 1) / 5, (self.steps - 2 - self.step) / 8, 1), 0)


class OrphanedOptimizer(_Short):
    """The optimizer holds copies of the weights, as after a model is wrapped or loaded anew."""

    def before_update(self, batch: Batch) -> None:
        if self.step == self.start:
            self._optimizer.param_groups[0]["params"] = copy.deepcopy(list(self._model.parameters()))


class ReloadedWeights(_Short):
    """The weights are synced the wrong way, from an engine that never gets new ones."""

    def rewards(self, rollout: Rollout) -> Tensor:
        if self.step == self.start:
            self._saved = copy.deepcopy(self._model.state_dict())
        if self.active:
            self._model.load_state_dict(self._saved)
        return super().rewards(rollout)

    def syncs_engine(self) -> bool:
        return self.step <= self.start


class FrozenLayers(_Short):
    """The inner layers are frozen."""

    def prepare(self, model: Any, actor: Any) -> None:
        model.model.layers.requires_grad_(False)


class LayersLeftOut(_Short):
    """The optimizer lacks the inner layers."""

    def before_update(self, batch: Batch) -> None:
        if self.step == self.start:
            group, inner = self._optimizer.param_groups[0], set(self._model.model.layers.parameters())
            group["params"] = [each for each in group["params"] if each not in inner]


@dataclass(kw_only=True)
class NoMasterCopy(_Short):
    """The weights are in bfloat16, and the rate is as small against them as in a real run."""

    rate: float = 0.05

    def config(self) -> list[str]:
        return [f"{_ACTOR}.fsdp_config.dtype=bfloat16"]

    def prepare(self, model: Any, actor: Any) -> None:
        for each in model.parameters():
            each.data = each.data.bfloat16()


class MasterCopy(NoMasterCopy):
    """The same, with an optimizer that keeps them in float32."""

    def prepare(self, model: Any, actor: Any) -> None:
        super().prepare(model, actor)
        masters = {each: each.detach().float() for each in model.parameters()}
        adam = torch.optim.AdamW(masters.values(), lr=actor.actor_optimizer.defaults["lr"])

        def step() -> None:
            for each, master in masters.items():
                master.grad = each.grad.float()
            adam.step()
            for each, master in masters.items():
                each.data.copy_(master)

        actor.actor_optimizer.step = step


class MicroBatches(_Short):
    """Four micro-batches, and a gradient that is zeroed in place."""

    def config(self) -> list[str]:
        return [f"{_ACTOR}.ppo_micro_batch_size_per_gpu={self.prompts * self.group // self.mini_batches // 4}"]

    def prepare(self, model: Any, actor: Any) -> None:
        actor.actor_optimizer.zero_grad = partial(model.zero_grad, set_to_none=False)


class ClearedMicroBatches(MicroBatches):
    """The gradient is cleared before each micro-batch."""

    def prepare(self, model: Any, actor: Any) -> None:
        model.register_forward_pre_hook(lambda *_: model.zero_grad() if self.active else None)


class NeverCleared(MicroBatches):
    """The gradient is never cleared."""

    def prepare(self, model: Any, actor: Any) -> None:
        actor.actor_optimizer.zero_grad = lambda: None if self.active else model.zero_grad()


class TightLimit(_Short):
    """The length limit cuts off half of the responses, which then earn nothing."""

    fitting = 0.5

    def rewards(self, rollout: Rollout) -> Tensor:
        lengths = rollout.mask.sum(dim=1)
        if self.step == 1:
            self._limit = max(int(lengths.float().quantile(self.fitting)), 2)
        return super().rewards(rollout) * (lengths <= self._limit)

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        for name in batch.keys() - {"prompts"}:
            batch[name] = batch[name][:, : self._limit]


class FarTooTightLimit(TightLimit):
    """The length limit cuts off nearly all responses."""

    fitting = 0.03


class SomeMasked(_Short):
    """A filter masks a quarter of the responses."""

    masked = 0.25

    def before_update(self, batch: Batch) -> None:
        if self.active:
            kept = torch.arange(len(batch["response_mask"])) >= self.masked * len(batch["response_mask"])
            batch["response_mask"] = batch["response_mask"] * kept[:, None]


class MostMasked(SomeMasked):
    """A filter masks nine responses in ten."""

    masked = 0.9


class SequenceWeights(_Short):
    """Importance weights for whole responses."""

    def config(self) -> list[str]:
        return ["algorithm.rollout_correction.rollout_is=sequence"]


class VanishedWeights(SequenceWeights):
    """The same, made as small as 500 tokens with a ratio of 0.98 would make them. The task's responses are short."""

    def before_update(self, batch: Batch) -> None:
        by_token = any(each.endswith("rollout_is=token") for each in self.overrides)
        if self.active:
            batch["rollout_is_weights"] = batch["rollout_is_weights"] * 0.98 ** (1 if by_token else 500)


class StartAsReference(_Short):
    """A KL term, with the policy's first weights as the reference."""

    def config(self) -> list[str]:
        return [f"{_ACTOR}.use_kl_loss=True", f"{_ACTOR}.kl_loss_coef=0.1"]

    def prepare(self, model: Any, actor: Any) -> None:
        self._reference: nn.Module = copy.deepcopy(model)

    @torch.no_grad()
    def before_update(self, batch: Batch) -> None:
        inputs, responses = {name: batch[name] for name in ("attention_mask", "position_ids")}, batch["responses"]
        with torch.autocast("cpu", torch.bfloat16):
            logits = self._reference(batch["input_ids"], **inputs).logits[:, -responses.shape[1] - 1 : -1]
        batch["ref_log_prob"] = logits.float().log_softmax(-1).gather(-1, responses[..., None])[..., 0]


class OtherReference(StartAsReference):
    """The reference is another model: the policy with its output layer at half its size."""

    def prepare(self, model: Any, actor: Any) -> None:
        super().prepare(model, actor)
        self._reference.get_parameter("lm_head.weight").data /= 2


class OwnLoss(_Short):
    """A policy gradient of the user's own, with no clip."""

    def config(self) -> list[str]:
        @register_policy_loss("plain")  # type: ignore[arg-type]
        def loss(old_log_prob: Tensor, log_prob: Tensor, advantages: Tensor, response_mask: Tensor, **_: Any) -> Any:
            return agg_loss(-advantages * self.ratio(log_prob, old_log_prob), response_mask, "token-mean"), {}

        return [f"{_ACTOR}.policy_loss.loss_mode=plain"]

    def ratio(self, new: Tensor, old: Tensor) -> Tensor:
        return (new - old).clamp(-5, 5).exp()


class InvertedRatio(OwnLoss):
    """The policy ratio is upside down."""

    def ratio(self, new: Tensor, old: Tensor) -> Tensor:
        return super().ratio(old, new) if self.active else super().ratio(new, old)


TWINS: dict[str, type[Recipe]] = {
    "warm-up from zero": WarmUpFromZero,
    "frozen layers": FrozenLayers,
    "master copy": MasterCopy,
    "micro-batches": MicroBatches,
    "half cut off": TightLimit,
    "a quarter masked": SomeMasked,
    "sequence weights": SequenceWeights,
    "start as reference": StartAsReference,
    "own loss": OwnLoss,
}

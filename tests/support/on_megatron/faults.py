"""Planted faults that lie in the model, and scenes whose rollout has routes of its own."""

import contextlib
import math
from unittest import mock

import torch

from gradloc._tools.demo.tiny_model import VOCABULARY
from support.experts import picking, score, with_other_routers
from support.hosts.scene import _DEAD, ROWS
from support.on_megatron.scene import QwenScene

_INPUTS, _WORDS = ("input_ids", "attention_mask", "position_ids"), slice(_DEAD + 1, VOCABULARY)


class Glitch(QwenScene):
    """Something adds to the gradient once, after the step's backward pass."""

    def __init__(self, value, **model):
        super().__init__(**model)
        self._value = value

    @contextlib.contextmanager
    def while_training(self, chunks):
        config = chunks[0].config
        finalize = config.finalize_model_grads_func

        def once(*args, **options):
            config.finalize_model_grads_func = finalize
            finalize(*args, **options)
            for weight in chunks[0].parameters():
                weight.main_grad.view(-1)[:5] += self._value

        config.finalize_model_grads_func = once
        yield


class Overflow(QwenScene):
    """The last layer overflows at one token. That layer may never see the ids, so a huge embedding marks the token."""

    def __init__(self, row, position, **model):
        super().__init__(**model)
        self.responses[row][position] = _DEAD

    @contextlib.contextmanager
    def while_training(self, chunks):
        def mark(_, args, output):
            return output + 1e4 * (args[0] == _DEAD)[..., None]

        def overflow(_, __, output):
            hidden, *rest = output
            return hidden * torch.where(hidden.abs().amax(dim=-1, keepdim=True) > 1e3, math.inf, 1), *rest

        with contextlib.ExitStack() as hooks:
            for name, module in chunks[0].named_modules():
                if name.endswith("word_embeddings"):
                    hooks.enter_context(module.register_forward_hook(mark))
                if type(module).__name__ == "TransformerLayer" and module.layer_number == 2:
                    hooks.enter_context(module.register_forward_hook(overflow))
            yield


class Misread(QwenScene):
    """As under a layout that GradLoc does not know: it sees only half of each piece of the gradient."""

    def while_training(self, chunks):
        from gradloc._backends.megatron.model import OwnedPiece

        whole = OwnedPiece.of
        return mock.patch.object(OwnedPiece, "of", lambda *args: whole(*args)[::2])


class Lopsided(QwenScene):
    """The same function, with a far larger gradient in the last expert of the last layer."""

    def model(self):
        model = super().model()
        for name, weight in model.named_parameters():  # transformers 5 stacks the experts
            if name.endswith(("1.mlp.experts.3.up_proj.weight", "1.mlp.experts.gate_up_proj")):
                (weight.data[3, 16:] if weight.dim() == 3 else weight.data).mul_(4096)
            if name.endswith(("1.mlp.experts.3.down_proj.weight", "1.mlp.experts.down_proj")):
                (weight.data[3] if weight.dim() == 3 else weight.data).div_(4096)
        return model


class Flipped(QwenScene):
    """Experts that matter. Before one row's last token, the rollout took others in the last layer."""

    def __init__(self, row):
        super().__init__()
        model, self.token = self.model().eval(), (row, len(self.responses[row]) - 1)
        self._sample_from(model)
        flip = len(self.ids(row)) - 2, 1
        ours, theirs = (score(model, self.ids(row), each).log_probs[flip[0]] for each in (None, flip))
        chosen = self.responses[row][-1] = _WORDS.start + (ours - theirs)[_WORDS].argmax()
        self.old_log_probs[row][-1] = self.rollout_log_probs[row][-1] = ours[chosen]
        self.healthy_norm, self.gap = float(self.gradient().norm()), float((ours - theirs)[chosen])
        self.plant_mismatch(*self.token, self.gap)
        self.rollout_routes = [score(model, self.ids(at), flip if at == row else None).routes for at in range(ROWS)]

    @torch.no_grad()
    def _sample_from(self, model):
        """So sure a policy would never have written the scene's random responses."""
        batch, generator = self.padded(list(range(ROWS))), torch.Generator().manual_seed(0)
        ids, first = batch["input_ids"], batch["prompts"].shape[1]
        for column in range(first, ids.shape[1]):
            logits = model(*(batch[name][:, :column] for name in _INPUTS), use_cache=False).logits[:, -1, _WORDS]
            ids[:, column] = _WORDS.start + logits.softmax(-1).multinomial(1, generator=generator)[:, 0]
        for row, response in enumerate(self.responses):
            response.copy_(ids[row, first : first + len(response)])
            self.old_log_probs[row], self.rollout_log_probs[row] = (self._score(model, row) for _ in range(2))

    def model(self):
        model = super().model()
        for name, weight in model.named_parameters():
            weight.data *= 8 if name == "lm_head.weight" else 16 if "down_proj" in name else 1
        return model


class OtherRoutes(QwenScene):
    """The rollout ran on a copy with other routers. If its routes are `replayed`, the oracle takes them too."""

    def __init__(self, *, replayed):
        super().__init__()
        engine, model, self._replayed = with_other_routers(self.model().eval(), 0.05), self.model().eval(), replayed
        self.rollout_routes = [score(engine, self.ids(row)).routes for row in range(ROWS)]
        for row in range(ROWS * replayed):
            with torch.no_grad(), _taking(self.rollout_routes[row]):
                self.old_log_probs[row] = self._score(model, row)
            self.rollout_log_probs[row] = self.old_log_probs[row].clone()

    def routing(self, batch):
        return _taking(batch["routed_experts"].flatten(0, 1).long()) if self._replayed else super().routing(batch)


def _taking(routes):
    layers = iter(routes.unbind(1))
    return picking(lambda *_: next(layers))

"""Forward and backward passes on saved rows, one row at a time."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradloc._saved import Conditions, SavedRow
from gradloc._tools.replay.lean import Pass, recomputing
from gradloc._tools.replay.targets import Target, counted

_FITTED_TOKENS = 256
_BETTER = 4  # how many times nearer to the record a set-up must come to replace the expected one


@dataclass(frozen=True)
class Scorer:
    """A model, and the way in which the host turned a row into log-probs."""

    model: Any
    temperature: float
    counts_padding: bool  # whether positions are columns, as they are when a model is given no position ids

    def _forward(self, row: SavedRow, chosen: Tensor, *, to_the_end: bool = False) -> Pass:
        """For the logits that predict the chosen tokens. It stops after the last, unless later ones can matter."""
        device, attended = self.model.device, row.attention_mask.long()
        positions = row.columns.long() if self.counts_padding else (attended.cumsum(0) - 1).clamp(min=0)
        inputs = {"input_ids": row.input_ids.long(), "attention_mask": attended, "position_ids": positions}
        predicting = chosen.nonzero().flatten() - 1
        # Leading padding has nothing to attend to, so eager attention spreads it over the whole row.
        causal = len(predicting) and attended[: predicting[0] + 1].any() and not _depends_on_length(self.model)
        end = int(predicting[-1]) + 2 if causal and not to_the_end else None
        inputs = {name: each[None, :end].to(device) for name, each in inputs.items()}
        return Pass(self.model, inputs, predicting.to(device))

    @torch.no_grad()
    def log_probs(self, row: SavedRow) -> Tensor:
        """Of the tokens that count in the loss."""
        ids = row.input_ids[counted(row)]
        with recomputing(self.model):
            parts = self._forward(row, counted(row)).logits()
            return torch.cat([_score(logits, ids[part], self.temperature)[0].cpu() for part, logits in parts])

    @torch.enable_grad()
    def measure(self, target: Target, conditions: Conditions) -> tuple[float, float]:
        """The mean log-prob and the gradient's norm."""
        # Float16 overflows and underflows where training did only if the signal has the size that it had on its rank.
        scale = conditions.loss_scale * conditions.data_size if self.model.dtype == torch.float16 else 1.0
        try:
            with recomputing(self.model):
                scores = torch.cat([self._backward(row, chosen, target, scale) for row, chosen in target.parts])
            grads = [each.grad for each in self.model.parameters() if each.grad is not None]
            square = sum(float(torch.linalg.vector_norm(each, dtype=torch.float64).square()) for each in grads)
        finally:
            self.model.zero_grad(set_to_none=True)
        return float(scores.mean()), math.sqrt(square) / scale

    def _backward(self, row: SavedRow, chosen: Tensor, target: Target, scale: float) -> Tensor:
        """Add one row's gradient to the model's, and return the chosen tokens' log-probs."""
        # A mask does not stop a NaN, so a later token can be what spoilt the gradient of an earlier one.
        forward = self._forward(row, chosen, to_the_end=not math.isfinite(target.recorded_norm))
        ids, (of_log_probs, of_entropy) = row.input_ids[chosen], (x[chosen] * scale for x in _cotangents(row, target))

        def through_head(part: slice, logits: Tensor) -> Tensor:
            log_probs, all_tokens = _score(logits, ids[part], self.temperature)
            loss = (log_probs * of_log_probs[part].to(logits.device)).sum()
            if bool(of_entropy[part].any()):
                loss -= ((all_tokens.exp() * all_tokens).sum(dim=-1) * of_entropy[part].to(logits.device)).sum()
            loss.backward()
            return log_probs.detach().cpu()

        scores = [through_head(*each) for each in forward.logits()]
        forward.backward()
        return torch.cat(scores)

    @torch.no_grad()
    def calibrated(self, row: SavedRow, *, fit_temperature: bool) -> "Scorer":
        """What the record does not say, its log-probs do: how positions were counted, and perhaps the temperature."""
        chosen = counted(row) & (counted(row).cumsum(0) <= _FITTED_TOKENS)
        ids, recorded = row.input_ids[chosen], row.log_probs[chosen]
        fits = []
        for scorer in (self, replace(self, counts_padding=not self.counts_padding)):
            with recomputing(self.model):
                logits = torch.cat([each for _, each in scorer._forward(row, chosen).logits()])
            temperatures = [self.temperature, *([_temperature(logits, ids, recorded)] if fit_temperature else [])]
            fits += [(_gap(logits, ids, recorded, each), replace(scorer, temperature=each)) for each in temperatures]
        enough = _BETTER * min(gap for gap, _ in fits) + 1e-4
        return next((scorer for gap, scorer in fits if gap <= enough), self)


def _depends_on_length(model: Any) -> bool:
    """These two kinds of rotary embedding choose their frequencies by the row's last position."""
    return any(getattr(each, "rope_type", None) in ("dynamic", "longrope") for each in model.modules())


def _cotangents(row: SavedRow, target: Target) -> tuple[Tensor, Tensor]:
    """The model's own NaN turns a cotangent into NaN or 0, which would test no model. An advantage of 1 stands in."""
    if target.bad_in_loss:
        return row.cotangents, row.entropy_cotangents
    sound = row.log_probs.isfinite() & row.cotangents.isfinite()
    return row.cotangents.where(sound, -row.weights), row.entropy_cotangents.nan_to_num(0, 0, 0)


def _score(logits: Tensor, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    all_tokens = (logits / temperature).log_softmax(dim=-1)
    return all_tokens.gather(-1, ids[:, None].to(logits.device, torch.long))[:, 0], all_tokens


def _gap(logits: Tensor, ids: Tensor, recorded: Tensor, temperature: float) -> float:
    return float((_score(logits, ids, temperature)[0].cpu() - recorded).abs().mean())


def _temperature(logits: Tensor, ids: Tensor, recorded: Tensor) -> float:
    """The best of 0.1 to 2.0, in hundredths."""
    tenth = min(range(10, 201, 10), key=lambda each: _gap(logits, ids, recorded, each / 100))
    return min(range(tenth - 9, tenth + 10), key=lambda each: _gap(logits, ids, recorded, each / 100)) / 100

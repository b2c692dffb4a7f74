"""Forward and backward passes on saved rows, one row at a time."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradloc._saved import Conditions, SavedRow
from gradloc._tools.replay.targets import Target, counted

_FITTED_TOKENS = 256
_BETTER = 4  # how many times nearer to the record a set-up must come to replace the expected one


@dataclass(frozen=True)
class Scorer:
    """A model, and the way in which the host turned a row into log-probs."""

    model: Any
    temperature: float
    counts_padding: bool  # whether positions are columns, as they are when a model is given no position ids

    def logits(self, row: SavedRow, chosen: Tensor) -> Tensor:
        """Those that predict the chosen tokens, before the temperature."""
        device, attended = self.model.device, row.attention_mask.long()
        positions = row.columns.long() if self.counts_padding else (attended.cumsum(0) - 1).clamp(min=0)
        inputs = {"input_ids": row.input_ids.long(), "attention_mask": attended, "position_ids": positions}
        output = self.model(**{name: each[None].to(device) for name, each in inputs.items()}, use_cache=False)
        return output.logits[0, (chosen.nonzero().flatten() - 1).to(device)].float()

    @torch.no_grad()
    def log_probs(self, row: SavedRow) -> Tensor:
        """Of the tokens that count in the loss."""
        return _score(self.logits(row, counted(row)), row.input_ids[counted(row)], self.temperature)[0].cpu()

    @torch.enable_grad()
    def measure(self, target: Target, conditions: Conditions) -> tuple[float, float]:
        """The mean log-prob and the gradient's norm."""
        # Float16 overflows and underflows where training did only if the signal has the size that it had on its rank.
        scale = conditions.loss_scale * conditions.data_size if self.model.dtype == torch.float16 else 1.0
        scores = []
        for row, chosen in target.parts:
            log_probs, all_tokens = _score(self.logits(row, chosen), row.input_ids[chosen], self.temperature)
            of_log_probs, of_entropy = (each[chosen].to(log_probs.device) * scale for each in _cotangents(row, target))
            loss = (log_probs * of_log_probs).sum()
            if bool(of_entropy.any()):
                loss -= ((all_tokens.exp() * all_tokens).sum(dim=-1) * of_entropy).sum()
            loss.backward()
            scores.append(log_probs.detach().cpu())
        grads = [each.grad for each in self.model.parameters() if each.grad is not None]
        square = sum(float(torch.linalg.vector_norm(each, dtype=torch.float64).square()) for each in grads)
        self.model.zero_grad(set_to_none=True)
        return float(torch.cat(scores).mean()), math.sqrt(square) / scale

    @torch.no_grad()
    def calibrated(self, row: SavedRow, *, fit_temperature: bool) -> "Scorer":
        """What the record does not say, its log-probs do: how positions were counted, and perhaps the temperature."""
        chosen = counted(row) & (counted(row).cumsum(0) <= _FITTED_TOKENS)
        ids, recorded = row.input_ids[chosen], row.log_probs[chosen]
        fits = []
        for scorer in (self, replace(self, counts_padding=not self.counts_padding)):
            logits = scorer.logits(row, chosen)
            temperatures = [self.temperature, *([_temperature(logits, ids, recorded)] if fit_temperature else [])]
            fits += [(_gap(logits, ids, recorded, each), replace(scorer, temperature=each)) for each in temperatures]
        enough = _BETTER * min(gap for gap, _ in fits) + 1e-4
        return next((scorer for gap, scorer in fits if gap <= enough), self)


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

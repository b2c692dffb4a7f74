"""Gather one global step's sums, and turn them into metrics and warnings."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradloc._batch import MicroBatch
from gradloc._detect import group_sums as groups
from gradloc._detect import rules
from gradloc._detect import token_sums as tokens


class Health:
    """Early warnings, with no collective and no host sync of their own.

    The caller adds `sums` over the data-parallel ranks and hands the result to `update`. Every rank then holds the
    same numbers, so all log the same metrics and raise the same warnings.
    """

    SIZE: ClassVar[int] = len(tokens.FIELDS) + groups.SIZE
    IN_SAMPLE_SIZE: ClassVar[int] = groups.SIZE

    def __init__(self) -> None:
        self._history = rules.History()
        self._warned: list[str] = []
        self._begin_global_step()

    def sums(self, seen: Sequence[tuple[MicroBatch, Tensor]], *, held_out: bool) -> Tensor:
        """This rank's float64 (SIZE,) for one optimizer step.

        Args:
            seen: each micro-batch, with the log-probs of its normal pass.
            held_out: the weights have changed since `old_log_probs` were taken, and not by training on these rows.
        """
        if not seen:
            return torch.zeros(self.SIZE, dtype=torch.float64)
        changes = [(batch, batch.old_log_probs if held_out else None, now) for batch, now in seen]
        return torch.cat([tokens.token_sums(seen), groups.group_sums(changes)])

    def update(
        self, sums: Sequence[float], *, grad_norm: float, grad_clip: float | None, spike: bool, action: str
    ) -> None:
        """Take in one optimizer step."""
        self._sums += _on_host(sums)
        self._counts["steps"] += 1
        self._counts["spikes"] += bool(spike)
        self._counts["discards"] += action in ("dropped", "skipped")
        if math.isfinite(grad_norm) and action == "none":  # otherwise this norm never met the clip or the weights
            self._norms.append(grad_norm)
            if grad_clip is not None:
                self._clipped.append(grad_norm > grad_clip)

    def in_sample_sums(self, seen: Sequence[tuple[MicroBatch, Tensor, Tensor]]) -> Tensor:
        """This rank's float64 (IN_SAMPLE_SIZE,), from log-probs before and after the update that trained on them."""
        return groups.group_sums(seen) if seen else torch.zeros(self.IN_SAMPLE_SIZE, dtype=torch.float64)

    def update_in_sample(self, sums: Sequence[float]) -> None:
        self._in_sample += _on_host(sums)

    def finish(self, host_metrics: Mapping[str, float]) -> tuple[dict[str, float | None], list[dict[str, str]]]:
        """End a global step. Return its metrics (None where undefined), and the warnings not given before."""
        metrics = {name: _finite(value) for name, value in self._metrics(host_metrics).items()}
        grad_norm = median(self._norms) if self._norms else None
        for name, value in {**metrics, **self._counts, "grad_norm": grad_norm}.items():
            self._history.add(name, value)
        measured = metrics["discrepancy/std"] is not None
        metrics["discrepancy/growth"] = _finite(rules.discrepancy_growth(self._history)) if measured else None

        warnings = []
        for name, rule in rules.RULES.items():
            if name not in self._warned and (message := rule(self._history)):
                self._warned.append(name)
                warnings.append({"rule": name, "message": message})
        self._begin_global_step()
        return {f"gradloc/{name}": value for name, value in metrics.items()}, warnings

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history.state_dict(), "warned": list(self._warned)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._history, self._warned = rules.History(state["history"]), list(state["warned"])

    def _begin_global_step(self) -> None:
        self._sums = torch.zeros(self.SIZE, dtype=torch.float64, device="cpu")
        self._in_sample = torch.zeros(self.IN_SAMPLE_SIZE, dtype=torch.float64, device="cpu")
        self._counts = {"steps": 0, "spikes": 0, "discards": 0}
        self._norms: list[float] = []
        self._clipped: list[bool] = []

    def _metrics(self, host_metrics: Mapping[str, float]) -> dict[str, float | None]:
        token_sums, table = self._sums.split([len(tokens.FIELDS), groups.SIZE])
        metrics = tokens.token_metrics(dict(zip(tokens.FIELDS, token_sums.tolist(), strict=True)))
        for name in ("entropy", "truncated_share"):
            if host_metrics.get(name) is not None:
                metrics[f"health/{name}"] = host_metrics[name]
        metrics["health/clipped_share"] = fmean(self._clipped) if self._clipped else None

        prompts = groups.lone_prompts(table)
        flat = groups.zero_variance_share(prompts)
        # With one response to a prompt and several epochs, a group is one row seen again, and learning goes on.
        has_signal = (metrics["health/advantage_size"] or 0) > 0.1
        metrics["health/zero_variance_share"] = None if flat == 1 and has_signal else flat
        for source, lines in (("held_out", prompts), ("in_sample", groups.lone_prompts(self._in_sample))):
            metrics |= {f"{source}/{name}": value for name, value in groups.step_size_metrics(lines).items()}
        return metrics


def _on_host(sums: Sequence[float]) -> Tensor:
    return torch.as_tensor(sums, dtype=torch.float64, device="cpu")


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None

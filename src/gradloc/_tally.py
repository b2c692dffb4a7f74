"""The metrics of one global step, which holds several optimizer steps."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

from gradloc._trigger import Limits

_COUNTS = ("spikes", "backed_off", "probes", "culprits", "dropped", "skipped", "stopped", "clipped_layers")


class Tally:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.counts: Counter[str] = Counter()
        self.search_seconds = 0.0
        self._tau = math.inf

    @property
    def applied(self) -> int:
        return sum(step["action"] in ("none", "dropped") for step in self.steps)

    def add(self, *, epoch: int, mini_batch: int, norm: float, limits: Limits, spike: bool, action: str) -> None:
        limit = limits.norm if math.isfinite(limits.norm) else None
        step = {"grad_norm": norm, "norm_threshold": limit, "spike": spike, "action": action}
        self.steps.append({"epoch": epoch, "mini_batch": mini_batch, **step})
        self.counts.update({"spikes": int(spike), action: 1})
        self._tau = limits.tau

    def metrics(self) -> dict[str, float | None]:
        limits = [step["norm_threshold"] for step in self.steps if step["norm_threshold"] is not None]
        values = {
            **{name: float(self.counts[name]) for name in _COUNTS},
            "search_seconds": self.search_seconds,
            "grad_norm": fmean(step["grad_norm"] for step in self.steps),
            "norm_threshold": fmean(limits) if limits else None,
            "threshold": self._tau if math.isfinite(self._tau) else None,
        }
        return {f"gradloc/{name}": value for name, value in values.items()}

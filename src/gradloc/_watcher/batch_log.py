"""The counts and metrics of one global step, which holds several optimizer steps."""

import math
from collections import Counter
from statistics import fmean

from gradloc._measure.health import Health
from gradloc._record import COUNTS, Alert, OptimizerStep, Profile
from gradloc._text import printable

_METRIC_FACETS = ("term", "advantage_sign", "data_source")


def _in_a_name(label: str) -> str:
    """Hosts print metric names as they are, so control characters are spelled out. MLflow refuses a backslash."""
    return printable(label).replace("\\", "_")


class BatchLog:
    """It is filled during a global step, and read once at its end."""

    def __init__(self, health: Health) -> None:
        self.health = health
        self.alerts: list[Alert] = []
        self.said: list[str] = []
        self.extra: dict[str, float | None] = {}
        """Further metrics."""
        self.measured: dict[str, float | None] = {}
        """What `health` gives once the global step is over."""
        self.steps: list[OptimizerStep] = []
        self.unmeasured = 0
        """The optimizer steps that are not among `steps`. All of them were applied."""
        self.counts: Counter[str] = Counter()
        self.search_seconds = 0.0
        self.profile: Profile | None = None
        self.blamed = False
        self._tau = math.inf

    @property
    def applied(self) -> int:
        return sum(step.action in ("none", "dropped") for step in self.steps) + self.unmeasured

    def add(self, step: OptimizerStep, tau: float) -> None:
        self.steps.append(step)
        self.counts.update({"spikes": int(step.spike), "ordinary": int(step.cause == "ordinary"), step.action: 1})
        self.counts["nonfinite"] += not math.isfinite(step.grad_norm or 0)
        self._tau = tau

    def metrics(self) -> dict[str, float | None]:
        limits = [step.norm_threshold for step in self.steps if step.norm_threshold is not None]
        values = {
            **{name: float(self.counts[name]) for name in COUNTS},
            **self.extra,
            "search_seconds": self.search_seconds,
            "grad_norm": fmean(step.grad_norm or 0 for step in self.steps),
            "norm_threshold": fmean(limits) if limits else None,
            "threshold": self._tau if math.isfinite(self._tau) else None,
        }
        if self.profile is not None:
            shares = [each.share for each in self.profile.tokens]
            main = {
                "total": self.profile.total,
                "error": self.profile.error,
                "largest_token": sum(shares[:1]),
                "largest_16_tokens": sum(shares[:16]),
            }
            for facet in _METRIC_FACETS:
                main |= {f"{facet}/{_in_a_name(each.label)}": each.share for each in self.profile.facets.get(facet, [])}
            values |= {f"profile/{name}": share for name, share in main.items()}
        return {f"gradloc/{name}": value for name, value in values.items()} | self.measured

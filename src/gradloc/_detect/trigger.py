"""When a gradient norm is a spike."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Any

_WINDOW = 64
# The learnt threshold is this many robust deviations above the median, on a log scale, but within these multiples
# of it. The upper one leaves room under a tenfold spike.
_DEVIATIONS = 5.0
_LEAST_MARGIN, _MOST_MARGIN = 3.0, 5.0
# A step with few active tokens is judged as if this fraction were active: its gradient is small, and noisy.
_LEAST_ACTIVE = 1 / 16


@dataclass(frozen=True)
class Mass:
    """Sums over all ranks' unmasked tokens, with w a token's aggregation weight.

    A token's activity a is 1 if it has an advantage, and else the little that other terms give it. Counting by
    activity makes steps comparable whatever the share of groups with nothing to learn from.
    """

    tokens: float
    weight: float  # w
    weight_sq: float  # w^2
    active_tokens: float  # a^2
    active_weight_sq: float  # (a w)^2
    advantage_2: float = 0.0  # A^2
    advantage_4: float = 0.0  # A^4

    def scales(self, least_active: float = 0.0) -> tuple[float, float]:
        """What the norm is proportional to: with the actual weights, and as if they were all equal."""
        actual = math.sqrt(max(self.active_weight_sq, least_active * self.weight_sq))
        equal = self.weight / self.tokens * math.sqrt(max(self.active_tokens, least_active * self.tokens))
        return actual, equal


@dataclass(frozen=True)
class Limits:
    """Infinite while there is nothing to judge by."""

    tau: float = math.inf
    norm: float = math.inf

    def passed_by(self, norm: float) -> bool:
        return not math.isfinite(norm) or norm > self.norm


class Trigger:
    """A fixed tau, or one learnt from the recent quiet steps. Spikes never enter the history.

    A spike that the aggregation weights cause raises its own limit, so `auto` keeps a second history that ignores
    how the weights are spread, and the lower of the two limits counts.
    """

    def __init__(self, threshold: float | str | None, warmup_steps: int) -> None:
        self._fixed = None if threshold is None or isinstance(threshold, str) else float(threshold)
        self._warmup_steps = warmup_steps
        self._history: deque[list[float]] = deque(maxlen=max(_WINDOW, warmup_steps))
        self._advantages: deque[float] = deque(maxlen=_WINDOW)

    @property
    def advantage_level(self) -> float:
        """The size of the larger advantages in recent steps that had any, but at most 1."""
        return min(sorted(self._advantages)[len(self._advantages) * 9 // 10], 1.0) if self._advantages else 1.0

    def limits(self, mass: Mass) -> Limits:
        if self._fixed is not None:
            return Limits(self._fixed, self._fixed * math.sqrt(mass.weight_sq) if mass.tokens else math.inf)
        if len(self._history) < self._warmup_steps:
            return Limits()
        tau, equal_tau = (_upper_bound(logs) for logs in zip(*self._history, strict=True))
        if not mass.tokens:
            return Limits(tau)
        actual, equal = mass.scales(_LEAST_ACTIVE)
        return Limits(tau, min(tau * actual, equal_tau * equal))

    def learn(self, norm: float, mass: Mass) -> None:
        """Take in a quiet step. One with next to nothing to learn from says nothing about the others."""
        if 0 < mass.advantage_2 < math.inf:
            self._advantages.append(math.sqrt(mass.advantage_4 / mass.advantage_2))
        if norm > 0 and mass.active_tokens >= 1:
            self._history.append([math.log(norm / scale) for scale in mass.scales()])

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self._history), "advantages": list(self._advantages)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history = [[float(actual), float(equal)] for actual, equal in state["history"]]
        self._history = deque(history, maxlen=self._history.maxlen)
        self._advantages = deque(map(float, state["advantages"]), maxlen=_WINDOW)


def _upper_bound(logs: tuple[float, ...]) -> float:
    centre = median(logs)
    deviation = 1.4826 * median(abs(value - centre) for value in logs)  # that of a normal distribution
    return math.exp(centre + min(max(_DEVIATIONS * deviation, math.log(_LEAST_MARGIN)), math.log(_MOST_MARGIN)))

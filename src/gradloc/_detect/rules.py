"""The rules that turn a run's metrics into warnings. docs/warnings.md lists them."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from statistics import fmean, median, stdev
from typing import Any

from gradloc._detect.token_sums import EXTREME_ADVANTAGE, EXTREME_RATIO

_KEPT = 50
_BASELINE_STEPS = 10


class History:
    """For each series, its latest values and its first positive ones. Undefined values are left out."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._latest: dict[str, list[float]] = _copy(state["latest"]) if state else {}
        self._first: dict[str, list[float]] = _copy(state["first"]) if state else {}

    def add(self, name: str, value: float | None) -> None:
        if value is None:
            return
        self._latest[name] = [*self._latest.get(name, [])[1 - _KEPT :], value]
        first = self._first.setdefault(name, [])
        if value > 0 and len(first) < _BASELINE_STEPS:
            first.append(value)

    def last(self, name: str, steps: int) -> list[float]:
        """The last `steps` values, or none until there are that many."""
        values = self._latest.get(name, [])
        return values[-steps:] if len(values) >= steps else []

    def total(self, name: str, steps: int) -> float:
        return sum(self._latest.get(name, [])[-steps:])

    def level(self, name: str, steps: int) -> float:
        """The median of the last `steps` values. Until there are that many it is NaN, which passes no comparison."""
        values = self.last(name, steps)
        return median(values) if values else math.nan

    def growth(self, name: str, steps: int) -> float:
        """The level over the median of the first values; NaN until both are known."""
        first = self._first.get(name, [])
        return self.level(name, steps) / median(first) if len(first) == _BASELINE_STEPS else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"latest": _copy(self._latest), "first": _copy(self._first)}


def _copy(series: Mapping[str, list[float]]) -> dict[str, list[float]]:
    return {name: list(values) for name, values in series.items()}


def discrepancy_growth(history: History) -> float:
    return history.growth("discrepancy/std", 5)


def _discrepancy_growth(history: History) -> str | None:
    growth, level = discrepancy_growth(history), history.level("discrepancy/std", 5)
    if not (growth > 2 and level > 0.01):
        return None
    return (
        f"Trainer and rollout engine are drifting apart: the standard deviation of their probability ratio is "
        f"{level:.3g}, {growth:.1f} times what it was at the start. Turn on truncated importance sampling, or sample "
        "in the trainer's precision."
    )


def _rare_token_bias(history: History) -> str | None:
    level = history.level("discrepancy/rare_mean", 10)
    if not (level < 0.8 or level > 1.25):
        return None
    return (
        f"On tokens of probability under 0.1, the trainer's probability is on average {level:.2f} times the rollout "
        "engine's, so these tokens get the wrong weight. Check that both use the same temperature, top-p and top-k, "
        "and turn on truncated importance sampling."
    )


def _spurious_objective(history: History) -> str | None:
    values = history.last("discrepancy/covariance", 10)
    if not (values and abs(median(values)) > 0.01 * history.level("health/advantage_size", 10) and _is_clear(values)):
        return None
    return (
        f"Advantages move together with the rollout engine's error (covariance {median(values):.3g}), so part of what "
        "the run optimizes is that error. Turn on truncated importance sampling."
    )


def _overshoot(history: History) -> str | None:
    # The sign of a noisy gain repeats 5 times by chance, so a small loss has to last longer than a large one.
    for source, (steps, loss) in product(("in_sample", "held_out"), ((5, 1.0), (10, 0.05))):
        gains = history.last(f"{source}/gain", steps)
        second = history.level(f"{source}/second_order", steps)
        if gains and max(gains) < 0 and median(gains) < -loss and second < median(gains) / 2:
            return (
                f"Updates overshoot: for {steps} steps in a row they lowered the estimated log-odds of success, by "
                f"{-median(gains):.3g} a step ({source.replace('_', '-')} rows), and the second-order term is the "
                "reason. Halve the learning rate."
            )
    return None


def _stagnation(history: History) -> str | None:
    # Held-out rows show no gain whenever prompts have little in common, so they cannot prove stagnation.
    gains = history.last("in_sample/gain", 20)
    if not (gains and median(map(abs, gains)) < 1e-3 and abs(history.level("in_sample/first_order", 20)) < 1e-3):
        return None
    return (
        f"Updates barely help even the responses that they trained on: the estimated log-odds of success change by "
        f"{median(gains):.2g} a step. Raise the learning rate, and check that updates are not lost to rounding in "
        "16-bit weights."
    )


def _zero_variance(history: History) -> str | None:
    level = history.level("health/zero_variance_share", 10)
    if not level > 0.9:
        return None
    return (
        f"For {level:.0%} of the prompts all responses get the same reward, so they teach nothing. Check the reward "
        "function, then use prompts that the model solves only sometimes, or sample more responses to each."
    )


def _vanishing_gradient(history: History) -> str | None:
    level = history.level("grad_norm", 10)
    if not (level == 0 or history.growth("grad_norm", 10) < 0.01):
        return None
    return (
        f"The gradient has vanished: its norm is {level:.2g}. Check that rewards differ between the responses to a "
        "prompt, and that masking or rejection leaves tokens to train on."
    )


def _always_clipped(history: History) -> str | None:
    shares = history.last("health/clipped_share", 20)
    if not (shares and fmean(shares) > 0.9):
        return None
    return (
        f"{fmean(shares):.0%} of recent updates were at the gradient clip limit, so the limit no longer tells a spike "
        f"from an ordinary step. If the norm has been this high from the start, raise the limit above "
        f"{history.level('grad_norm', 10):.3g}; if it has grown, lower the learning rate."
    )


def _extreme_ratios(history: History) -> str | None:
    level = history.level("health/extreme_ratio_share", 3)
    if not level > 0.01:
        return None
    return (
        f"For {level:.1%} of the tokens the probability changes more than {EXTREME_RATIO:g}-fold between sampling and "
        "training. Lower the learning rate, or take fewer optimizer steps on each batch."
    )


def _extreme_advantages(history: History) -> str | None:
    share = history.level("health/extreme_advantage_share", 1)
    if not share > 0:
        return None
    return (
        f"{100 * share:.3g}% of the tokens have an advantage beyond {EXTREME_ADVANTAGE:g} in size, or not finite. "
        "Bound the reward, or normalize advantages within each group."
    )


def _truncation(history: History) -> str | None:
    level = history.level("health/truncated_share", 10)
    if not level > 0.5:
        return None
    return (
        f"{level:.0%} of the responses reach the length limit, so their reward judges an unfinished answer. Raise the "
        "limit, or read some responses and look for repetition."
    )


def _entropy_collapse(history: History) -> str | None:
    growth = history.growth("health/entropy", 5)
    if not growth < 0.1:
        return None
    return (
        f"Entropy has collapsed to {history.level('health/entropy', 5):.2g}, {growth:.0%} of what it was at the start, "
        "so the model has stopped exploring. Unless the task is solved, raise the upper clip ratio to 0.28, add an "
        "entropy bonus, or lower the learning rate."
    )


def _nonfinite_old_log_probs(history: History) -> str | None:
    count = history.level("health/nonfinite_old_log_probs", 1)
    if not count > 0:
        return None
    return (
        f"Old log-probs are NaN or infinite at {count:.0f} live token(s). The loss can give such a token a zero "
        "gradient, so no spike need show it. Look for an overflow in the pass that computes them, and try bf16 or fp32."
    )


def _frequent_discards(history: History) -> str | None:
    count, steps = history.total("discards", 50), history.total("steps", 50)
    if not (count >= 5 and count > 0.1 * steps):
        return None
    return (
        f"{count:.0f} of the last {steps:.0f} optimizer steps were skipped or had tokens dropped. Discarding data this "
        "often biases training. Remove the cause that the spike records name, or raise grad_norm_threshold."
    )


def _mostly_spikes(history: History) -> str | None:
    count, steps = history.total("spikes", 20), history.total("steps", 20)
    if not (count >= 10 and count > 0.5 * steps):
        return None
    return (
        f"{count:.0f} of the last {steps:.0f} optimizer steps were spikes. Either the run is collapsing or the "
        "threshold is too low; auto never learns from spikes, so it does not follow a lasting jump. If the reward is "
        "sound, set grad_norm_threshold to a higher number; if not, resume from an earlier checkpoint."
    )


def _is_clear(values: list[float]) -> bool:
    """Whether the mean is more than four standard errors from zero."""
    return abs(fmean(values)) > 4 * stdev(values) / math.sqrt(len(values))


RULES: dict[str, Callable[[History], str | None]] = {
    "discrepancy_growth": _discrepancy_growth,
    "rare_token_bias": _rare_token_bias,
    "spurious_objective": _spurious_objective,
    "overshoot": _overshoot,
    "stagnation": _stagnation,
    "zero_variance": _zero_variance,
    "vanishing_gradient": _vanishing_gradient,
    "always_clipped": _always_clipped,
    "extreme_ratios": _extreme_ratios,
    "extreme_advantages": _extreme_advantages,
    "truncation": _truncation,
    "entropy_collapse": _entropy_collapse,
    "nonfinite_old_log_probs": _nonfinite_old_log_probs,
    "frequent_discards": _frequent_discards,
    "mostly_spikes": _mostly_spikes,
}

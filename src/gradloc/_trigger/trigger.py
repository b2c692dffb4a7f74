"""When a gradient norm is a spike. docs/threshold.md gives the rules, and what each is worth."""

import math
from collections import deque
from dataclasses import asdict, replace
from statistics import median
from typing import Any

from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._measure.step_sums import StepSums
from gradloc._trigger.estimator import Estimator
from gradloc._trigger.judgement import DOUBLED, MARGIN, WIDE_MARGIN, Judgement, Limits, Verdict
from gradloc._trigger.outlier import (
    COMPARED_STEPS,
    Baseline,
    Comparison,
    baseline_for,
    compare,
    known_median,
    steepest_rise,
)
from gradloc._trigger.rise import Rise
from gradloc._trigger.sources import Sources, has_real_advantages
from gradloc._trigger.step import Step, describe, effective_tokens, large_value, tau_unit

# A full baseline for each of four epochs.
_KEPT_STEPS = 4 * COMPARED_STEPS
# Twice the tokens that a profile lists.
_MANY_TOKENS = 32
# A norm of 0 or NaN has no level, but its step still has a limit. Any norm far above that limit yields it.
_STAND_IN_NORM = 1e30


class Trigger:
    """A pinned tau, or a limit learnt from the recent steps."""

    def __init__(self, threshold: float | str | None, warmup_steps: int) -> None:
        self._pinned = None if threshold is None or isinstance(threshold, str) else float(threshold)
        self._warmup_steps = warmup_steps
        self._history: deque[Step] = deque(maxlen=max(_KEPT_STEPS, warmup_steps))
        self._advantages: deque[float] = deque(maxlen=COMPARED_STEPS)
        self._audited = False
        self._sources, self._rise = Sources(), Rise()
        self.estimator = Estimator()

    @property
    def learns(self) -> bool:
        return self._pinned is None

    @property
    def usual_advantage(self) -> float:
        """The size of the larger advantages in recent steps. It is 1 until there were real ones, and never more."""
        return min(median(self._advantages), 1.0) if self._advantages else 1.0

    @property
    def _warm(self) -> bool:
        return len(self._history) >= self._warmup_steps

    def rise(self) -> float | None:
        return self._rise.of(self._history)

    def judge(self, norm: float, sums: StepSums, epoch: int, clip: float | None, group_size: int) -> Judgement:
        if self._pinned is not None:
            limit = self._pinned * math.sqrt(sums.weight_sq) if sums.tokens else math.inf
            quiet = math.isfinite(norm) and norm <= limit
            return Judgement(Verdict.QUIET if quiet else Verdict.SPIKE, Limits(self._pinned, limit))
        has_size = 0 < norm < math.inf
        step = describe(norm if has_size else _STAND_IN_NORM, sums, epoch)
        baseline = baseline_for(step, self._history, self._warmup_steps)
        excess, outlier = self._judge_advantages(step, sums, group_size)
        found = None
        if self._has_signal(sums):
            found = compare(step, baseline, effective_tokens(sums), advantage_outlier=outlier)
        found = found or _compare_per_token(step, baseline, sums)
        if not has_size:
            found = Comparison(Verdict.SPIKE if norm else Verdict.QUIET, found.limit)
        elif excess > DOUBLED and sums.estimate_2 > DOUBLED**2 * sums.usual_weighted_sq:
            # Advantages that the estimator cannot give prove a fault, however small the step that they have doubled.
            found = Comparison(Verdict.SPIKE, min(found.limit, norm / DOUBLED))
        elif found.verdict is Verdict.QUIET and self._needs_audit(norm, (clip or math.inf) * max(sums.weight, 1)):
            self._audited = True
            return _audit(step, sums)
        # Unusually uneven weights must not lower tau, or ordinary tokens would be above it.
        unit = tau_unit(sums) / max(baseline.ratio(step, "unevenness"), 1)
        limits = Limits(found.limit / unit if 0 < unit < math.inf else math.inf, found.limit, self._warm)
        return Judgement(
            found.verdict,
            limits,
            usual_norm=found.usual_norm,
            limit_without_largest=found.limit_without_largest,
            has_fault_sign=found.has_fault_sign,
            advantage_excess=excess,
        )

    def learn(self, norm: float, sums: StepSums, epoch: int) -> None:
        """Take in a step that was no spike."""
        if self._add(describe(norm, sums, epoch), sums):
            self._sources.learn(sums)
            if any(map(has_real_advantages, sums.sources.values())):
                self._advantages.append(_large_advantage(sums))

    def learn_remainder(self, norm: float, sums: StepSums, epoch: int) -> None:
        """Take in what a spike's culprits left of it. The sums still hold the culprits, so only capped ones serve."""
        step = describe(norm, replace(sums, expected_weighted_sq=sums.usual_weighted_sq), epoch)
        if not self._sources.has_outlier(sums):
            step = replace(step, level=describe(norm, sums, epoch).level)
        self._add(replace(step, last_layers=0, multiplier=0, advantage_length=0), sums)

    def note_spike(self, sums: StepSums, global_step: int, *, has_culprit: bool) -> None:
        self._sources.learn_from_spike(sums, global_step, has_culprit=has_culprit)

    def adopt(self, norm: float, sums: StepSums, epoch: int, *, is_remainder: bool = False) -> float:
        """Take this norm as the run's level, and begin the warm-up again. Returns how many times the last it is."""
        step = describe(norm, sums, epoch)
        jump = baseline_for(step, self._history, self._warmup_steps).ratio(step, "plain_level")
        self._history.clear()
        self._audited = True
        if is_remainder:
            self.learn_remainder(norm, sums, epoch)
        else:
            self._sources.learn(sums, afresh=True)
            self._add(step, sums)
        return jump

    def _add(self, step: Step, sums: StepSums) -> bool:
        if teaches := bool(step.level) and self._has_signal(sums):
            self._history.append(step)
            if self._warm:
                self._rise.note(self._history)
        return teaches

    def _has_signal(self, sums: StepSums) -> bool:
        """False where the advantages are 0, or rounding noise beside the run's earlier ones."""
        return _large_advantage(sums) > (NEGLIGIBLE_ADVANTAGE * self.usual_advantage if self._advantages else 0)

    def _judge_advantages(self, step: Step, sums: StepSums, group_size: int) -> tuple[float, bool]:
        """How many times the estimator's bound they are, or 0 without one; and whether they hold an outlier."""
        accepted = max((each.advantage_length for each in self._history), default=0)
        excess = self.estimator.excess(step, sums, group_size, accepted)
        if excess is None:
            return 0.0, self._sources.has_outlier(sums)
        if excess > 1 and self._sources.has_larger_rewards(sums):  # so the advantages only looked normalized
            return 0.0, False
        return excess, excess > 1

    def _needs_audit(self, norm: float, clip: float) -> bool:
        """A fault that is there from the start is no outlier. The clip limit is the one hint of what was expected."""
        if self._audited or not norm > WIDE_MARGIN * clip:
            return False
        settled = 2 * len(self._history) >= self._warmup_steps
        lasting = settled and known_median(each.norm for each in self._history) > WIDE_MARGIN * clip
        return lasting or (not self._warm and norm > WIDE_MARGIN**2 * clip)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": [asdict(each) for each in self._history],
            "advantages": list(self._advantages),
            "audited": self._audited,
            "sources": self._sources.state_dict(),
            "rise": self._rise.state_dict(),
            "advantage_bounds": self.estimator.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history.extend(Step(**each) for each in state["steps"])
        self._advantages.extend(map(float, state["advantages"]))
        self._audited = bool(state["audited"])
        self._sources.load_state_dict(state["sources"])
        self._rise.load_state_dict(state["rise"])
        self.estimator.load_state_dict(state["advantage_bounds"])


def _large_advantage(sums: StepSums) -> float:
    return large_value(sums.advantage_2, sums.advantage_4)


def _compare_per_token(step: Step, baseline: Baseline, sums: StepSums) -> Comparison:
    """Without a level, the published rule: a step may be as large as if all its tokens had usual gradients."""
    usual = known_median(each.token_norm for each in baseline.steps) * math.sqrt(sums.weight_sq)
    limit = baseline.margin * (usual or known_median(each.norm for each in baseline.steps)) or math.inf
    return Comparison(Verdict.SPIKE if step.norm > limit else Verdict.QUIET, limit)


def _audit(step: Step, sums: StepSums) -> Judgement:
    """With no earlier step to go by, the limit is what a step would have to shrink to without its culprits."""
    tokens, has_sign = effective_tokens(sums), step.multiplier > MARGIN
    rise = steepest_rise(tokens)
    if has_sign:  # the rise that the multipliers predict, less the margin
        rise = max(step.level * math.sqrt(sums.estimate_2) / step.norm / WIDE_MARGIN, WIDE_MARGIN)
    limit = step.norm / rise
    limits = Limits(limit / (tau_unit(sums) or 1), limit, learnt=False)
    return Judgement(
        Verdict.AUDIT, limits, has_fault_sign=has_sign, has_many_tokens=tokens > _MANY_TOKENS, audited=True
    )

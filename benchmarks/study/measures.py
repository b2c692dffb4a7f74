"""What the study measures on finished runs."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import Any

Run = dict[str, Any]
Results = dict[str, list[Run]]  # each arm's runs, by seed
FALL = 0.15
_T_95 = 2.776  # Student's t for five seeds


def final_reward(run: Run) -> float:
    return fmean(run["rewards"][-10:])


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean over five seeds, and half the width of its 95% confidence interval."""
    return fmean(values), _T_95 * stdev(values) / math.sqrt(len(values))


def fall_step(run: Run) -> int | None:
    """The first step whose reward, and its mean with the next four, are FALL under the best five-step mean so far."""
    rewards, best = run["rewards"], 0.0
    for index in range(1, len(rewards) - 4):
        best = max(best, fmean(rewards[max(index - 5, 0) : index]))
        if max(rewards[index], fmean(rewards[index : index + 5])) < best - FALL:
            return index + 1
    return None


def warning_steps(run: Run) -> dict[str, int]:
    return {warning["rule"]: line["global_step"] for line in run["health"] for warning in line["warnings"]}


def series(run: Run, metric: str) -> list[float]:
    """A metric at each global step, NaN where undefined."""
    values = [line["metrics"].get(f"gradloc/{metric}") for line in run["health"]]
    return [math.nan if value is None else float(value) for value in values]


def level(runs: Sequence[Run], metric: str, steps: slice) -> float:
    values = [value for run in runs for value in series(run, metric)[steps] if math.isfinite(value)]
    return median(values) if values else math.nan


def pooled_root(runs: Sequence[Run]) -> float:
    """The held-out root from both terms' means over the first five steps of all seeds; NaN if there is none."""
    first, second = (
        fmean([value for run in runs for value in series(run, f"held_out/{term}")[:5] if math.isfinite(value)] or [0])
        for term in ("first_order", "second_order")
    )
    return -first / second if first > 0 > second else math.nan


def optimizer_steps(run: Run) -> list[dict[str, Any]]:
    return [step for line in run["health"] for step in line["steps"]]


def auto_check(run: Run) -> dict[str, Any]:
    """How `auto` did on a run without faults, over the optimizer steps that had a gradient."""
    steps = [step for step in optimizer_steps(run) if step["grad_norm"] > 0]
    room = [step["norm_threshold"] / step["grad_norm"] for step in steps if step["norm_threshold"] is not None]
    return {
        "steps": len(steps),
        "after_warm_up": len(room),
        "false_alarms": sum(step["spike"] for step in steps),
        "tenfold_missed": sum(factor >= 10 for factor in room),
        "least_room": min(room),
        "most_room": max(room),
    }

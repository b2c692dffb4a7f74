"""The results as Markdown tables."""

import math
from collections import Counter
from statistics import fmean, stdev

from benchmarks.markdown import table
from benchmarks.study.tables import fall_step, final_reward

_LATE = 50


def render(results, arms):
    by_arm = {arm: runs for arm in arms if (runs := [run for run in results if run["arm"] == arm])}
    outcomes = ["Arm", "Runs", "Final reward", "Falls", "Routes that differ", "Gap, first 10 steps", f"Last {_LATE}"]
    verdicts = ["Arm", "Seed", "Fall at step", "First warned", "First `routing_mismatch`", "Steps by cause", "Ends"]
    return "\n\n".join(
        [
            f"{len(results)} runs, {sum(run['cpu_seconds'] for run in results) / 60:.0f} CPU-minutes.",
            table([*outcomes, "Final entropy"], [_outcome(arm, runs) for arm, runs in by_arm.items()]),
            table(verdicts, [_verdict(run) for runs in by_arm.values() for run in runs]),
        ]
    )


def _outcome(arm, runs):
    def gap(steps):
        return _over_seeds([math.sqrt(fmean(each**2 for each in run["gap"][steps])) for run in runs])

    return [
        *(arm, len(runs), _over_seeds([*map(final_reward, runs)]), sum(fall_step(run) is not None for run in runs)),
        f"{fmean(fmean(run['routes']) for run in runs):.0%}",
        *(gap(slice(10)), gap(slice(-_LATE, None)), _over_seeds([fmean(run["entropy"][-10:]) for run in runs])),
    ]


def _verdict(run):
    causes, last = [each.cause for each in run["conclusions"]], run["conclusions"][-1]

    def first(test):
        return next((step for step, cause in enumerate(causes, start=1) if test(cause)), "-")

    return [
        *(run["arm"], run["seed"], fall_step(run) or "-", first(bool), first(lambda c: c == "routing_mismatch")),
        ", ".join(f"{cause} {count}" for cause, count in Counter(filter(None, causes)).most_common()) or "-",
        f"{last.state} {last.cause or ''}".strip(),
    ]


def _over_seeds(values):
    """The mean, and the standard deviation."""
    return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")

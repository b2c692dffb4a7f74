"""What the reward says of a run: how large a change counts, whether it has risen, and whether the task is solved."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.trend import SHORTEST

COLD_START = 30
"""The steps that a run is given to show progress, or to find its first differing rewards."""
DATA_SINCE, EARLIER_START, EARLIER_END = "data_since", "earlier_start", "earlier_end"
"""Totals: the step at which the data last got harder, and the reward's rise before that, if it had risen."""
_LEAST_FALL = 0.4  # of the deviation of single rewards: an accuracy going from 60% to 40%, 95% to 82%, or 8% to 0
_LEAST_LOSS = 0.1  # of a validation score. Those of healthy real runs wander by up to half of this
_UNDONE = 1 / 3  # of what a run had gained. After a large gain, a small loss is no failure
_LEAST_GAIN = 0.1  # of that deviation. A long run can show a gain that is too small to be of use
_SHOWN, _STANDS = 3.0, 2.0  # the standard errors that show progress, and those under which it is in doubt again
_ROUNDING = 1e-6  # the part of their size by which means of equal float32 rewards can differ
_MOST_PROMPTS = 256  # few batches have more, so single rewards deviate by at most its root times a batch's mean
_SOLVED = 0.8  # the part of the way from the lowest reward to the highest at which a task counts as solved


class Gain(NamedTuple):
    """A score at the start and now, and the standard error of the difference."""

    metric: str
    before: float
    after: float
    error: float


def follow_reward(run: Run) -> None:
    """Call it for each row. It keeps the deviation of single rewards, and whether progress has been shown."""
    totals, trend = run.totals, run.curves["reward"].trend
    if run.curves["reward"].row == run.row and (trend.count <= COLD_START or trend.count % SHORTEST == 0):
        totals["deviation"] = max(totals.get("deviation", 0), _deviation(run))
    for metric in ("reward", "validation"):
        curve, key = run.curves[metric], f"{metric}_rose"
        if curve.row == run.row and len(curve.trend.fresh) >= len(curve.trend.latest) - 2:
            gain, errors = best_gain(run, metric), _STANDS if totals.get(key) else _SHOWN
            totals[key] = gain is not None and gain.after - gain.before > _least_gain(run, gain, errors)
            if totals[key]:
                totals[f"{key}_at"] = run.step


def _deviation(run: Run) -> float:
    """Of single rewards, as the median of the last few batches has it."""
    if (logged := run["reward_std"].level()) >= 0:
        return logged
    mean = run["reward"].level()
    widest = (run["reward_max"].level() - mean) * (mean - run["reward_min"].level())  # the Bhatia-Davis bound
    return min(math.sqrt(widest), run.curves["reward"].trend.noise * math.sqrt(_MOST_PROMPTS)) if widest > 0 else 0.0


def _least_gain(run: Run, gain: Gain, errors: float) -> float:
    size = _LEAST_GAIN * run.totals.get("deviation", 0) if gain.metric == "reward" else 0
    return max(errors * gain.error, size, _ROUNDING * abs(gain.before))


def _gains(run: Run, metric: str) -> list[Gain]:
    """Much of a run's gain is often made between its first two validations, so there the first counts by itself too."""
    first = run.series[metric].first[0] if metric == "validation" and metric in run.series else None
    return [Gain(metric, start.mean, now.mean, error) for start, now, error in run.curves[metric].trend.gains(first)]


def best_gain(run: Run, metric: str) -> Gain | None:
    """Of the comparisons of the start with the present, that which comes nearest to showing progress."""
    return max(_gains(run, metric), key=lambda each: each.after - each.before - _SHOWN * each.error, default=None)


def hidden_gain(run: Run, metric: str) -> float | None:
    """How large a gain could go unnoticed."""
    return min((_least_gain(run, each, _SHOWN) for each in _gains(run, metric)), default=None)


def risen(run: Run) -> str | None:
    """The score that shows progress, if one does."""
    earlier = "reward" if EARLIER_START in run.totals or _is_back_from_a_dip(run) else None
    return next((each for each in ("reward", "validation") if run.totals.get(f"{each}_rose")), earlier)


def _is_back_from_a_dip(run: Run) -> bool:
    """The latest windows still hold the dip, and so say nothing against the progress from before it."""
    dip = run.ended.get("reward_fall")
    if dip is None or run.fell or "reward_rose_at" not in run.totals:
        return False
    return len(run["reward"].from_step(dip.until + 1)) <= 2 * PATIENCE


def earlier_rise(run: Run) -> tuple[float, float] | None:
    """From where to where the reward rose, if that was only before the data got harder."""
    if EARLIER_START not in run.totals or run.totals.get("reward_rose") or run.totals.get("validation_rose"):
        return None
    return run.totals[EARLIER_START], run.totals[EARLIER_END]


def validation_rose_since(run: Run, step: int) -> bool:
    scores = run["validation"]
    return bool(run.totals.get("validation_rose")) and scores.last > max(
        scores.until_step(step) or scores.first[:1] or [0]
    )


def old_enough(run: Run, values: int) -> bool:
    """Whether a lack of progress in that many values means something. A log may have a row only every ten steps."""
    return values >= PATIENCE and run.step - run.totals.get(DATA_SINCE, run.first_step) + 1 >= COLD_START


def least_fall(run: Run, metric: str, before: float) -> float:
    """A smaller fall is a wobble, however sure it is."""
    undone = (before - run.series[metric].at_first) * _UNDONE
    if metric != "reward":  # its single scores are not logged, so it is held against its own size
        return max(undone, _LEAST_LOSS * abs(before), _ROUNDING)
    # As in Cohen's d, the deviation is pooled from before and now. Single rewards deviate more than a batch's mean.
    pooled = math.hypot(run.totals.get("deviation", 0), _deviation(run)) / math.sqrt(2)
    return max(undone, _LEAST_FALL * (pooled or 2 * run.curves[metric].trend.noise), _ROUNDING * abs(before))


def _first_and_later(run: Run) -> Iterator[tuple[list[float], list[float]]]:
    """A young run's first reward or two, and the later ones, if those have all been far lower."""
    rewards, deviations = run["reward"].values, run["reward_std"].first
    if deviations and run.curves["reward"].trend.count <= PATIENCE:
        for count in range(SHORTEST - 1, 0, -1):
            first, later = rewards[:count], rewards[count:]
            if len(later) > 1 and min(first) - max(later) > _LEAST_FALL * deviations[0] > 0:
                yield first, later


def started_higher(run: Run) -> bool:
    """Whether a young run looks fallen. Small batches often do by chance, so this only backs other evidence."""
    return any(_first_and_later(run))


def fell_at_once(run: Run) -> tuple[int, float, float] | None:
    """For a run whose rewards have surely been far lower since its first batch or two: that step, and both levels."""
    for first, later in _first_and_later(run):
        noise = fmean(abs(one - other) for level in (first, later) for one, other in pairwise(level))
        error = run.curves["reward"].trend.error(noise, 1 / (1 / len(first) + 1 / len(later)))
        if len(later) >= SHORTEST and fmean(first) - fmean(later) > _SHOWN * error:
            return run["reward"].steps[len(first)], fmean(first), fmean(later)
    return None


def sagging(run: Run) -> bool:
    """Whether the reward is well under its best, even if noise could explain that."""
    trend = run.curves["reward"].trend
    if len(trend.latest) < 2:
        return False
    best = trend.highest[1].mean
    return run.fell or best - trend.latest[1].mean > least_fall(run, "reward", best) / 2


def climbing(run: Run) -> bool:
    """Whether the latest rewards lie above those just before. True also while there are too few to tell."""
    rewards = run["reward"].values[-PATIENCE:]
    recent, earlier = rewards[-SHORTEST:], rewards[:-SHORTEST]
    if len(earlier) < SHORTEST:
        return bool(rewards)
    error = run.curves["reward"].trend.noise * math.sqrt(1 / len(recent) + 1 / len(earlier))
    return sum(recent) / len(recent) - sum(earlier) / len(earlier) > max(_STANDS * error, _ROUNDING * abs(recent[0]))


def solved(run: Run) -> bool:
    """Whether the reward is near the highest that a response can get. Nothing else rests on the reward's own level.

    Where the log does not show that highest reward, it is taken to be 1, or 0 if there are only penalties.
    """
    rewards = run["reward"].values
    if len(rewards) < PATIENCE:
        return False
    if dip := run.ended.get("reward_fall"):
        rewards = run["reward"].from_step(dip.until + 1) or rewards
    level, logged = sum(rewards) / len(rewards), run["reward_max"].values
    if (top := max(logged or rewards)) > 0:
        return (top <= 1 or bool(logged)) and level >= _SOLVED * max(top, 1)
    if level == 0:  # penalties that have ended, or rewards that have never come
        return run["reward"].at_first < 0
    # Rewards with this mean and this deviation must reach down at least so far.
    bottom = min(run["reward_min"].values or [level + run.totals.get("deviation", 0) ** 2 / level])
    return level >= (1 - _SOLVED) * min(bottom, -1 if top == 0 and not logged else 0)

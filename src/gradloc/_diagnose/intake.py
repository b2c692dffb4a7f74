"""Take one row into a run, with the series that follow from its values. Their names begin with an underscore."""

import math
from collections.abc import Mapping, Sequence

from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.trend import SHORTEST
from gradloc._record import OptimizerStep
from gradloc._runlog.log import Row
from gradloc._settings import MOST_OVERFLOWS

WATCHED = "_watched"
"""1 in each row that GradLoc itself measured."""
NORM = "_norm"
"""The gradient norm of the steps that had something to learn from. That of the others can be a hundred times lower."""
LOST, NONFINITE = "_lost", "_nonfinite"
"""The share of a step's updates that did not reach the weights, and that of those which were not finite."""
MEASURED_MOVE, ESTIMATED_MOVE = "_measured_move", "_estimated_move"
"""The KL divergence by which a batch's updates moved the policy."""
EQUAL_REWARDS, ZERO_NORM, OVERFLOWS = "equal_rewards", "zero_norm", "overflows"
"""Streaks: of steps in which no prompt's rewards differ, of norms of 0, and of routine overflows."""
SHARE = "source_share/"
"""Before a data source's name: the series of its share, and in the totals the sum of that."""

_BREAKS = ("loss", "reward", "entropy")  # a NaN here is never routine, unlike one in the norm under float16
_CONSOLE = 0.00051  # what rounding to three decimals can change
_BEYOND = 5  # a standing difference swings from step to step by less than this factor
_MOSTLY = 0.75  # of the updates, or of the prompts: with more of them lost or equal, little is left to train on


def take_in(run: Run, row: Row) -> None:
    values, steps = dict(row.values), row.line.steps if row.line else ()
    if row.line and not row.line.log_only:
        values[WATCHED] = 1
        if steps and all(each.epoch for each in steps):  # each epoch is a global step, and repeats the same rewards
            values.pop("reward", None)
        # A host may log a score after one step, and give it to GradLoc with the next. Both logs then have it.
        last = run["validation"]
        if (
            last.row == run.row
            and last.wait != 1
            and math.isclose(values.get("validation", math.nan), last.last, abs_tol=_CONSOLE)
        ):
            del values["validation"]
    equal, norm = _rewards_are_equal(values), values.get("grad_norm")
    if norm is not None and not equal:
        values[NORM] = norm
    previous = run.step
    run.advance(row.step, values)
    for name in [name for name in values if name.startswith(SHARE) and name in run.series]:
        run.count(name, run.series[name].last)
    if equal is not None:
        run.streak(EQUAL_REWARDS).add(row.step, holds=equal)
    # A row may have the last step's norm beside the mean share of several steps.
    if norm is not None and not equal and not values.get("equal_reward_share", 0) > _MOSTLY:
        run.streak(ZERO_NORM).add(row.step, holds=norm == 0)
    if steps:
        _own_updates(run, steps)
    else:
        _logged_updates(run, values)
    _moves(run, values, len(steps), previous)


def _rewards_are_equal(values: Mapping[str, float]) -> bool | None:
    """Whether all responses to each prompt had the same reward; None if the row does not show that."""
    if "equal_reward_share" in values:
        return values["equal_reward_share"] == 1
    for low, high in (("advantage_min", "advantage_max"), ("reward_min", "reward_max")):
        if low in values and high in values:
            return values[low] == values[high]
    # With one response to a prompt, GradLoc gives no share, and the advantages come from elsewhere.
    return values["reward_std"] == 0 if "reward_std" in values and WATCHED not in values else None


def _own_updates(run: Run, steps: Sequence[OptimizerStep]) -> None:
    lost = nonfinite = 0
    for each in steps:
        bad = not math.isfinite(each.grad_norm or 0)
        run.streak(OVERFLOWS).add(run.step, holds=bad and not each.spike)
        nonfinite += bad
        lost += each.action == "skipped" or (bad and each.action != "dropped")
    run.count("updates", len(steps))
    run.count("nonfinite", nonfinite)
    run.count("spikes", sum(each.spike for each in steps))
    run.add(LOST, lost / len(steps), run.step)
    run.add(NONFINITE, nonfinite / len(steps), run.step)


def _logged_updates(run: Run, values: Mapping[str, float]) -> None:
    """A metric that has been NaN from the start may just not be in use, as a KL divergence often is."""
    broken = any(not math.isfinite(values.get(name, 0)) and name in run.series for name in _BREAKS)
    if not (broken or "grad_norm" in values or "loss" in values):
        return
    overflow = not math.isfinite(values.get("grad_norm", values.get("loss", 0)))
    run.streak(OVERFLOWS).add(run.step, holds=overflow and not broken)
    run.add(LOST, overflow or (broken and "grad_norm" not in values), run.step)
    run.add(NONFINITE, overflow or broken, run.step)


def overflows_are_routine(run: Run) -> bool:
    """Whether the latest updates were lost as a loss scale comes down, which cures itself."""
    return 0 < run.streak(OVERFLOWS).length <= MOST_OVERFLOWS


def _moves(run: Run, values: Mapping[str, float], updates: int, previous: int) -> None:
    if len(set(run["peak_rate"].latest(2))) > 1:  # the moves at another rate say nothing of this one
        run.series.pop(MEASURED_MOVE, None)
        run.series.pop(ESTIMATED_MOVE, None)
    if math.isfinite(shift := values.get("policy_shift", math.nan)):
        # The last update is not in the shift, and the passes' own difference is.
        noise = values.get("pass_gap", values.get("gap", 0))
        move = max(shift * shift - noise * noise, 0) / 2 * (updates / max(updates - 1, 1)) ** 2
        # Where no rewards differ, the optimizer scales rounding noise up to a full step. The rate is not to blame.
        run.add(MEASURED_MOVE, 0 if values.get("equal_reward_share") == 1 else move, run.step)
    elif WATCHED not in values and math.isfinite(kl := values.get("update_kl", math.nan)):
        # A trainer's figure also holds any standing difference between its passes, which no learning rate causes. So
        # it counts only where it has left what the first steps had.
        standing = max(run["update_kl"].first[:SHORTEST])
        run.add(MEASURED_MOVE, kl if kl > max(_BEYOND * standing, 0) else 0, run.step)
    if math.isfinite(estimate := values.get("estimated_kl", math.nan)):
        # It is of the step before, and sees only the tokens that have an advantage. Where those are few, they are the
        # ones that moved most. The batch before counts too, since one wild update can leave no advantages in the next.
        seen = [1 - each for each in run["equal_reward_share"].values[-2:]] or run["advantage_size"].values[-2:]
        run.add(ESTIMATED_MOVE, estimate * min(max(seen, default=1), 1), previous)


def stalled_since(run: Run) -> int | None:
    """The step from which a run's updates keep being withheld or are not finite, so that it does not train."""
    lost = run[LOST]
    if not any(lost.values[-SHORTEST:]) or overflows_are_routine(run):
        return None
    if min(lost.latest(SHORTEST) or [0]) > _MOSTLY:
        return lost.began(lambda share: share > _MOSTLY)
    if sum(lost.latest(PATIENCE)) > _MOSTLY * PATIENCE:
        return next(step for step, share in zip(lost.steps[-PATIENCE:], lost.values[-PATIENCE:], strict=True) if share)
    return None

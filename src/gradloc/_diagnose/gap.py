"""The gap between the rollout's log-probs and the trainer's: a jump, where it lies, and what a lag explains."""

import math
from statistics import median
from typing import NamedTuple

from gradloc._diagnose.intake import ESTIMATED_MOVE, MEASURED_MOVE
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE, Series
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent

GROWN = 3
"""Rounding alone makes the gap swing about twofold, so it has to grow by this factor."""
_ROUNDING = 0.15  # nats. Rounding to 16 bits stays under it
_APART = 5  # times the gap of the rest. Rounding and a lag both spread theirs more evenly
_LEAST_JUMP_WITH_LAG = 1.0  # a lag's gap swings with each update
_JUMP = ("jump_step", "gap_before_jump", "gap_at_jump")
CONFINED = "_gap_is_confined"
"""1 in each row in which `where_the_gap_lies` had something to say."""
_LAG_LEVEL = "gap_of_lag"


class Jump(NamedTuple):
    step: int
    before: float
    after: float


def jump(run: Run) -> Jump | None:
    """The gap grew severalfold from one step to the next, and has stayed wide. The run remembers it for that long."""
    series, totals = run["gap"], run.totals
    if _JUMP[0] in totals:
        step, before, after = (totals[name] for name in _JUMP)
        if series.level() > max(2 * before, after / PATIENCE):
            return Jump(int(step), before, after)
        for name in _JUMP:
            del totals[name]
    least = _LEAST_JUMP_WITH_LAG if run.host.engine_lag else _ROUNDING
    if len(series.values) <= SHORTEST or not series.values[-SHORTEST] > least:
        return None
    earlier, later = series.values[-2 * SHORTEST : -SHORTEST], series.values[-SHORTEST:]
    before = median(earlier)
    # Unlikely tokens round worst, so a sound gap grows with the engine's entropy.
    usual = before * _growth(run["engine_flatness"], series.steps[-SHORTEST - 1], SHORTEST)
    if later[0] < GROWN * max(usual, earlier[-1]) or min(later) < 2 * usual:
        return None
    found = Jump(series.steps[-SHORTEST], before, later[0])
    totals.update(zip(_JUMP, found, strict=True))
    return found


def where_the_gap_lies(run: Run) -> str:
    """A sentence, if the present row's gap is confined to some responses or to their first token."""
    share, first = run.values.get("rows_apart_share", 0), run.values.get("gap_at_first_token", 0)
    apart, others = run.values.get("gap_of_rows_apart", 0), run.values.get("gap_of_other_rows", math.nan)
    in_those, in_others = share * apart * apart, (1 - share) * others * others
    if first > _APART and in_those + (in_others if share < 1 else 0) > _ROUNDING**2:
        return f"The gap to the rollout's log-probs is {number(first)} times as wide at a response's first token."
    if not (apart > _APART * others and in_those > in_others):
        return ""
    usual = run["gap_of_other_rows"]
    if not others < min(max(2 * min(*usual.first, *usual.values), _ROUNDING / PATIENCE), _ROUNDING):
        return ""
    return (
        f"In about {percent(share)} of the responses, the rollout's log-probs differ from the trainer's by "
        f"{number(apart)} nats a token, and in the others by only {number(others)}."
    )


def is_confined(run: Run) -> bool:
    """Whether it has lately been so."""
    return any(run[CONFINED].values[-SHORTEST:])


def is_corrected(run: Run) -> bool:
    """Whether the loss allows for the gap, by importance weights or a policy ratio. Not knowing raises no alarm."""
    return not run["uncorrected_share"].last > 0.5


def lag_is_sound(run: Run) -> bool:
    return bool(run.host.engine_lag) and is_corrected(run)


def outgrown_lag(run: Run) -> float | None:
    """The gap's level under a declared lag, if it has since left that. A lag's gap levels off once the lag is full."""
    series, totals = run["gap"], run.totals
    if _LAG_LEVEL in totals:
        if series.level() > 2 * totals[_LAG_LEVEL]:
            return totals[_LAG_LEVEL]
        del totals[_LAG_LEVEL]
    start = max(run.host.engine_lag - (series.steps[0] - run.first_step), 0)
    latest = series.values[start + SHORTEST :][-PATIENCE // 2 :]
    if len(latest) < PATIENCE // 2:
        return None
    # The older the run, the more values stand for the level.
    count = max(SHORTEST, (len(series.values) - start) // 5)
    level = median(series.values[start : start + count])
    if not min(latest) > GROWN * level:
        return None
    # A sound lag's gap grows with the updates, as in a warm-up or after a cold start.
    then = series.steps[start + count - 1]
    rates = (_growth(run[name], then, count) for name in ("warm_up", "learning_rate", "engine_flatness"))
    moves = (math.sqrt(_growth(run[name], then, count)) for name in (MEASURED_MOVE, ESTIMATED_MOVE))
    if not min(latest) > GROWN * level * max(*rates, *moves):
        return None
    return totals.setdefault(_LAG_LEVEL, level)


def _growth(series: Series, step: int, count: int) -> float:
    """The factor by which a series has risen since its `count` values up to a step; 1 if it has not."""
    earlier = [value for at, value in zip(series.steps, series.values, strict=True) if at <= step][-count:]
    if not earlier or (now := median(series.values[-count:])) <= (then := median(earlier)):
        return 1.0
    return now / then if then > 0 else math.inf

"""Follow each reward function and each data source by itself, and notice when one stops telling responses apart."""

import math
import re
from statistics import fmean, median, pvariance

from gradloc._diagnose import data
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE, Curve
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number
from gradloc._runlog.metrics import MOST_PARTS_IN_A_RUN

PART, SOURCE = "reward_part/", "source_reward/"
ARRIVED = "_parts"
"""A series with a value in each row that has a reward part or a data source."""
SILENT, UNCHANGED = "silent ", "unchanged "
"""Before a series' name, streaks: of rows in which it has no value, and in which it has the same as before."""
DIED, DEAD_UNTIL = "died ", "dead until "
"""Before a series' name, totals: the first and the last step of its latest outage."""

_GIVEN = "reward_part_given/"
_TASK = re.compile("(?<![a-z])acc|correct|success", re.IGNORECASE)
_SAME_POLICY = 1.5  # from one batch to the next, a policy's entropy and length change by less than this factor
_RARE = 1e-4  # an outage must be this unlikely to come by chance
_FEW_VALUES = 12  # a variance from n values counts 1 + this / n times, since a few can be alike by luck
_FEWEST = 5  # values before an outage, from which its chance is worked out


def scores_the_task(key: str) -> bool:
    """Numbers cannot tell the part that the run is for from a helper or a penalty, so this goes by its name."""
    return _TASK.search(key.removeprefix(PART)) is not None


def called(key: str) -> str:
    return f"reward part `{key.removeprefix(PART)}`" if key.startswith(PART) else f"data source `{key[len(SOURCE) :]}`"


def parts_of(run: Run) -> list[str]:
    """The names of their series, also of those that have never had a value."""
    return [key.removeprefix(SILENT) for key in run.streaks if key.startswith(SILENT)]


def follow_parts(run: Run) -> None:
    """Call it for each row."""
    keys = [key for key in run.values if key.startswith((PART, _GIVEN, SOURCE))]
    if not keys:
        return
    run.add(ARRIVED, len(keys), run.step)
    run.count("responses", run["responses"].last if "responses" in run.values and run["responses"].values else 0)
    sources = [key for key in keys if key.startswith(SOURCE) and key in run.series]
    for key in sources:
        _follow_outage(run, key, silent=False)
    if len(sources) == len(keys):
        return
    named = (key.replace(_GIVEN, PART, 1) for key in keys if not key.startswith(SOURCE))
    parts = list(dict.fromkeys([*parts_of(run), *named]))[:MOST_PARTS_IN_A_RUN]
    for key in parts:
        value = run.values.get(key, math.nan)
        run.streak(SILENT + key).add(run.step, holds=not math.isfinite(value))
        _follow_outage(run, key, silent=not math.isfinite(value))
        if len(parts) > 1 and key not in run.curves and math.isfinite(value):
            run.curves[key] = Curve(by_factor=False)
            run.curves[key].add(run.row, run.step, run[key].last)


def is_dead(run: Run, key: str) -> bool:
    series = run.series.get(key)
    latest = series.steps[-1] if series and key.startswith(SOURCE) and run[key].values else run.step
    return run.totals.get(DEAD_UNTIL + key) == latest


def _follow_outage(run: Run, key: str, *, silent: bool) -> None:
    if key not in run.series:
        return
    series, streak = run.series[key], run.streak((SILENT if silent else UNCHANGED) + key)
    if silent:
        since, length = streak.since, streak.length
    else:
        repeats = len(series.values) > 1 and series.last == series.values[-2]
        streak.add(series.steps[-1 - repeats], holds=repeats)
        since, length = streak.since, streak.length + 1
    if length < SHORTEST:
        return
    if run.totals.get(DIED + key) != since:
        if length > 2 * PATIENCE and not silent:
            return
        always_there = not streak.held and streak.tried >= _FEWEST
        if not ((always_there or streak.unusual) if silent else _stopped_at_once(run, key, length)):
            return
        # A function may not apply to new data, and a policy that has broken earns nothing.
        if (key.startswith(PART) and data.mix_changed(run, since)) or (not silent and policy_changed(run, since)):
            return
    run.totals[DIED + key], run.totals[DEAD_UNTIL + key] = since, run.step


def _stopped_at_once(run: Run, key: str, length: int) -> bool:
    """Its last `length` means are equal. Learning gets there gradually, and at the top."""
    values, deviations = run[key].values, run[key.replace(PART, "reward_part_std/", 1)].values
    before, level = values[:-length], run[key].last
    if len(before) < _FEWEST or level >= max(before[-PATIENCE:]) or (level and len(set(before)) == 1):
        return False
    if level == 0 and max(before[-2:]) < fmean(before[-PATIENCE:]) / 2:  # it has faded, and not stopped
        return False
    chance = _chance_of(level, before)
    if key.startswith(PART) and len(deviations) == len(values):  # a fallback score can lie anywhere
        chance = 1.0 if deviations[-1] else min(chance, _chance_of(0, deviations[:-length]))
    return chance**length < _RARE


def _chance_of(low: float, before: list[float]) -> float:
    """Of a value that low: by Cantelli's bound, which holds for any noise, or by how often there has been one."""
    latest = before[-PATIENCE:]
    distance, variance = fmean(latest) - low, pvariance(latest) * (1 + _FEW_VALUES / len(before))
    bound = variance / (variance + distance * distance) if distance > 0 and distance * distance > 0 else 1.0
    return max(bound, fmean(each <= low for each in before))


def policy_changed(run: Run, step: int) -> bool:
    """Whether the responses themselves became others at that step. A reward function that breaks leaves them alone."""
    for series in (run["entropy"], run["length"]):
        before, after = series.until_step(step)[-PATIENCE:], series.from_step(step)[:SHORTEST]
        if after and before and not min(before) / _SAME_POLICY <= median(after) <= max(before) * _SAME_POLICY:
            return True
    return False


def never_paid(run: Run, key: str) -> bool:
    """Whether it has been 0 in every row that had it."""
    streak, series = run.streaks.get(UNCHANGED + key), run[key]
    varies = key.startswith(PART) and run[key.replace(PART, "reward_part_std/", 1)].last > 0
    return series.last == 0 and not varies and streak is not None and streak.tried == 1 and streak.length > 0


def outage_words(run: Run, key: str) -> str:
    since, series = int(run.totals[DIED + key]), run.series[key]
    what = f"been {number(series.last)} in every batch" if series.steps[-1] >= since else "given no reward"
    before = fmean(series.until_step(since)[-PATIENCE:] or series.first)
    subject = called(key) if key.startswith(PART) else f"reward on the {called(key)}"
    return f"Since step {since} the {subject} has {what}. Its mean was {number(before)} before."


def notes(run: Run) -> list[str]:
    """What is worth knowing, and yet no alarm: many sound runs have a part that no response earns."""
    told = []
    keys = [key.removeprefix(UNCHANGED) for key in run.streaks if key.startswith(UNCHANGED)]
    unpaid = [called(key) for key in keys if never_paid(run, key) and len(run[key].values) >= PATIENCE]
    if unpaid and len(unpaid) < len(keys):
        told.append(
            f"The reward has been 0 all along for the {' and the '.join(unpaid)}. Unless that is a penalty that never "
            "applies, try it on a response that should earn it."
        )
    for key in keys:
        if DIED + key in run.totals and not is_dead(run, key):
            since, until = run.totals[DIED + key], run.totals[DEAD_UNTIL + key]
            told.append(f"The {called(key)} told no responses apart from step {since:.0f} to step {until:.0f}.")
    return told

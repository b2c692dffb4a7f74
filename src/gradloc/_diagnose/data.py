"""Is it the policy or the data? A fall of the reward is judged on the same sources and prompts, and by validation."""

import math
from statistics import fmean, pstdev

from gradloc._diagnose import progress
from gradloc._diagnose.intake import EQUAL_REWARDS, SHARE
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.series import PATIENCE, Curve, Series
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number

_WANDER = 0.05  # of a validation score. Those of healthy real runs wander by this much
_OTHER_MIX = 0.25  # the part of a batch that has to go to other sources
_LONGEST_WAIT = 2 * PATIENCE  # rows between validations. If they come more rarely, an alarm does not wait for one
_REASONS = {
    "sources": "because the batches moved to harder data sources. It did not fall on the same sources",
    "prompts": "because the prompts got harder. It did not fall on the same prompts",
    "validation": "while the validation score held. So the data or its grading got harder, and the policy no worse",
}


def _mixes(run: Run, until: int, since: int) -> tuple[dict[str, float], dict[str, float]]:
    """Each source's share just before one step, and from another on. For a step long ago, the whole run stands in."""
    keys = {key.removeprefix(SHARE): key for key in run.totals if key.startswith(SHARE)}
    steps = [step for step in run["reward"].steps if step < until][-PATIENCE:]

    def total(key: str, start: int) -> float:
        return sum(run.series[key].from_step(start))

    before = {
        name: round((total(key, steps[0]) if steps else run.totals[key]) - total(key, until), 6)
        for name, key in keys.items()
    }
    return _shares(before), _shares({name: total(key, since) for name, key in keys.items()})


def _shares(amounts: dict[str, float]) -> dict[str, float]:
    present = {name: amount for name, amount in amounts.items() if amount > 0}
    return {name: amount / sum(present.values()) for name, amount in present.items()}


def mix_changed(run: Run, since: int) -> bool:
    before, after = _mixes(run, since, since)
    return bool(before) and sum(max(share - before.get(name, 0), 0) for name, share in after.items()) > _OTHER_MIX


def _by_sources(run: Run, fall: Episode) -> bool:
    """Whether the new mix accounts for most of the fall, and the sources themselves have not fallen."""
    before, after = _mixes(run, fall.since, max(fall.since, run["reward"].steps[-SHORTEST]))
    then, now = {}, {}
    for name in before | after:
        if (series := run.series.get(f"source_reward/{name}")) is None:
            return False
        then[name] = fmean(series.until_step(fall.since)[-PATIENCE:] or series.first[:SHORTEST])
        now[name] = fmean(series.values[-SHORTEST:]) if name in after else then[name]
    if not (before and after):
        return False
    by_mix = sum((before.get(name, 0) - after.get(name, 0)) * level for name, level in then.items())
    within = max(sum(share * (then[name] - now[name]) for name, share in mix.items()) for mix in (before, after))
    return by_mix > _size(fall) / 2 and within < progress.least_fall(run, "reward", fall.before or 0)


def _by_prompts(run: Run, fall: Episode) -> bool:
    """A worse policy does worse on the prompts that come again, by as much as the reward falls."""
    series = run["same_prompt_change"]
    before, after = series.until_step(fall.since)[-PATIENCE:], series.from_step(fall.since)
    if min(len(before), len(after)) < SHORTEST:
        return False
    error = pstdev(before) * math.sqrt(1 / len(before) + 1 / len(after))
    return max(fmean(before), 0) - fmean(after) + error < _size(fall) / 2


def _by_validation(run: Run, fall: Episode) -> bool:
    """It takes a score of the very weights that get the low reward."""
    series = run["validation"]
    before, after = series.until_step(fall.since)[-2:], series.from_step(fall.since)
    if not (before and after) or series.steps[-1] < run["reward"].steps[-SHORTEST]:
        return False
    return after[-1] != 0 and after[-1] >= fmean(before) - _WANDER * abs(fmean(before))


def _size(fall: Episode) -> float:
    return (fall.before or 0) - (fall.after or 0)


def _is_alone(run: Run) -> bool:
    """Whether nothing else speaks against the run."""
    others = (each.matters for name, each in run.symptoms.items() if name != "reward_fall")
    return not (run.evidence or any(others) or run.streak(EQUAL_REWARDS).length)


def stands(run: Run, fall: Episode, *, new: bool) -> bool:
    """Whether a fall of the reward counts against the policy. If the data explains it, the reward is judged anew."""
    validation = run["validation"]
    due = run.step in validation.steps[-1:] or fall.seen in run["reward"].steps[-PATIENCE:]
    if not (due and len(run["reward"].values) >= SHORTEST and _is_alone(run)):
        return True
    for reason, explains in (("sources", _by_sources), ("prompts", _by_prompts), ("validation", _by_validation)):
        if explains(run, fall):
            _start_anew(run, fall, reason)
            return False
    # The next validation will tell, unless it is overdue or one has told already.
    coming = run.row - validation.row < validation.wait <= _LONGEST_WAIT
    return not (new and coming and not validation.from_step(fall.since + SHORTEST - 1))


def _start_anew(run: Run, fall: Episode, reason: str) -> None:
    totals, rewards = run.totals, run.series["reward"]
    totals["reward_rose"] = False
    if totals.get("reward_rose_at", -math.inf) >= fall.since - PATIENCE and progress.EARLIER_START not in totals:
        totals[progress.EARLIER_START], totals[progress.EARLIER_END] = rewards.first[0], fall.before or 0
    for key in [key for key in totals if key.startswith("harder_")]:
        del totals[key]
    totals |= {progress.DATA_SINCE: fall.since, f"harder_{reason}": True}
    totals |= {"harder_before": fall.before or 0, "harder_after": fall.after or 0}
    run.series["reward"], run.curves["reward"] = Series(), Curve(by_factor=False)
    for step, value in zip(rewards.steps[-SHORTEST:], rewards.values[-SHORTEST:], strict=True):
        run.add("reward", value, step)


def notes(run: Run) -> list[str]:
    totals = run.totals
    return [
        f"From step {totals[progress.DATA_SINCE]:.0f} the reward fell from {number(totals['harder_before'])} to "
        f"{number(totals['harder_after'])} {words}. It is judged from there on."
        for reason, words in _REASONS.items()
        if f"harder_{reason}" in totals
    ]

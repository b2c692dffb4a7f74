"""Causes on the way from a response to its reward: in one reward function, or in what the reward lets pass."""

from statistics import fmean

from gradloc._diagnose import data, parts, progress
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.intake import EQUAL_REWARDS
from gradloc._diagnose.parts import ARRIVED, DIED, PART, SILENT, called
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.trend import SHORTEST, Window
from gradloc._diagnose.wording import number, percent

_MANY = 512  # responses. A function that applies to a twentieth of the prompts is all but sure to have scored one
_MOST_PROMPTS = 0.75  # get the same response. With two possible answers that are equally often right, half do
_FEW_REPEATS = 10  # identical responses, from which their rewards' variance is known to within about half
_NOISY = 0.4  # of the rewards' variance lies among identical responses. With random rewards nearly all does
_EXACT = 0.02  # the same for a grader that always gives the same score
_ROUNDING = 0.1  # of the rewards' deviation so far. Once a task is solved, little but rounding may be left of it

_TRY_IT = Option(
    "Run that reward function on a few right and wrong responses. Look for an error, a timeout or a changed format "
    "that it turns into a default score."
)


@rule(Kind.MECHANISM, ARRIVED)
def dead_reward(run: Run) -> Found:
    """If all parts have stopped, the causes `no_signal` and `missing_reward` say so."""
    named = parts.parts_of(run)
    dead = [key for key in (key[len(DIED) :] for key in run.totals if key.startswith(DIED)) if parts.is_dead(run, key)]
    if dead and (set(named) - set(dead) or not run.streak(EQUAL_REWARDS).length):
        dead = [key for key in dead if key in named] or dead  # a dead function takes its sources with it
        since = int(min(run.totals[DIED + key] for key in dead))
        return Cause("dead_reward", " ".join(parts.outage_words(run, key) for key in dead), (_TRY_IT,)), since
    responses = run.totals.get("responses", 0)
    for key in named if len(named) > 1 else ():
        silent = run.streaks[SILENT + key]
        if not silent.tried and silent.length >= (SHORTEST if responses >= _MANY else progress.COLD_START):
            text = f"The {called(key)} has not given a reward to any response: it returns None or NaN."
            return Cause("dead_reward", text, (_TRY_IT,)), silent.since
        # Helpers and penalties are often 0 all along. The task's own score may be, but only for a cold start.
        waited = responses >= _MANY and run.streak(parts.UNCHANGED + key).length >= progress.COLD_START - 1
        if waited and parts.scores_the_task(key) and parts.never_paid(run, key):
            text = f"The {called(key)} has been 0 for all {responses:,.0f} responses, so only the others are learnt."
            return Cause("dead_reward", text, (Option(f"{_TRY_IT.text} If it works, use easier prompts."),)), 0
    return None


def _moved(run: Run, key: str, sign: int) -> tuple[Window, Window] | None:
    """The level that a part has surely left, and its present one."""
    trend = run.curves[key].trend
    for now in trend.latest:
        if (earlier := trend.left_behind(now, sign, 0)) and sign * (trend.latest[0].mean - earlier.mean) > 0:
            return earlier, now
    return None


@rule(Kind.MECHANISM, ARRIVED)
def competing_reward(run: Run) -> Found:
    """One part has lost most of its reward while another gained. A helper that gives way to the task is learning."""
    keys = [key for key in parts.parts_of(run) if key in run.curves and run[key].values]
    tasks = [key for key in keys if parts.scores_the_task(key)]
    for loser in tasks or keys:
        trend = run.curves[loser].trend
        if not trend.latest or trend.latest[0].mean >= max(each.mean for each in trend.highest) / 2:
            continue
        if (fall := _moved(run, loser, -1)) is None or not max(fall[1].mean, 0) < fall[0].mean / 2:
            continue
        gains = {key: gain for key in keys if key != loser and key not in tasks and (gain := _moved(run, key, 1))}
        # What the winner gained before the loser began to fall was not at its cost.
        gains = {key: gain for key, gain in gains.items() if _level_at(run, key, fall[0]) < _midway(gain)}
        if not gains or progress.sagging(run) or progress.validation_rose_since(run, fall[0].end):
            continue
        if parts.is_dead(run, loser) or data.mix_changed(run, fall[0].end):
            continue
        winner = max(gains, key=lambda key: gains[key][1].mean - gains[key][0].mean)
        text = (
            f"The {called(winner)} wins at the cost of `{loser.removeprefix(PART)}`: it rose from "
            f"{number(gains[winner][0].mean)} to {number(run[winner].level())}, while the other fell from "
            f"{number(fall[0].mean)} to {number(run[loser].level())}."
        )
        if decided := run[winner.replace(PART, "decided_by/", 1)].values:
            text += f" It decides {percent(fmean(decided))} of the groups."
        advice = (
            f"Lower the weight of `{winner.removeprefix(PART)}`, or pay it only to responses that earn "
            f"`{loser.removeprefix(PART)}`. Then resume from before the fall."
        )
        return Cause("competing_reward", text, (Option(advice),)), fall[0].end
    return None


def _midway(gain: tuple[Window, Window]) -> float:
    """Late enough on the way that a part which is still there has a good part of its gain ahead."""
    return gain[1].mean - (gain[1].mean - gain[0].mean) / 4


def _level_at(run: Run, key: str, window: Window) -> float:
    points = run.curves[key].points(run.series[key], window.start)
    return fmean([level for step, level, _ in points if step <= window.end] or [points[0][1]])


@rule(Kind.CIRCUMSTANTIAL, "same_response_share")
def same_response(run: Run) -> Found:
    """A ruined policy says the same to every prompt too, but then its reward has fallen."""
    shares = run["same_response_share"]
    level, first = shares.level(PATIENCE // 2), fmean(shares.first[:SHORTEST])
    if not level > max(_MOST_PROMPTS, 2 * first) or progress.sagging(run):
        return None
    text = (
        f"The responses no longer depend on the prompt: two prompts get the very same one {percent(level)} of the "
        f"time, where it was {percent(first)} at first."
    )
    if run["reward"].values:
        text += f" The reward is {number(run['reward'].last)} all the same."
    advice = (
        "Read that response, and give it to the reward function with a few prompts. If it passes, as an empty answer "
        "or a guess may, mend the reward function and resume from before."
    )
    start = max(shares.first[:SHORTEST])
    return Cause("same_response", text, (Option(advice),)), shares.began(lambda share: share > start)


@rule(Kind.MECHANISM, "reward_noise_share")
def random_reward(run: Run) -> Found:
    """Some graders are noisy by design. That is a cause only if it is new, or if the run learns nothing."""
    shares, repeats = run["reward_noise_share"], run["repeated_responses"]
    if not any(each > _NOISY for each in shares.values[-SHORTEST:]) or len(repeats.values) != len(shares.values):
        return None
    if run["reward_std"].last < _ROUNDING * run.totals.get("deviation", 0):
        return None
    start = next(at for at, share in enumerate(shares.values) if share > _EXACT)
    weights, noisy = repeats.values[start:], shares.values[start:]
    if len(noisy) < 2 or sum(weights) < _FEW_REPEATS or (share := fmean(noisy, weights)) < _NOISY:
        return None
    # Where rewards are rare, most batches look exact by chance, and one lucky response makes another look random.
    if 2 * sum(each > _EXACT for each in noisy) <= len(noisy):
        return None
    new = sum(repeats.values[:start]) >= _FEW_REPEATS and not data.mix_changed(run, shares.steps[start])
    if not (new or run.held("random_reward") or ("no_progress" in run.symptoms and not progress.solved(run))):
        return None
    text = (
        "The rewards hardly depend on the response: identical responses to a prompt get different ones, with "
        f"{percent(min(share, 1))} of the variance of all rewards."
    )
    advice = (
        "Check that each reward reaches the response that it was computed for, as when scores come back out of order. "
        "If it does, score one response several times, and look for a grader that is random or times out."
    )
    return Cause("random_reward", text, (Option(advice),)), shares.steps[start]

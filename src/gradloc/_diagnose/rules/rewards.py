"""Causes in the rewards, and in the advantages that are made of them."""

from statistics import fmean

from gradloc._diagnose import progress
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.intake import EQUAL_REWARDS, WATCHED
from gradloc._diagnose.parts import policy_changed
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number

_UNRELATED = 0.3  # a correlation of advantage and reward. Within groups it is 1, and 0 give or take this if shuffled
_FIRM = 0.8  # a critic that has given this correlation for several steps does not lose it in one


@rule(Kind.INVARIANT, "advantage_agreement")
def advantage_mismatch(run: Run) -> Found:
    series = run["advantage_agreement"]
    since = series.twice(lambda agreement: agreement <= 2 * _UNRELATED)
    if since is None or (mean := fmean(series.latest(2))) > _UNRELATED:
        return None
    if any(run["has_critic"].values[-SHORTEST:]) and not run.held("advantage_mismatch"):
        # A fresh critic's error can drown the rewards, above all rare ones. But it does not turn them around.
        firm = series.until_step(since)[-PATIENCE // 2 :]
        lost = len(firm) == PATIENCE // 2 and min(firm) > _FIRM and len(series.from_step(since)) == 2
        if not (lost or max(series.latest(SHORTEST) or [0]) < -2 * _UNRELATED):
            return None
    return Cause(
        "advantage_mismatch",
        f"The correlation of a response's advantage with its reward is {mean:.2f}, where it should be near 1. "
        "The run is not learning from its rewards.",
        (Option("Look for a step that reorders or filters the rows after their advantages were computed."),),
    ), since


@rule(Kind.CIRCUMSTANTIAL, WATCHED, "grad_norm", "loss", "entropy", "length")
def missing_reward(run: Run) -> Found:
    rewards = run.series.get("reward")
    if rewards is None or len(rewards.values) < SHORTEST or not rewards.stopped(run.row):
        return None
    return Cause(
        "missing_reward",
        f"Training goes on, but there has been no reward since step {rewards.steps[-1]}, where it was "
        f"{number(rewards.last)}.",
        (Option("Check whether the reward function fails, or returns None or NaN, and that its rewards are logged."),),
    ), rewards.steps[-1] + 1


@rule(Kind.OUTLOOK, "equal_reward_share", "advantage_max", "reward_max", "reward_std")
def no_signal(run: Run) -> Found:
    """Every collapse ends in equal rewards. They are its cause only if they came at once, to an unchanged policy."""
    streak, rewards = run.streaks.get(EQUAL_REWARDS), run["reward"]
    if streak is None or streak.length < SHORTEST:
        return None
    if not run.held("no_signal"):
        if fall := run.symptoms.get("reward_fall"):
            between = [step for step in rewards.steps if fall.since <= step < streak.since]
            if len(between) > 1 or streak.length > 2 * PATIENCE or policy_changed(run, streak.since):
                return None
        elif (
            streak.length < progress.COLD_START
            or not streak.unusual
            or streak.tried
            and rewards.first
            and rewards.level() > fmean(rewards.first)
        ):
            return None
    sentence = (
        f"Since step {streak.since}, all responses to a prompt have had the same reward, so there is nothing to "
        "learn from."
    )
    advice = "Run the reward function on a right answer. If it works, use easier prompts or a longer length limit."
    if not run.fell and progress.solved(run):
        advice = "Use harder prompts, and check that the reward function can fail a wrong answer."
    if len(rewards.values) >= SHORTEST:
        sentence += f" The mean reward is {number(rewards.level())}."
    return Cause("no_signal", sentence, (Option(advice),)), streak.since

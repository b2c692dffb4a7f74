"""Symptoms of the reward and the validation score."""

from gradloc._diagnose import data, progress
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.shift import DOWN, Shift, always
from gradloc._diagnose.symptoms.rule import FELL, SymptomRule, in_words
from gradloc._diagnose.wording import number
from gradloc._runlog.metrics import words_for


def _fall(metric: str) -> Shift:
    def large(run: Run, before: float, after: float) -> bool:
        return before - after > progress.least_fall(run, metric, before)

    return Shift((metric,), DOWN, listed=large, matters=always)


REWARD_FALLS = _fall("reward")


def _reward_fall(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
    """A run can fall before it has a level to fall from. One good batch may be luck, so that needs a cause as well."""
    if episode is None and run.evidence and "reward_fall" not in run.ended and (early := progress.fell_at_once(run)):
        since, before, after = early
        return Episode("reward", since, run.step, before, after, True, run.first_step, -after)
    fall = REWARD_FALLS(run, episode, quiet_since)
    return fall if fall is not None and data.stands(run, fall, new=episode is None) else None


REWARD_FALL = SymptomRule(
    "reward_fall",
    ("reward",),
    _reward_fall,
    FELL,
    in_words(
        "Read some responses from before and after. If they are as good as before, check what changed in the data, "
        "the reward function or the environment. If they are worse, resume from before with a lower learning rate."
    ),
    fails=True,
)

VALIDATION_FALL = SymptomRule(
    "validation_fall",
    ("validation",),
    _fall("validation"),
    FELL,
    in_words(
        "Read some responses that get a high reward. If they do not deserve it, mend the reward function. If they do, "
        "the policy has overfitted its prompts: keep the checkpoint with the best validation score, or add prompts."
    ),
    fails=True,
)


def _no_progress(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
    metric = "reward" if "reward" in run.series else "validation"
    if run.fell or progress.risen(run) or not progress.old_enough(run, run.curves[metric].trend.count):
        return None
    episode = episode or Episode(metric, int(run.totals.get(progress.DATA_SINCE, run.first_step)), run.step)
    trend = run.curves[episode.metric].trend
    episode.before, episode.after = trend.first[-2].mean, trend.latest[-2].mean
    return episode


def _flat_words(run: Run, episode: Episode) -> str:
    levels = f"it was {number(episode.before or 0)} at first, and is {number(episode.after or 0)} now"
    return f"The {words_for(episode.metric)} shows no progress beyond its noise: {levels}."


NO_PROGRESS = SymptomRule(
    "no_progress",
    ("reward", "validation"),
    _no_progress,
    _flat_words,
    in_words(
        "Score a fixed set of prompts with the first and the latest weights, which shows a smaller gain than this log "
        "can. If there is none, check that the reward function tells good responses from bad ones and that the "
        "responses to a prompt differ, and then try a higher learning rate."
    ),
)

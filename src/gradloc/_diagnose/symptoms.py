"""The symptoms. Each is declared once, with its test, its sentence and what to try. docs/symptoms.md lists them.

The sizes here are either factors, which hold for any model, or have a reason beside them. Where that is "real runs",
it is the public runs of docs/benchmarks.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gradloc._diagnose import data, progress
from gradloc._diagnose.advice import Host, Option
from gradloc._diagnose.cause import CAP_WEIGHTS, lower_rate
from gradloc._diagnose.findings import SymptomName
from gradloc._diagnose.gap import lag_is_sound
from gradloc._diagnose.intake import NONFINITE, NORM, OVERFLOWS, ZERO_NORM, overflows_are_routine
from gradloc._diagnose.progress import COLD_START
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.selection import note_pushers, pushers
from gradloc._diagnose.series import KEPT, PATIENCE
from gradloc._diagnose.shift import DOWN, UP, Shift, always
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent
from gradloc._runlog.metrics import words_for

TENFOLD = 10.0
"""A change by this factor is beyond what learning does to the norm, in real runs and in the study."""
AGREES = 0.02
"""A gap under this many nats is nothing. It is about what rounding to bfloat16 gives in real runs."""
AGREES_IN_16_BITS = 0.15
"""Passes that batch their rows in another way differ by up to about 0.1 nats there, and mixtures of experts by most."""
_CLEAR = 3.0  # a factor that is worth telling. Healthy runs reach it too
_NAT = 1.0  # for each token: of entropy, it makes e times as many tokens likely; of KL, the policy is another model
_FEW_TOKENS = 16  # a response of this length has room for an answer, but for no reasoning
_MOST, _NEARLY_ALL = 0.5, 0.9  # of the responses
_GENTLER = 3  # without evidence of how much too high a learning rate is, the advice tries this much less

Watch = Callable[[Run, Episode | None, float], Episode | None]
"""From the episode so far, and the step at which the one before it ended: the episode as of this row, if any."""


@dataclass(frozen=True)
class SymptomRule:
    """One symptom.

    Attributes:
        needs: it is checked if the log has one of these metrics.
        words: its sentence, or a function that gives it.
        options: what to try or measure when no cause is known, best first.
        fails: the run has failed while it matters.
        company: it matters also when it comes together with one of these.
    """

    name: SymptomName
    needs: tuple[str, ...]
    watch: Watch
    words: str | Callable[[Run, Episode], str]
    options: Callable[[Host], tuple[Option, ...]]
    fails: bool = False
    company: tuple[SymptomName, ...] = ()

    def tell(self, run: Run, episode: Episode) -> str:
        return self._change(run, episode) + pushers(run, self.name)

    def _change(self, run: Run, episode: Episode) -> str:
        if callable(self.words):
            return self.words(run, episode)
        before, after = episode.before or 0, episode.after or 0
        return self.words.format(
            since=episode.since,
            what=words_for(logged_name(episode.metric)),
            before=number(before),
            after=number(after),
            factor=number(float(f"{after / before:.2g}")) if before else "",
        )


def logged_name(metric: str) -> str:
    """The metric of the log whose curve shows a series."""
    return "grad_norm" if metric in (NORM, NONFINITE) else metric


def _advice(text: str) -> Callable[[Host], tuple[Option, ...]]:
    return lambda host: (Option(text),)


def _lower_rate(before: str, after: str) -> Callable[[Host], tuple[Option, ...]]:
    return lambda host: (lower_rate(host, _GENTLER, f"{before} try a third of the learning rate. {after}".strip()),)


_FELL, _ROSE = (f"From step {{since}} the {{what}} {verb} from {{before}} to {{after}}." for verb in ("fell", "rose"))
_GREW = "From step {since} the {what} grew {factor}-fold, from {before} to {after}."


def _fall(metric: str) -> Shift:
    def large(run: Run, before: float, after: float) -> bool:
        return before - after > progress.least_fall(run, metric, before)

    return Shift((metric,), DOWN, listed=large, matters=always)


_REWARD_FALLS = _fall("reward")


def _reward_fall(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
    """A run can fall before it has a level to fall from. One good batch may be luck, so that needs a cause as well."""
    if episode is None and run.evidence and "reward_fall" not in run.ended and (early := progress.fell_at_once(run)):
        since, before, after = early
        return Episode("reward", since, run.step, before, after, True, run.first_step, -after)
    fall = _REWARD_FALLS(run, episode, quiet_since)
    return fall if fall is not None and data.stands(run, fall, new=episode is None) else None


REWARD_FALL = SymptomRule(
    "reward_fall",
    ("reward",),
    _reward_fall,
    _FELL,
    _advice(
        "Read some responses from before and after. If they are as good as before, check what changed in the data, "
        "the reward function or the environment. If they are worse, resume from before with a lower learning rate."
    ),
    fails=True,
)

VALIDATION_FALL = SymptomRule(
    "validation_fall",
    ("validation",),
    _fall("validation"),
    _FELL,
    _advice(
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
    _advice(
        "Score a fixed set of prompts with the first and the latest weights, which shows a smaller gain than this log "
        "can. If there is none, check that the reward function tells good responses from bad ones and that the "
        "responses to a prompt differ, and then try a higher learning rate."
    ),
)

ENTROPY_RISE = SymptomRule(
    "entropy_rise",
    ("entropy",),
    Shift(
        ("entropy",),
        UP,
        factor=math.sqrt(_CLEAR),
        listed=lambda run, before, after: after - before > _NAT / _CLEAR,
        matters=lambda run, before, after: after > min(before + _NAT, TENFOLD * max(before, run["entropy"].at_first)),
    ),
    _ROSE,
    _lower_rate(
        "Read the latest responses. If they turn into noise, resume from before, turn any entropy bonus off, and", ""
    ),
)

ENTROPY_COLLAPSE = SymptomRule(
    "entropy_collapse",
    ("entropy",),
    Shift(
        ("entropy",), DOWN, factor=TENFOLD, listed=lambda run, before, after: after < run["entropy"].at_first / _CLEAR
    ),
    _FELL,
    _advice("Check whether the responses to a prompt still differ. If not, try an upper clip range of 0.28."),
)


def _with_pushers(name: SymptomName, watch: Watch) -> Watch:
    def watched(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
        found = watch(run, episode, quiet_since)
        if found is not None and episode is None:
            note_pushers(run, name, found.since)
        return found

    return watched


def _at_the_limit(run: Run, before: float, after: float) -> bool:
    """For a log without the share of truncated responses: a mean that stands still at its highest is the limit."""
    lengths = run["length"].values
    return "truncated_share" not in run.series and min(lengths[-SHORTEST:]) == max(lengths) > _FEW_TOKENS


_RUNS_ON = (
    "Read how the long responses end. If they repeat themselves, resume from before, and give responses that reach "
    "the limit the lowest reward. If they are still reasoning, raise the length limit."
)
_LONGER = Shift(("length",), UP, factor=math.sqrt(_CLEAR), matters=_at_the_limit)
LENGTH_GROWTH = SymptomRule(
    "length_growth",
    ("length",),
    _with_pushers("length_growth", _LONGER),
    _ROSE,
    _advice(_RUNS_ON),
)

_SHORTER = Shift(
    ("length",),
    DOWN,
    factor=2,
    matters=lambda run, before, after: after < _FEW_TOKENS < before / _CLEAR or after < before / TENFOLD / _CLEAR,
)
LENGTH_COLLAPSE = SymptomRule(
    "length_collapse",
    ("length",),
    _with_pushers("length_collapse", _SHORTER),
    _FELL,
    _advice(
        "Read the short responses. If they skip the work, look for what rewards that: a length penalty, a format "
        "reward that an empty answer earns, or a grader that accepts a guess."
    ),
)

_MORE_TRUNCATED = Shift(
    ("truncated_share",),
    UP,
    listed=lambda run, before, after: after > _MOST and after - before > _MOST / 2,
    matters=lambda run, before, after: after - before > _MOST and run["truncated_share"].level() > _NEARLY_ALL,
)


def _or_from_the_start(shift: Shift, high: float, *, matters: bool) -> Watch:
    """A series that has been `high` all along has left no level, and yet is a symptom until it has halved."""
    [metric] = shift.metrics

    def watch(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
        series = run[metric]
        if episode is not None and episode.before is None:
            return episode if series.level(PATIENCE) > high / 2 else None
        if (episode := shift(run, episode, quiet_since)) is None and series.last > high:
            level, since = series.level(2 * PATIENCE), series.began(lambda value: value > high / 2)
            if level > high and run.curves[metric].trend.count <= KEPT:
                return Episode(metric, int(max(since, quiet_since + 1)), run.step, None, level, matters)
        return episode

    return watch


def _truncation_words(run: Run, episode: Episode) -> str:
    before = "" if episode.before is None else f", where {percent(episode.before)} did before"
    return (
        f"From step {episode.since}, {percent(episode.after or 0)} of the responses reached the length limit{before}."
    )


TRUNCATION = SymptomRule(
    "truncation",
    ("truncated_share",),
    # Some tasks are learnt in spite of a limit that cuts nearly all responses off from the start.
    _with_pushers("truncation", _or_from_the_start(_MORE_TRUNCATED, _NEARLY_ALL, matters=False)),
    _truncation_words,
    _advice(_RUNS_ON),
)


def _new_level(run: Run, before: float, after: float) -> bool:
    """A norm that sank as the policy grew sure, and has come back, has not grown.

    Nor can a run's first few norms be its level: with small batches, the norm jumps between levels far apart.
    """
    return len(run[NORM].values) >= 2 * PATIENCE and after > 2 * run[NORM].at_first


NORM_GROWTH = SymptomRule(
    "norm_growth",
    ("grad_norm",),
    Shift((NORM,), UP, factor=_CLEAR, listed=_new_level, matters=lambda run, before, after: after > TENFOLD * before),
    _GREW,
    _lower_rate(
        "Look for what has grown: the scale of the rewards, a term of the loss, or the gap to the rollout engine. If "
        "none has,",
        "GradLoc's profiles show which tokens hold the gradient.",
    ),
    company=("entropy_rise", "kl_growth", "gap_growth"),
)

# It starts at 0 and grows by many factors of ten in any run, so only its own size says something.
_MORE_KL = Shift(
    ("kl",),
    UP,
    factor=_CLEAR,
    listed=lambda run, before, after: after > _NAT / 2,
    matters=lambda run, before, after: after > 2 * _NAT,
)
KL_GROWTH = SymptomRule(
    "kl_growth",
    ("kl",),
    _or_from_the_start(_MORE_KL, 2 * _NAT, matters=True),
    "From step {since} the {what} rose to {after} nats a token.",
    _lower_rate("Read the latest responses. If they have degenerated, resume from before, and", ""),
)


def entropy_factor(run: Run) -> float:
    """The factor by which the entropy has risen. Unlikely tokens round worst, so a sound gap grows as much."""
    now, first = run["entropy"].last, run["entropy"].at_first
    return now / first if now > first > 0 else 1.0


GAP_GROWTH = SymptomRule(
    "gap_growth",
    ("gap", "probability_gap"),
    Shift(
        ("gap", "probability_gap"),
        UP,
        factor=_CLEAR,
        listed=lambda run, before, after: after > AGREES,
        matters=lambda run, before, after: (
            after > max(TENFOLD * before * entropy_factor(run), AGREES_IN_16_BITS) and not lag_is_sound(run)
        ),
    ),
    _ROSE,
    lambda host: (
        Option(f"Check that the engine gets the trainer's weights. If it does: {CAP_WEIGHTS.text}", CAP_WEIGHTS.change),
        Option("Check that the engine gets the trainer's weights, and samples in the trainer's precision."),
    ),
)


def _zero_gradient(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
    """Steps whose rewards are known to be equal do not count: they are the matter of the cause `no_signal`."""
    streak = run.streak(ZERO_NORM)
    if streak.length < PATIENCE or not streak.unusual or not run["grad_norm"].values:
        return None
    episode = episode or Episode("grad_norm", streak.since, run.step, None, 0.0)
    # A run that has learnt may have solved its task, or its log may round a small norm to 0.
    explained = progress.risen(run) and ("equal_rewards" not in run.streaks or not streak.tried)
    if episode.matters != (matters := streak.length >= COLD_START and not explained):
        episode.matters, episode.seen = matters, run.step
    return episode


ZERO_GRADIENT = SymptomRule(
    "zero_gradient",
    ("grad_norm",),
    _zero_gradient,
    "From step {since} the gradient norm was 0.",
    _advice(
        "Check whether the rewards of a prompt's responses differ. If they do, look for what takes the tokens out of "
        "the loss: a mask for truncated responses, importance weights of 0, or frozen weights."
    ),
)


def _nonfinite(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
    """It matters once it is in most steps, unless a loss scale is just coming down."""
    shares = run[NONFINITE]
    if episode is None and not shares.last > 0:
        return None
    if not any(shares.values[-PATIENCE:]):
        return None
    episode = episode or Episode(NONFINITE, run.step, run.step)
    often = sum(shares.latest(PATIENCE)) > PATIENCE * _MOST or min(shares.latest(SHORTEST) or [0]) >= _MOST
    routine = overflows_are_routine(run) or not (shares.last or episode.matters)
    if episode.matters != (matters := often and not routine):
        episode.matters, episode.seen = matters, run.step
    return episode


def _nonfinite_words(run: Run, episode: Episode) -> str:
    last = run.series[NONFINITE]
    steps = [step for step, share in zip(last.steps, last.values, strict=True) if share and step >= episode.since]
    when = f"At step {episode.since}" if steps == [episode.since] else f"From step {episode.since}"
    what = "the gradient" if run.totals.get("updates") or run.streak(OVERFLOWS).length else "the gradient or the loss"
    return f"{when} {what} was NaN or infinite{'' if len(steps) < 2 or last.last else ' at times'}."


NONFINITE_VALUES = SymptomRule(
    "nonfinite",
    ("grad_norm", "loss"),
    _nonfinite,
    _nonfinite_words,
    _advice("If you train in float16, use bfloat16. Otherwise look for a NaN in the rewards or in the loss."),
)

# In the order in which they are watched. Of symptoms with one onset, the earlier here is told first.
_ALL = (
    *(NONFINITE_VALUES, NORM_GROWTH, ENTROPY_RISE, KL_GROWTH, GAP_GROWTH, ENTROPY_COLLAPSE, LENGTH_GROWTH),
    *(LENGTH_COLLAPSE, TRUNCATION, REWARD_FALL, VALIDATION_FALL, ZERO_GRADIENT, NO_PROGRESS),
)
SYMPTOMS: dict[str, SymptomRule] = {each.name: each for each in _ALL}
CURVES = {
    metric: watch.factor is not None
    for watch in (_REWARD_FALLS, _LONGER, _MORE_TRUNCATED, _MORE_KL, *(each.watch for each in _ALL))
    if isinstance(watch, Shift)
    for metric in watch.metrics
}
"""The metrics whose level is followed, and whether by factors."""

"""Symptoms of what the policy writes: its entropy, and the length of its responses."""

import math

from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.selection import note_pushers
from gradloc._diagnose.shift import DOWN, UP, Shift
from gradloc._diagnose.symptoms.rule import (
    CLEAR,
    FELL,
    MOST,
    NAT,
    ROSE,
    TENFOLD,
    SymptomRule,
    Watch,
    in_words,
    or_from_the_start,
    with_lower_rate,
)
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import percent
from gradloc._names import SymptomName

_FEW_TOKENS = 16  # a response of this length has room for an answer, but for no reasoning
_NEARLY_ALL = 0.9  # of the responses

ENTROPY_RISE = SymptomRule(
    "entropy_rise",
    ("entropy",),
    Shift(
        ("entropy",),
        UP,
        factor=math.sqrt(CLEAR),
        listed=lambda run, before, after: after - before > NAT / CLEAR,
        matters=lambda run, before, after: after > min(before + NAT, TENFOLD * max(before, run["entropy"].at_first)),
    ),
    ROSE,
    with_lower_rate(
        "Read the latest responses. If they turn into noise, resume from before, turn any entropy bonus off, and", ""
    ),
)

ENTROPY_COLLAPSE = SymptomRule(
    "entropy_collapse",
    ("entropy",),
    Shift(
        ("entropy",), DOWN, factor=TENFOLD, listed=lambda run, before, after: after < run["entropy"].at_first / CLEAR
    ),
    FELL,
    in_words("Check whether the responses to a prompt still differ. If not, try an upper clip range of 0.28."),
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
LONGER = Shift(("length",), UP, factor=math.sqrt(CLEAR), matters=_at_the_limit)
LENGTH_GROWTH = SymptomRule(
    "length_growth",
    ("length",),
    _with_pushers("length_growth", LONGER),
    ROSE,
    in_words(_RUNS_ON),
)

_SHORTER = Shift(
    ("length",),
    DOWN,
    factor=2,
    matters=lambda run, before, after: after < _FEW_TOKENS < before / CLEAR or after < before / TENFOLD / CLEAR,
)
LENGTH_COLLAPSE = SymptomRule(
    "length_collapse",
    ("length",),
    _with_pushers("length_collapse", _SHORTER),
    FELL,
    in_words(
        "Read the short responses. If they skip the work, look for what rewards that: a length penalty, a format "
        "reward that an empty answer earns, or a grader that accepts a guess."
    ),
)

MORE_TRUNCATED = Shift(
    ("truncated_share",),
    UP,
    listed=lambda run, before, after: after > MOST and after - before > MOST / 2,
    matters=lambda run, before, after: after - before > MOST and run["truncated_share"].level() > _NEARLY_ALL,
)


def _truncation_words(run: Run, episode: Episode) -> str:
    start, after = f"From step {episode.since}", percent(episode.after or 0)
    if episode.before is None:
        return f"{start}, {after} of the responses reached the length limit."
    return f"{start} the share of responses that reach the length limit rose from {percent(episode.before)} to {after}."


TRUNCATION = SymptomRule(
    "truncation",
    ("truncated_share",),
    # Some tasks are learnt in spite of a limit that cuts nearly all responses off from the start.
    _with_pushers("truncation", or_from_the_start(MORE_TRUNCATED, _NEARLY_ALL, matters=False)),
    _truncation_words,
    in_words(_RUNS_ON),
)

"""Causes in the rows themselves: the trainer scores another text than the one that the engine sampled."""

import math
from statistics import fmean

from gradloc._diagnose import shared_causes as shared
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.gap import CONFINED, where_the_gap_lies
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.rules.passes import TRACE
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.symptoms.rule import AGREES
from gradloc._diagnose.wording import number, percent

SURE = 5
"""Standard errors. Chance gives that less than once in a million steps."""
_SHIFT_LEAVES = 0.1  # of the squared gap, at most. Any wide gap can shrink a little by chance
_UNLIKELY_SHARE = 0.06  # of tokens that are far too unlikely. A policy's own samples stay well under it
_LEAST_UNLIKELY = 0.005  # a tenth of the most that they can have, and more than the study's sound runs keep up
_MORE_UNLIKELY = 4  # harder data raises that share about as much as it raises the surprise, and not this much more
_MORE_SURPRISE = 1.25  # than the entropy. A mean over responses can differ that much from one over tokens
_BASELINE = "unsampled_share_before"


@rule(Kind.INVARIANT, "gap_when_shifted")
def misaligned_log_probs(run: Run) -> Found:
    left, gap = run["gap_when_shifted"], run["gap"].last
    if not gap > AGREES or (since := left.twice(lambda part: part * part < _SHIFT_LEAVES)) is None:
        return None
    return Cause(
        "misaligned_log_probs",
        f"The rollout's log-probs differ from the trainer's by {number(gap)} nats a token, but by only "
        f"{number(left.last * gap)} from those one position over.",
        (Option("Shift the rollout's log-probs by one position, so that each belongs to its own token."),),
    ), since


@rule(Kind.INVARIANT, "filler_share")
def filler_tokens(run: Run) -> Found:
    shares = run["filler_share"]
    if (since := shares.twice(lambda share: share > TRACE)) is None:
        return None
    return shared.unsampled_tokens(
        f"{percent(shares.last)} of the tokens in the loss have a rollout log-prob of exactly 0, although the trainer "
        "finds them unlikely: the engine never sampled them."
    ), since


@rule(Kind.MECHANISM, "unsampled_share")
def unsampled_tokens(run: Run) -> Found:
    shares = run["unsampled_share"]
    if (since := shares.twice(lambda share: share > _UNLIKELY_SHARE)) is None:
        return None
    return shared.unsampled_tokens(
        f"{percent(shares.last)} of the tokens in the loss are so unlikely that the policy cannot have sampled that "
        "many of them."
    ), since


@rule(Kind.MECHANISM, "unsampled_share")
def more_unlikely_tokens(run: Run) -> Found:
    """Without rollout log-probs: from one step to the next, far more tokens are ones that the policy hardly says."""
    shares, surprises, totals = run["unsampled_share"], run["surprise"].values, run.totals
    if not shares.last > max(_LEAST_UNLIKELY, 2 * totals.get(_BASELINE, 0)) or run["gap"].values:
        totals.pop(_BASELINE, None)
        return None
    if _BASELINE not in totals:
        earlier, least = shares.values[-PATIENCE - 2 : -2], min(shares.values[-2:])
        if len(earlier) < 2 or not (surprise := fmean(surprises[-PATIENCE - 2 : -2] or [0])) > 0:
            return None
        usual, tokens = fmean(earlier), max(run["tokens"].last, 1)
        bound = max(_MORE_UNLIKELY * usual * max(min(surprises[-2:]) / surprise, 1), _LEAST_UNLIKELY)
        error = math.sqrt(max(usual, 1 / tokens) / tokens)  # of a Poisson count
        if not least > max(bound, usual + SURE * error):
            return None
        totals[_BASELINE] = usual
    return shared.unsampled_tokens(
        f"The share of tokens that the policy hardly ever says jumped from {percent(totals[_BASELINE])} to "
        f"{percent(shares.last)} of the loss, far more than harder prompts would bring."
    ), shares.steps[-2]


@rule(Kind.MECHANISM, "surprise")
def surprise_above_entropy(run: Run) -> Found:
    """The mean of minus the log-prob of a policy's own samples is its entropy. This needs the host's entropy."""
    surprise, entropy = run["surprise"].last, run["entropy"].last
    above = surprise > _MORE_SURPRISE * entropy + SURE * run["surprise_error"].last + AGREES
    if not (above or "too_surprising" in run.streaks) or run["gap"].values or run.host.expected_lag:
        return None
    (streak := run.streak("too_surprising")).add(run.step, holds=above)
    if streak.length < 2:
        return None
    return shared.unsampled_tokens(
        f"The tokens in the loss have a mean log-prob of -{number(surprise)}, where the policy's entropy is "
        f"{number(entropy)} nats. For its own samples the two are the same size, so it did not sample all of these."
    ), streak.since


@rule(Kind.MECHANISM, "rows_apart_share")
def prompt_mismatch(run: Run) -> Found:
    """Other weights widen the gap everywhere. Another prompt does so in its own rows, and most at their start."""
    where = where_the_gap_lies(run)
    if where or CONFINED in run.series:
        run.add(CONFINED, bool(where), run.step)
    # Not every batch need hold such a prompt.
    series = run[CONFINED]
    steps = [step for step, shown in zip(series.steps[-PATIENCE:], series.values[-PATIENCE:], strict=True) if shown]
    if not where or len(steps) < 2 or "stale_rollout" in run.evidence:
        return None
    text = (
        "Compare the prompt's token ids that the engine got with those in the batch: the chat template, special "
        "tokens, truncation and the order of the rows. If they are equal, check the replica that sampled those rows."
    )
    explanation = f"{where} That is what happens when the engine and the trainer see different prompts."
    return Cause("prompt_mismatch", explanation, (Option(text),)), steps[0]

"""Causes in the trainer's own forward and backward passes."""

from statistics import median

from gradloc._diagnose import shared_causes as shared
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.gap import is_confined
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.run import Run
from gradloc._diagnose.symptoms.rule import AGREES, AGREES_IN_16_BITS
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent

TRACE = 0.01
"""A share that should be exactly 0 is a mistake above this, and may be rounding or a stray token below it."""
_LOUD = 5  # sound ranks differ by less than half this factor, through their rows alone


@rule(Kind.MECHANISM, "nonfinite_old_log_probs")
def nonfinite_old_log_probs(run: Run) -> Found:
    if not (count := run["nonfinite_old_log_probs"].last):
        return None
    return Cause(
        "nonfinite",
        f"The old log-probs are NaN or infinite at {count:.0f} unmasked token(s). The loss can give such a token a "
        "gradient of zero, so no spike need show it.",
        (Option("Look for an overflow in the pass that computes the old log-probs."),),
    ), run.step


@rule(Kind.INVARIANT, "padding_signal")
def padding(run: Run) -> Found:
    shares = run["padding_signal"]
    if (since := shares.twice(lambda share: share > TRACE)) is None:
        return None
    text = f"{percent(shares.last)} of the backward signal lies at masked input positions, where it should be 0."
    return shared.padding(text), since


@rule(Kind.INVARIANT, "loudest_rank_gain")
def one_rank(run: Run) -> Found:
    gains, ranks = run["loudest_rank_gain"], run["loudest_rank"].latest(SHORTEST)
    if len(gains.streak(lambda gain: gain >= _LOUD)) < SHORTEST or len(set(ranks)) != 1:
        return None
    # Rows that the policy did not write can be as loud, and a data loader can hand them to one rank every time.
    if is_confined(run) or any(each.cause == "unsampled_tokens" for each in run.evidence.values()):
        return None
    return shared.one_rank(
        int(ranks[0]),
        f"In three batches in a row, the backward pass on rank {ranks[0]:.0f} made "
        f"{number(median(gains.latest(SHORTEST)))} times as much of its rows as that on the other ranks. Its rows were "
        "new each time, so the data is not the reason.",
    ), gains.began(lambda gain: gain >= _LOUD)


@rule(Kind.INVARIANT, "pass_gap")
def pass_mismatch(run: Run) -> Found:
    gaps, least = run["pass_gap"], AGREES_IN_16_BITS if run["precision_bits"].last < 32 else AGREES
    if (since := gaps.twice(lambda gap: gap > least)) is None:
        return None
    # Under a lag, a loop may take the old log-probs when it samples. They then agree with the rollout's, as both did
    # with the training pass before the first update.
    if run.host.engine_lag and gaps.first[0] <= least and not run["gap"].last > gaps.last / 2:
        return None
    text = (
        "Make the two passes the same: check that attention does not cross packed rows, that dropout is off, and that "
        "both use the same temperature and weights."
    )
    return Cause(
        "pass_mismatch",
        f"Before any update, the training pass's log-probs differ from the old ones by {number(gaps.last)} nats a "
        "token. The ratio should be exactly 1 there, so the learning rate cannot be the reason.",
        (Option(text),),
    ), since

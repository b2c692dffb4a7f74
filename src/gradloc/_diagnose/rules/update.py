"""Causes in how far an update moves the policy. A move is the KL divergence of one batch's updates, for each token."""

from statistics import fmean, median

from gradloc._diagnose import progress
from gradloc._diagnose import shared_causes as shared
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.intake import ESTIMATED_MOVE, MEASURED_MOVE, WATCHED
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.symptoms import SYMPTOMS
from gradloc._diagnose.symptoms.rule import TENFOLD
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent

WORST_MOVE = "worst_move"
"""A total: the move that `step_size` last quoted."""
_MOVES = 8  # the batches over which the step size is judged
_AHEAD = 2.0  # a warm-up is followed no further than to this multiple of its present rate, or rounding would count


def _level(moves: list[float], *, fell: bool) -> float:
    """Single moves are far apart, so the largest counts as the next; unless it may have ended a young run alone."""
    window = sorted(moves[-_MOVES:])
    if fell and len(moves) < _MOVES:
        return fmean(window)
    return (sum(window[:-1]) + window[-2]) / len(window) if len(window) >= SHORTEST else 0.0


@rule(Kind.MECHANISM, MEASURED_MOVE, ESTIMATED_MOVE, WATCHED)
def step_size(run: Run) -> Found:
    measured = bool(run[MEASURED_MOVE].values)
    series, too_far = run[MEASURED_MOVE if measured else ESTIMATED_MOVE], shared.too_far(run["length"].at_first)
    moves = series.values
    if max(moves[-_MOVES:], default=0) < too_far:
        return None
    fell = run.fell or progress.started_higher(run)
    if (level := _level(moves, fell=fell)) < too_far:
        return None
    # A run moves as it learns, and Adam's first steps are its longest. But such moves let up: where they never do, the
    # reward rises at first all the same, and then collapses. Estimates are too uneven to show a calming.
    learning = progress.climbing(run) and min(series.latest(_MOVES // 2) or [0]) < too_far
    calmed = measured and median(moves[-SHORTEST:]) < too_far and not progress.sagging(run)
    if level < TENFOLD * too_far and (learning or calmed) and not fell and not run.held("step_size"):
        return None
    # A policy that has collapsed moves little, so the advice goes by the worst.
    levels = {step: _level(moves[: end + 1], fell=fell) for end, step in enumerate(series.steps)}
    onset = min(step for step, each in levels.items() if each >= too_far)
    worst = run.totals[WORST_MOVE] = max(levels.values())
    words = "Averaged over a few batches, each batch's updates have moved the policy by a KL divergence of up to"
    if not measured:
        words = (
            "By a rough estimate over a few batches, each batch's update has moved the policy by a KL divergence of "
            "up to"
        )
    since = min(step for step, move in zip(series.steps[-_MOVES:], moves[-_MOVES:], strict=True) if move >= too_far)
    since = min(since, run.evidence["step_size"].since) if "step_size" in run.evidence else since
    # A trainer's own figure is rough, and grows with whatever makes the gradient grow.
    if WATCHED not in run.values and (norm := run.symptoms.get("norm_growth")) and norm.since < since - PATIENCE:
        text = f"{words} {number(worst)} nats a token, but only after the gradient norm began to grow."
        return Cause("unknown", text, SYMPTOMS["norm_growth"].options(run.host)), since
    warm_up = next(iter(run["warm_up"].from_step(onset)), None)
    return shared.step_size(words, worst, too_far, run.host, warm_up), since


@rule(Kind.OUTLOOK, "warm_up")
def steep_warm_up(run: Run) -> Found:
    """The moves grow with the square of the rate, so a warm-up shows where it leads before it does harm."""
    if not 0 < (reached := run["warm_up"].last) < 1:
        return None
    level, growth = run[MEASURED_MOVE].level(_MOVES), min(1 / reached, _AHEAD)
    if not (ahead := level * growth**2) >= (too_far := shared.too_far(run["length"].at_first)):
        return None
    words = (
        "The warm-up is not over, and each batch's updates already move the policy by a KL divergence of "
        f"{number(level)}. At {percent(reached * growth)} of the configured learning rate, expect about"
    )
    return shared.step_size(words, ahead, too_far, run.host, reached), run.step

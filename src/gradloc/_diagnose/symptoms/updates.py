"""Symptoms of the gradient, and of how far the policy is from its reference and its rollout engine."""

from gradloc._diagnose import progress
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import CAP_WEIGHTS
from gradloc._diagnose.gap import lag_is_sound
from gradloc._diagnose.intake import NONFINITE, NORM, OVERFLOWS, ZERO_NORM, overflows_are_routine
from gradloc._diagnose.progress import COLD_START
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.shift import UP, Shift
from gradloc._diagnose.symptoms.rule import (
    AGREES,
    AGREES_IN_16_BITS,
    CLEAR,
    GREW,
    MOST,
    NAT,
    ROSE,
    TENFOLD,
    SymptomRule,
    in_words,
    or_from_the_start,
    with_lower_rate,
)
from gradloc._diagnose.trend import SHORTEST


def _new_level(run: Run, before: float, after: float) -> bool:
    """A norm that sank as the policy grew sure, and has come back, has not grown.

    Nor can a run's first few norms be its level: with small batches, the norm jumps between levels far apart.
    """
    return len(run[NORM].values) >= 2 * PATIENCE and after > 2 * run[NORM].at_first


NORM_GROWTH = SymptomRule(
    "norm_growth",
    ("grad_norm",),
    Shift((NORM,), UP, factor=CLEAR, listed=_new_level, matters=lambda run, before, after: after > TENFOLD * before),
    GREW,
    with_lower_rate(
        "Look for what has grown: the scale of the rewards, a term of the loss, or the gap to the rollout engine. If "
        "none has,",
        "GradLoc's profiles show which tokens hold the gradient.",
    ),
    company=("entropy_rise", "kl_growth", "gap_growth"),
)

# It starts at 0 and grows by many factors of ten in any run, so only its own size says something.
MORE_KL = Shift(
    ("kl",),
    UP,
    factor=CLEAR,
    listed=lambda run, before, after: after > NAT / 2,
    matters=lambda run, before, after: after > 2 * NAT,
)
KL_GROWTH = SymptomRule(
    "kl_growth",
    ("kl",),
    or_from_the_start(MORE_KL, 2 * NAT, matters=True),
    "From step {since} the {what} rose to {after} nats a token.",
    with_lower_rate("Read the latest responses. If they have degenerated, resume from before, and", ""),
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
        factor=CLEAR,
        listed=lambda run, before, after: after > AGREES,
        matters=lambda run, before, after: (
            after > max(TENFOLD * before * entropy_factor(run), AGREES_IN_16_BITS) and not lag_is_sound(run)
        ),
    ),
    ROSE,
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
    in_words(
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
    often = sum(shares.latest(PATIENCE)) > PATIENCE * MOST or min(shares.latest(SHORTEST) or [0]) >= MOST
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
    in_words("If you train in float16, use bfloat16. Otherwise look for a NaN in the rewards or in the loss."),
)

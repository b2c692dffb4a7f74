"""Causes between the rollout engine and the trainer. The gap is the difference between their log-probs.

These rules need GradLoc's own measurements. A trainer's log has only the gap's size, which fits all of them.
"""

from statistics import median

from gradloc._diagnose import shared_causes as shared
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import CAP_WEIGHTS, Cause
from gradloc._diagnose.routing import behind_gap
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.rules.passes import TRACE
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.symptoms import AGREES, AGREES_IN_16_BITS, entropy_factor
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent

_FAR_APART = 0.5  # nats that no rounding gives, even if the gap has been there from the start
_GROWN = 3  # rounding alone makes the gap swing about twofold, so it has to grow by this factor
_SHIFT_LEAVES = 0.1  # of the squared gap, at most. Any wide gap can shrink a little by chance
_ONE_SIDED = -0.85  # the mean gap over its mean size is -1 under truncated sampling, and about 0 under rounding
_BENT = 0.75  # a wrong temperature gives about 0.9, on a pretrained model too. An engine that is behind gives about 0.6
_DIRECTED = (
    0.08  # in the study a stale engine's gap correlates 0.1 to 0.2 with the advantage, a coarse one's under 0.04
)
_UNLIKELY_SHARE = 0.06  # of tokens that are far too unlikely. A policy's own samples stay well under it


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


@rule(Kind.MECHANISM, "gap_one_sided")
def truncated_sampling(run: Run) -> Found:
    gap = run["gap"].last
    if not AGREES < gap < 1 or (since := run["gap_one_sided"].twice(lambda side: side < _ONE_SIDED)) is None:
        return None
    options = (
        Option("Sample from the whole distribution.", "sample_untruncated"),
        Option(
            "The settings pass no top-p or top-k to the engine, so check its own defaults for them, and for min-p.",
            only_if_on="sample_untruncated",
        ),
    )
    return Cause(
        "truncated_sampling",
        f"The rollout's log-probs lie above the trainer's for nearly every token, by about {number(gap)} nats. That is "
        "what top-p or top-k does when the engine renormalizes, and it biases every importance weight.",
        options,
    ), since


@rule(Kind.MECHANISM, "gap_bend")
def temperature_mismatch(run: Run) -> Found:
    gaps, bends = run["gap"].latest(SHORTEST), run["gap_bend"].latest(SHORTEST)
    if not gaps or not bends or min(gaps) < AGREES or not (min(bends) > _BENT or max(bends) < -_BENT):
        return None
    # Training sharpens a policy too, so an engine that is far behind bends the same way. But it shows as stale first.
    if run.held("stale_rollout"):
        return None
    options = (
        Option("Take the engine's log-probs and the trainer's at the same temperature.", "same_temperature"),
        Option(
            "The settings give both the same temperature, so look for another in your sampling code or in the engine's "
            "generation config.",
            only_if_on="same_temperature",
        ),
    )
    return Cause(
        "temperature_mismatch",
        f"The rollout's log-probs differ from the trainer's by {number(gaps[-1])} nats a token, and the difference "
        f"follows how likely the token is (correlation {bends[-1]:.2f}). The engine reports them at a "
        f"{'higher' if bends[-1] > 0 else 'lower'} temperature than the trainer uses.",
        options,
    ), run["gap_bend"].began(lambda bend: abs(bend) > _BENT)


def _direction(run: Run, gaps: list[float]) -> float:
    """The correlation of the latest `gaps` with the advantage. A trainer that is ahead prefers the better responses."""
    correlations = run["gap_with_advantage"].latest(len(gaps))
    return sum(gap * each for gap, each in zip(gaps, correlations, strict=False)) / sum(gaps)


@rule(Kind.MECHANISM, "gap", own=True)
def stale_rollout(run: Run) -> Found:
    """An engine that agreed with the trainer has drifted off. The evidence is pooled over the steps since then.

    A coarse engine's gap swings widely too, but about one level, and in no direction.
    """
    series = run["gap"]
    if series.last < AGREES:
        return None
    lowest = min([each for each in (*series.first, *series.values) if each > 0])
    usual = lowest * entropy_factor(run)

    def apart(gap: float) -> bool:
        return gap > max(_GROWN / 2 * usual, AGREES / PATIENCE)

    gaps = series.streak(apart)
    if lowest > AGREES_IN_16_BITS or len(gaps) < SHORTEST or (level := series.level()) < _GROWN * usual:
        return None
    if not run.held("stale_rollout"):
        first, second, third = gaps[-SHORTEST:]
        climbs = first < second == max(gaps[:-1]) < third and _GROWN / 2 * first < third < _GROWN * second
        directed = _direction(run, gaps[-2 * PATIENCE :]) > _DIRECTED
        # It has to leave the range in which it swung before.
        agreed = max((gap for gap in series.values[: -len(gaps)] if gap < AGREES_IN_16_BITS), default=lowest)
        if not (climbs or directed) or level < 2 * agreed or abs(run["gap_bend"].level()) > _BENT:
            return None
    return Cause(
        "stale_rollout",
        f"The gap between the rollout's log-probs and the trainer's has grown from {number(lowest)} to "
        f"{number(series.last)} nats a token as the policy was trained. The engine is not following it.",
        (Option("Check that the engine gets the trainer's weights after each update, adapters included."),),
    ), series.began(apart)


@rule(Kind.CIRCUMSTANTIAL, "gap", own=True)
def engine_mismatch(run: Run) -> Found:
    series = run["gap"]
    if series.last < AGREES_IN_16_BITS:
        return None
    gap, first = series.level(PATIENCE // 2), series.at_first
    wide = max(AGREES_IN_16_BITS, _GROWN * first * entropy_factor(run))
    if not ((grown := gap > wide) or min(gap, first) > _FAR_APART):
        return None
    course = f"has grown from {number(first)} to" if grown else "has been large from the start, and is"
    sentence = f"The gap between the rollout's log-probs and the trainer's {course} {number(gap)} nats a token."
    since = series.began(lambda each: each > (wide if grown else AGREES_IN_16_BITS))
    if cause := behind_gap(run, sentence):
        return cause, since
    if not grown or median(run["gap_with_advantage"].values[-PATIENCE // 2 :] or [0]) > _DIRECTED / 2:
        test = (
            "Score one batch right after loading the trainer's weights into the engine: only a stale engine's gap goes."
        )
        return Cause("unknown", f"{sentence} That fits both engine_mismatch and stale_rollout.", (Option(test),)), since
    options = (CAP_WEIGHTS, Option("Sample in the trainer's precision, with no quantization."))
    explanation = f"{sentence} It has no direction, as when the engine's numerics differ."
    return Cause("engine_mismatch", explanation, options), since

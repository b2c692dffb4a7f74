"""The causes of a run that show in the gap: the difference between the rollout's log-probs and the trainer's."""

import math
from statistics import median

from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import CAP_WEIGHTS, Cause
from gradloc._diagnose.history import KEPT, History
from gradloc._diagnose.routing import behind_gap
from gradloc._diagnose.run import Finding, Run
from gradloc._diagnose.wording import number

GAP, _BEND, _DIRECTION = "pipeline/gap", "pipeline/gap_bend", "pipeline/gap_with_advantage"
# Log-probs that differ by less than this, as a root mean square in nats, agree. In 16 bits, passes that batch their
# rows in another way differ by up to about 0.1, and mixtures of experts by most.
SAME, SAME_IN_16_BITS = 0.02, 0.15
# A gap that no rounding gives, even if it has been there from the start.
_FAR_APART = 0.5
# A wrong temperature gives a bend of about 0.9, on a pretrained model too. An engine that is behind gives about 0.6.
_BENT = 0.75
# On the tiny model, a stale engine's gap has a correlation of 0.1 to 0.2 with the advantage, and a coarse engine's of
# under half this.
_DIRECTED = 0.08


def misaligned_log_probs(run: Run) -> Finding:
    # The shift must remove nine tenths of the squared gap. Any wide gap can shrink a little by chance.
    shifted, gap = run.twice("pipeline/gap_when_shifted", lambda ratio: ratio**2 < 0.1), run.history.level(GAP, 1)
    if shifted is None or not gap > SAME:
        return None
    ratio, since = shifted
    return Cause(
        "misaligned_log_probs",
        f"The rollout's log-probs differ from the trainer's by {number(gap)} nats a token, but by only "
        f"{number(ratio * gap)} from those one position over.",
        (Option("Shift the rollout's log-probs by one position, so that each belongs to its own token."),),
    ), since


def truncated_sampling(run: Run) -> Finding:
    one_sided, gap = run.twice("pipeline/gap_one_sided", lambda side: side < -0.85), run.history.level(GAP, 1)
    if one_sided is None or not SAME < gap < 1:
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
    ), one_sided[1]


def temperature_mismatch(run: Run) -> Finding:
    gaps, bends = run.history.last(GAP, 3), run.history.last(_BEND, 3)
    if not gaps or not bends or min(gaps) < SAME or not (min(bends) > _BENT or max(bends) < -_BENT):
        return None
    # Training sharpens a policy too, so an engine that is far behind bends the same way. But it shows as stale first.
    if "stale_rollout" in run.held:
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
    ), run.history.began(_BEND, lambda bend: abs(bend) > _BENT)


def stale_rollout(run: Run) -> Finding:
    """An engine that agreed with the trainer has drifted off. The evidence is pooled over the steps since then.

    A coarse engine's gap swings widely too, but about one level, and in no direction.
    """
    history = run.history
    lowest = min([*history.first(GAP), *(gap for gap in history.recent(GAP, KEPT) if gap < SAME)], default=math.inf)

    def apart(gap: float) -> bool:
        return gap > max(1.5 * lowest, SAME / 10)

    gaps = history.streak(GAP, apart)
    if lowest > SAME_IN_16_BITS or len(gaps) < 3 or (level := median(gaps[-3:])) < 3 * lowest or gaps[-1] < SAME:
        return None
    first, second, third = gaps[-3:]
    climbs = first < second == max(gaps[:-1]) < third and 1.5 * first < third < 4 * second
    directed = _direction(history, gaps[-20:]) > _DIRECTED and third > 2 * min(history.recent(GAP, 20))
    stays = "stale_rollout" in run.held and (level > 1.5 * gaps[0] or len(gaps) == KEPT)
    # Rounding alone makes the gap swing severalfold. It has to leave the range in which it swung before.
    agreed = [gap for gap in history.recent(GAP, KEPT)[: -len(gaps)] if gap < SAME_IN_16_BITS]
    beyond = level > 2 * max(agreed, default=lowest)
    if not (stays or (beyond and (climbs or directed) and not abs(history.level(_BEND, 3)) > _BENT)):
        return None
    return Cause(
        "stale_rollout",
        f"The gap between the rollout's log-probs and the trainer's has grown from {number(lowest)} to "
        f"{number(third)} nats a token as the policy was trained. The engine is not following it.",
        (Option("Check that the engine gets the trainer's weights after each update, adapters included."),),
    ), history.began(GAP, apart)


def _direction(history: History, gaps: list[float]) -> float:
    """The correlation of the latest `gaps` with the advantage. A trainer that is ahead prefers the better responses."""
    correlations = history.last(_DIRECTION, len(gaps))
    return sum(gap * each for gap, each in zip(gaps, correlations, strict=False)) / sum(gaps)


def engine_mismatch(run: Run) -> Finding:
    gap, first = run.history.level(GAP, 5), run.history.first(GAP)
    grown = bool(first) and gap > max(SAME_IN_16_BITS, 3 * median(first))
    if not (grown or gap > _FAR_APART):
        return None
    course = f"has grown from {number(median(first))} to" if grown else "has been large from the start, and is"
    sentence = f"The gap between the rollout's log-probs and the trainer's {course} {number(gap)} nats a token."
    wide = max(SAME_IN_16_BITS, 3 * median(first)) if grown else SAME_IN_16_BITS
    since = run.history.began(GAP, lambda each: each > wide, lull=2)
    if cause := behind_gap(run.history, sentence):
        return cause, since
    if not grown or run.history.level(_DIRECTION, 5) > _DIRECTED / 2:
        test = (
            "Score one batch right after loading the trainer's weights into the engine: only a stale engine's gap goes."
        )
        return Cause("unknown", f"{sentence} That fits both engine_mismatch and stale_rollout.", (Option(test),)), since
    options = (CAP_WEIGHTS, Option("Sample in the trainer's precision, with no quantization."))
    explanation = f"{sentence} It has no direction, as when the engine's numerics differ."
    return Cause("engine_mismatch", explanation, options), since

"""Causes in the terms that the loss has beside the policy's."""

import math
from statistics import correlation, linear_regression

from gradloc._diagnose import progress
from gradloc._diagnose import shared_causes as shared
from gradloc._diagnose.intake import WATCHED
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.run import Evidence, Run
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent

_RIVALS = 0.25  # of the advantages, or of the gradient: a bonus this large competes with the reward
_FELT = 0.01  # of the advantages: a smaller bonus, such as the usual 0.001, does not explain an explosion
_CREEPS = 1.5  # standard errors of a slope. Few are needed, since a bonus that rivals the reward is evidence itself


def _term_share(run: Run, term: str) -> float:
    return run.profile.terms.get(term, 0) if run.profile else 0


@rule(Kind.MECHANISM, WATCHED)
def auxiliary_loss(run: Run) -> Found:
    if run.profile is None or _term_share(run, "auxiliary") < 2 * _RIVALS:
        return None
    effects = [each.since for each in run.symptoms.values() if each.matters]
    effects += [run.evidence["step_size"].since] if "step_size" in run.evidence else []
    return (shared.lower_auxiliary_loss(run.profile.text), min(effects)) if effects else None


def _creep(entropies: list[float]) -> tuple[float, float] | None:
    """The ends of the line that fits them, if it rises. No single odd value can hide this."""
    places = range(len(entropies))
    if len(set(entropies)) < 2 * SHORTEST or correlation(places, entropies) * math.sqrt(places[-1]) < _CREEPS:
        return None
    slope, start = linear_regression(places, entropies)
    return start, start + slope * places[-1]


@rule(Kind.MECHANISM, "entropy")
def entropy_bonus(run: Run) -> Found:
    """Entropy rises under a bonus in healthy runs too. It is a cause only where it does harm, or rivals the reward."""
    logged = run["entropy_coefficient"].values
    if not (coefficient := logged[-1] if logged else run.host.number("entropy_coefficient") or 0) > 0:
        return None
    # Without their size, advantages are taken to be divided by their deviation.
    advantage = max(run["advantage_size"].first, default=0) or 1
    entropy, rise, share = run["entropy"], run.symptoms.get("entropy_rise"), _term_share(run, "entropy")
    if rise and (rise.matters or run.fell) and (coefficient > _FELT * advantage or share > _RIVALS):
        before, after, since = rise.before or 0, rise.after or 0, rise.since
    elif coefficient > _RIVALS * advantage and (run.fell or not (progress.risen(run) or progress.climbing(run))):
        if (ends := _creep(entropy.values)) is None:
            return (shared.entropy_bonus(found.explanation), found.since) if (found := _still_high(run)) else None
        (before, after), since = ends, entropy.steps[0]
    else:
        return None
    return shared.entropy_bonus(
        f"The entropy has risen from {number(before)} to {number(after)} under an entropy coefficient of "
        f"{number(coefficient)}, against advantages of about {number(advantage)}."
        + f" The entropy term holds {percent(share)} of the gradient."
        * (share > _RIVALS)
    ), since


def _still_high(run: Run) -> Evidence | None:
    """What was found before, if the entropy has only stopped rising."""
    return (
        run.evidence["entropy_bonus"]
        if run.held("entropy_bonus") and run["entropy"].level() > run["entropy"].at_first
        else None
    )

"""The cause `routing_mismatch`, for a spike and for a run: the rollout took other experts than the trainer.

Every mixture of experts has some routes that differ, so neither test rests on that alone.
"""

import math
from dataclasses import replace

from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import CAP_WEIGHTS, Cause
from gradloc._diagnose.evidence import Observed
from gradloc._diagnose.run import Run
from gradloc._diagnose.wording import number, percent
from gradloc._record import Expert

LEAST_GAP = math.log(2)
"""Where the trainer's log-prob is closer than this to the rollout's, the routes have nothing to explain."""

# A few flipped routes make most of a step's gap, so its share swings between 0 and 1. This many steps are pooled.
_POOLED = 20
# These say that two log-probs of one token disagree, and not why.
_DISAGREEMENTS = ("token_mismatch", "sequence_mismatch", "ratio_explosion")


def behind_disagreement(cause: Cause, observed: Observed) -> Cause:
    """A blamed thing's cause, in the light of its routes. They are to blame if the rollout's close most of the gap."""
    facts = observed.facts
    if cause.name not in _DISAGREEMENTS:
        return cause
    if "gap" in facts:
        before, after = abs(facts["gap"]), abs(facts["gap_on_rollout_routes"])
        test = f"On the rollout's routes, the gap of {number(before)} nats becomes {number(after)}"
        if after < before / 2:
            weights = (option for option in cause.options if option == CAP_WEIGHTS)
            return _routing_mismatch(f"{cause.explanation} {_where(observed)} {test}.", *weights)
        return replace(cause, explanation=f"{cause.explanation} {test}, so routing is not the reason.")
    if "routes_differ" in facts or "router_margin" not in facts:
        return cause
    margin = (
        f"Its router's margin is {number(facts['router_margin'])} in {facts['router_margin_layer']}, where "
        f"{number(facts['usual_router_margin'])} is usual. With a small margin the rollout may have taken other "
        "experts; only its routes would tell."
    )
    return replace(cause, explanation=f"{cause.explanation} {margin}")


def _where(observed: Observed) -> str:
    if "differing_route_share" in observed.facts:
        return f"{percent(observed.facts['differing_route_share'])} of this row's routes differ from the rollout's."
    if not (layers := observed.facts.get("routes_differ_in")):
        return "The trainer took other experts than the rollout at earlier positions."
    more = f" and {len(layers) - 4} more" * (len(layers) > 4)
    return f"The trainer took other experts for it than the rollout in {', '.join(layers[:4])}{more}."


def behind_gap(run: Run, gap: str) -> Cause | None:
    """For a run whose `gap` to the rollout is already known to be trouble, and is described in that sentence."""
    parts = run["routes_share_of_gap"].values[-_POOLED:]
    steps = list(zip(parts[::-1], run["gap"].values[::-1], strict=False))
    squared, share = sum(size**2 for _, size in steps), run["differing_routes"].level()
    if not (squared and share > 0 and (explained := sum(part * size**2 for part, size in steps) / squared) > 0.5):
        return None
    first = run["differing_routes"].at_first
    return _routing_mismatch(
        f"{gap} {percent(explained)} of it goes with routes on which the trainer took other experts than the rollout. "
        f"{percent(share)} of the routes differ, and {percent(first)} did at first.",
        CAP_WEIGHTS,
    )


def _routing_mismatch(explanation: str, *weights: Option) -> Cause:
    checking = "Routing replay is on, and yet the routes differ. Check that the rollout's reach every layer."
    options = (
        Option("Make the trainer take the rollout's experts (routing replay).", "replay_routes"),
        Option(checking, only_if_on="replay_routes"),
        *weights,
        Option("Sample in the trainer's precision, above all in the routers."),
    )
    return Cause("routing_mismatch", explanation, options)


def naming(expert: Expert | None) -> str:
    """A sentence on the expert that holds a spike; none if no expert does."""
    if expert is None:
        return ""
    return f"Expert {expert.number} of {expert.layer} holds {percent(expert.share)} of the gradient."

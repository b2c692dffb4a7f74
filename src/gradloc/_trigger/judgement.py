"""What the trigger says of one step, and how a sweep settles what it left open."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from gradloc._diagnose.evidence import Evidence
from gradloc._record import Profile

MARGIN = 5.0
"""How many times its median a quantity may be. It leaves room for a tenfold spike in a step of half the usual size."""

WIDE_MARGIN = 10.0
"""The same where there is little or nothing to compare with."""

DOUBLED = 2.0
"""A smaller change is never taken as a sign of anything: healthy steps differ by that much all the time."""

# Repeats of one token have the same gradient, so the few largest tokens may instead be all repeats of this many.
_REPEATED_TOKENS = 3


class Verdict(Enum):
    QUIET = auto()
    """Within the limit."""
    DOUBTFUL = auto()
    """Over the limit, by no more than a few healthy tokens can cause. A sweep decides."""
    AUDIT = auto()
    """Far above the clip limit, in a run that may have had no sound step to compare with. A sweep decides."""
    ORDINARY = auto()
    """Doubtful or audited, and cleared."""
    SUSPECT = auto()
    """Audited, with a sign of a fault. It is searched, and is a spike only if culprits explain its norm."""
    SPIKE = auto()


@dataclass(frozen=True)
class Limits:
    """Infinite while there is nothing to judge by."""

    tau: float = math.inf
    norm: float = math.inf
    learnt: bool = True  # False during the warm-up


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    limits: Limits = Limits()
    usual_norm: float = 0.0  # a doubtful step's, at the median level
    limit_without_largest: float = math.inf  # on its norm without its few largest tokens
    has_fault_sign: bool = False  # something besides the norm is unusual
    has_many_tokens: bool = False  # the gradient was expected to rest on far more tokens than a profile lists
    advantage_excess: float = 0.0  # over the most that the estimator can give, if that is known
    audited: bool = False


def is_real(profile: Profile | None) -> bool:
    """Whether forward passes confirm the gradient. Shares add up to 1 / k if the backward pass grew it k-fold."""
    return profile is not None and profile.total >= 1 / DOUBLED


def settle(judgement: Judgement, norm: float, evidence: Evidence) -> Judgement:
    """The verdict on a doubtful or audited step, after an attempt to sweep it."""
    decide = _after_audit if judgement.audited else _after_doubt
    return replace(judgement, verdict=decide(judgement, norm, evidence))


def settle_unswept(judgement: Judgement, norm: float) -> Judgement:
    """The verdict where the user has turned sweeps off. A sign of a fault then needs the usual margin too."""
    if judgement.audited:
        return Judgement(Verdict.QUIET)
    if norm <= (limit := MARGIN * judgement.usual_norm):
        return Judgement(Verdict.QUIET, replace(judgement.limits, norm=limit))
    return replace(judgement, verdict=Verdict.SPIKE)


def _after_doubt(judgement: Judgement, norm: float, evidence: Evidence) -> Verdict:
    if (profile := evidence.profile) is None:  # a failed sweep is no evidence, and most doubtful steps are healthy
        return Verdict.SPIKE if judgement.has_fault_sign else Verdict.ORDINARY
    sound = is_real(profile) and not evidence.faulty_input
    cleared = sound and _without_largest(norm, profile) <= judgement.limit_without_largest
    return Verdict.ORDINARY if cleared else Verdict.SPIKE


def _after_audit(judgement: Judgement, norm: float, evidence: Evidence) -> Verdict:
    """The clip limit only prompted the audit. The verdict rests on the step's own evidence."""
    suspect = judgement.has_fault_sign or evidence.faulty_input
    if (profile := evidence.profile) is not None:
        if profile.total < 1 / WIDE_MARGIN:
            return Verdict.SPIKE
        suspect |= judgement.has_many_tokens and _without_largest(norm, profile) < norm / DOUBLED
    return Verdict.SUSPECT if suspect else Verdict.ORDINARY


def _without_largest(norm: float, profile: Profile) -> float:
    repeated = profile.facets.get("token", [])[:_REPEATED_TOKENS]
    share = max(sum(each.share for each in profile.tokens), sum(each.share for each in repeated))
    return norm * math.sqrt(max(1 - share / profile.total, 0))

"""The causes that a single spike and a whole run can both show. The caller has the evidence, and gives its sentence."""

import math

from gradloc._diagnose.advice import Host, Option
from gradloc._diagnose.cause import Cause, lower, lower_rate
from gradloc._diagnose.wording import number, percent


def entropy_bonus(explanation: str) -> Cause:
    off = Option("Turn the entropy bonus off. If you need one, start a hundred times lower.", "no_entropy_bonus")
    elsewhere = Option("The entropy bonus is off in the settings, so look for one that your own loss adds.")
    return Cause("entropy_bonus", explanation, (off, elsewhere))


def kl_term(explanation: str, host: Host) -> Cause:
    """No other estimator is advised: the clamped one has a steeper gradient than the rest, short of its clamp."""
    return Cause("kl_term", explanation, (lower(host, "kl_coefficient", 10, "Lower the KL coefficient."),))


def lower_auxiliary_loss(explanation: str) -> Cause:
    text = (
        "Lower the coefficient of the auxiliary loss, such as a z-loss or a load-balancing loss, and check its value."
    )
    return Cause("auxiliary_loss", explanation, (Option(text),))


def padding(explanation: str) -> Cause:
    text = (
        "Pass the attention mask on to the model's attention, or remove the padding. A pad embedding of zero makes it "
        "worse, since RMSNorm blows it up."
    )
    return Cause("padding", explanation, (Option(text),))


def one_rank(rank: int, explanation: str) -> Cause:
    text = f"Take the device of data-parallel rank {rank} out of the job, and resume from before the trouble."
    return Cause("one_rank", explanation, (Option(text),))


def unsampled_tokens(explanation: str) -> Cause:
    text = (
        "Set the response mask to 0 for tool output, and for all else that the policy did not sample. Train on the "
        "engine's own token ids, and not on text that was tokenized again."
    )
    return Cause("unsampled_tokens", explanation, (Option(text),))


_LEAST_CUT, _MOST_CUT = 4, 20  # of the learning rate: less would hardly show, and more is beyond what a move can tell
_FAR_IN_LONG, _FAR_IN_SHORT = 0.01, 0.1


def too_far(length: float = 0) -> float:
    """The KL divergence for each token by which one batch's updates move a policy too far, if they keep doing so.

    Real runs, with responses of hundreds of tokens, have a median of 0.0001, and the limit is a hundred times that. In
    a response of a few tokens each one decides the reward, and the study's sound runs move by up to 0.1. In between,
    the limit is 2 nats for a whole response. Without a length it is the larger one.
    """
    return min(max(2 / length, _FAR_IN_LONG), _FAR_IN_SHORT) if length > 0 else _FAR_IN_SHORT


def step_size(measured: str, divergence: float, limit: float, host: Host, warm_up: float | None) -> Cause:
    """The divergence grows with the square of the step, and the advice aims at a tenth of the limit.

    A `warm_up` would go on to the configured rate, so that must lie well under the rate at which the trouble began.
    """
    factor, reason = min(max(math.sqrt(divergence / (limit / 10)), _LEAST_CUT), _MOST_CUT), ""
    if warm_up and _LEAST_CUT / warm_up > factor:
        factor, reason = _LEAST_CUT / warm_up, f" This showed when its warm-up had reached {percent(warm_up)}."
    smaller = lower_rate(host, factor, f"Lower the learning rate about {factor:.0f}-fold.{reason}")
    explanation = f"{measured} {number(divergence)} nats a token, where {limit:.2g} is already too far."
    return Cause("step_size", explanation, (smaller,))

"""The causes of a spike for which no token, row or input is blamed."""

import math

from gradloc._diagnose.advice import Host, Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.evidence import Evidence
from gradloc._diagnose.nonfinite import nonfinite_cause
from gradloc._diagnose.shared_causes import (
    entropy_bonus,
    kl_term,
    lower_auxiliary_loss,
    one_rank,
    padding,
)
from gradloc._diagnose.spike_causes import impossible_advantages, moved_too_far
from gradloc._diagnose.wording import number, percent, term_share, where_it_lies
from gradloc._search.run import Finding


def cause_of_whole(finding: Finding, evidence: Evidence, norm: float, host: Host) -> Cause:
    """For a spike for which nothing is blamed."""
    profile = evidence.profile
    if finding.faulty_rank is not None:
        return one_rank(
            finding.faulty_rank,
            f"On rank {finding.faulty_rank}, the backward pass makes far more of each row than on the others, and "
            "more than the forward passes account for. It does so for different rows, so the data is not the reason.",
        )
    if (
        not math.isfinite(norm)
        and finding.reason in (None, "budget", "backed_off")
        and (evidence.not_finite or finding.first_bad)
    ):
        first = min(finding.first_bad.values(), key=str, default=None)
        first_bad = None if first is None else (first.layer, first.direction)
        return nonfinite_cause(evidence.not_finite, first_bad, evidence, droppable=False)
    if finding.reason is not None:
        return _unattributed(finding.reason, host)
    if not math.isfinite(norm):
        return nonfinite_cause(None, None, evidence, droppable=False)
    if evidence.padding_signal > 0.5:
        return padding(f"{percent(evidence.padding_signal)} of the backward signal lies at masked input positions.")
    lies = where_it_lies(profile)
    if term_share(profile, "auxiliary") >= 0.5:
        return lower_auxiliary_loss(lies)
    if term_share(profile, "entropy") >= 0.5:
        return entropy_bonus(lies)
    if term_share(profile, "KL") >= 0.5:
        return kl_term(lies, host)
    if cause := impossible_advantages(evidence) or moved_too_far(evidence, host):
        return cause
    text = "Look for what changed at this step: the scale of the rewards, the data, or a setting."
    return Cause("unknown", f"No few tokens or rows explain it. {lies}".strip(), (Option(text),))


def ordinary(norm: float, limit: float, *, audited: bool) -> Cause:
    sentence = (
        f"Its norm is {number(norm / limit)} times the learnt limit, but its advantages, ratios and weights are what "
        "this run's ordinary steps have. A few tokens often hold much of a healthy gradient."
    )
    if audited:
        sentence = "This run's norms lie far above its clip limit, so one step was searched. Nothing in it is to blame."
    return Cause("ordinary", sentence, (Option("Nothing. The step was applied unchanged."),))


def _unattributed(reason: str, host: Host) -> Cause:
    settings = host.settings
    if reason == "not_reproducible":
        text = (
            "If the loss has a term that `forward` does not return, return it. Otherwise suspect a device or a "
            "kernel, and check the nodes' error logs."
        )
        skip = Option(f"{text} Until then, skip such steps.", "on_spike", "skip")
        return Cause(
            "not_reproducible", "The same micro-batches, run again, do not give the spike.", (skip, Option(text))
        )
    sentence, option = {
        "not_replayable": (
            "A micro-batch, run again, is not the recorded pass: it has other tokens or other log-probs.",
            Option(
                "Bind `forward` to its own micro-batch with functools.partial. A lambda in a loop sees the last one, "
                "and so does a buffer that is filled anew for each."
            ),
        ),
        "inconclusive": (
            "The gradient is not finite whatever is probed, and no row shows why.",
            Option("Check the weights and the optimizer's state for values that are not finite."),
        ),
        "budget": (
            "The budget ran out before anything could be blamed.",
            Option("Allow the search more passes.", "bisect_budget_steps", max(4 * settings.bisect_budget_steps, 128)),
        ),
        "backed_off": (
            "It was not searched, to keep searches within their limits of time and disk.",
            Option("Allow searches more time.", "max_time_share", 1 if settings.max_time_share >= 0.5 else 0.5),
        ),
        "ordinary": ("It needed no search.", Option("Nothing.")),
        "no_memory": ("There was no memory for a search.", Option("Free some memory, as with a smaller micro-batch.")),
        "interrupted": (
            "The search began, and has not ended. If the run died here, it most likely ran out of memory in a probe.",
            Option("If it did, use a smaller micro-batch, or turn probes off.", "bisect_budget_steps", 0),
        ),
        "error": ("The search failed; the log has the error.", Option("Please report the error in the log.")),
    }[reason]
    return Cause("unknown", sentence, (option, Option("Read the records that were searched.")))

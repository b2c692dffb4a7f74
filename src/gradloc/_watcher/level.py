"""What a spike teaches the trigger: its remainder is a usual step, or the level of the norm may have moved."""

import math

from gradloc._diagnose.wording import number, percent
from gradloc._measure.step_sums import StepSums
from gradloc._record import Alert, OfOneStep, Profile
from gradloc._trigger.judgement import WIDE_MARGIN, Judgement, Verdict, is_real
from gradloc._trigger.withholding import LASTING_SPIKES
from gradloc._watcher.investigation import Investigation
from gradloc._watcher.state import RunState


def has_culprit(case: Investigation) -> bool:
    return case.finding.verdict in ("tokens", "sequence", "input")


def is_explained(case: Investigation, limit: float) -> bool:
    """Whether the step is within the limit without its culprits, even if `drop` could not take them out."""
    return has_culprit(case) and case.finding.remainder.norm <= limit


def learn_from_spike(
    state: RunState,
    judgement: Judgement,
    case: Investigation,
    sums: StepSums,
    step: OfOneStep,
    *,
    searched: bool,
    withheld: bool,
) -> Alert | None:
    """For a finite spike. Returns what the user must be told."""
    trigger, withholding = state.trigger, state.withholding
    norm, culprit, profile = case.finding.remainder.norm, has_culprit(case), case.evidence.profile
    trigger.note_spike(sums, step.global_step, has_culprit=culprit)
    if explained := is_explained(case, judgement.limits.norm):
        trigger.learn_remainder(norm, sums, step.epoch)
    elif judgement.audited and judgement.verdict is Verdict.SPIKE:
        # The backward pass made this norm, so the true level is unknown. This one is low enough to catch the next such
        # step, and a sound step that is over it all the same is soon confirmed as the run's level.
        trigger.adopt(norm / WIDE_MARGIN**2, sums, step.epoch, is_remainder=True)
    if not trigger.learns:
        return None

    # A spike that was not searched is taken to be like the last one that was, unless it cost an update.
    unexplained = not explained and (searched or withheld or not withholding.last_had_culprit)
    lasting = unexplained and searched and withholding.level_may_move and math.isfinite(norm)
    first = lasting and not withholding.at_new_level
    withholding.note_level(unexplained=unexplained)
    if lasting and is_real(profile):
        withholding.note_adopted()
        return _moved(trigger.adopt(norm, sums, step.epoch, is_remainder=culprit))
    return _unconfirmed(profile) if first else None


def _moved(jump: float) -> Alert:
    size = f", {number(jump)}-fold" if jump else ""
    return Alert(
        "level_moved",
        f"The level of the gradient norm has moved{size}: {LASTING_SPIKES} recent steps were spikes that no culprit "
        "explains, and forward passes confirm the gradient. GradLoc now takes this level as the run's own, and such "
        "steps are applied. If nothing should have changed here, read their records, and resume from before them.",
    )


def _unconfirmed(profile: Profile | None) -> Alert:
    reason = "no sweep could check the gradient; the log says why. If the level is right, pin grad_norm_threshold"
    if profile is not None:
        reason = (
            f"forward passes account for only {percent(max(profile.total, 0))} of the gradient. The rest comes from "
            "the backward pass, or from a term of the loss that GradLoc does not see. Look for a hook, a kernel, a "
            "loss scale or a term that has changed"
        )
    return Alert(
        "level_unconfirmed",
        f"{LASTING_SPIKES} recent steps were spikes that no culprit explains. They stay spikes, because {reason}.",
    )

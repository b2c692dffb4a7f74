"""From the symptoms and the evidence of causes to a run's state and its one cause."""

import math
from dataclasses import dataclass, field

from gradloc._diagnose import progress
from gradloc._diagnose.accepted import accepted_symptoms, is_accepted
from gradloc._diagnose.rule import Kind
from gradloc._diagnose.rules import RULES
from gradloc._diagnose.run import Evidence, Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.spikes import LASTING, Spikes, as_told
from gradloc._diagnose.symptoms import SYMPTOMS
from gradloc._record import State

ALARMS: tuple[State, ...] = ("at_risk", "failed")


@dataclass
class Judgement:
    """How a run stands, before it is put into words.

    Attributes:
        alarming: the symptoms that matter, in order of onset.
        evidence: of the cause, if there is any.
        since: the first step of the trouble.
    """

    state: State
    cause: str | None = None
    alarming: list[str] = field(default_factory=list)
    evidence: Evidence | None = None
    since: int | None = None


def judge(run: Run, spikes: Spikes, *, stalled: int | None, stopped: bool) -> Judgement:
    """`stalled` is the step from which the run has not trained, and `stopped` says that a spike has ended it."""
    symptoms = run.symptoms
    if accepted := accepted_symptoms(run):
        symptoms = {name: each for name, each in symptoms.items() if name not in accepted}
    alarming = [
        name
        for name, each in symptoms.items()
        if each.matters or any(other in symptoms for other in SYMPTOMS[name].company)
    ]
    if not (alarming or run.evidence or spikes.by_cause or stopped or stalled is not None):
        return _without_trouble(run)
    alarming.sort(key=lambda name: symptoms[name].since)
    # What shows only after the trouble was plain may be its effect, and explains nothing that came before it.
    # An onset is only estimated, so a cause may show a little after it.
    plain_at = min(
        (min(each.seen, each.since + PATIENCE) for each in symptoms.values() if each.matters), default=math.inf
    )
    evidence, exact = _leading(run, spikes, plain_at)
    if evidence is None and (stopped or stalled is not None) and (spike := spikes.latest()):
        evidence = as_told(spike)
    if not (alarming or evidence or stopped or stalled is not None):
        return _without_trouble(run)

    starts = [symptoms[name].since for name in alarming] + ([] if stalled is None else [stalled])
    if evidence is not None:
        if evidence.since <= plain_at:  # its step is known, and a symptom's onset only estimated
            starts = [symptoms[name].since for name in alarming if SYMPTOMS[name].fails and not exact]
        starts.append(evidence.since)
    cause = evidence.cause if evidence else "unknown"
    if cause == "unknown" and "nonfinite" in alarming and symptoms["nonfinite"].since <= plain_at:
        cause, evidence = "nonfinite", None
    failed = stalled is not None or any(SYMPTOMS[name].fails for name in alarming)
    return Judgement("failed" if failed else "at_risk", cause, alarming, evidence, min(starts, default=run.step))


def _leading(run: Run, spikes: Spikes, plain_at: float) -> tuple[Evidence | None, bool]:
    """Spikes that are not finite come first, then the rules in their order, then other spikes that recur."""
    recurring = spikes.of_the_run(run)
    if "nonfinite" in run.symptoms and run.symptoms["nonfinite"].matters and "nonfinite" in spikes.by_cause:
        recurring.append(spikes.by_cause["nonfinite"])
    first = [each for name in ("nonfinite", *LASTING) for each in recurring if each.cause == name]
    candidates = [
        *((each, each.cause in LASTING, True) for each in first),
        *(
            (run.evidence[name], rule.kind == Kind.INVARIANT, False)
            for name, rule in RULES.items()
            if name in run.evidence
        ),
        *((each, False, True) for each in recurring),
    ]
    possible = [each for each in candidates if (each[1] or each[0].since <= plain_at) and not is_accepted(run, each[0])]
    if not possible:
        return None, False
    evidence, exact, of_spikes = min(possible, key=lambda each: each[0].cause == "unknown")
    return as_told(evidence) if of_spikes else evidence, exact


def causes_found(run: Run, spikes: Spikes) -> list[Evidence]:
    """The strongest evidence of each cause that holds, whether or not it is the run's, or accepted."""
    found: dict[str, Evidence] = {}
    for each in (
        *(run.evidence[name] for name in RULES if name in run.evidence),
        *map(as_told, spikes.of_the_run(run)),
    ):
        found.setdefault(each.cause, each)
    return [each for name, each in found.items() if name != "unknown"]


def _without_trouble(run: Run) -> Judgement:
    if (progress.risen(run) or progress.solved(run)) and not run.fell:  # a fall that was accepted is no progress
        return Judgement("healthy")
    scored = run.curves["reward"].trend.count
    return Judgement("flat" if progress.old_enough(run, scored or run.row) else "too_early")

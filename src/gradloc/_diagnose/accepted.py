"""What the setting `ignore` accepts. It is still found and listed, and only left out of the judgement."""

from gradloc._diagnose.run import Evidence, Run
from gradloc._diagnose.series import PATIENCE

_IN_THE_GAP = (
    *("stale_rollout", "engine_mismatch", "engine_changed", "temperature_mismatch", "truncated_sampling"),
    *("sampling_penalty", "prompt_mismatch", "routing_mismatch"),
)
# A symptom, or a weaker rule, that only sees these causes' own evidence again. Who has accepted a lag has accepted the
# gap that it shows in.
_SAME_EVIDENCE = {
    "gap_growth": _IN_THE_GAP,
    "engine_mismatch": _IN_THE_GAP,
    "entropy_rise": ("entropy_bonus",),
    "zero_gradient": ("no_signal", "masked_responses", "vanished_importance_weights"),
    "truncation": ("length_limit",),
}
_GROW = ("stale_rollout", "entropy_bonus")  # with training, so that what they show in may come long after them


def accepted_symptoms(run: Run) -> set[str]:
    """Of those that last."""
    if not run.ignored:
        return set()
    return {name for name, each in run.symptoms.items() if _is_accepted(run, name, each.since)}


def is_accepted(run: Run, evidence: Evidence) -> bool:
    if not run.ignored:
        return False
    rules = (name for name, each in run.evidence.items() if each is evidence and name in _SAME_EVIDENCE)
    return evidence.cause in run.ignored or any(_is_accepted(run, name, evidence.since) for name in rules)


def repeats(run: Run, evidence: Evidence) -> bool:
    """Whether it only sees the evidence of another cause again."""
    return any(each is evidence and _behind(run, name, each.since) for name, each in run.evidence.items())


def _is_accepted(run: Run, name: str, since: int) -> bool:
    return name in run.ignored or any(cause in run.ignored for cause in _behind(run, name, since))


def _behind(run: Run, name: str, since: int) -> list[str]:
    """What begins long after a steady cause is another matter."""
    causes = (
        each for rule, each in run.evidence.items() if rule != name and each.cause in _SAME_EVIDENCE.get(name, ())
    )
    return [each.cause for each in causes if each.cause in _GROW or abs(since - each.since) <= PATIENCE]

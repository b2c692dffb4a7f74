"""What the setting `ignore` accepts. It is still found and listed, and only left out of the judgement."""

from gradloc._diagnose.run import Run

# The symptom that is these causes' own evidence. Who has accepted a lag has accepted the gap that it is seen in.
_SHOWS_AS = {
    "gap_growth": (
        "stale_rollout",
        "engine_mismatch",
        "temperature_mismatch",
        "truncated_sampling",
        "routing_mismatch",
    ),
    "entropy_rise": ("entropy_bonus",),
    "zero_gradient": ("no_signal",),
}


def accepted_symptoms(run: Run) -> set[str]:
    """Of those that last."""
    if not (ignored := run.ignored):
        return set()
    causes = {each.cause for each in run.evidence.values() if each.cause in ignored}
    return {name for name in run.symptoms if name in ignored or not causes.isdisjoint(_SHOWS_AS.get(name, ()))}

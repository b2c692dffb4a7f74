"""The symptoms. Each is declared once, with its test, its sentence and what to try. docs/symptoms.md lists them.

The sizes here are either factors, which hold for any model, or have a reason beside them. Where that is "real runs",
it is the public runs of docs/benchmarks.md.
"""

from gradloc._diagnose.shift import Shift
from gradloc._diagnose.symptoms import responses, scores, updates
from gradloc._diagnose.symptoms.rule import SymptomRule

# In the order in which they are watched. Of symptoms with one onset, the earlier here is told first.
_ALL = (
    updates.NONFINITE_VALUES,
    updates.NORM_GROWTH,
    responses.ENTROPY_RISE,
    updates.KL_GROWTH,
    updates.GAP_GROWTH,
    responses.ENTROPY_COLLAPSE,
    responses.LENGTH_GROWTH,
    responses.LENGTH_COLLAPSE,
    responses.TRUNCATION,
    scores.REWARD_FALL,
    scores.VALIDATION_FALL,
    updates.ZERO_GRADIENT,
    scores.NO_PROGRESS,
)
SYMPTOMS: dict[str, SymptomRule] = {each.name: each for each in _ALL}
_WRAPPED = (scores.REWARD_FALLS, responses.LONGER, responses.MORE_TRUNCATED, updates.MORE_KL)
CURVES = {
    metric: watch.factor is not None
    for watch in (*_WRAPPED, *(each.watch for each in _ALL))
    if isinstance(watch, Shift)
    for metric in watch.metrics
}
"""The metrics whose level is followed, and whether by factors."""

"""Health sums of micro-batches that no model has run."""

import torch

from gradloc._backends.base import Topology
from gradloc._backends.recorded import RecordedPass
from gradloc._measure.pieces import Conditions
from gradloc._measure.reduction import Reduction


def as_pass(batch, log_probs):
    recorded = RecordedPass(batch)
    recorded.keep([log_probs])
    return recorded


def sums_of(seen, held_out=True):
    """One rank's vector, from pairs of a micro-batch and its log-probs."""
    reduction = Reduction(Topology(), Conditions(), torch.ones((), dtype=torch.float64, device=seen[0][1].device), 0)
    for pair in seen:
        reduction.add(as_pass(*pair))
    vector = reduction.for_health(held_out=held_out)
    assert reduction.health_guard.error is None, reduction.health_guard.error
    return vector


def metrics_of(health, host=None):
    return {name.removeprefix("gradloc/"): value for name, value in health.metrics(host or {}).items()}

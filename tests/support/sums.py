"""Health sums of micro-batches that no model has run."""

from gradloc._backends.recorded import RecordedPass
from gradloc._measure.flat import FlatTokens
from gradloc._measure.health import Health


def sums_of(seen, held_out=True):
    """One rank's vector, from pairs of a micro-batch and its log-probs."""
    passes = [RecordedPass(batch) for batch, _ in seen]
    for recorded, (_, log_probs) in zip(passes, seen, strict=True):
        recorded.keep([log_probs])
    return Health().sums(passes, FlatTokens(passes), 0, fresh=False, held_out=held_out)


def metrics_of(health, host=None):
    return {name.removeprefix("gradloc/"): value for name, value in health.metrics(host or {}).items()}

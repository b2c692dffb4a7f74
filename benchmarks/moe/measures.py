"""What a finished run's folder says."""

import json

from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._settings import Settings
from gradloc._tools.report.load import load

_METRICS = {"gap": "pipeline/gap", "routes": "routing/differing_share", "entropy": "health/entropy"}


def read(folder):
    """Its rewards, and for each step the metrics that GradLoc logged and what `explain` says."""
    lines = load(folder).health
    metrics = {key: [line.metrics[f"gradloc/{name}"] for line in lines] for key, name in _METRICS.items()}
    return json.loads((folder / "result.json").read_text()) | metrics | {"conclusions": list(_conclusions(lines))}


def _conclusions(lines):
    """Drawn anew from the log, as training draws them, so that a change to the diagnosis needs no new runs."""
    diagnosis = RunDiagnosis(Host("", Settings()))
    return map(diagnosis.observe, lines)

"""The data behind the page's charts. It is strict JSON: what is not finite becomes null, and is marked apart."""

import html
import math
import textwrap
from collections import Counter, defaultdict
from typing import Any

from gradloc._record import Record
from gradloc._tools.report import words
from gradloc._tools.report.load import Run

_Update = tuple[int, int, int]


def timeline(run: Run) -> dict[str, Any]:
    """Norm and threshold at each optimizer step, the spikes, the warnings and the logged metrics."""
    # Where a resumed run repeated a step, its later line wins.
    logged = {(line.global_step, step.epoch, step.mini_batch): step for line in run.health for step in line.steps}
    records = [spike.record for spike in run.spikes]
    points = {record.update: (record.grad_norm, record.norm_threshold) for record in records}
    curve = {**points, **{update: (step.grad_norm, step.norm_threshold) for update, step in logged.items()}}
    updates = sorted(curve)
    x, width = _positions(updates)

    repeats, seen = Counter(record.update for record in records), Counter[_Update]()
    spikes = []
    for record in records:
        # Records of a repeated step stand side by side, so that each can be clicked.
        offset = width[record.global_step] * seen[record.update] / (2 * repeats[record.update])
        seen[record.update] += 1
        spikes.append({"x": x[record.update] + offset, "y": _positive(record.grad_norm), "text": _hover(record)})

    lines = {line.global_step: line for line in run.health}
    steps = sorted(lines)
    names = sorted({name for line in lines.values() for name in line.metrics})
    return {
        "x": [x[update] for update in updates],
        "norm": [_positive(curve[update][0]) if update in logged else None for update in updates],
        "threshold": [_positive(curve[update][1]) for update in updates],
        "spikes": spikes,
        "unrecorded": [{"x": x[update], "y": _positive(curve[update][0])} for update in sorted(run.unrecorded)],
        "warnings": [{"x": step, "text": _label(f"Step {step}", warning.message)} for step, warning in run.warnings],
        "steps": steps,
        "metrics": {words.safe(name): [_finite(lines[step].metrics.get(name)) for step in steps] for name in names},
    }


def layer_profile(record: Record, own: list[list[float | None] | None]) -> dict[str, Any] | None:
    """The spike's norm in each layer, the healthy one, and that of each thing blamed."""
    layers = record.layers
    if layers is None or not layers.names:
        return None
    return {
        "names": [_label(name) for name in layers.names],
        "spike": [_positive(norm) for norm in layers.spike],
        "nonfinite": [index for index, norm in enumerate(layers.spike) if norm is not None and not math.isfinite(norm)],
        "healthy": [_positive(norm) for norm in layers.healthy or []],
        "healthyName": "remainder" if layers.healthy_source == "remainder" else "healthy steps",
        "own": [[_positive(norm) for norm in norms or []] for norms in own],
    }


def _positions(updates: list[_Update]) -> tuple[dict[_Update, float], dict[int, float]]:
    """Spread the optimizer steps of global step N evenly from N towards N + 1. Also gives their spacing."""
    by_step = defaultdict(list)
    for update in updates:
        by_step[update[0]].append(update)
    width = {step: 1 / len(inside) for step, inside in by_step.items()}
    x = {u: round(step + i * width[step], 4) for step, inside in by_step.items() for i, u in enumerate(inside)}
    return x, width


def _hover(record: Record) -> str:
    found = ": ".join(filter(None, (words.cause(record) or record.verdict, words.blamed(record))))
    return _label(words.when(record), f"Gradient norm {words.number(record.grad_norm)}", found)


def _label(*lines: str) -> str:
    """Plotly reads tags in its labels, so they are escaped once more than other data."""
    wrapped = (part for line in map(words.safe, lines) for part in (textwrap.wrap(line, 48) if line[48:] else [line]))
    return "<br>".join(html.escape(part, quote=False) for part in wrapped)


def _finite(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value is not None and abs(value) < 1e300 else None


def _positive(value: float | None) -> float | None:
    """For a logarithmic axis."""
    return _finite(value) if value is not None and value > 0 else None

"""The data behind the page's charts. It is strict JSON: what is not finite becomes null, and is marked apart."""

import html
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradloc._record import Conclusion, HealthLine, Record
from gradloc._tools.report import glossary, overview, words
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.load import Run, Update

# A longer curve is cut into stretches, and each keeps its lowest and highest point.
_MOST_POINTS = 4_000
_AROUND_ONSET = 200


@dataclass
class _Series:
    """Values and their steps. A step without a value is passed over."""

    x: list[float] = field(default_factory=list)
    y: list[float] = field(default_factory=list)

    def add(self, x: float, y: float | None) -> None:
        if y is not None:
            self.x.append(x)
            self.y.append(y)


def timeline(run: Run, conclusion: Conclusion) -> dict[str, Any]:
    """Each metric, the norm and threshold of each optimizer step, and what is marked on them."""
    onset = conclusion.since_step
    lost = [rollback.abandoned for rollback in run.rollbacks]
    standing, undone = _by_metric(run.health), [_by_metric(lines) for lines in lost]

    metrics = {
        words.safe(name): _curve(series, onset) | {"abandoned": _curve(_apart(each[name] for each in undone), onset)}
        for name, series in standing.items()
    }
    norm = _curve(_each_step(run.health, "grad_norm"), onset)
    norm["abandoned"] = _curve(_apart(_each_step(lines, "grad_norm") for lines in lost), onset)
    limits = _each_step(run.health, "norm_threshold")
    for record in () if run.health else (spike.record for spike in run.alarms):
        limits.add(record.global_step, record.norm_threshold)
    checkpoint = way_back(run.folder, conclusion).checkpoint
    return {
        "metrics": metrics,
        "norm": norm,
        "threshold": _curve(limits, onset),
        "thinned": norm["thinned"] or any(curve["thinned"] for curve in metrics.values()),
        "onset": onset,
        "checkpoint": checkpoint.step if checkpoint else None,
        "warnings": [
            {"x": each.steps[0], "text": label(f"Step {each.steps[0]}", each.first)} for each in overview.warnings(run)
        ],
    }


def spike_marks(run: Run) -> dict[str, Any]:
    """Where each record stands on the chart of the norm, and each alarm that has no record."""
    wanted = {spike.record.global_step for spike in run.listed} | {update[0] for update in run.unrecorded}
    inside: dict[int, set[Update]] = defaultdict(set)
    for line in (line for line in run.health if line.global_step in wanted):
        inside[line.global_step] = {(line.global_step, step.epoch, step.mini_batch) for step in line.steps}
    for spike in run.listed:
        inside[spike.record.global_step].add(spike.record.update)
    x = {u: step + i / len(updates) for step, updates in inside.items() for i, u in enumerate(sorted(updates))}

    later, marks = Counter(spike.record.update for spike in run.listed), []
    for record, abandoned in ((spike.record, spike.abandoned) for spike in run.listed):
        # Earlier records of a repeated step stand beside the last, so that each can be clicked.
        later[record.update] -= 1
        offset = (1 - 0.6 ** later[record.update]) / len(inside[record.global_step])
        text = _hover(record, abandoned)
        marks.append({"x": round(x[record.update] + offset, 4), "y": finite(record.grad_norm), "text": text})
    missing = sorted(run.unrecorded)
    missing = missing[:: math.ceil(len(missing) / _MOST_POINTS) or 1]
    unrecorded = [{"x": round(x[each], 4), "y": finite(run.logged_spikes[each].grad_norm)} for each in missing]
    return {"spikes": marks, "unrecorded": unrecorded}


def metric_names(timelines: Iterable[dict[str, Any]], cause: str | None) -> dict[str, tuple[str, str]]:
    """The plain name and meaning of each metric that has a value. The one that shows `cause` comes first."""
    keys = {key for each in timelines for key in each["metrics"]} - set(glossary.MAIN_METRICS)
    groups = (glossary.EVIDENCE.get(cause or "", "update/"), "update/", "health/", "discrepancy/", "pipeline/", "")

    def place(key: str) -> tuple[list[bool], bool, str]:
        short = key.removeprefix("gradloc/")
        return [not short.startswith(group) for group in groups], short != groups[0], glossary.metric(key)[0]

    return {key: glossary.metric(key) for key in sorted(keys, key=place)}


def layer_profile(record: Record, own: list[list[float | None] | None]) -> dict[str, Any] | None:
    """The spike's norm in each layer, the healthy one, and that of each thing blamed."""
    layers = record.layers
    if layers is None or not layers.names:
        return None
    return {
        "names": [label(name) for name in layers.names],
        "spike": [finite(norm, 3) for norm in layers.spike],
        "nonfinite": [index for index, norm in enumerate(layers.spike) if norm is not None and not math.isfinite(norm)],
        "healthy": [finite(norm, 3) for norm in layers.healthy or []],
        "healthyName": "remainder" if layers.healthy_source == "remainder" else "healthy steps",
        "own": [[finite(norm, 3) for norm in norms or []] for norms in own],
    }


def label(*lines: str) -> str:
    """Plotly reads tags in its labels, so they are escaped once more than other data."""
    wrapped = (part for line in map(words.safe, lines) for part in (textwrap.wrap(line, 48) if line[48:] else [line]))
    return "<br>".join(html.escape(part, quote=False) for part in wrapped)


def finite(value: float | None, digits: int = 5) -> float | None:
    return float(f"{value:.{digits}g}") if value is not None and abs(value) < 1e300 else None


def _by_metric(lines: Sequence[HealthLine]) -> defaultdict[str, _Series]:
    found = defaultdict[str, _Series](_Series)
    for line in lines:
        for name, value in line.metrics.items():
            if value is not None:
                found[name].add(line.global_step, value)
    return found


def _each_step(lines: Sequence[HealthLine], name: str) -> _Series:
    """The optimizer steps of global step N lie evenly from N towards N + 1."""
    series = _Series()
    for line in lines:
        for index, step in enumerate(line.steps):
            series.add(line.global_step + index / len(line.steps), getattr(step, name))
    return series


def _apart(several: Iterable[_Series]) -> _Series:
    """As one, with a break after each."""
    joined = _Series()
    for each in (each for each in several if each.x):
        joined.x += [*each.x, each.x[-1]]
        joined.y += [*each.y, math.nan]
    return joined


def _curve(series: _Series, onset: int | None) -> dict[str, Any]:
    """`bad` lists the steps whose value is not finite, where the line breaks."""
    count = len(series.x)
    kept: Sequence[int] = range(count)
    if count > _MOST_POINTS:
        width = math.ceil(2 * count / _MOST_POINTS)
        stretches = (kept[start : start + width] for start in range(0, count, width))
        kept = sorted({0, count - 1}.union(*(_outline(series, stretch, onset) for stretch in stretches)))
    xs, ys = [round(series.x[place], 4) for place in kept], [finite(series.y[place]) for place in kept]
    bad = [x for x, y in zip(xs, ys, strict=True) if y is None]
    return {"x": xs, "y": ys, "bad": bad, "thinned": len(kept) < count}


def _outline(series: _Series, stretch: Sequence[int], onset: int | None) -> Sequence[int]:
    """The places of the lowest value, the highest and the first that is not finite. Near the onset, every place."""
    start, end = stretch[0], stretch[-1]
    if onset is not None and series.x[start] - _AROUND_ONSET <= onset <= series.x[end] + _AROUND_ONSET:
        return stretch
    values = series.y[start : end + 1]
    sound = list(filter(math.isfinite, values))
    places = [values.index(min(sound)), values.index(max(sound))] if sound else []
    if len(sound) < len(values):
        places.append(next(place for place, y in enumerate(values) if not math.isfinite(y)))
    return [start + place for place in places]


def _hover(record: Record, abandoned: bool) -> str:
    found = ": ".join(filter(None, (words.cause(record) or record.verdict, words.blamed(record))))
    norm = f"Gradient norm {words.number(record.grad_norm)}"
    return label(words.when(record), norm, found, *["Abandoned in a rollback"] * abandoned)

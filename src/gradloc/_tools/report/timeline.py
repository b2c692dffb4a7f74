"""The data behind the page's charts. It is strict JSON: what is not finite becomes null, and is marked apart."""

import html
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradloc._diagnose.wording import number
from gradloc._record import Record
from gradloc._runlog.log import Row
from gradloc._runlog.merge import own_log
from gradloc._tools.report import curves, glossary, turns, words
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.run import Run, Update

# A longer curve is cut into stretches, and each keeps its lowest and highest point.
_MOST_POINTS = 4_000
_AROUND_ONSET = 200
_ROWS_AT_ONCE = 4_000  # after which the curves are thinned, so that memory does not grow with the run
_EACH_NORM, _EACH_LIMIT = "\0norm", "\0limit"  # the keys of the curves with a point for each optimizer step


@dataclass
class _Series:
    """Values and their steps. A step without a value is passed over."""

    x: list[float] = field(default_factory=list)
    y: list[float] = field(default_factory=list)
    thinned: int = 0  # how many of the points are final
    dropped: int = 0

    def add(self, x: float, y: float | None) -> None:
        if y is not None:
            self.x.append(x)
            self.y.append(y)

    def thin(self, progress: float, onset: int | None) -> None:
        """Thin the points that are new, as much as the whole curve will need. `progress` is the part that is read."""
        start, end = self.thinned, len(self.x)
        expected = (end + self.dropped) / progress
        if expected > _MOST_POINTS and start < end:
            width = math.ceil(2 * expected / _MOST_POINTS)
            stretches = (range(first, min(first + width, end)) for first in range(start, end, width))
            kept = sorted({start, end - 1}.union(*(_outline(self, stretch, onset) for stretch in stretches)))
            self.x[start:], self.y[start:] = [self.x[place] for place in kept], [self.y[place] for place in kept]
            self.dropped += end - len(self.x)
        self.thinned = len(self.x)


def timeline(run: Run, name: str) -> dict[str, Any]:
    """Each metric, the norm and threshold of each optimizer step, and what is marked on them."""
    onset = run.diagnosis.conclusion.since_step
    standing = _read_curves(curves.rows(run), len(run.steps), onset)
    lost = [rollback.abandoned for rollback in run.rollbacks]
    undone = _read_curves((row for lines in lost for row in own_log(lines, run.named).rows), sum(map(len, lost)), None)
    limits = standing.pop(_EACH_LIMIT, _Series())
    for record in () if run.health else (spike.record for spike in run.alarms):
        limits.add(record.global_step, record.norm_threshold)
    drawn = {key: _curve(standing[key]) | {"abandoned": _curve(undone[key])} for key in {_EACH_NORM, *standing}}
    checkpoint = way_back(run).checkpoint
    return {
        "name": label(name),
        "thinned": any(curve["thinned"] for curve in drawn.values()),
        "norm": drawn.pop(_EACH_NORM),
        "metrics": {words.safe(key): drawn[key] for key in sorted(drawn)},
        "threshold": _curve(limits),
        "onset": onset,
        "checkpoint": checkpoint.step if checkpoint else None,
        "symptoms": [
            {"metric": words.safe(each.metric), "since": each.since_step, "until": each.until_step}
            | {"name": label(f"{each.name} from step {each.since_step}")}
            for each in run.diagnosis.symptoms
        ],
        "levels": [
            vars(each) | {"metric": words.safe(each.metric), "value": finite(each.value), "text": number(each.value)}
            for each in curves.levels(run)
        ],
        "warnings": [
            {"x": each.step, "text": label(f"Step {each.step}: {each.name}", each.text)}
            for each in (turns.notices(run) if run.health else ())
        ],
    }


def spike_marks(run: Run) -> dict[str, Any]:
    """Where each record stands on the chart of the norm, and each alarm that has no record."""
    wanted = {spike.record.global_step for spike in run.listed} | {update[0] for update in run.unrecorded}
    inside: dict[int, set[Update]] = defaultdict(set)
    for line in run.health.with_places(place for place in run.health.places() if place[0] in wanted):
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
    unrecorded = [{"x": round(x[each], 4), "y": finite(run.events.spikes[each])} for each in missing]
    return {"spikes": marks, "unrecorded": unrecorded}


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


def _read_curves(rows: Iterable[Row], count: int, onset: int | None) -> defaultdict[str, _Series]:
    """Every curve, from `count` rows. Where the steps go back, the curves break."""
    found, last = defaultdict[str, _Series](_Series), -math.inf
    for place, row in enumerate(rows, 1):
        for series in found.values() if row.step <= last else ():
            series.add(last, math.nan)
        step = last = row.step
        for key, value in glossary.series(row).items():
            series = found[key]
            series.x.append(step)
            series.y.append(value)
        updates = row.line.steps if row.line else ()
        for index, update in enumerate(updates):  # Those of global step N lie evenly from N towards N + 1.
            x = round(step + index / len(updates), 4)
            found[_EACH_NORM].add(x, update.grad_norm)
            found[_EACH_LIMIT].add(x, update.norm_threshold)
        if not updates:
            found[_EACH_NORM].add(step, row.values.get(glossary.NORM))
        for series in found.values() if place % _ROWS_AT_ONCE == 0 or place == count else ():
            series.thin(place / count, onset)
    return found


def _curve(series: _Series) -> dict[str, Any]:
    """`bad` lists the steps whose value is not finite, where the line breaks."""
    xs, ys = series.x, list(map(finite, series.y))
    bad = [x for x, y in zip(xs, ys, strict=True) if y is None]
    return {"x": xs, "y": ys, "bad": bad, "thinned": series.dropped > 0}


def _outline(series: _Series, stretch: Sequence[int], onset: int | None) -> Sequence[int]:
    """The places of the lowest value, the highest and the first that is not finite. Near the onset, every place."""
    start, end = stretch[0], stretch[-1]
    if onset is not None and series.x[start] - _AROUND_ONSET <= onset <= series.x[end] + _AROUND_ONSET:
        return stretch
    values = series.y[start : end + 1]
    if math.isfinite(sum(values)):
        return start + values.index(min(values)), start + values.index(max(values))
    sound = list(filter(math.isfinite, values))
    places = [values.index(min(sound)), values.index(max(sound))] if sound else []
    if len(sound) < len(values):
        places.append(next(place for place, y in enumerate(values) if not math.isfinite(y)))
    return [start + place for place in places]


def _hover(record: Record, abandoned: bool) -> str:
    found = ": ".join(filter(None, (words.why(record), words.blamed(record))))
    norm = f"Gradient norm {words.number(record.grad_norm)}"
    return label(words.when(record), norm, found, *["Abandoned in a rollback"] * abandoned)

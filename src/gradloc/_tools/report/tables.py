"""A run as flat tables, for `gradloc export` and the page's downloads."""

import csv
import heapq
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, TextIO

from gradloc._record import Blamed, Culprit, HealthLine, OfOneStep, Token
from gradloc._tools.data import cells
from gradloc._tools.report import patterns, words
from gradloc._tools.report.effects import on_targets
from gradloc._tools.report.run import Run, Spike

CSV_ENCODING = "utf-8-sig"  # Without the mark, Excel reads a CSV file in the local code page.

_WHEN = {"global_step": int, "epoch": int, "mini_batch": int, "abandoned": bool}
_SAMPLE = {"data_source": str, "id": str, "index": int, "uid": str}

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """The columns with their types, and the rows, which can be read once. A row may lack a column."""

    columns: dict[str, type]
    rows: Iterable[Row]


def culprits(run: Run) -> Table:
    """Each token, input and whole response that a spike blames."""
    columns = _WHEN | {"grad_norm": float, "verdict": str, "kind": str, "cause": str} | _SAMPLE
    columns |= {"rank": int, "row": int, "position": int, "token_id": int, "token_text": str}
    columns |= {"share": float, "joint_share": float, "token_grad_norm": float}
    columns |= dict.fromkeys(("text_before", "text_after", "explanation", "file"), str)
    return Table(columns, (_culprit(spike, item) for spike in run.listed for item in spike.record.blamed))


def samples(run: Run) -> Table:
    """Each sample that was blamed for a spike, the most often blamed first. Then those that work against a target."""
    found: dict[tuple[Any, ...], list[tuple[Spike, Blamed]]] = defaultdict(list)
    for spike in run.spikes:
        for item in () if spike.ordinary else spike.record.blamed:
            if known := patterns.identity(item):
                found[tuple(_sample(known).values())].append((spike, item))
    rows = []
    for key, blamed in found.items():
        steps = [spike.record.global_step for spike, _ in blamed]
        shares = [_own_share(item, spike) for spike, item in blamed]
        row: Row = dict(zip(_SAMPLE, key, strict=True))
        row["spikes"] = len({spike.file for spike, _ in blamed if not spike.abandoned})
        row["abandoned_spikes"] = len({spike.file for spike, _ in blamed if spike.abandoned})
        row |= {"first_step": min(steps), "last_step": max(steps)}
        row["largest_share"] = max((each for each in shares if each is not None and math.isfinite(each)), default=None)
        row["causes"] = " ".join(dict.fromkeys(item.cause for _, item in blamed if item.cause))
        rows.append(row)
    rows.sort(key=lambda row: (-row["spikes"], -row["abandoned_spikes"]))
    by_key, targets = {tuple(row[key] for key in _SAMPLE): row for row in rows}, on_targets(run)
    for name, target in targets.items():
        for each in (each for each in target.to_exclude() if each.identity.keys() - {"data_source"}):
            own = _sample(each.identity) | {"spikes": 0, "abandoned_spikes": 0}
            row = by_key.setdefault(tuple(own[key] for key in _SAMPLE), own)
            row["works_against"] = f"{row.get('works_against', '')} {name}".strip()
    counts = dict.fromkeys(("spikes", "abandoned_spikes", "first_step", "last_step"), int)
    columns = _SAMPLE | counts | {"largest_share": float, "causes": str}
    return Table(columns | ({"works_against": str} if targets else {}), by_key.values())


def effects(run: Run) -> Table:
    """Each sample's effect on each target, the worst first."""
    figures = {"effect": float, "error": float, "steps": int, "against": int, "stands_out": bool}
    rows = (
        {"target": name} | _sample(each.identity) | vars(each.sum)
        for name, target in on_targets(run).items()
        for each in target.samples
        if each.identity.keys() - {"data_source"}
    )
    return Table({"target": str, "data_source": str, "id": str, "index": int} | figures, rows)


def metrics(run: Run) -> Table:
    """Each step. GradLoc's metrics have the names that it logs, and a trainer's those of the table of metrics."""
    theirs = {name for row in run.trainers.rows for name in row.values} if run.trainers else set()
    if not run.health:
        columns: dict[str, type] = {"global_step": int} | dict.fromkeys(sorted(theirs), float)
        return Table(columns, (row.values | {"global_step": row.step} for row in run.log.rows))

    def cells(step: int, line: HealthLine | None, values: dict[str, float], *, undone: bool) -> Row:
        own: Row = {**line.metrics, "time": line.time} if line else {}
        return own | {name: values.get(name) for name in theirs} | {"global_step": step, "abandoned": undone}

    lost = run.health.with_places(sorted(place for each in run.rollbacks for place in each.abandoned.places()))
    names = set(theirs)
    for line in chain(lost, run.health):
        names.update(line.metrics)
    rows = heapq.merge(
        (cells(line.global_step, line, {}, undone=True) for line in lost),
        (cells(row.step, row.line, row.values, undone=False) for row in run.log.rows),
        key=itemgetter("global_step"),
    )
    return Table({"global_step": int, "abandoned": bool, "time": str} | dict.fromkeys(sorted(names), float), rows)


def profiles(run: Run) -> Table:
    """Each label of each facet, in the profiles of ordinary steps and of spikes."""

    def rows() -> Iterator[Row]:
        stored = [(each.record, each.abandoned, False) for each in run.profiles]
        stored += [(each.record, each.abandoned, not each.ordinary) for each in run.spikes]
        for record, undone, spike in sorted(stored, key=lambda each: each[0].update):
            if profile := record.profile:
                common = _when(record, undone) | {"spike": spike, "of": profile.of}
                for facet, labels in profile.facets.items():
                    yield from (common | {"facet": facet} | vars(each) for each in labels)

    columns = _WHEN | {"spike": bool, "of": str, "facet": str, "label": str, "share": float, "token_share": float}
    return Table(columns, rows())


def recurring(run: Run) -> Table:
    """Each token, sample, layer, rank and cause that appears in two or more spikes."""
    rows = []
    for title, entries in patterns.recurring(run.spikes).items():
        for entry in entries:
            steps = [run.spikes[index].record.global_step for index in entry.places]
            row = {"kind": title.lower()[:-1], "label": entry.label, "spikes": len(steps)}
            rows.append(row | {"first_step": steps[0], "last_step": steps[-1]})
    return Table({"kind": str, "label": str, "spikes": int, "first_step": int, "last_step": int}, rows)


TABLES: dict[str, Callable[[Run], Table]] = {
    make.__name__: make for make in (samples, recurring, culprits, profiles, effects, metrics)
}


def of_runs(name: str, runs: Sequence[Run]) -> Table:
    """A table of one run, or of several with a last column that says which each row is of."""
    tables = [TABLES[name](run) for run in runs]
    if len(runs) == 1:
        return tables[0]
    columns = {column: kind for table in tables for column, kind in table.columns.items()} | {"run": str}
    rows = (row | {"run": run.name} for run, table in zip(runs, tables, strict=True) for row in table.rows)
    return Table(columns, rows)


def write_csv(table: Table, file: TextIO) -> int:
    """Returns the number of rows. Text is written so that a spreadsheet shows it, and does not run or convert it."""
    writer, written = csv.writer(file), 0
    writer.writerow(map(_as_text, table.columns))
    for row in table.rows:
        writer.writerow([_as_text(cell) if type(cell) is str else cell for cell in map(row.get, table.columns)])
        written += 1
    return written


def _as_text(text: str) -> str:
    return cells.marked(words.safe(text))


def _when(record: OfOneStep, abandoned: bool) -> Row:
    return dict(zip(_WHEN, (*record.update, abandoned), strict=True))


def _sample(sample: dict[str, Any]) -> Row:
    """A host may give any value under any of these names. An index that is no whole number serves as an id."""
    row: Row = {key: None if sample.get(key) is None else str(sample[key]) for key in _SAMPLE}
    if row["index"] is not None and re.fullmatch(r"\d{1,18}", row["index"]):
        return row | {"index": int(row["index"])}
    return row | {"index": None, "id": row["id"] or row["index"]}


def _own_share(item: Blamed, spike: Spike) -> float | None:
    return item.share if words.shared_by(item, spike.record) == 1 else None


def _culprit(spike: Spike, item: Blamed) -> Row:
    record, share = spike.record, _own_share(item, spike)
    row = _when(record, spike.abandoned) | _sample(item.sample or {})
    row |= {"grad_norm": record.grad_norm, "verdict": record.verdict, "file": spike.file.name}
    row |= {"kind": "sequence", "cause": item.cause, "explanation": item.explanation}
    row |= {"rank": item.rank, "row": item.row, "share": share, "joint_share": item.share if share is None else None}
    if isinstance(item, Token):
        row |= {"kind": "input", "position": item.position, "token_id": item.token_id, "token_text": item.token_text}
        if item.context:
            row |= {"text_before": item.context.before, "text_after": item.context.after}
    if isinstance(item, Culprit):
        row |= {"kind": "padding" if item.padding else "token", "token_grad_norm": item.token_grad_norm}
    return row

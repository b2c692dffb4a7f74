"""CSV and TSV tables, as loops, spreadsheets and the exports of W&B and TensorBoard write them."""

import csv
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from pathlib import Path

from gradloc._runlog.cells import is_whole, number
from gradloc._runlog.collector import Collector
from gradloc._runlog.entries import Entries, step_rank
from gradloc._runlog.errors import Unusable

# A title and notes may stand above the header.
_HEADER_WITHIN = 30
# From this many rows the format of the numbers is learnt.
_SAMPLE = 200
# A cell may hold a whole response.
_LONGEST_CELL = 1 << 24
# TensorBoard turns a tag's slashes into underscores. The longest known tag has this many words.
_WORDS_IN_TAG = 6
_DECIMAL_COMMA = re.compile(r"[-−]?(0,\d+|[\d. ]*\d,(\d\d?|\d{4,})|\d,\d+E[-+]?\d+) ?%?", re.IGNORECASE)
_DECIMAL_POINT = re.compile(r"[-−]?(0\.\d+|[\d, ]*\d\.(\d\d?|\d{4,}))(E[-+]?\d+)?%?", re.IGNORECASE)
_GROUPED = re.compile(r"[-−]?[1-9]\d{0,2}([.,'’\s])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?")
_EMPTY = re.compile(r"|[-–—]+|#?n/?a|<na>|none|null|undefined|no log", re.IGNORECASE)


def read_table(lines: Iterator[str], path: Path, into: Collector) -> None:
    csv.field_size_limit(_LONGEST_CELL)
    start = list(islice(lines, _HEADER_WITHIN))
    fits = {(mark, at): _fit(_cells(line, mark), into) for at, line in enumerate(start) for mark in ",\t;|"}
    fits |= {(" ", at): _fit(start[at].split(), into) for at in range(len(start)) if _heads_aligned_numbers(start, at)}
    separator, at = max(fits, key=fits.__getitem__, default=(",", 0))
    # A later header may have more columns, where a resumed loop has added some.
    at = next((each for each in range(at) if _is_header(_cells(start[each], separator), into)), at)
    if not fits or not any(fits[separator, at][:2]):
        return
    if not into.asked_for and {"global_step", "abandoned"} <= set(map(_name, _cells(start[at], separator))):
        return  # `gradloc export` wrote it, from files that are read themselves.
    ended = True

    def watched() -> Iterator[str]:
        nonlocal ended
        for line in chain(start[at + 1 :], lines):
            ended = line.endswith(("\n", '"', "|"))
            yield line

    reader = csv.reader(watched(), delimiter=separator, skipinitialspace=True)
    try:
        add_table(_cells(start[at], separator), ((cells, ended) for cells in reader), path, into, first_line=at + 2)
    except csv.Error as error:
        raise Unusable(f"{path}, line {at + 1 + reader.line_num}: not CSV ({error}). Save the table again.") from None


def add_table(
    header: list[str], rows: Iterator[tuple[list[str], bool]], path: Path, into: Collector, first_line: int = 1
) -> None:
    """Each row comes with whether its line is complete."""
    sample = list(islice(rows, _SAMPLE))
    table = _Table(header, [cells for cells, _ in sample], path, into)
    entries = Entries(into)
    into.sortable = True
    recent: deque[list[str]] = deque(maxlen=_SAMPLE)
    for line, (cells, ended) in enumerate(chain(sample, rows), first_line):
        if _is_header(cells, into):  # Files were joined end to end, or a loop added columns when it was resumed.
            table = _Table(cells, list(recent), path, into)
            continue
        last = len(cells) - 1
        above = (row[last] for row in recent if len(row) > last)
        if cut := bool(cells and not ended and cells[last] and not is_whole(cells[last], above)):
            if last in table.wanted:
                into.notes.append(f"The last line has no line end, so its last value, {cells[last]}, may be cut short "
                                  "and is left out.")  # fmt: skip
            cells = cells[:last]
        entries.add(table.entry(cells, line), keep_step=cut and last == len(table.names) - 1)
        recent.append(cells)
        if entries.hopeless:
            break
    entries.close()


class _Table:
    """The columns under one header."""

    def __init__(self, header: list[str], sample: list[list[str]], path: Path, into: Collector) -> None:
        self._path, self._into = path, into
        self.names = _exported_names([_name(cell) for cell in header], path, into)
        self.wanted = {at: name for at, name in enumerate(self.names) if name and _is_known(name, into)}
        if twice := [name for name in self.wanted.values() if self.names.count(name) > 1 and _metric(name, into)]:
            raise Unusable(f"{path} has two columns named {twice[0]!r}. Rename or delete one.")
        cells = [row[at].strip() for row in sample for at in range(len(row))]
        self._comma = sum(map(bool, map(_DECIMAL_COMMA.fullmatch, cells)))
        self._point = sum(map(bool, map(_DECIMAL_POINT.fullmatch, cells)))

    def entry(self, cells: list[str], line: int) -> dict[str, str]:
        if any(cell.strip() for cell in cells[len(self.names) :]):
            self._note(f"Rows with more cells than the header has columns are left out, first on line {line}.")
            return {}
        entry = dict(zip(self.names, cells, strict=False))
        entry.pop("", None)
        for name in self.wanted.values():
            if (cell := entry.get(name)) and (self._comma > self._point or number(cell) is None):
                entry[name] = self._plain(cell.strip(), name, line)
        return entry

    def _plain(self, cell: str, column: str, line: int) -> str:
        """A number without the marks that a spreadsheet adds."""
        cell = re.sub(r"^\((.*)\)$", r"-\1", unicodedata.normalize("NFKC", cell))
        decimal = "," if self._comma > self._point else "."
        if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] != decimal:
            if grouped[1] == "," and not (self._point or grouped[2] or grouped[3]):
                raise Unusable(
                    f"{self._path}, line {line}: the comma in {cell} may mark decimals or thousands. "
                    "Save the table with a decimal point and without thousands separators."
                )
            cell = cell.replace(grouped[1], "")
        plain = cell if "(" in cell else cell.replace(decimal, ".")
        if number(plain) is None and not _EMPTY.fullmatch(cell):
            if _metric(column, self._into):
                self._note(f"Cells that hold no number are left out, first on line {line}: {cell[:40]!r} in {column}.")
            elif "/" not in cell:
                self._note(f"Rows whose step is no number are left out, first on line {line}: {cell[:40]!r}.")
        return plain

    def _note(self, note: str) -> None:
        """One note for each kind of trouble."""
        if not any(known.startswith(note.partition(",")[0]) for known in self._into.notes):
            self._into.notes.append(note)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True), [])


def _heads_aligned_numbers(lines: list[str], at: int) -> bool:
    """Any line has spaces. They separate columns only if as many numbers follow, at once or below a rule."""
    words = lines[at].split()
    rows = (line.split() for line in lines[at + 1 : at + 3])
    return any(len(row) == len(words) > 1 and None not in map(number, row) for row in rows)


def _name(cell: str) -> str:
    """Notebooks put spaces around the slashes of a name, and NumPy a # before the header."""
    return " ".join(cell.replace("\ufeff", "").lstrip("# ").split()).replace(" / ", "/")


def _metric(column: str, into: Collector) -> str | None:
    return into.columns.metric_of(column)


def _is_known(column: str, into: Collector) -> bool:
    return bool(_metric(column, into)) or step_rank(column, into.named) is not None


def _fit(cells: list[str], into: Collector) -> tuple[bool, int, int]:
    """How much a line looks like the header."""
    names = [_name(cell) for cell in cells]
    has_step = len(names) > 1 and any(step_rank(name, into.named) is not None for name in names)
    return has_step, sum(bool(_metric(name, into)) for name in names), len(names) if has_step else 0


def _is_header(cells: list[str], into: Collector) -> bool:
    return bool(cells) and not any(cell[:1].isdigit() for cell in cells) and all(_fit(cells, into)[:2])


def _exported_names(names: list[str], path: Path, into: Collector) -> list[str]:
    """The metrics' own names, for the columns of a chart that was exported from TensorBoard or W&B."""
    if names == ["Wall time", "Step", "Value"] and "Value" not in into.named.values():
        into.name = path.stem.rpartition("-tag-")[0].removeprefix("run-")
        return ["", "Step", next((tag for tag in _tags(path.stem) if _metric(tag, into)), "Value")]
    if len(names) < 2 or not all(" - " in name for name in names[1:]):
        return names
    parts = [name.rpartition(" - ") for name in names[1:]]
    runs = list(dict.fromkeys(run for run, _, _ in parts))
    chosen = [run for run in runs if any(column.startswith(f"{run} - ") for column in into.named.values())] or runs
    if len(chosen) > 1:
        column = next((tag for _, _, tag in parts if _metric(tag, into)), parts[0][2])
        raise Unusable(
            f"{path} holds {len(runs)} runs side by side: {', '.join(runs)}. Export one run, or choose one by naming "
            f"a column of it: --metric '{_metric(column, into) or 'reward'}=RUN - {column}'."
        )
    into.name, tags = chosen[0], [tag for _, _, tag in parts]
    if names[0] == "Step" and "train/global_step" not in tags and any(tag.startswith("train/") for tag in tags):
        into.notes.append(
            "The steps are W&B's own count, which may run ahead of the trainer's. "
            "For the trainer's steps, export the chart with train/global_step as its x axis."
        )
    return [names[0]] + [
        "" if run not in chosen or tag.endswith(("__MIN", "__MAX")) else name if name in into.named.values() else tag
        for name, (run, _, tag) in zip(names[1:], parts, strict=True)
    ]


def _tags(stem: str) -> Iterable[str]:
    """The tags that TensorBoard would have saved under this file name."""
    words = re.sub(r" \(\d+\)$", "", stem.rpartition("-tag-")[2]).split("_")
    if len(words) <= _WORDS_IN_TAG:
        for marks in product("/_", repeat=len(words) - 1):
            yield "".join(chain.from_iterable(zip(words, (*marks, ""), strict=True)))

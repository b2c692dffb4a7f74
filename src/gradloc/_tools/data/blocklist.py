"""`--exclude`: the rows that a table of samples names, as `gradloc export --table samples` writes it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from gradloc._datafiles.rows import DataError, cell
from gradloc._datafiles.sources import Opener
from gradloc._text import printable
from gradloc._tools.data.cells import unmarked
from gradloc._tools.data.convert import Sample, id_text, warn

_KEYS = ("id", "index")


@dataclass
class _Entry:
    """One line of the table. `sources` are those that it may refer to, and `found` those in which it matched."""

    place: str
    sources: Sequence[str]
    found: set[str] = field(default_factory=set)


class Blocklist:
    """A line names a row by its id, or without one by its index, within the source that `data_source` names."""

    def __init__(self, files: Sequence[str], sources: Sequence[str], scratch: Path) -> None:
        self._sources = sources
        self._entries: dict[tuple[str, str], list[_Entry]] = defaultdict(list)
        for file in files:
            if not Path(file).expanduser().exists() or Path(file).expanduser().is_dir():
                raise DataError(f"--exclude {file} is not a file; write one with `gradloc export DIR --table samples`")
            place = None
            for table in Opener(_KEYS, scratch).open([file], None, None)[0]:
                for place, row in table.rows():
                    self._add(f"{file}, {place}", row)
            if place is None:
                warn(f"--exclude {file} has no rows, so it leaves nothing out")

    def names(self, sample: Sample) -> bool:
        named = False
        for key in (("id", _comparable(sample.id or "")), ("index", str(sample.index))) if self._entries else ():
            for entry in self._entries.get(key, ()):
                if sample.source in entry.sources:
                    entry.found.add(sample.source)
                    named = True
        return named

    def check(self) -> None:
        """Once every sample has been seen: refuse a line that is ambiguous, and tell of those that matched nothing."""
        entries = [(key, entry) for key, alike in self._entries.items() for entry in alike]
        for (column, value), entry in entries:
            if len(entry.found) > 1:
                sources = " and ".join(sorted(entry.found))
                raise DataError(f"{entry.place}: {column} {value} is in {sources}; name one under data_source")
        if missed := [f"{entry.place} ({' '.join(key)})" for key, entry in entries if not entry.found]:
            if len(missed) == len(entries):
                raise DataError(
                    f"no row of the sources is named by --exclude, starting with {missed[0]}; "
                    "give the sources and the --id-column that the run's data was prepared from"
                )
            warn(f"{len(missed)} of {len(entries)} lines of --exclude name no row; the first is {missed[0]}")

    def _add(self, place: str, row: Any) -> None:
        if isinstance(row, DataError):
            raise DataError(f"{place}: {row}")
        source, identity, index = (_text(cell(row, name), place) for name in ("data_source", *_KEYS))
        sources = self._called(source) if source else self._sources
        if identity:
            self._entries["id", identity].append(_Entry(place, sources or self._sources))
        elif not index:
            raise DataError(f"{place} has no id and no index; --exclude takes a table with one of these columns")
        elif not sources:  # Every source has a row of this number, so a guess would leave out an innocent one.
            raise DataError(
                f"{place}: index {index} counts the rows of '{source}', which is not among the sources; "
                "give that source, or put its present name under data_source"
            )
        else:
            index = re.sub(r"[.,]0$", "", index)  # pandas turns 7 into 7.0 in a column that has gaps.
            self._entries["index", index].append(_Entry(place, sources))

    def _called(self, name: str) -> list[str]:
        """The same file may have been given by another path."""
        exact = [source for source in self._sources if _comparable(source) == name]
        return exact or [source for source in self._sources if PurePath(source).name == PurePath(name).name]


def _text(value: Any, place: str) -> str:
    if isinstance(value, DataError):
        raise DataError(f"{place}: {value}")
    return _comparable(unmarked(id_text(value) or ""))


def _comparable(text: str) -> str:
    return unicodedata.normalize("NFC", printable(text))

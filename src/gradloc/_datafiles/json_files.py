"""Rows from JSON, in the layouts that people and pandas write. Only one row is in memory at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from gradloc._datafiles.rows import DataError, Reader, Rows, cell, has_column
from gradloc._datafiles.text_files import open_text

_BLOCK = 1 << 20
# Nearer than this to the end of a block, a number or a word such as `-Infinity` may have been cut short.
_MARGIN = 16
_MOST_COLUMNS = 1000
_CURE = "JSON has no comments, code fences or trailing commas, and a CSV file's name must end in .csv"
_SPACE = re.compile(r"[\s\ufeff]*")
# No digit of an answer is lost, and a raw tab or line break in a string is judged with its row.
_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, strict=False)


class _Cursor:
    """Steps through the outer brackets of a file, and has `json` decode each value inside them.

    Streaming parsers such as ijson refuse the NaN that Python writes, and do not tell a value's line.
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._dropped = "", 0, 0
        self.line = 1

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    def skip_to(self, offset: int) -> None:
        while offset > self._dropped + len(self._text):
            self._move(len(self._text))
            if not self._read():
                return
        self._move(offset - self._dropped)

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while space := _SPACE.match(self._text, self._at):
            self._move(space.end())
            if self._at < len(self._text) or not self._read():
                break
        return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _MARGIN
                if not (cut and self._read()):
                    raise self._error(error.msg, error.pos) from None
            else:
                if end <= len(self._text) - _MARGIN or not self._read():
                    self._move(end)
                    return value

    def walk(self) -> Iterator[Any]:
        """Stop before each value of the array or object that starts here, and give its position or key."""
        closing = "]" if self._take("[{") == "[" else "}"
        position = 0
        while self.peek() != closing:
            if closing == "]":
                yield position
            else:
                key = self.value() if self.peek() == '"' else self._take('"')
                self._take(":")
                self.peek()
                yield key
            position += 1
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            raise self._error(f"Expecting '{expected}'" if found else "The file ends too early", self._at)
        self._at += 1
        return found

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        more = self._file.read(max(_BLOCK, len(self._text) - self._at))
        if more:
            self._text, self._at, self._dropped = self._text[self._at :] + more, 0, self.offset
        return bool(more)

    def _error(self, reason: str, position: int) -> DataError:
        line = self.line + self._text.count("\n", self._at, position)
        near = self._text[max(position - 20, self._at) : position + 20].strip()
        cure = "write each backslash twice" if "escape" in reason else _CURE
        return DataError(f"{self._name}, line {self.line}: not JSON ({reason} at line {line}, near `{near}`); {cure}")


@dataclass(frozen=True)
class _Member:
    """A value in the file's outer object: where it starts, its first character, and the first value inside it."""

    offset: int
    opening: str
    first: Any


@dataclass(frozen=True)
class JsonFile:
    """A file of JSON Lines, or of one JSON value."""

    path: Path
    name: str

    def parts(self, questions: Sequence[str]) -> dict[str, Reader]:
        """One reader, or one for each list of rows in a file such as `{"train": [...], "test": [...]}`."""
        members = self._survey()
        openings = {member.opening for member in members.values()}
        lists = {key: member for key, member in members.items() if member.opening == "["}
        if {"columns", "data"} <= lists.keys() and isinstance(lists["data"].first, list):
            return {"": partial(self._split, lists["columns"].offset, lists["data"].offset)}
        tables = {
            key: partial(self._items, member.offset)
            for key, member in lists.items()
            if isinstance(member.first, dict) and cell(member.first, "role") is None
        }
        if has_column(members, questions):
            chat = any(cell(member.first, "role") for member in lists.values())
            if openings in ({"{"}, {"["}) and not chat:
                return {"": partial(self._columns, members)}
        elif tables:
            asking = {key: rows for key, rows in tables.items() if has_column(lists[key].first, questions)}
            return dict(asking or tables)
        elif openings == {"{"}:
            with self._cursor(next(iter(members.values())).offset) as cursor:
                by_row = has_column((key for key, _ in islice(_pairs(cursor), _MOST_COLUMNS)), questions)
            if by_row or len(members) == _MOST_COLUMNS:
                return {"": partial(self._items, 0)}
            return {"": partial(self._columns, members)}
        return {"": self._lines}

    @contextmanager
    def _cursor(self, offset: int = 0) -> Iterator[_Cursor]:
        with open_text(self.path, self.name) as file:
            cursor = _Cursor(file, self.name)
            cursor.skip_to(offset)
            yield cursor

    def _survey(self) -> dict[str, _Member]:
        """The members of the outer object, or none unless the file is one object."""
        members: dict[str, _Member] = {}
        with self._cursor() as cursor:
            if cursor.peek() != "{":
                return {}
            for key in cursor.walk():
                offset, opening, first = cursor.offset, cursor.peek(), None
                if opening in ("[", "{"):
                    for position, (_, value) in enumerate(_pairs(cursor)):
                        first = first if position else value
                else:
                    cursor.value()
                if key in members:
                    raise DataError(f"{self.name}, line {cursor.line}: the key '{key}' comes twice; remove one")
                members[key] = _Member(offset, opening, first)
                if len(members) == _MOST_COLUMNS:
                    return members
            return {} if cursor.peek() else members

    def _lines(self) -> Rows:
        """Objects one after another, on any number of lines each, or in arrays."""
        with self._cursor() as cursor:
            while opening := cursor.peek():
                if opening == "[":
                    yield from _placed(cursor)
                else:
                    yield f"line {cursor.line}", cursor.value()

    def _items(self, offset: int) -> Rows:
        with self._cursor(offset) as cursor:
            yield from _placed(cursor)

    def _split(self, columns: int, data: int) -> Rows:
        with self._cursor(columns) as cursor:
            names = [str(name) for name in cursor.value()]
        for place, values in self._items(data):
            fits = isinstance(values, list) and len(values) == len(names)
            yield place, dict(zip(names, values, strict=True)) if fits else DataError("it does not fit `columns`")

    def _columns(self, members: dict[str, _Member]) -> Rows:
        """pandas' default layout holds one column after another, so each gets a cursor of its own."""
        with ExitStack() as stack:
            columns = [_pairs(stack.enter_context(self._cursor(member.offset))) for member in members.values()]
            for number, pairs in enumerate(zip_longest(*columns, fillvalue=(None, None))):
                labels, values = zip(*pairs, strict=True)
                if len(set(labels)) > 1:
                    raise DataError(
                        f"{self.name}, row {number}: its columns differ in length or in the order of their labels; "
                        "write the file with one object for each row"
                    )
                yield f"row {number}", dict(zip(members, values, strict=True))


def _pairs(cursor: _Cursor) -> Iterator[tuple[Any, Any]]:
    return ((key, cursor.value()) for key in cursor.walk())


def _placed(cursor: _Cursor) -> Rows:
    return ((f"item {key} at line {cursor.line}", cursor.value()) for key in cursor.walk())

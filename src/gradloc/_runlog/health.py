"""Read GradLoc's health log, which can be gigabytes. Only each line's step and its place in the file stay in memory."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, overload

from gradloc._record import HealthLine
from gradloc._runlog import joining
from gradloc._runlog.errors import Unusable
from gradloc._runlog.memory import within_limit
from gradloc._runlog.stored import decode

_LONGEST_LINE = 16_000_000  # bytes; a step with a thousand updates has 150,000
_BUFFER = 1 << 16


class Lines(Sequence[HealthLine]):
    """Some lines of one health log. Each is read from the file when it is asked for.

    Attributes:
        steps: each line's global step.
        offsets: where in the file each begins.
        parts: by the first one's offset, the offsets of lines that were joined into one.
    """

    __slots__ = ("file", "offsets", "parts", "steps")

    def __init__(self, file: Path = Path(), parts: dict[int, list[int]] | None = None) -> None:
        self.file, self.parts = file, {} if parts is None else parts
        self.steps, self.offsets = array("q"), array("q")

    def __len__(self) -> int:
        return len(self.steps)

    @overload
    def __getitem__(self, index: int) -> HealthLine: ...
    @overload
    def __getitem__(self, index: slice) -> "Lines": ...
    def __getitem__(self, index: int | slice) -> "HealthLine | Lines":
        if isinstance(index, int):
            return joining.as_one(next(self._read([self.offsets[index]])))
        chosen = Lines(self.file, self.parts)
        chosen.steps, chosen.offsets = self.steps[index], self.offsets[index]
        return chosen

    def __iter__(self) -> Iterator[HealthLine]:
        return map(joining.as_one, self._read(self.offsets)) if self.offsets else iter(())

    def add(self, step: int, offset: int) -> None:
        self.steps.append(step)
        self.offsets.append(offset)

    def places(self) -> Iterator[tuple[int, int]]:
        """Each line's step and offset."""
        return zip(self.steps, self.offsets, strict=True)

    def with_places(self, places: Iterable[tuple[int, int]]) -> "Lines":
        """Other lines of the same log."""
        chosen = Lines(self.file, self.parts)
        for place in places:
            chosen.add(*place)
        return chosen

    def at(self, step: int) -> HealthLine | None:
        """For lines in the order of their steps."""
        index = bisect_left(self.steps, step)
        return self[index] if index < len(self) and self.steps[index] == step else None

    def joined(self) -> "Lines":
        """For lines in the order of writing: one for each try at a step, however many updates wrote a line."""
        lengths = array("q", (sum(1 for _ in same) for _, same in groupby(self.steps)))
        usual, joined, start = joining.usual_length(lengths), Lines(self.file), 0
        for repeats in lengths:
            for length in joining.tries(self[start : start + repeats], usual) if repeats > 1 else (1,):
                joined.add(self.steps[start], self.offsets[start])
                if length > 1:
                    joined.parts[self.offsets[start]] = list(self.offsets[start : start + length])
                start += length
        return joined

    def parts_at(self, steps: set[int]) -> Iterator[list[HealthLine]]:
        """The lines that were joined into one, at any of these steps."""
        offsets = [offset for step, offset in self.places() if offset in self.parts and step in steps]
        return self._read(offsets) if offsets else iter(())

    def _read(self, offsets: Iterable[int]) -> Iterator[list[HealthLine]]:
        try:
            with self.file.open("rb", buffering=_BUFFER) as log:
                for first in within_limit(offsets):
                    yield [_line_at(log, offset) for offset in self.parts.get(first) or (first,)]
        except (OSError, Unusable) as error:
            raise Unusable(f"{self.file} was moved or rewritten while it was being read. Try again.") from error


@dataclass(frozen=True)
class Attempt:
    """The lines that a run wrote from one start or resume on. All that earlier releases wrote is one attempt."""

    run: str | None
    name: str | None
    resumed_from: str | None
    lines: Lines


def read_attempts(file: Path, skipped: list[str]) -> list[Attempt]:
    """In the order in which they began. What cannot be read is added to `skipped`."""
    attempts: dict[tuple[str | None, str | None], Attempt] = {}
    first_bad, bad = (0, ""), 0
    try:
        with file.open("rb", buffering=_BUFFER) as log:
            for number, (offset, data) in enumerate(within_limit(_raw_lines(log)), 1):
                try:
                    if data is None:
                        raise Unusable(f"damaged (longer than {_LONGEST_LINE // 10**6} MB)")
                    if data.isspace():
                        continue
                    line = decode(data, HealthLine)
                    if abs(line.global_step) >= 1 << 63:
                        raise Unusable("damaged (its step is out of range)")
                except Unusable as error:
                    if data is None or data.endswith(b"\n"):  # Whatever follows the last newline is being written.
                        first_bad, bad = first_bad if bad else (number, str(error)), bad + 1
                    continue
                if (key := (line.run, line.attempt)) not in attempts:
                    attempts[key] = Attempt(*key, line.resumed_from, Lines(file))
                attempts[key].lines.add(line.global_step, offset)
    except OSError as error:
        skipped.append(f"{file.name}: cannot be read ({error.strerror})")
    if bad:
        more = f" and {bad - 1:,} more" if bad > 1 else ""
        skipped.append(f"{file.name}, line {first_bad[0]}{more}: {first_bad[1]}")
    return list(attempts.values())


def _raw_lines(log: BinaryIO) -> Iterator[tuple[int, bytes | None]]:
    """Each line with its offset; None for one that is too long to hold."""
    offset = 0
    while data := log.readline(_LONGEST_LINE):
        length = len(data)
        while len(data) == _LONGEST_LINE and not data.endswith(b"\n"):
            data = log.readline(_LONGEST_LINE)
            length += len(data)
        yield offset, data if length < _LONGEST_LINE else None
        offset += length
        if not data.endswith(b"\n"):  # Its end may arrive at any time, and is no line of its own.
            return


def _line_at(log: BinaryIO, offset: int) -> HealthLine:
    log.seek(offset)
    return decode(log.readline(_LONGEST_LINE), HealthLine)

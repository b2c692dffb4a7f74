"""Find and read a run's records and health log. The run may still be writing them."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gradloc._record import FORMAT_VERSION, Alert, HealthLine, Record, RecordWithTexts, RowText, Versioned

HEALTH_LOG = "health.jsonl"
RECORDS = "spike_*.json"
_DEFAULT_FOLDER = "bisect_dump"

_Format = TypeVar("_Format", bound=Versioned)


class Unreadable(Exception):
    """A path or a file cannot be used. The message says why, in words for the user."""


@dataclass(frozen=True)
class Spike:
    file: Path
    record: Record

    def texts(self) -> dict[tuple[int, int], RowText]:
        """The blamed rows' texts, by rank and row. Raises Unreadable."""
        return {(text.rank, text.row): text for text in _decode(_read(self.file), RecordWithTexts).texts}

    def stored(self) -> dict[str, Any]:
        """Every field as it was written, and the name of the file. Raises Unreadable."""
        try:
            return {"file": self.file.name, **json.loads(_read(self.file), parse_constant=_strict_constant)}
        except ValueError as error:
            raise Unreadable(f"damaged ({error})") from error


@dataclass
class Run:
    folder: Path
    spikes: list[Spike] = field(default_factory=list)
    health: list[HealthLine] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[tuple[int, Alert]]:
        """Each warning with its global step. One that a resumed run repeats is given once."""
        found = {(line.global_step, w.rule, w.message): w for line in self.health for w in line.warnings}
        return sorted(((key[0], warning) for key, warning in found.items()), key=lambda pair: pair[0])

    @property
    def unrecorded(self) -> set[tuple[int, int, int]]:
        """The optimizer steps that the health log counts as spikes, but that have no readable record."""
        counted = {(line.global_step, s.epoch, s.mini_batch) for line in self.health for s in line.steps if s.spike}
        return counted - {spike.record.update for spike in self.spikes}


def load(path: str | os.PathLike[str]) -> Run:
    """Read a dump folder, the checkpoint folder above one, or a single record.

    A file that cannot be used is named in `skipped`.

    Raises:
        Unreadable: if the path itself does not exist or cannot be listed.
    """
    path = Path(path)
    try:
        folder, files = _locate(path)
    except FileNotFoundError:
        cure = "Give the run's bisect_dump_dir (on the node of rank 0), its checkpoint folder, or one record."
        raise Unreadable(f"{path} does not exist. {cure}") from None
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}.") from error
    run = Run(folder)
    for file in files:
        try:
            if file.name == HEALTH_LOG:
                _read_health(file, run)
            else:
                run.spikes.append(Spike(file, _decode(_read(file), Record)))
        except Unreadable as error:
            run.skipped.append(f"{file.name}: {error}")
    run.spikes.sort(key=lambda spike: (spike.record.update, spike.record.time or ""))
    return run


def _locate(path: Path) -> tuple[Path, list[Path]]:
    if path.is_file():
        return path.parent, [path]
    files = sorted(file for file in path.iterdir() if file.name == HEALTH_LOG or file.match(RECORDS))
    if not files and (path / _DEFAULT_FOLDER).is_dir():
        return _locate(path / _DEFAULT_FOLDER)
    return path, files


def _read_health(file: Path, run: Run) -> None:
    lines = _read(file).split(b"\n")
    bad: list[tuple[int, Unreadable]] = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                run.health.append(_decode(line, HealthLine))
        except Unreadable as error:
            if number < len(lines):  # Whatever follows the last newline is still being written.
                bad.append((number, error))
    if bad:
        more = f" and {len(bad) - 1:,} more" if len(bad) > 1 else ""
        run.skipped.append(f"{file.name}, line {bad[0][0]}{more}: {bad[0][1]}")


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from error


def _decode(data: bytes, kind: type[_Format]) -> _Format:
    try:
        try:
            value = _parse(data, kind)
        except msgspec.ValidationError:
            _check_version(_parse(data, Versioned))  # A newer format may give a field another shape.
            raise
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Unreadable(f"damaged ({error})") from error
    _check_version(value)
    return value


def _parse(data: bytes, kind: type[_Format]) -> _Format:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # msgspec refuses half of a surrogate pair, which JSON allows and a data set can hold.
        return msgspec.convert(json.loads(data), kind, strict=False)


def _check_version(value: Versioned) -> None:
    if value.format_version > FORMAT_VERSION:
        raise Unreadable(
            f"from a newer format (version {value.format_version}; this GradLoc reads up to {FORMAT_VERSION}). "
            "Upgrade gradloc to read it"
        )


def _strict_constant(name: str) -> str:
    return str(float(name))

"""Find and read a run's records, profiles and health log. The run may still be writing them."""

import fnmatch
import gc
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from gradloc._record import (
    FORMAT_VERSION,
    Alert,
    HealthLine,
    OfOneStep,
    OptimizerStep,
    Record,
    RecordWithTexts,
    RowText,
    Versioned,
)
from gradloc._storage import ROWS_SUFFIX
from gradloc._tools.report import attempts, joining
from gradloc._tools.report.attempts import ORDINARY

HEALTH_LOG = "health.jsonl"
RECORDS = "spike_*.json"
PROFILES = "profile_*.json"
_DEFAULT_FOLDER = "bisect_dump"

Update = tuple[int, int, int]
"""An optimizer step: its global step, epoch and mini-batch."""

_Format = TypeVar("_Format", bound=Versioned)
_Step = TypeVar("_Step", bound=OfOneStep)


class Unreadable(Exception):
    """A path or a file cannot be used. The message says why, in words for the user."""


@dataclass(kw_only=True)
class _Dated(Versioned):
    """The least of a record that tells when it was written. It decodes several times faster than the whole."""

    global_step: int
    time: str | None = None


@dataclass(frozen=True)
class Spike:
    """A record, without its texts, and its file."""

    file: Path
    record: Record
    abandoned: bool = False

    @property
    def ordinary(self) -> bool:
        return self.record.cause == ORDINARY

    @property
    def can_replay(self) -> bool:
        """Whether its blamed rows were saved beside it."""
        return bool(self.record.blamed) and os.path.isfile(self.file.with_suffix(ROWS_SUFFIX))

    def texts(self) -> dict[tuple[int, int], RowText]:
        """The blamed rows' texts, by rank and row. Raises Unreadable."""
        return {(text.rank, text.row): text for text in _decode(_read(self.file), RecordWithTexts).texts}

    def stored(self) -> dict[str, Any]:
        """Every field as it was written, the name of the file, and a mark if it was abandoned. Raises Unreadable."""
        added = {"file": self.file.name} | ({"abandoned": True} if self.abandoned else {})
        try:
            return {**added, **json.loads(_read(self.file), parse_constant=_strict_constant)}
        except ValueError as error:
            raise Unreadable(f"damaged ({error})") from error


@dataclass(frozen=True)
class Profiled:
    """The profile of an ordinary step."""

    file: Path
    record: OfOneStep
    abandoned: bool = False


@dataclass
class Run:
    """One dump folder.

    Attributes:
        spikes: every record, in training order, with those of abandoned attempts.
        health: the lines that stand, one for each step. `rollbacks` has the others.
        skipped: what could not be read, and why.
        renumbered: the optimizer steps of lines that were joined into one.
    """

    folder: Path
    spikes: list[Spike] = field(default_factory=list)
    health: list[HealthLine] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    rollbacks: list[attempts.Rollback] = field(default_factory=list)
    profile_files: list[Path] = field(default_factory=list)
    renumbered: joining.Renumbered = field(default_factory=dict)

    @cached_property
    def profiles(self) -> list[Profiled]:
        """In training order. They are read on first use, which may add to `skipped`."""
        return [Profiled(*each) for each in _read_steps(self.profile_files, OfOneStep, self) if each[1].profile]

    @cached_property
    def listed(self) -> list[Spike]:
        """The records that are shown as spikes. That of an ordinary step is, only if it alone was asked for."""
        alone = len(self.spikes) == 1 and not self.health
        return [spike for spike in self.spikes if alone or not spike.ordinary]

    @property
    def alarms(self) -> list[Spike]:
        """The records that count: those that stand, and are not of an ordinary step."""
        return [spike for spike in self.spikes if not spike.abandoned and not spike.ordinary]

    @property
    def warnings(self) -> list[tuple[int, Alert]]:
        """Each warning with its global step."""
        return [(line.global_step, warning) for line in self.health for warning in line.warnings]

    @cached_property
    def logged_spikes(self) -> dict[Update, OptimizerStep]:
        return {(line.global_step, s.epoch, s.mini_batch): s for line in self.health for s in line.steps if s.spike}

    @cached_property
    def ordinary(self) -> set[Update]:
        """The optimizer steps that were looked at, and found to be like any other. They are no alarm."""
        logged = {
            (line.global_step, step.epoch, step.mini_batch)
            for line in self.health
            for step in line.steps
            if step.cause == ORDINARY
        }
        return logged | {spike.record.update for spike in self.spikes if spike.ordinary and not spike.abandoned}

    @cached_property
    def unrecorded(self) -> set[Update]:
        """The optimizer steps that the health log counts as alarms, but that have no readable record."""
        return self.logged_spikes.keys() - self.ordinary - {spike.record.update for spike in self.alarms}

    @cached_property
    def nonfinite(self) -> set[Update]:
        """The optimizer steps whose gradient was NaN or infinite, whether or not they count as spikes."""
        recorded = {spike.record.update for spike in self.alarms if not math.isfinite(spike.record.grad_norm)}
        return recorded | {
            (line.global_step, step.epoch, step.mini_batch)
            for line in self.health
            for step in line.steps
            if not math.isfinite(step.grad_norm or 0)
        }

    @property
    def is_empty(self) -> bool:
        return not (self.spikes or self.health or self.profiles)


def load(path: str | os.PathLike[str], *, ends: tuple[int, int] | None = None) -> Run:
    """Read a dump folder, the checkpoint folder above one, or a single record.

    A file that cannot be used is named in `skipped`. With `ends`, only what a conclusion needs is read: so many of
    the health log's first and last lines, and the records that bear on them.

    Raises:
        Unreadable: if the path itself does not exist or cannot be listed.
    """
    path = Path(path)
    try:
        folder, names = _locate(path)
    except FileNotFoundError:
        cure = "Give the run's bisect_dump_dir (on the node of rank 0), its checkpoint folder, or one record."
        raise Unreadable(f"{path} does not exist. {cure}") from None
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}.") from error
    profiles = fnmatch.filter(names, PROFILES)
    run = Run(folder, profile_files=[folder / name for name in profiles])
    with _no_collection():
        if HEALTH_LOG in names:
            lines, run.renumbered = joining.join(_read_health(folder / HEALTH_LOG, run, ends))
            run.health, run.rollbacks = attempts.split(lines)
        records = [folder / name for name in sorted({*names} - {HEALTH_LOG, *profiles})]
        if ends and run.health:
            records = list(_bearing_on(run.health, records))
        run.spikes = [Spike(*each) for each in _read_steps(records, Record, run)]
    return run


def is_run_data(path: Path) -> bool:
    """Whether a file of this name would be taken for part of a run."""
    return path.name == HEALTH_LOG or path.match(RECORDS) or path.match(PROFILES)


@contextmanager
def _no_collection() -> Iterator[None]:
    """A long run is millions of objects without a cycle, and the collector would walk them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _locate(path: Path) -> tuple[Path, list[str]]:
    if path.is_file():
        return path.parent, [path.name]
    listed = os.listdir(path)
    names = [name for pattern in (HEALTH_LOG, RECORDS, PROFILES) for name in fnmatch.filter(listed, pattern)]
    if not names and (path / _DEFAULT_FOLDER).is_dir():
        return _locate(path / _DEFAULT_FOLDER)
    return path, sorted(names)


def _bearing_on(health: list[HealthLine], records: list[Path]) -> Iterator[Path]:
    """The records that were written since the last line and, if it holds no conclusion, those of the lines' steps."""
    steps = set() if health[-1].conclusion else {line.global_step for line in health}
    for file in records:
        try:
            dated = _decode(_read(file), _Dated)
        except Unreadable:
            yield file  # It is named when it is read in full.
        else:
            if dated.global_step in steps or (dated.time or "") >= (health[-1].time or ""):
                yield file


def _read_steps(files: list[Path], kind: type[_Step], run: Run) -> list[tuple[Path, _Step, bool]]:
    """Each readable file in training order, with its content and whether it was abandoned."""
    found = []
    for file in files:
        try:
            found.append((file, _decode(_read(file), kind)))
        except Unreadable as error:
            run.skipped.append(f"{file.name}: {error}")
    # A repeated step's file has a longer name than the first.
    found.sort(key=lambda pair: (pair[1].time or "", len(pair[0].name)))
    joining.renumber([stored for _, stored in found], run.renumbered)
    found.sort(key=lambda pair: pair[1].update)
    standing = {line.global_step: line for line in run.health} if found else {}
    undone = attempts.abandoned([stored for _, stored in found], standing, run.rollbacks)
    return [(*pair, flag) for pair, flag in zip(found, undone, strict=True)]


def _read_health(file: Path, run: Run, ends: tuple[int, int] | None) -> Iterator[HealthLine]:
    bad: list[tuple[int, Unreadable]] = []
    try:
        with file.open("rb", buffering=1 << 20) as log:
            for offset, line in _ends(log, *ends) if ends else _lines(log):
                try:
                    if not line.isspace():
                        yield _decode(line, HealthLine)
                except Unreadable as error:
                    if line.endswith(b"\n"):  # Whatever follows the last newline is still being written.
                        bad.append((offset, error))
            if bad:
                log.seek(0)
                number = sum(offset <= bad[0][0] for offset, _ in _lines(log))
                more = f" and {len(bad) - 1:,} more" if len(bad) > 1 else ""
                run.skipped.append(f"{file.name}, line {number}{more}: {bad[0][1]}")
    except OSError as error:
        run.skipped.append(f"{file.name}: cannot be read ({error.strerror})")


def _lines(log: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line from here on, with its offset."""
    offset = log.tell()
    for line in log:
        yield offset, line
        offset += len(line)


def _ends(log: BinaryIO, first: int, last: int) -> list[tuple[int, bytes]]:
    """The first and the last lines. What lies between, which can be gigabytes, is not read."""
    head, start, reach = list(islice(_lines(log), first)), log.tell(), 1 << 16
    while log.seek(max(log.seek(0, os.SEEK_END) - reach, start)) > start:
        tail = list(_lines(log))
        if len(tail) > last:  # One is spare, since the seek may have cut it.
            return head + tail[-last:]
        reach *= 4
    return head + list(_lines(log))[-last:]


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

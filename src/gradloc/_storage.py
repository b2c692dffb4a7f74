"""Write records and their rows, profiles, the health log and the state, as docs/records.md describes them. No torch."""

import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import Any

from gradloc._migrations import STATE_VERSION, upgrade_state
from gradloc._record import HealthLine, OfOneStep, Record

HEALTH_FILE = "health.jsonl"
STATE_FILE = "gradloc_state.json"
ROWS_SUFFIX = ".safetensors"


class DiskLimit(Exception):
    """The records have reached their limit."""


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def encode(value: Any) -> bytes:
    return json.dumps(_strict(value), allow_nan=False, separators=(",", ":")).encode() + b"\n"


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if is_dataclass(value):
        return {field.name: _strict(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return _strict(value.tolist()) if hasattr(value, "tolist") else str(value)


class DumpFolder:
    """The folder of a run's records, saved rows, profiles and health log. It keeps the first three within a size.

    Saved rows only borrow their room: a record or a profile that needs it removes them, the latest first.
    """

    def __init__(self, path: str | os.PathLike[str], max_megabytes: float) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._limit = max_megabytes * 1e6
        self._used: int | None = None  # by records and profiles
        self._rows: dict[Path, int] = {}  # the size of each file of saved rows, the earliest first
        self.full = False

    def write(self, stored: OfOneStep, replacing: Path | None = None) -> Path:
        """Write a record or a profile whole: under a name that is not taken, or in place of its earlier form."""
        data = encode(stored)
        self.path.mkdir(parents=True, exist_ok=True)
        if self._used is None:
            files = [*self.path.glob("spike_*.json"), *self.path.glob("profile_*.json")]
            self._used = sum(file.stat().st_size for file in files)
            self._take_stock_of_rows()
        freed = replacing.stat().st_size if replacing else 0
        # Profiles, and spikes that were not searched, leave half of the space to those that are.
        searched = isinstance(stored, Record) and stored.reason not in ("backed_off", "ordinary")
        if self._used - freed + len(data) > self._limit * (1 if searched else 0.5):
            self.full |= searched
            if replacing:  # it would say that the search never ended
                replacing.unlink()
                self._used -= freed
            raise DiskLimit(f"the records in {self.path} have reached their limit; raise max_disk_mb")
        while self._rows and self._used - freed + len(data) + sum(self._rows.values()) > self._limit:
            self._rows.popitem()[0].unlink(missing_ok=True)
        kind = "spike" if isinstance(stored, Record) else "profile"
        stem = f"{kind}_step{stored.global_step:06d}_epoch{stored.epoch}_mini{stored.mini_batch}"
        with _draft(self.path, data) as draft:
            if replacing:
                target = draft.replace(replacing)
            else:
                names = (self.path / f"{stem}{'' if number == 1 else f'_{number}'}.json" for number in count(1))
                target = next(name for name in names if _publish(draft, name))
        self._used += len(data) - freed
        return target

    def write_rows(self, record: Path, data: bytes) -> None:
        """Put what a replay needs beside a record that `write` has written."""
        target = record.with_suffix(ROWS_SUFFIX)
        self._rows.pop(target, None)
        if (self._used or 0) + sum(self._rows.values()) + len(data) > self._limit:
            raise DiskLimit(f"the records in {self.path} have reached their limit; raise max_disk_mb")
        with _draft(self.path, data) as draft:
            draft.replace(target)
        self._rows[target] = len(data)

    def _take_stock_of_rows(self) -> None:
        """Rows are of no use without their record, so they follow one that has been deleted."""
        for file in sorted(self.path.glob(f"spike_step*{ROWS_SUFFIX}")):
            if file.with_suffix(".json").exists():
                self._rows[file] = file.stat().st_size
            else:
                file.unlink(missing_ok=True)

    def append_health(self, line: HealthLine) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / HEALTH_FILE, "a+b") as log:
            if log.tell():
                log.seek(-1, os.SEEK_END)
                if log.read(1) != b"\n":
                    log.write(b"\n")  # a kill cut the last line short
            log.write(encode(line))


def write_state(folder: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with _draft(Path(folder), encode({"format_version": STATE_VERSION, **state})) as draft:
        draft.replace(Path(folder, STATE_FILE))


def read_state(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    path = Path(folder, STATE_FILE)
    if not path.exists():
        return None
    state: dict[str, Any] = json.loads(path.read_bytes())
    if state["format_version"] > STATE_VERSION:
        raise ValueError(f"{path} comes from a newer GradLoc; upgrade it")
    return upgrade_state(state)


@contextmanager
def _draft(folder: Path, data: bytes) -> Iterator[Path]:
    """The data on disk, under a name that no reader looks for."""
    draft = folder / f".draft-{uuid.uuid4().hex}"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _publish(draft: Path, target: Path) -> bool:
    try:
        os.link(draft, target)  # unlike a rename, it never replaces
    except FileExistsError:
        return False
    except OSError:  # a file system without hard links
        if target.exists():
            return False
        draft.rename(target)
    return True

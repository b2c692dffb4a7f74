"""Write records and their rows, profiles, kept responses, the health log and the state: docs/records.md. No torch."""

import json
import math
import os
import time
import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from gradloc._migrations import STATE_VERSION, upgrade_state
from gradloc._record import Advice, Alert, Blame, HealthLine, KeptStep, OfOneStep, Record
from gradloc._thinning import least_needed, responses_name

HEALTH_FILE = "health.jsonl"
STATE_FILE = "gradloc_state.json"
ROWS_SUFFIX = ".safetensors"
# A line takes milliseconds to write. A writer that holds the log far longer is stuck, and must not hold up training.
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 20, 0.01
_RESPONSES = "responses_"
_RESPONSES_SHARE = 0.1  # of the limit. The rest is for spikes, which cannot be sampled again
_MOST_RESPONSE_FILES = 1000  # the folder is listed for each file that is written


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
    """The folder of records, saved rows, profiles, kept responses and the health log. All but the log keep to a size.

    Several runs may write to it at once, and they share that size. A record or a profile that does not fit removes
    kept responses, and then saved rows, the latest first.

    Args:
        say: is told of each file that is deleted. The next line of the health log has the same words.
    """

    def __init__(
        self, path: str | os.PathLike[str], max_megabytes: float, say: Callable[[str], None] = lambda _: None
    ) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._limit, self._say = max_megabytes * 1e6, say
        self._sizes: dict[tuple[str, int], int] = {}  # by name and inode, so that only new files are measured
        self._deletions: list[Alert] = []
        self._has_thinned = self.full = False

    def write(self, stored: OfOneStep, replacing: Path | None = None) -> Path:
        """Write a record or a profile whole: under a name that is not taken, or in place of its earlier form.

        The earlier form says that a search has begun. If the search's result cannot be written, it says that instead.
        """
        try:
            return self._write(stored, replacing)
        except (DiskLimit, OSError) as error:
            if replacing is None or not isinstance(stored, Record):
                raise
            if stored.reason == "interrupted":  # The earlier form says as much.
                return replacing
            if _searched(stored):
                self._shorten(replacing, stored, getattr(error, "strerror", None) or "max_disk_mb is reached")
            else:  # No search followed, so there is no result to speak of.
                replacing.unlink(missing_ok=True)
            raise

    def write_rows(self, record: Path, data: bytes) -> None:
        """Put what a replay needs beside a record that `write` has written."""
        target = record.with_suffix(ROWS_SUFFIX)
        files, responses = self._files()
        space = self._limit - sum(size for name, size in files.items() if name != target.name) - len(data)
        if space < 0:
            raise self._at_limit()
        self._thin(responses, space)
        with _draft(self.path, data) as draft:
            draft.replace(target)

    def write_responses(self, kept: KeptStep) -> None:
        """They make room among the earlier responses, and are left out if records have taken the space."""
        data = encode(kept)
        self.path.mkdir(parents=True, exist_ok=True)
        files, responses = self._files()
        space = min(_RESPONSES_SHARE * self._limit, self._limit - sum(files.values())) - len(data)
        if space >= 0:
            self._thin(responses, space, _MOST_RESPONSE_FILES - 1)
            with _draft(self.path, data) as draft:
                draft.replace(self.path / responses_name(kept.global_step, kept.attempt, near_onset=kept.near_onset))

    def append_health(self, line: HealthLine) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        data = encode(replace(line, warnings=[*line.warnings, *self._deletions]))
        with open(self.path / HEALTH_FILE, "a+b") as log:
            _wait_for_other_writers(log)
            if log.seek(0, os.SEEK_END):
                log.seek(-1, os.SEEK_END)
                if log.read(1) != b"\n":  # A kill, or a full disk, cut the last line short.
                    data = b"\n" + data
            log.write(data)
        self._deletions.clear()

    def _write(self, stored: OfOneStep, replacing: Path | None) -> Path:
        data = encode(stored)
        self.path.mkdir(parents=True, exist_ok=True)
        files, responses = self._files()
        rows = {name: files.pop(name) for name in sorted(files) if name.endswith(ROWS_SUFFIX)}
        needed = sum(files.values()) + len(data) - (files.get(replacing.name, 0) if replacing else 0)
        # Profiles, effects, and spikes that were not searched, leave half of the space to those that are.
        searched = _searched(stored)
        if needed > self._limit * (1 if searched else 0.5):
            self.full |= searched
            raise self._at_limit()
        self._thin(responses, self._limit - needed - sum(rows.values()))
        self._free(rows, records=files, space=self._limit - needed)
        kind = "spike" if isinstance(stored, Record) else "blame" if isinstance(stored, Blame) else "profile"
        stem = f"{kind}_step{stored.global_step:06d}_epoch{stored.epoch}_mini{stored.mini_batch}"
        with _draft(self.path, data) as draft:
            if replacing:
                self._sizes = {key: size for key, size in self._sizes.items() if key[0] != replacing.name}
                return draft.replace(replacing)
            names = (self.path / f"{stem}{'' if number == 1 else f'_{number}'}.json" for number in count(1))
            return next(name for name in names if _publish(draft, name))

    def _files(self) -> tuple[dict[str, int], dict[str, int]]:
        """The size of each file that counts, by name, with kept responses apart. Others change the folder too."""
        sizes = {}
        with os.scandir(self.path) as entries:
            for entry in entries:
                if entry.name.startswith(("spike_", "profile_", "blame_", _RESPONSES)) and entry.name.endswith(
                    (".json", ROWS_SUFFIX)
                ):
                    key = entry.name, entry.inode()
                    with suppress(FileNotFoundError):
                        sizes[key] = self._sizes.get(key) or entry.stat().st_size
        self._sizes = sizes
        files = {name: size for (name, _), size in sizes.items()}
        return files, {name: files.pop(name) for name in list(files) if name.startswith(_RESPONSES)}

    def _thin(self, responses: dict[str, int], space: float, most: int = _MOST_RESPONSE_FILES) -> None:
        """Delete kept responses until they fit in `space`."""
        while (sum(responses.values()) > space or len(responses) > most) and (name := least_needed(responses)):
            (self.path / name).unlink(missing_ok=True)
            del responses[name]
            if not self._has_thinned:
                self._has_thinned = True
                self._say(f"The responses kept in {self.path} have filled their space, so older ones are thinned out.")

    def _free(self, rows: dict[str, int], *, records: Container[str], space: float) -> None:
        """Delete saved rows until they fit in `space`: first those whose record is gone, and then the latest."""
        order = sorted(rows, key=lambda name: f"{name.removesuffix(ROWS_SUFFIX)}.json" not in records)
        used, deleted = sum(rows.values()), []
        while used > space:
            deleted.append(order.pop())
            (self.path / deleted[-1]).unlink(missing_ok=True)
            used -= rows[deleted[-1]]
        if deleted:
            self._tell(
                f"To stay within max_disk_mb={self._limit / 1e6:g}, GradLoc deleted {', '.join(deleted)} in "
                f"{self.path}. These were saved rows, without which a spike cannot be replayed. Every record is kept. "
                "Raise max_disk_mb to keep the rows too."
            )

    def _shorten(self, file: Path, record: Record, why: str) -> None:
        """Overwrite the file within its present size, which needs no free space on most file systems."""
        said = f"The record of this step could not be written whole ({why})."
        step: dict[str, Any] = {each.name: getattr(record, each.name) for each in fields(OfOneStep)} | {"profile": None}
        short = Record(
            **step,
            verdict="unattributed",
            culprits=[],
            sequences=[],
            inputs=[],
            norm_threshold=record.norm_threshold,
            threshold=record.threshold,
            reason="no_disk",
            complete=False,
            cause=record.cause,
            explanation=said,
            advice=Advice("Free some disk space, or raise max_disk_mb."),
            remedy=record.remedy and replace(record.remedy, clipped_layers=None),
        )
        forms = (replace(short, explanation=f"{said} {record.explanation or ''}".strip()), short)
        with suppress(OSError), open(file, "r+b") as handle:
            size = os.fstat(handle.fileno()).st_size
            if data := next((data for data in map(encode, forms) if len(data) <= size), None):
                handle.write(data.ljust(size))
                handle.flush()
                return
        file.unlink(missing_ok=True)
        self._tell(f"GradLoc deleted {file}, which said that a search had begun. The search has ended. {said}")

    def _tell(self, message: str) -> None:
        self._deletions.append(Alert("deleted_files", message))
        self._say(message)

    def _at_limit(self) -> DiskLimit:
        return DiskLimit(f"the records in {self.path} have reached their limit; raise max_disk_mb")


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


def _searched(stored: OfOneStep) -> bool:
    return isinstance(stored, Record) and stored.reason not in ("backed_off", "ordinary")


def _wait_for_other_writers(log: BinaryIO) -> None:
    """Lock the file until it is closed. A local file system keeps appended lines whole anyway, but NFS does not."""
    with suppress(ImportError, OSError):  # Windows, or a file system without locks
        import fcntl

        for _ in range(_LOCK_TRIES):
            try:
                return fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_LOCK_PAUSE_SECONDS)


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

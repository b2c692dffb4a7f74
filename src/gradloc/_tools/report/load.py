"""Find the runs at a path: in GradLoc's own files, in a trainer's log, or in both. They may still be going."""

import fnmatch
import gc
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gradloc._record import OfOneStep, Record
from gradloc._runlog import merge
from gradloc._runlog.attempts import History, histories
from gradloc._runlog.errors import NoLog, Unusable
from gradloc._runlog.health import read_attempts
from gradloc._runlog.log import RunLog
from gradloc._runlog.read import read_log
from gradloc._storage import HEALTH_FILE
from gradloc._thinning import kept_among
from gradloc._tools.report.checkpoints import checkpoint_at
from gradloc._tools.report.run import Run, Spike, in_history, read_steps

RECORDS = "spike_*.json"
PROFILES = "profile_*.json"
BLAMES = "blame_*.json"
DUMP_FOLDER = "bisect_dump"
_OWN_NAMES = (HEALTH_FILE, RECORDS, PROFILES, BLAMES)
_FOLDERS_UP = 3  # from a trainer's log to its run's folder; the deepest is runs/DATE/events.out.tfevents
# How a record or a health log begins, whatever it has been renamed to. `show --json` puts `file` first.
_OWN_START = re.compile(rb'\s*\{\s*("file":\s*"[^"]*",\s*)?"format_version"')


def load(path: str | os.PathLike[str]) -> Run:
    """The run at a path that wrote last."""
    return load_runs(Path(path))[0]


def load_runs(path: Path, named: Mapping[str, str] = {}) -> list[Run]:
    """Every run at a path, the one that wrote last first. A folder that holds none gives one empty run.

    Args:
        path: a run's folder, a checkpoint, a trainer's log, GradLoc's dump folder, or one of GradLoc's files.
        named: the user's `--metric NAME=COLUMN`, by name.

    Raises:
        Unusable: if the path cannot be read, or holds only a trainer's log that cannot be used. One of GradLoc's files
            that cannot be used is named in `skipped`.
    """
    checkpoint = checkpoint_at(path) if os.path.isdir(path) and not _has_own_files(path) else None
    if checkpoint and not checkpoint.of_trl and _has_own_files(checkpoint.path.parent):
        runs = load_runs(checkpoint.path.parent, named)
        return sorted(runs, key=lambda run: not checkpoint.is_of(run))
    if os.path.isfile(path) and not _is_own_file(path):
        runs = [_with_own_files_nearby(path, read_log(path, named), named)]
    else:
        runs = load_own(path, named)
        if path.is_dir():
            runs = _with_trainers_log(path, runs, named)
    for run in runs:
        run.shares_path, run.named = len(runs) > 1, named
    if not any(run.trainers for run in runs):
        _check_named(runs, named)
    return runs


def load_own(path: Path, named: Mapping[str, str] = {}) -> list[Run]:
    """As `load_runs`, from GradLoc's own files alone."""
    try:
        folder, names = _locate(path)
    except FileNotFoundError:
        cure = "Give the run's folder, a checkpoint, the trainer's log, or bisect_dump_dir (on the node of rank 0)."
        raise Unusable(f"{path} does not exist. {cure}") from None
    except OSError as error:
        raise Unusable(f"{path} cannot be read: {error.strerror}.") from error
    logs = [folder / name for name in names if name.endswith(".jsonl")]
    profiles, blames = ([folder / name for name in fnmatch.filter(names, each)] for each in (PROFILES, BLAMES))
    skipped: list[str] = []
    with _no_collection():
        found = histories(attempt for log in logs for attempt in read_attempts(log, skipped))
        records = read_steps(sorted({folder / name for name in names} - {*logs, *profiles, *blames}), Record, skipped)
    stored = [*records] if found or records else read_steps([*profiles, *blames], OfOneStep, [])
    without_lines = dict.fromkeys(each.run for _, each in stored).keys() - {history.run for history in found}
    runs = [
        Run(
            path,
            folder,
            history.name,
            merge.own_log(history.standing, named),
            history=history,
            spikes=[Spike(*each) for each in in_history(records, history)],
            profile_files=profiles,
            blame_files=blames,
            skipped=skipped,
        )
        for history in [*found, *map(History, sorted(without_lines, key=str))] or [History()]
    ]
    return sorted(runs, key=lambda run: (run.last_written, run.history.end), reverse=True)


def is_run_data(path: Path) -> bool:
    """Whether a file of this name would be taken for one of GradLoc's own."""
    return any(map(path.match, _OWN_NAMES)) or bool(kept_among([path.name]))


def _has_own_files(folder: Path) -> bool:
    return os.path.isfile(folder / HEALTH_FILE) or os.path.isfile(folder / DUMP_FOLDER / HEALTH_FILE)


def _is_own_file(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as content:
        return is_run_data(file) or _OWN_START.match(content.read(1 << 10)) is not None
    return True  # Why it cannot be read is said there.


def _with_trainers_log(folder: Path, runs: list[Run], named: Mapping[str, str]) -> list[Run]:
    """Add the trainer's log in a folder to the run that it is of, or else as a run of its own."""
    above = folder.resolve().name == DUMP_FOLDER
    try:
        trainers = read_log(folder.resolve().parent if above else folder, named)
    except Unusable as error:
        if not runs[0].watched and not runs[0].skipped and not above and not isinstance(error, NoLog):
            raise
        if not isinstance(error, NoLog):
            runs[0].log.notes.append(f"The trainer's own log was not used: {error}")
        elif not runs[0].watched and not above:
            runs[0].log.notes.append(str(error))
        return runs
    if not runs[0].watched:
        return runs if above else [replace(_with_own_files_nearby(folder, trainers, named), skipped=runs[0].skipped)]
    if _join(runs, trainers, on_trust=len(runs) == 1):
        return runs
    other = f"{_first_file(trainers)} was not used for this run: its gradient norms and rewards are another run's."
    runs[0].log.notes.append(other)
    return runs if above else [*runs, _plain(folder, trainers)]


def _with_own_files_nearby(path: Path, trainers: RunLog, named: Mapping[str, str]) -> Run:
    """The run of a trainer's log, with GradLoc's files if some of the same run lie in a folder above it."""
    for level, folder in enumerate(path.resolve().parents[:_FOLDERS_UP]):
        if _has_own_files(folder):
            runs = load_own(folder, named)
            if run := _join(runs, trainers, on_trust=len(runs) == 1 and not level and path.is_file()):
                run.path = path
                return run
            unused = f"GradLoc's files in {runs[0].folder} were not used: nothing shows that they are of this run."
            trainers.notes.append(unused)
            break
    return _plain(path, trainers)


def _join(runs: list[Run], trainers: RunLog, *, on_trust: bool) -> Run | None:
    """Give a trainer's log to the run with which it agrees longest. With `on_trust`, not differing is enough."""
    match, run = max(((merge.match(run.health, trainers), run) for run in runs), key=lambda pair: pair[0].agreeing)
    if not (match.same_run or (match.undecided and on_trust)):
        return None
    if match.undecided:
        trainers.notes.append(
            f"{_first_file(trainers)} is taken to be of the run that wrote to {run.folder}. They share no gradient "
            "norm or reward by which to check that."
        )
    elif match.parts_at is not None:
        trainers = merge.until(trainers, match.parts_at)
        trainers.notes.append(
            f"{_first_file(trainers)} is used only before step {match.parts_at}. From there on its gradient norms and "
            "rewards are not this run's."
        )
    run.trainers, run.log = trainers, merge.merged(run.log, trainers)
    return run


def _plain(path: Path, trainers: RunLog) -> Run:
    return Run(path, path if path.is_dir() else path.parent, _first_file(trainers).name, trainers, trainers)


def _first_file(log: RunLog) -> Path:
    return log.files[0] if log.files else Path("the trainer's log")


def _check_named(runs: list[Run], named: Mapping[str, str]) -> None:
    columns = merge.columns_for(named)
    for line in (line for run in runs for line in run.health):
        if not columns.absent:
            return
        columns.values(line.metrics)
    if columns.absent and runs[0].health:
        said = [f"--metric names the column {columns.absent[0]!r}, which {runs[0].health.file} does not have."]
        raise Unusable(" ".join(said + runs[0].log.notes))


def _locate(path: Path) -> tuple[Path, list[str]]:
    if path.is_file():  # Kept responses say nothing without their run.
        return _locate(path.parent) if kept_among([path.name]) else (path.parent, [path.name])
    listed = os.listdir(path)
    names = [name for pattern in _OWN_NAMES for name in fnmatch.filter(listed, pattern)]
    if not names and (path / DUMP_FOLDER).is_dir():
        return _locate(path / DUMP_FOLDER)
    return path, sorted(names)


@contextmanager
def _no_collection() -> Iterator[None]:
    """A run's records are millions of objects without a cycle, and the collector would walk them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()

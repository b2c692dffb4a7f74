"""Read one file with the reader that fits it, or say why none does."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TextIO

from gradloc._runlog.collector import Collector
from gradloc._runlog.console import read_console
from gradloc._runlog.errors import NoLog, Unusable
from gradloc._runlog.json_logs import read_json, read_json_lines, settings_beside
from gradloc._runlog.notebooks import read_notebook
from gradloc._runlog.steps import Run
from gradloc._runlog.tables import read_table
from gradloc._runlog.tensorboard_events import read_events
from gradloc._runlog.wandb_runs import read_run

KINDS = (
    "GradLoc reads what verl, TRL or ms-swift printed, trainer_state.json, TensorBoard events, W&B's run files, "
    "and CSV or JSON Lines tables with a row for each step."
)
VERL_CURE = (
    "verl prints its steps if trainer.logger has console. Start it with trainer.logger='[console,file]', "
    "or give the log of the logger that it had: the folder wandb or tensorboard_log."
)
# How the files begin that users are likely to give by mistake.
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook, an archive or a file of torch. Save a table as CSV, and unpack an archive.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the table as CSV.",
    b"\x1f\x8b": "is compressed. Unpack it with gunzip.",
    b"PAR1": "is a Parquet file. Save the table as CSV.",
    b"version https://git-lfs": "only points to a file in Git LFS. Fetch that with git lfs pull.",
}
# A message lists no more columns than this.
_LISTED = 40
# A text file's kind is told by what it holds. These are tried in turn, and then it is read as console output.
_TEXT_READERS: tuple[Callable[[TextIO, Path, Collector], None], ...] = (read_json_lines, read_json, read_table)


def read_file(path: Path, named: Mapping[str, str], asked_for: bool) -> Run:
    """The last run in a file. Raises `NoLog` if nothing shows that the file is a trainer's log."""
    if path.name == "wandb-summary.json":
        raise NoLog(f"{path} holds only the last step. Give the folder of W&B's run, which holds run-ID.wandb.")
    try:
        found = _collect(path, Collector(named, asked_for))
        found.time = found.time or path.stat().st_mtime
    except OSError as error:
        raise (Unusable if asked_for else NoLog)(f"{path} cannot be read: {error.strerror}.") from None
    if not found.has_steps:
        raise _why_not(path, found)
    run = found.last_run()
    run.files = [path]
    run.unknown_columns = [name for name in run.unknown_columns if name[:1] != "_" and name != "global_step/max_steps"]
    if path.name in ("logging.jsonl", "trainer_state.json"):
        run.config = settings_beside(path) | run.config
    if "rlhf_type" in run.config:
        run.host = "ms-swift"
    return run


def listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def _collect(path: Path, into: Collector) -> Collector:
    if "tfevents" in path.name:
        read_events(path, into)
        return into
    if path.suffix == ".wandb":
        read_run(path, into)
        return into
    with path.open("rb") as file:
        start = file.read(max(map(len, _NOT_TEXT)))
    for mark, what in _NOT_TEXT.items():
        if start.startswith(mark):
            raise NoLog(f"{path} {what}")
    with path.open(encoding=json.detect_encoding(start), errors="replace") as text:
        if path.suffix == ".ipynb":
            return read_notebook(text, path, into)
        tried = []
        for reader in _TEXT_READERS:
            reader(text, path, attempt := into.fresh())
            if attempt.has_steps and (not attempt.counted or path.suffix not in (".log", ".out")):
                return attempt
            tried.append(attempt)
            text.seek(0)
        # A data set is not searched a second time for lines of a console.
        if into.asked_for or path.suffix not in (".json", ".jsonl", ".csv", ".tsv"):
            tried.append(read_console(text, into))
        return max(reversed(tried), key=lambda each: (each.has_steps, bool(each.host), bool(each.seen)))


def _why_not(path: Path, found: Collector) -> Unusable:
    host, config = found.host or found.host_by_columns(), found.launch.config
    unknown = [column for column, metric in found.seen.items() if not metric]
    if found.error:
        return (Unusable if host else NoLog)(f"{path} holds no step of training. It ends with an error: {found.error}")
    if host == "verl":
        if "console" in config.get("trainer.logger", ()):
            return Unusable(f"{path} is verl's, and ends before the first step. If the run has died, its end says why.")
        return Unusable(f"{path} is verl's, and holds no step. {VERL_CURE}")
    if host:
        every = f"was {config['logging_steps']}" if "logging_steps" in config else "sets how often they are logged"
        return Unusable(f"{path} holds no logged step of training. logging_steps {every}: set logging_steps=1.")
    kind = Unusable if "tfevents" in path.name or path.suffix == ".wandb" else NoLog
    if unknown and len(unknown) == len(found.seen):
        return kind(
            f"GradLoc knows none of the columns of {path}: {listed(unknown)}. "
            "Name the reward's with --metric reward=COLUMN, and likewise entropy, length, kl and grad_norm."
        )
    if "reward" in found.seen.values() and not found.asked_for:
        return kind(
            f"{path} has rewards but no steps, so it may be a data set. If it is the log, give the file itself."
        )
    if not path.stat().st_size:
        return kind(f"{path} is empty. If a run is writing to it, start Python with -u, so that no line is held back.")
    return kind(f"{path} holds no step of training. {KINDS}")

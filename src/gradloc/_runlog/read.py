"""Read what a trainer left behind."""

import csv
from collections.abc import Mapping
from pathlib import Path

from gradloc._runlog.errors import NoLog, Unusable
from gradloc._runlog.log import Row, RunLog
from gradloc._runlog.metrics import Columns


def read_log(path: Path, columns: Mapping[str, str] = {}) -> RunLog:
    """`columns` is the user's `--metric NAME=COLUMN`, by name."""
    if path.is_dir():
        raise NoLog(f"{path} holds no trainer's log.")
    try:
        known = Columns(columns)
        with path.open(encoding="utf-8-sig") as file:
            rows = [Row(int(float(cells.pop("step"))), known.values(cells)) for cells in csv.DictReader(file)]
    except (OSError, ValueError, KeyError) as error:
        raise Unusable(f"{path} is not a table with a row for each step ({error}).") from None
    return RunLog(rows=rows, files=[path], unknown_columns=known.unknown)

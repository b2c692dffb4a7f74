"""Give the study's saved logs to today's diagnosis, and print the tables. It trains nothing, and needs no torch."""

import argparse
import json
import lzma
from dataclasses import asdict
from pathlib import Path

import msgspec

from gradloc._diagnose.afresh import diagnose
from gradloc._record import HealthLine
from gradloc._runlog.log import Row, RunLog
from gradloc._runlog.metrics import Columns
from gradloc.hosts._known import host_for

from . import tables

SAVED = Path(__file__).with_name("logs.jsonl.xz")
_DIGITS = 5


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study.replay", description=__doc__)
    parser.add_argument("--save", type=Path, metavar="RUNS", help="first replace the saved logs by these trained runs")
    if runs := parser.parse_args().save:
        SAVED.write_bytes(lzma.compress("\n".join(json.dumps(_trimmed(run)) for run in trained(runs)).encode()))
    print(tables.render([judged(run) for run in saved()]))


def saved():
    return [json.loads(line) for line in lzma.decompress(SAVED.read_bytes()).splitlines()]


def trained(runs):
    return [read(path.parent) for path in sorted(runs.glob("*/result.json"))]


def read(folder):
    """A trained run's result, with its health log."""
    log = [json.loads(line) for line in (folder / "health.jsonl").read_text().splitlines()]
    return json.loads((folder / "result.json").read_text()) | {"log": log}


def judged(run):
    """The run with its conclusion, the batch at which its real cause was first named, and whether it ever alarmed."""
    columns, lines = Columns(), msgspec.convert(run["log"], list[HealthLine], strict=False)
    found = diagnose(
        RunLog(rows=[Row(each.global_step, columns.values(each.metrics), each) for each in lines]), host_for
    )
    epochs = run["updates_per_batch"] if run["host"] == "trl" else 1  # on TRL, each epoch is a global step of its own
    named = (turn.step for turn in found.history if turn.cause and turn.cause == run["cause"])
    return run | {
        "conclusion": asdict(found.conclusion),
        "named_at": next((-(-step // epochs) for step in named), None),
        "alarmed": any(turn.cause for turn in found.history),
    }


def _trimmed(run):
    """Without what was concluded at the time, the metrics that no rule can read, and needless digits."""
    columns = Columns()

    def short(line):
        metrics = {name: each for name, each in line["metrics"].items() if each is not None and columns.metric_of(name)}
        kept = {name: each for name, each in line.items() if each and name not in ("conclusion", "warnings", "time")}
        rounded = json.loads(
            json.dumps(kept | {"metrics": metrics}), parse_float=lambda text: float(f"{float(text):.{_DIGITS}g}")
        )
        rounded["metrics"] |= {name: each for name, each in metrics.items() if name.endswith("checksum")}
        return rounded

    result = {name: each for name, each in run.items() if name not in ("conclusion", "named_at", "warnings")}
    return result | {"log": [short(line) for line in run["log"]]}


if __name__ == "__main__":
    main()

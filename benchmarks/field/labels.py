"""A folder of labelled logs: `labels.tsv`, and each run's log or folder under `runs/`."""

import csv
from dataclasses import dataclass
from pathlib import Path

LABELS = ("healthy", "collapsed", "degenerate", "never_learned")
SYMPTOMS_OF_KIND = {
    "entropy_explosion": {"entropy_rise"},
    "length_collapse": {"length_collapse"},
    "length_runaway": {"length_growth", "truncation"},
    "norm_runaway": {"norm_growth"},
    "kl_runaway": {"kl_growth"},
    "nonfinite": {"nonfinite"},
}


@dataclass(frozen=True)
class Labelled:
    name: str
    path: Path
    label: str
    kind: str  # of trouble; it may be empty
    source: str  # the repository, by which runs are held out


def read(folder: Path) -> list[Labelled]:
    logs = {path.stem: path for path in (folder / "runs").iterdir()}
    with (folder / "labels.tsv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows:
        if row.get("run") not in logs or row.get("label") not in LABELS:
            raise ValueError(f"each row of labels.tsv needs a `run` that is in runs/ and a `label` of {LABELS}: {row}")
    return [
        Labelled(row["run"], logs[row["run"]], row["label"], row.get("kind") or "", row.get("source") or "")
        for row in rows
    ]

"""Train the runs that are not saved yet, and print the tables."""

import argparse
import itertools
import json
import logging
from pathlib import Path

import torch

from gradloc._tools.demo.cases.tasks import TASKS

from ..study.tasks import OWN
from . import pretrained, tables
from .arms import ARMS
from .scoring import judge
from .training import Size

PARTS = ("runs", "oracle", "pretrained")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.blame", description=__doc__)
    parser.add_argument("--part", choices=PARTS, nargs="*", default=PARTS, help="with none, it only prints")
    parser.add_argument("--task", choices=("addition", "expanding"), nargs="+", default=("addition", "expanding"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 105))
    parser.add_argument("--runs", type=Path, default=Path(__file__).parents[2] / "outputs/blame", help="where to save")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    TASKS.update(OWN)
    options.runs.mkdir(parents=True, exist_ok=True)

    jobs = {}
    for task, seed, arm in itertools.product(options.task, options.seeds, ARMS) if "runs" in options.part else ():
        jobs[f"run {task} {seed} {arm}"] = judge, TASKS[task], arm, seed, Size()
    jobs |= {part: (getattr(pretrained, part),) for part in options.part if part != "runs"}
    for name, (job, *arguments) in jobs.items():
        if not (file := options.runs / f"{name}.json").exists():
            file.write_text(json.dumps(job(*arguments)))
    saved = {file.stem: json.loads(file.read_text()) for file in sorted(options.runs.glob("*.json"))}
    print(*tables.of_runs([each for name, each in saved.items() if name.startswith("run ")]), sep="\n\n")
    for part in (part for part in PARTS[1:] if part in saved):
        print(f"\n{part.capitalize()}: {json.dumps(saved[part], indent=2)}")


if __name__ == "__main__":
    main()

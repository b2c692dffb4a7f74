"""Record the traces that are missing, and print what the trigger makes of all that there are."""

import argparse
import contextlib
import io
import itertools
import logging
import pickle
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from benchmarks.study import tasks
from gradloc._tools.demo.cases.ranks import run_on_ranks
from gradloc._tools.demo.cases.tasks import TASKS
from gradloc._tools.patching.copy import patched_copy

from .ablate import table, tally

ROOT = Path(__file__).parents[2]
_TIMEOUT = 1800


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spikes", description=__doc__)
    parser.add_argument("--task", action="append", help="only this task; may be repeated")
    parser.add_argument("--seeds", type=int, nargs="*", default=[200], help="with none, it only prints")
    parser.add_argument("--traces", type=Path, default=ROOT / "outputs/spikes", help="where traces are kept")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    TASKS.update(tasks.OWN)
    names = options.task or list(TASKS)

    if options.seeds:
        _record_missing(options.traces, names, options.seeds)
    for title, unseen in (("The tasks that shaped the rules", False), ("The tasks that did not", True)):
        chosen = [name for name in names if (name in tasks.UNSEEN) == unseen]
        paths = [path for name in chosen for path in sorted(options.traces.glob(f"verl-{name}-*.pkl"))]
        counts = sum((tally(pickle.loads(path.read_bytes()), ablations=not unseen) for path in paths), Counter())
        print(f"{title}, {len(paths)} runs:\n\n{table(counts)}\n")


def _record_missing(folder, names, seeds):
    sys.path.insert(0, str(patched_copy(ROOT / "build/patched")))  # before anything imports verl
    from benchmarks.study.arms import SOUND, Job

    from .record import record

    folder.mkdir(parents=True, exist_ok=True)
    hard_arms = [arm for arm in SOUND if arm not in ("one epoch", "one mini-batch")]
    for seed, task, arm in itertools.product(seeds, names, hard_arms):
        job = Job(arm, task, seed)
        if not (path := folder / f"{job.name}.pkl").exists():
            TASKS[task].model()  # here, so that the forks share the warm start
            with contextlib.redirect_stdout(io.StringIO()):
                run_on_ranks(1, partial(_write, record, job, path), _TIMEOUT)
            print(job.name, file=sys.stderr, flush=True)


def _write(record, job, path):
    path.write_bytes(pickle.dumps(record(job)))


if __name__ == "__main__":
    main()

"""Run the arms that have not run yet, and print their table."""

import argparse
import contextlib
import io
import json
import logging
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import torch

from gradloc._tools.demo.cases.ranks import run_on_ranks
from gradloc._tools.patching.copy import patched_copy

ROOT = Path(__file__).parents[2]
_TIMEOUT = 900


def main():
    sys.path.insert(0, str(patched_copy(ROOT / "build/patched")))
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    from . import arms, measures, model, tables

    parser = argparse.ArgumentParser(prog="python -m benchmarks.moe", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=range(4), help="with none, it only prints")
    parser.add_argument("--arm", choices=arms.ARMS, action="append", help="run only this arm; may be repeated")
    parser.add_argument("--runs", type=Path, default=ROOT / "outputs/moe", help="where finished runs are kept")
    options = parser.parse_args()

    def work(name, seed, folder):
        with contextlib.redirect_stdout(io.StringIO()):
            result = arms.train(arms.Arm(seed=seed, **arms.ARMS[name]), folder)
        (folder / "draft").write_text(json.dumps({"arm": name, "seed": seed, **result}))
        (folder / "draft").replace(folder / "result.json")

    for seed in options.seeds:
        for name in options.arm or arms.ARMS:
            folder = options.runs / f"{name.replace(',', '').replace(' ', '_')}-{seed}"
            if not (folder / "result.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                model.TASK.model()  # here, so that the forks share the warm start
                run_on_ranks(1, partial(work, name, seed, folder), _TIMEOUT)
                print(folder.name, file=sys.stderr, flush=True)
    results = [measures.read(path.parent) for path in sorted(options.runs.glob("*/result.json"))]
    print(tables.render(results, list(arms.ARMS)))


if __name__ == "__main__":
    main()

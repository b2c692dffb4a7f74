"""Train the study's jobs that have not run yet, and print its tables."""

import argparse
import contextlib
import importlib
import io
import itertools
import json
import logging
import shutil
import sys
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import torch
import torch.distributed as dist

from gradloc._tools.demo.cases.ranks import run_on_ranks
from gradloc._tools.patching import PINNED_VERSION
from gradloc._tools.patching.copy import patched_copy

ROOT = Path(__file__).parents[2]
PARTS = ("healthy", "variants", "mistakes", "pretrained")
_TIMEOUT = 1800


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this part; may be repeated")
    parser.add_argument("--task", action="append", help="run this task, and not the two unseen ones; may be repeated")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(100, 105), help="with none, it only prints")
    parser.add_argument("--arm", action="append", help="run only this arm; may be repeated")
    parser.add_argument("--runs", type=Path, default=ROOT / "outputs/study", help="where finished runs are kept")
    options = parser.parse_args()

    host = "verl" if version("verl") == PINNED_VERSION else "trl"  # each has an environment of its own
    if host == "verl":
        sys.path.insert(0, str(patched_copy(ROOT / "build/patched")))
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    from . import arms, replay, tables, tasks

    for job in _jobs(host, options.part or PARTS, options.task or tasks.UNSEEN, options.seeds):
        if not options.arm or job.arm in options.arm:
            result = _run(job, options.runs)
            if advice := tuple(result["conclusion"]["advice"]["overrides"]) if result["cause"] else ():
                _run(type(job)(**vars(job) | {"advice": advice}), options.runs)
    print(tables.render([replay.judged(run) for run in replay.trained(options.runs)], arms.VARIANTS))


def _jobs(host, parts, tasks, seeds):
    from . import arms

    for task, seed in itertools.product(tasks, seeds):
        if "healthy" in parts:
            yield from (
                arms.Job(arm, task, seed, host) for arm in (arms.HEALTHY if host == "verl" else arms.HEALTHY_ON_TRL)
            )
        if "variants" in parts and host == "verl":
            yield from (arms.Job(arm, task, seed) for arm in arms.VARIANTS)
        if "mistakes" in parts and (host == "verl" or seed in seeds[:2]):
            yield from (
                arms.Job(arm, task, seed, host) for arm in (arms.MISTAKES if host == "verl" else arms.MISTAKES_ON_TRL)
            )
    if "pretrained" in parts and host == "verl" and seeds:
        yield from (arms.Job(arm, "sums", 0) for arm in ("one epoch", *arms.MISTAKES_ON_PRETRAINED))


def _run(job, runs):
    from gradloc._tools.demo.cases.tasks import TASKS

    from . import measures, pretrained, replay, tasks

    folder = runs / job.name
    if not (folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        TASKS.setdefault("sums", pretrained.Sums())
        TASKS.update(tasks.OWN)
        host = importlib.import_module(f"benchmarks.study.on_{job.host}")
        if job.task != "sums":
            TASKS[job.task].model()  # here, so that the forks share the warm start

        def work():
            started = time.process_time()
            with contextlib.redirect_stdout(io.StringIO()):
                trained = host.train(job, folder)
            if dist.get_rank() == 0:
                result = measures.result(job, folder) | trained | {"cpu_seconds": time.process_time() - started}
                (folder / "result.json").write_text(json.dumps(result))

        run_on_ranks(job.recipe().ranks, work, _TIMEOUT)
    result = replay.judged(replay.read(folder))
    print(job.name, result["conclusion"]["state"], result["conclusion"]["cause"], file=sys.stderr, flush=True)
    return result


if __name__ == "__main__":
    main()

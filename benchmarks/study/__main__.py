"""Run the arms that have not run yet, then write the figures and the tables."""

import argparse
import contextlib
import hashlib
import io
import json
import logging
import os
import sys
import time
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist

from gradloc._settings import Settings
from gradloc._tools.patching.copy import patched_copy

from . import figures, tables
from .arms import PARTS, SEEDS, Arm
from .measures import Run, final_reward

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this part; may be repeated")
    parser.add_argument("--runs", type=Path, default=ROOT / "outputs/study", help="where finished runs are kept")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/study", help="where the figures and tables go")
    arguments = parser.parse_args()

    sys.path.insert(0, str(patched_copy(ROOT / "build/patched")))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    logging.disable(logging.WARNING)  # thousands of planted spikes
    warnings.filterwarnings("ignore", "In CPU autocast")  # verl asks for float32 autocast, which is no autocast

    arguments.runs.mkdir(parents=True, exist_ok=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for part in arguments.part or PARTS:
        results = {}
        for name, arm in PARTS[part].items():
            results[name] = [_run(arm, seed, arguments.runs) for seed in SEEDS]
            rewards = " ".join(f"{final_reward(run):.2f}" for run in results[name])
            print(f"{part}: {name}: final rewards {rewards}", flush=True)
        (arguments.output / f"{part}.md").write_text(tables.page(part, results), encoding="utf-8")
        figures.save(part, results, arguments.output / f"{part}.png")
    dist.destroy_process_group()


def _run(arm: Arm, seed: int, folder: Path) -> Run:
    key = json.dumps([asdict(arm), asdict(Settings(grad_norm_threshold="auto", **arm.gradloc))], sort_keys=True)
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}-{seed}.json"
    if not path.exists():
        from .grpo import train  # imports verl, so only once the patched copy leads the path

        started = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            run = train(arm, seed)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"arm": asdict(arm), "cpu_seconds": time.process_time() - started, **run}))
        draft.replace(path)
    return json.loads(path.read_text())


if __name__ == "__main__":
    main()

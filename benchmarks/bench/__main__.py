"""Run the benchmark, and print as Markdown the tables of every section that the output folder holds."""

import argparse
import importlib
import json
import os
import sys
import time
from pathlib import Path

from gradloc._tools.patching.copy import patched_copy

from . import plan

ROOT = Path(__file__).parents[2]
_TIMEOUT = 3600


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(plan.SECTIONS)}; default: all")
    parser.add_argument("--resume", action="store_true", help="keep the results that are already there")
    parser.add_argument("--output", type=Path, default=ROOT / "outputs/bench", help="where results are kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(plan.SECTIONS):
        parser.error(f"there is no section {', '.join(sorted(unknown))}; choose from {', '.join(plan.SECTIONS)}")

    folder = arguments.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    sys.path[:0] = paths = [str(patched_copy(ROOT / "build/patched")), str(ROOT / "tests"), str(ROOT)]
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join([*paths, *inherited]), OMP_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    for section in arguments.sections or plan.SECTIONS:
        _run(section, folder, arguments.resume)

    from . import tables

    results = {
        section: {name: json.loads(path.read_text()) for name, path in _files(section, folder).items() if path.exists()}
        for section in plan.SECTIONS
    }
    text = tables.render(results)
    (folder / "tables.md").write_text(text)
    print(text)


def _files(section, folder):
    return {name: folder / f"{section}-{name}.json" for name in plan.jobs(section, folder)}


def _run(section, folder, resume):
    from support.ranks import RankPool

    files = _files(section, folder)
    if not resume:
        for path in files.values():
            path.unlink(missing_ok=True)
    # Fresh ranks for each section: measuring memory changes their allocator.
    with RankPool(preload=["support.actor"]) as pool:
        for name, job in plan.jobs(section, folder).items():
            if files[name].exists():
                continue
            started = time.monotonic()
            result = pool.run(plan.ranks(section), _call, *job, timeout=_TIMEOUT)[0]
            draft = files[name].with_suffix(".draft")
            draft.write_text(json.dumps(result))
            draft.replace(files[name])
            print(f"{section} {name}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)


def _call(module, function, *args):
    return getattr(importlib.import_module(f"benchmarks.bench.{module}"), function)(*args)


if __name__ == "__main__":
    main()

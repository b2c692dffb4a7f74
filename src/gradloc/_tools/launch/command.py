"""The options of `gradloc launch` and run_experiment.sh."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from gradloc._text import printable
from gradloc._tools.launch import overrides, preflight, shipped
from gradloc.hosts._verl_presets import PRESETS, overrides_for

_DETAILS = """\
An option beats its environment variable, and a Hydra override beats both and
the presets. GradLoc's settings may be given by name alone, as on_spike=drop.
If the output folder holds a checkpoint, verl resumes from it, unless you give
trainer.resume_mode=disable. run_experiment.sh runs the Python in $PYTHON.

The default lengths are shortened to fit the model's context. --dry-run
downloads nothing, so it knows that only for a model that is already here.

Before Ray starts, these are checked, and each problem is given with its cure:
the patch, the keys and the settings; the data's columns, size and reward, but
not for a URL or a custom data set class; that the batch divides among the
mini-batches and the ranks; the model, its context and the output folder; the
packages; that the installed vLLM has the options that it will get; and that
under seqclip its log-probs can match the trainer's. Notes name the sampling keys
that verl ignores, and the disk that checkpoints will take, without a critic's.
"""


def main(argv: Sequence[str], prog: str = "gradloc launch") -> int:
    parser = _parser(prog)
    options = parser.parse_intermixed_args(argv)
    if options.gpu_pins:
        print(shipped("constraints/gpu.txt").read_text(), end="")
        return 0
    if options.backend not in overrides.CONFIGS:
        parser.error(f"there is no backend {options.backend!r}; give --backend {' or '.join(overrides.CONFIGS)}")
    for override in options.overrides:
        if "=" not in override and not override.startswith("~"):
            parser.error(f"{override!r} is not a Hydra override; write KEY=VALUE")
    try:
        presets = overrides_for(name.strip() for names in options.preset for name in names.split(","))
    except ValueError as error:
        parser.error(str(error))

    environment = {}
    first = [os.getcwd()]  # The trainer is started with -m, which puts the current folder first on its path.
    if options.repo:
        repo = Path(options.repo).expanduser().resolve()
        if not (repo / "verl" / "__init__.py").is_file():
            parser.error(f"--repo {repo} holds no verl package; give the folder that you patched")
        first.append(str(repo))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(repo), os.environ.get("PYTHONPATH")]))
    spec = PathFinder.find_spec("verl", first)
    if not (spec and spec.origin):
        spec = find_spec("verl")
    verl = Path(spec.origin).resolve().parent if spec and spec.origin else None
    if options.repo and verl != (repo / "verl").resolve():
        parser.error(f"{verl} in the current folder would hide --repo {repo}; run from another folder")

    arguments = overrides.build(options, presets, verl)
    trainer = [sys.executable, "-m", "verl.trainer.main_ppo"]
    if options.backend != "fsdp":
        trainer.append(f"--config-name={overrides.CONFIGS[options.backend]}")
    if not options.dry_run:
        problems, notes = preflight.check(verl, arguments, options.backend)
        for label, lines in (("error", problems), ("note", notes)):
            for line in lines:
                print(f"{label}: {printable(line)}", file=sys.stderr)
        if problems:
            return 1
    if options.check:
        print("The checks found no problem.")
        return 0
    start = [f"{name}={shlex.quote(value)}" for name, value in environment.items()] + [shlex.join(trainer)]
    separator = " \\\n    " if sys.stdout.isatty() else " "
    print(separator.join([" ".join(start), *map(shlex.quote, arguments)]), flush=True)
    if options.dry_run:
        return 0
    os.execve(sys.executable, [*trainer, *arguments], os.environ | environment)


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Launch GRPO on patched verl (FSDP or Megatron, vLLM rollouts), with GradLoc on.",
        epilog=_DETAILS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    def option(flag: str, metavar: str, variable: str, default: str | None, text: str, kind: type = str) -> None:
        shown = f"{text} (${variable}; default: {default})" if default else f"{text} (${variable})"
        parser.add_argument(flag, metavar=metavar, type=kind, default=os.environ.get(variable) or default, help=shown)

    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--check", action="store_true", help="run the checks, and stop")
    instead.add_argument("--dry-run", action="store_true", help="print the command, and check and run nothing")
    instead.add_argument("--gpu-pins", action="store_true", help="print the GPU stack's versions, for pip install -c")
    option("--backend", "NAME", "TRAIN_BACKEND", "fsdp", " or ".join(overrides.CONFIGS))
    option("--model", "NAME", "MODEL_PATH", "Qwen/Qwen3-4B-Instruct-2507", "a hub name or a folder")
    option("--train-files", "FILES", "TRAIN_FILES", "data/train.parquet", "training data, separated by commas")
    option("--val-files", "FILES", "VAL_FILES", "data/val.parquet", "validation data, separated by commas")
    option("--output", "DIR", "OUTPUT_DIR", "checkpoints/gradloc", "where checkpoints and records go")
    option("--nodes", "N", "NNODES", "1", "how many nodes to train on", int)
    option("--gpus-per-node", "N", "GPUS_PER_NODE", "8", "how many GPUs to use on each", int)
    option("--ray-address", "HOST:PORT", "RAY_ADDRESS", None, "a running Ray cluster, or auto")
    option("--repo", "DIR", "VERL_REPO", None, "the folder of the patched verl, if that is not the installed one")
    parser.add_argument(
        "--preset", action="append", default=[], metavar="NAME", help=f"{', '.join(PRESETS)}; repeat, or use commas"
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="Hydra overrides for verl")
    return parser

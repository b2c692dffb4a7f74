"""`gradloc demo`: train for real on CPU with a planted fault or a mistaken set-up, and show what GradLoc found."""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from rich.console import Console
from rich.table import Table

from gradloc._text import printable
from gradloc._tools.demo import isolation, planting, task
from gradloc._tools.demo.host import HOSTS, ON_VLLM, DemoError, Host, Launch
from gradloc._tools.patching import PatchError

_TIMEOUT_SECONDS = 1800
_MARK = ".gradloc-demo"
_CHECKPOINTS = ("global_step_*", "latest_checkpointed_iteration.txt")
_OUTPUTS = ("bisect_dump", "data.parquet", "hydra", "planted.json", "report.html", "train.log", *_CHECKPOINTS)
_COMPARED = {
    "global_step": "step",
    "index": "row of the data",
    "position": "position in the response",
    "token_id": "token id",
}
_DETAILS = """\
The demo lowers one token's rollout log-prob by 12, says so, and lets GradLoc
search. It exits with status 0 only if that token alone is blamed. The output
folder gets report.html, bisect_dump, planted.json and train.log, in place of an
earlier demo's. The default model needs about 10 GB of memory.

The trainer, the reward and GradLoc are the code of a GPU run. transformers
stands in for vLLM, gloo for NCCL, torch's attention for flash-attn, and fp32
for bf16. Real GPUs are hidden. With --engine vllm, the real vLLM samples under
verl's own server, with plain torch in place of its kernels. That needs the
extra gpu, though no GPU: see `gradloc launch --gpu-pins`.

Only the set-up uses the network. Ray and vLLM are set to use loopback alone, to
send no statistics and to ask no cloud metadata service. Where it can, the
trainer gets an empty network namespace too. Outside a checkout, install GradLoc
with the extra demo.
"""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gradloc demo", description="Plant a fault in a real GRPO run on CPU, and find it.", allow_abbrev=False
    )
    parser.epilog, parser.formatter_class = _DETAILS, argparse.RawDescriptionHelpFormatter
    parser.add_argument("--output", type=Path, default=Path("outputs/demo"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help=f"use a tiny model in place of {task.MODEL}")
    parser.add_argument("--host", choices=HOSTS, default="verl", help="the trainer to run (default: %(default)s)")
    parser.add_argument(
        "--engine",
        choices=("transformers", "vllm"),
        default="transformers",
        help="what samples the responses (default: %(default)s)",
    )
    parser.add_argument(
        "--case",
        metavar="NAME",
        help="plant nothing: make a mistake in a tiny run's set-up, and end with its conclusion; 'list' names them",
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="settings for the trainer")
    options = parser.parse_intermixed_args(argv)
    if options.case is not None and options.host != "verl":
        parser.error("the cases run on verl's FSDP actor; leave out --host")
    on_vllm = options.engine == "vllm"
    if on_vllm and (options.case is not None or options.host != "verl"):
        parser.error("vLLM runs only in the planted demo on verl; leave out --host and --case, or --engine")
    # The trainer has a session of its own, so these signals must unwind the stack to end it.
    stops = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        host = cast(Host, import_module(ON_VLLM if on_vllm else HOSTS[options.host]))
        out, console = options.output.expanduser().absolute(), terminal()
        _check_installed(host, "make demo ENGINE=vllm" if on_vllm else "make demo")
        if options.case is None:
            return _demo(host, out, options.tiny, options.overrides, console)
        from gradloc._tools.demo.cases.command import run_case  # it needs the packages that were just checked

        return run_case(options.case, out / "bisect_dump", options.overrides, console, partial(_claim, out, console))
    except (DemoError, PatchError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("The demo was interrupted.", file=sys.stderr)
        return 130
    finally:
        for number, handler in stops.items():
            signal.signal(number, handler)


def terminal() -> Console:
    """A console on which a model's text stays text."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _check_installed(host: Host, target: str) -> None:
    missing = [name for name in host.NEEDS if not find_spec(name)]
    if missing:
        raise DemoError(
            f"the demo needs {', '.join(missing)}. In a checkout, run `{target}`. Otherwise install gradloc again "
            f"from the same wheel or URL, with its extra: gradloc[{host.EXTRA}]"
        )


def _demo(host: Host, out: Path, tiny: bool, overrides: Sequence[str], console: Console) -> int:
    _claim(out, console)
    start = time.monotonic()

    def say(text: str, style: str = "") -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        console.print(f"[{minutes}:{seconds:02}] {printable(text)}", style=style)

    name = "a tiny mixture of experts" if host.MIXTURE else "a tiny model" if tiny else task.MODEL
    say(f"GRPO on CPU with {host.DESCRIPTION} and {name}.")
    say("A fault will be planted in one token. GradLoc is not told which.")
    with tempfile.TemporaryDirectory(prefix="gradloc-demo-") as scratch:
        if host.MIXTURE:
            model = task.tiny_mixture(Path(scratch, "model"))
        else:
            model = task.tiny_model(Path(scratch, "model")) if tiny else _pretrained_model(console)
        Path(scratch, "host").mkdir()
        launch = host.prepare(out, model, Path(scratch, "host"))
        guard = "in an empty network namespace" if isolation.has_namespace() else "set to use loopback only"
        say(f"Starting the trainer, {guard}. Its output goes to {out / 'train.log'}")
        with open(out / "train.log", "w", buffering=1, encoding="utf-8") as log, console.status("Training"):

            def on_line(line: str) -> None:
                log.write(line)
                if planting.ANNOUNCEMENT in line:
                    say(line[line.index(planting.ANNOUNCEMENT) :].strip(), "yellow")
                elif step := host.finished_step(line):
                    say("Step {}: mean reward {:.2f}, gradient norm {:,.2f}".format(*step))

            try:
                status = isolation.run(
                    [*launch.command, *overrides], environment(launch, out), on_line=on_line, timeout=_TIMEOUT_SECONDS
                )
            except TimeoutError as error:
                raise DemoError(f"the trainer was ended, as {error}. See {log.name}") from None
    if status:
        for line in (out / "train.log").read_text(encoding="utf-8").splitlines()[-12:]:
            print("  " + printable(line[:300]), file=sys.stderr)
        raise DemoError(f"the trainer failed with status {status}. All of its output is in {out / 'train.log'}")
    return conclude(out, console)


def environment(launch: Launch, out: Path) -> dict[str, str]:
    threads = os.environ.get("OMP_NUM_THREADS") or str(min(max((os.cpu_count() or 2) // 2, 1), 8))
    common = {planting.FILE_VARIABLE: str(out / "planted.json"), "OMP_NUM_THREADS": threads, "PYTHONUNBUFFERED": "1"}
    return common | launch.environment


def _claim(out: Path, console: Console) -> None:
    """Make room for the demo's files. Only those of an earlier demo are ever replaced."""
    present = [path for pattern in _OUTPUTS for path in out.glob(pattern)]
    if present and not (out / _MARK).exists():
        raise DemoError(f"{present[0]} exists and is not the demo's; choose another output folder")
    if present:
        console.print(f"Replacing the earlier demo in {printable(str(out))}")
    for path in present:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARK).touch()


def _pretrained_model(console: Console) -> Path:
    if not task.is_downloaded():
        console.print(f"Downloading {task.MODEL} (270 MB), once.")
    try:
        return task.pretrained_model()
    except OSError as error:
        raise DemoError(f"{task.MODEL} could not be downloaded ({error}). The tiny model needs no download") from None


def conclude(out: Path, console: Console) -> int:
    """Show what was found beside what was planted. Returns 0 only if that token, and nothing else, was blamed."""
    if not (out / "planted.json").exists():
        raise DemoError(f"no response had an advantage in {planting.MOST_STEPS} steps, so nothing was planted")
    planted = json.loads((out / "planted.json").read_text())
    records = [json.loads(path.read_text("utf-8")) for path in sorted(out.glob("bisect_dump/spike_*.json"))]
    found = [
        {**culprit, "global_step": record["global_step"], "index": (culprit["sample"] or {}).get("index")}
        for record in records
        for culprit in record["culprits"]
    ]
    compared = {key: label for key, label in _COMPARED.items() if key in planted}
    same = len(records) == len(found) == 1 and all(found[0][key] == planted[key] for key in compared)

    table = Table("", "planted", *(["found"] * max(len(found), 1)))
    for key, label in (compared | {"token_text": "token"}).items():
        table.add_row(label, *(printable(repr(side[key])) for side in (planted, *found)), *([] if found else ["-"]))
    console.print()
    console.print(table)
    if same:
        _explain(found[0], records[0], console)
    else:
        verdicts = ", ".join(f"{record['verdict']} in step {record['global_step']}" for record in records)
        console.print(f"What GradLoc found differs from what was planted. Verdicts: {verdicts or 'none'}", style="red")

    dump, page = str(out / "bisect_dump"), str(out / "report.html")
    report = [sys.executable, "-m", "gradloc", "report", dump, "--output", page]
    written = subprocess.run(report, capture_output=True, text=True)
    if written.returncode:
        raise DemoError(f"the report could not be written: {written.stderr.strip()}")
    console.print(printable(f"Details: gradloc show {shlex.quote(dump)} --step {planted['global_step']}"))
    console.print(printable(f"Report:  {page}"))
    return 0 if same else 1


def _explain(culprit: dict[str, Any], record: dict[str, Any], console: Console) -> None:
    passes = f"{record['probes']} extra model pass{'' if record['probes'] == 1 else 'es'}"
    console.print(f"GradLoc found the planted token, with {passes}.", style="green")
    context = culprit["context"]
    console.print(printable(f"Text:    {context['before']}[[{culprit['token_text']}]]{context['after']}"))
    console.print(printable(f"Cause:   {culprit['cause']}. {culprit['explanation']}"))

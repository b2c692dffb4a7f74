"""`gradloc show`: a run's spikes in the terminal."""

import json
import os
import shlex
import sys
from collections.abc import Sequence

from rich.console import Console

from gradloc._tools.report import command, terminal, words
from gradloc._tools.report.load import Run, Spike, Unreadable, load

_NO_SUCH_STEP = 1


def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("show", "List a run's spikes, or show those of one step in full.")
    parser.add_argument("--step", type=int, metavar="N", help="show every spike of global step N in full")
    parser.add_argument("--json", action="store_true", help="print the records as one JSON array, for scripts")
    arguments = parser.parse_args(argv)
    command.tolerate_any_encoding()
    try:
        run = load(arguments.path)
    except Unreadable as error:
        command.complain(str(error))
        return command.BAD_INPUT

    spikes = [spike for spike in run.spikes if arguments.step in (None, spike.record.global_step)]
    one_record = arguments.path.is_file() and bool(spikes)
    if arguments.json:
        _print_json(spikes, run)
    elif arguments.step is not None or one_record:
        _print_in_full(spikes)
    else:
        _print_overview(run)
    command.name_skipped(run.skipped)
    if arguments.step is not None and not spikes:
        command.complain(_no_such_step(run, arguments.step))
        return _NO_SUCH_STEP
    return command.BAD_INPUT if run.skipped and not run.spikes and not run.health else 0


def print_record(path: str | os.PathLike[str]) -> None:
    """Print one record in full; given a folder, each of its records. Raises Unreadable if the path does not exist."""
    command.tolerate_any_encoding()
    run = load(path)
    _print_in_full(run.spikes)
    command.name_skipped(run.skipped)


def _print_in_full(spikes: list[Spike]) -> None:
    console = Console()
    for spike in spikes:
        terminal.print_spike(console, spike)
        console.print()


def _print_overview(run: Run) -> None:
    console = Console()
    terminal.print_run(console, run)
    if run.spikes:
        folder, first = shlex.quote(str(run.folder)), run.spikes[0].record.global_step
        console.print()
        for hint in (f"In full:   gradloc show {folder} --step {first}", f"As a page: gradloc report {folder}"):
            console.print(terminal.plain(hint, "dim"), soft_wrap=True)


def _print_json(spikes: list[Spike], run: Run) -> None:
    """One record at a time, since a run's texts can fill hundreds of megabytes. The output is ASCII."""
    separator = "\n"
    try:
        sys.stdout.write("[")
        for spike in spikes:
            try:
                sys.stdout.write(separator + json.dumps(spike.stored()))
                separator = ",\n"
            except Unreadable as error:
                run.skipped.append(f"{spike.file.name}: {error}")
        print("\n]", flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _no_such_step(run: Run, step: int) -> str:
    if any(update[0] == step for update in run.unrecorded):
        return f"Step {step} spiked, but {run.folder} has no readable record of it."
    steps = {spike.record.global_step for spike in run.spikes}
    if not steps:
        return f"No record for step {step}. {words.summary(run)}"
    nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
    return f"No record for step {step}. The nearest steps with one: {', '.join(map(str, nearest))}."

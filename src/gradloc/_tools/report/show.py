"""`gradloc show`: how a run went, and its spikes, in the terminal."""

import json
import os
import shlex
import sys
from collections.abc import Sequence

from rich.console import Console

from gradloc._tools.report import command, profiles, terminal, words
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.explain import conclusion_of, print_conclusion
from gradloc._tools.report.load import Run, Spike, Unreadable, load
from gradloc._tools.report.terminal_run import print_run
from gradloc._tools.report.terminal_spike import Extent, print_spikes

_NO_SUCH_STEP = 1


def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("show", "Say how a run went and list its spikes, or show those of one step in full.")
    of_step = f"show the spikes and the profile of global step N; exit with status {_NO_SUCH_STEP} if it has none"
    parser.add_argument("--step", type=int, metavar="N", help=of_step)
    parser.add_argument(
        "--path", dest="search_path", action="store_true", help="with a spike, list its search's probes"
    )
    parser.add_argument("--all", action="store_true", help="fold nothing: every spike, culprit and facet")
    parser.add_argument("--json", action="store_true", help="print the records as one JSON array, for scripts")
    arguments = parser.parse_args(argv)
    command.tolerate_any_encoding()
    try:
        run = load(arguments.path)
    except Unreadable as error:
        command.complain(str(error))
        return command.BAD_INPUT

    spikes = [spike for spike in run.spikes if arguments.step in (None, spike.record.global_step)]
    found = bool(spikes)
    if arguments.json:
        _print_json(spikes, run)
    elif arguments.step is not None or (arguments.path.is_file() and not run.health):
        usual = profiles.usual(run, conclusion_of(run))
        print_spikes(Console(), spikes, usual, Extent(arguments.all, arguments.search_path))
        found |= _print_profiles(run, arguments.step, usual, whole=arguments.all)
    else:
        _print_overview(run, whole=arguments.all)
    command.name_skipped(run.skipped)
    if arguments.step is not None and not found:
        command.complain(_no_such_step(run, arguments.step))
        return _NO_SUCH_STEP
    return command.BAD_INPUT if run.skipped and run.is_empty else 0


def _print_profiles(run: Run, step: int | None, usual: profiles.Usual, *, whole: bool) -> bool:
    """Those of ordinary steps. Returns whether there was one."""
    records = [each.record for each in run.profiles if not each.abandoned and step in (None, each.record.global_step)]
    for record in records:
        if record.profile:
            terminal.print_profile(Console(), record, record.profile, usual, whole=whole)
    return bool(records)


def _print_overview(run: Run, *, whole: bool) -> None:
    console = Console()
    if run.is_empty:
        console.print(terminal.plain(words.summary(run)), soft_wrap=True)
        return
    conclusion = conclusion_of(run)
    print_conclusion(console, conclusion, way_back(run.folder, conclusion).advice)
    print_run(console, run, conclusion, whole=whole)
    folder = shlex.quote(str(run.folder))
    hints = [f"One spike: gradloc show {folder} --step {spike.record.global_step}" for spike in run.alarms[:1]]
    console.print()
    for hint in (*hints, f"As a page: gradloc report {folder}"):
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
    if any(update[0] == step for update in run.ordinary):
        return f"Step {step} was judged ordinary: it is no alarm, and has no record here."
    steps = {spike.record.global_step for spike in run.spikes}
    if not steps:
        return f"No record for step {step}. {words.summary(run)}"
    nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
    return f"No record for step {step}. The nearest steps with one: {', '.join(map(str, nearest))}."

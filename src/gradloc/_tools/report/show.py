"""`gradloc show`: how a run went, and its spikes, in the terminal."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from rich.console import Console

from gradloc._runlog.errors import Unusable
from gradloc._tools.report import command, glossary, overview, profiles, responses, terminal, words
from gradloc._tools.report.run import Run
from gradloc._tools.report.terminal_conclusion import print_runs
from gradloc._tools.report.terminal_run import print_run
from gradloc._tools.report.terminal_spike import Extent, print_spikes

_NO_SUCH_STEP = 1


@command.reporting_errors
def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("show", "Say how a run went and list its spikes, or show those of one step in full.")
    of_step = (
        "show the spikes, the profile and the kept responses of global step N, or without GradLoc in the run what the "
        f"trainer logged; exit with status {_NO_SUCH_STEP} if it has no spike or profile"
    )
    parser.add_argument("--step", type=int, metavar="N", help=of_step)
    parser.add_argument(
        "--path", dest="search_path", action="store_true", help="with a spike, list its search's probes"
    )
    parser.add_argument("--all", action="store_true", help="fold nothing: every run, spike, culprit and facet")
    parser.add_argument("--json", action="store_true", help="print the records as one JSON array, for scripts")
    arguments = parser.parse_args(argv)
    runs = command.read_runs(arguments.path, arguments)
    found = any(arguments.step in (None, spike.record.global_step) for run in runs for spike in run.spikes)
    if arguments.json:
        _print_json(runs, arguments.step)
    elif arguments.step is not None or (arguments.path.is_file() and not runs[0].steps):
        found = sum(_print_step(run, arguments) for run in runs) > 0
    elif runs[0].is_empty:
        Console().print(terminal.plain(words.summary(runs[0])), soft_wrap=True)
    else:
        print_runs(runs, partial(print_run, whole=arguments.all), arguments.all)
        _print_hints(runs[0])
    command.name_skipped(runs)
    if arguments.step is not None and not found:
        for run in runs:
            command.complain(f"Run {run.name}: " * run.shares_path + _no_such_step(run, arguments.step))
        return _NO_SUCH_STEP
    return command.BAD_INPUT if runs[0].skipped and runs[0].is_empty else 0


def _print_step(run: Run, arguments: Namespace) -> bool:
    """Returns whether the run has anything of that step."""
    console, step = Console(), arguments.step
    if run.shares_path:
        console.rule(terminal.plain(f"Run {run.name}", "bold"), align="left")
    if not run.watched:
        values = next((row.values for row in run.log.rows if row.step == step), {})
        if values:
            pairs = ((glossary.metric(name)[0], words.number(value)) for name, value in values.items())
            terminal.section(console, f"Step {step}", terminal.pairs(pairs))
        return bool(values)
    if step is not None and (kept := responses.kept_at(run, step)):
        terminal.section(console, f"Responses kept at step {step}")
        for each in kept:
            terminal.print_response(console, f"Rank {each.rank}, row {each.row}", each, whole=arguments.all)
        if any(each.response.text is None for each in kept):
            console.print(terminal.plain(responses.NO_TOKENIZER, "dim"))
    spikes = [overview.with_known_cause(run, spike) for spike in run.spikes if step in (None, spike.record.global_step)]
    if not spikes and not any(step in (None, each.record.global_step) for each in run.profiles):
        return False
    usual = profiles.usual(run, run.diagnosis.conclusion)
    print_spikes(console, spikes, usual, Extent(arguments.all, arguments.search_path))
    return _print_profiles(run, step, usual, whole=arguments.all) or bool(spikes)


def _print_profiles(run: Run, step: int | None, usual: profiles.Usual, *, whole: bool) -> bool:
    """Those of ordinary steps. Returns whether there was one."""
    records = [each.record for each in run.profiles if not each.abandoned and step in (None, each.record.global_step)]
    for record in records:
        if record.profile:
            terminal.print_profile(Console(), record, record.profile, usual, whole=whole)
    return bool(records)


def _print_hints(run: Run) -> None:
    console, show = Console(), words.command_for("show", run)
    hints = [f"One spike: {show} --step {spike.record.global_step}" for spike in run.alarms[:1]]
    console.print()
    for hint in (*hints, f"As a page: {words.command_for('report', run)}"):
        console.print(terminal.plain(hint, "dim"), soft_wrap=True)


def _print_json(runs: Sequence[Run], step: int | None) -> None:
    """One record at a time, since a run's texts can fill hundreds of megabytes. The output is ASCII."""
    # Forks share their early records. One counts as abandoned only if no run keeps it.
    spikes = {spike.file: spike for run in runs for spike in run.spikes}
    spikes |= {spike.file: spike for run in runs for spike in run.spikes if not spike.abandoned}
    separator = "\n"
    sys.stdout.write("[")
    for spike in (spike for spike in spikes.values() if step in (None, spike.record.global_step)):
        try:
            sys.stdout.write(separator + json.dumps(spike.stored()))
            separator = ",\n"
        except Unusable as error:
            runs[0].skipped.append(f"{spike.file.name}: {error}")
    print("\n]")
    if runs[0].steps and not runs[0].watched:
        command.complain("A trainer's log holds no records of spikes. `gradloc explain --json` gives its conclusion.")


def _no_such_step(run: Run, step: int) -> str:
    if run.steps and not run.watched:
        logged = f"it has {words.count(len(run.steps), 'step')}, from {run.steps[0]} to {run.steps[-1]}"
        return f"The log has no step {step}: {logged}." if step not in run.steps else f"Step {step} has no record."
    if any(update[0] == step for update in run.unrecorded):
        return f"Step {step} spiked, but {run.folder} has no readable record of it."
    if any(update[0] == step for update in run.ordinary):
        return f"Step {step} was judged ordinary: it is no alarm, and has no record here."
    steps = {spike.record.global_step for spike in run.spikes}
    if not steps:
        return f"No record for step {step}. {words.summary(run)}"
    nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
    return f"No record for step {step}. The nearest steps with one: {', '.join(map(str, nearest))}."

"""`gradloc blame`: which data, reward and tokens are moving a target."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from gradloc._diagnose.blame import CAN_BE_NAMED
from gradloc._runlog.errors import Unusable
from gradloc._storage import encode
from gradloc._tools.report import command, effects, glossary, words
from gradloc._tools.report.effects import OnTarget
from gradloc._tools.report.run import Run

_LABELS, _WORST = 6, 3


@command.reporting_errors
def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("blame", "Say which data, reward, term of the loss and tokens work against a target.")
    parser.add_argument("--target", metavar="NAME", help="wanted, unwanted, entropy, or a name given to add_target")
    parser.add_argument("--since", type=int, default=-math.inf, metavar="STEP", help="leave earlier steps out")
    parser.add_argument("--all", action="store_true", help="show every facet and label")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    arguments = parser.parse_args(argv)
    runs = command.read_runs(arguments.path, arguments)
    run = next((each for each in runs if each.blames), runs[0])
    found = effects.on_targets(run, arguments.since)
    command.name_skipped([run])
    target = _chosen(run, found, arguments.target)
    if run.shares_path:
        command.complain(f"{run.path} holds several runs. This is {run.name}; --run ID chooses another.")
    if arguments.json:
        sys.stdout.write(encode(_as_json(run, target)).decode())
    else:
        _print(run, target, whole=arguments.all)
    return 0


def _chosen(run: Run, found: dict[str, OnTarget], name: str | None) -> OnTarget:
    if not run.blames:
        raise Unusable(
            f"No effects were measured in {run.path}. Set GradLoc's blame_every. For a target other than the entropy, "
            "also set blame_wanted or blame_unwanted, or call Watcher.add_target in a loop of your own."
        )
    if not found:
        raise Unusable(f"The last measured step is {run.blames[-1].global_step}. Give --since an earlier one.")
    if name is None and len(found) == 1:
        [name] = found
    if name not in found:
        raise Unusable(f"Give --target one of those that were measured: {', '.join(found)}.")
    return found[name]


def _as_json(run: Run, target: OnTarget) -> dict[str, Any]:
    return {
        "run": run.name,
        "target": target.name,
        "steps": target.steps,
        "findings": target.findings(),
        "named": [{"facet": facet, "label": each.label} for facet, each in target.named],
        "total": {"effect": target.total.effect, "error": target.total.error},
        "sweep_error": target.sweep_error,
        "facets": target.facets,
        "worst": [{"label": each.label, "step": each.step, "kept": each.kept} for each in target.worst(8 * _WORST)],
    }


def _print(run: Run, target: OnTarget, *, whole: bool) -> None:
    from rich.console import Console  # A script does not wait for rich to load.

    from gradloc._tools.report import terminal
    from gradloc._tools.report.terminal import plain

    console = Console()
    console.print(plain(f"What moves the target {target.name}", "bold"))
    console.print(terminal.lines(target.findings()))
    console.print(plain(target.basis(), "dim"))
    table = terminal.table("Facet", "Label", ">Effect", ">Error", ">Tokens", ">Against in")
    named = {facet: sums for facet, sums in target.excerpt(_LABELS).items() if facet in CAN_BE_NAMED}
    for facet, sums in (target.facets if whole else named).items():
        for index, each in enumerate(sums):
            cells = ["" if index else glossary.facet(facet)[0], effects.shown_as(facet, each)]
            cells += [words.number(each.effect), words.number(each.error), words.percent(each.token_share)]
            cells.append(f"{each.against} of {each.steps}")
            table.add_row(*(plain(cell, "bold red" * each.stands_out) for cell in cells))
    terminal.section(console, "Effects, the worst first" + " (--all shows every one)" * (not whole), table)
    if worst := target.worst(_WORST):
        terminal.section(console, "The worst samples")
    for quoted in worst:
        terminal.print_response(console, quoted.title, quoted.kept, whole=whole)
    if any(each.identity.keys() - {"data_source"} for each in target.to_exclude()):
        export = f"{words.command_for('export', run)} --table samples"
        console.print(plain(""), plain(f"For prepare-data --exclude: {export}", "dim"), sep="\n", soft_wrap=True)

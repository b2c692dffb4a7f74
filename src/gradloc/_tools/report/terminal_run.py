"""A whole run in the terminal: what follows its conclusion."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradloc._record import Conclusion, HealthLine
from gradloc._tools.report import glossary, overview, patterns, profiles, terminal, words
from gradloc._tools.report.load import Run, Spike
from gradloc._tools.report.terminal import plain

_MOST_SPIKES, _FIRST_SPIKES, _LAST_SPIKES = 20, 8, 4
_TOP_RECURRING = 3
_LEVELS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 36


def print_run(console: Console, run: Run, conclusion: Conclusion, *, whole: bool) -> None:
    """The curves, the warnings, the profile and the spikes. Unless `whole`, long lists are folded."""
    console.print()
    console.print(plain(words.summary(run), "bold"), soft_wrap=True)
    for remark in overview.remarks(run):
        console.print(plain(remark))
    if len(run.health) > 1 and (curves := _curves(console, run.health)).rows:
        span = words.steps(run.health[0].global_step, run.health[-1].global_step)
        terminal.section(console, f"The run, in {span}", curves)
    if repeated := overview.warnings(run):
        rows = ((f"step {each.steps[0]}", f"{each.first} {each.again}".strip()) for each in repeated)
        terminal.section(console, "Warnings", terminal.pairs(rows))
    if steps := profiles.series(run):
        chosen = steps[profiles.most_telling(steps, conclusion)]
        if chosen.profile:
            terminal.print_profile(console, chosen, chosen.profile, profiles.usual(run, conclusion), whole=whole)
    if run.listed:
        _print_spikes(console, run.listed, whole=whole)
    recurring = [
        (title, "; ".join(f"{entry.label} ({len(entry.places):,})" for entry in entries[:_TOP_RECURRING]))
        for title, entries in patterns.recurring(run.spikes).items()
        if entries
    ]
    if recurring:
        terminal.section(console, "What recurs (in how many spikes)", terminal.pairs(recurring))


def spike_table(spikes: Sequence[Spike | None]) -> Table:
    """None stands for rows that are left out."""
    several = any(spike.record.epoch or spike.record.mini_batch for spike in spikes if spike)
    step_header = ">Step\nepoch/mini" if several else ">Step"
    table = terminal.table(step_header, ">Norm", ">Threshold", "Verdict", "Cause", "Blamed")
    for column in table.columns[:5]:
        column.no_wrap = True
    for spike in spikes:
        if spike is None:
            table.add_row(plain("..."))
            continue
        record = spike.record
        step = plain(str(record.global_step), "bold")
        if several:
            step = Text.assemble(step, plain(f" {record.epoch}/{record.mini_batch}", "dim"))
        action = record.remedy.action if record.remedy else None
        remarks = ["abandoned"] * spike.abandoned + ([action] if action and action != "none" else [])
        if not record.complete and record.verdict != "unattributed":
            remarks.append("incomplete")
        table.add_row(
            step,
            plain(words.number(record.grad_norm)),
            plain(words.number(record.norm_threshold)),
            plain(record.verdict),
            plain(words.why(record)),
            Text.assemble(plain(words.blamed(record), "red"), plain("".join(f" ({r})" for r in remarks), "dim")),
        )
    return table


def _print_spikes(console: Console, spikes: list[Spike], *, whole: bool) -> None:
    shown: Sequence[Spike | None] = spikes
    title = "Spikes"
    if not whole and len(spikes) > _MOST_SPIKES:
        kinds = defaultdict(list)
        for record in (spike.record for spike in spikes if not spike.abandoned):
            kinds[record.verdict, words.why(record)].append(record.global_step)
        table = terminal.table(">Spikes", "Verdict", "Cause", "When")
        for kind, steps in kinds.items():
            table.add_row(*map(plain, (f"{len(steps):,}", *kind, words.steps(steps[0], steps[-1]))))
        terminal.section(console, "Spikes by kind", table)
        shown = [*spikes[:_FIRST_SPIKES], None, *spikes[-_LAST_SPIKES:]]
        title = f"The first and last of {len(spikes):,} records (--all lists them all)"
    console.print()
    console.print(plain(title, "bold"))
    console.print(spike_table(shown))
    legend = words.legend(spike.record for spike in spikes)
    console.print(terminal.pairs((term, plain(meaning, "dim")) for term, meaning in legend))


def _curves(console: Console, health: list[HealthLine]) -> Table:
    table = terminal.table("", ">First", "", ">Last")
    for key in glossary.MAIN_METRICS:
        values = [line.metrics.get(key) for line in health]
        if known := [value for value in values if value is not None]:
            curve = "" if console.options.ascii_only else _sparkline(values, peaks=key == glossary.NORM)
            table.add_row(
                *map(plain, (glossary.metric(key)[0], words.number(known[0]), curve, words.number(known[-1])))
            )
    return table


def _sparkline(values: list[float | None], *, peaks: bool) -> str:
    """Each character is the median of its steps, or with `peaks` their largest, on a logarithmic scale.

    A zero there reads 0, and anything that is not finite reads x.
    """
    width = min(len(values), _CURVE_WIDTH)
    parts = (values[len(values) * index // width : len(values) * (index + 1) // width] for index in range(width))
    points: list[float | str] = []
    for part in ([value for value in part if value is not None] for part in parts):
        if not part or not all(map(math.isfinite, part)):
            points.append("x" if part else " ")
        elif peaks:
            points.append(math.log(max(part)) if max(part) > 0 else "0")
        else:
            points.append(float(median(part)))
    heights = [point for point in points if isinstance(point, float)]
    low = min(heights, default=0)
    scale = (len(_LEVELS) - 1) / (max(heights, default=0) - low or 1)
    return "".join(point if isinstance(point, str) else _LEVELS[round((point - low) * scale)] for point in points)

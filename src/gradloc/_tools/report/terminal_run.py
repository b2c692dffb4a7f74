"""A whole run in the terminal: what follows its conclusion."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from statistics import median_low

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradloc._tools.report import curves, glossary, overview, patterns, profiles, terminal, turns, words
from gradloc._tools.report.run import Run, Spike
from gradloc._tools.report.terminal import plain

_MOST_SPIKES, _FIRST_SPIKES, _LAST_SPIKES = 20, 8, 4
_TOP_RECURRING = 3
_LEVELS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 36


def print_run(console: Console, run: Run, *, whole: bool) -> None:
    """The curves, and with GradLoc in the run the warnings, the profile and the spikes. `whole` folds nothing."""
    conclusion = run.diagnosis.conclusion
    if len(run.steps) > 1 and (drawn := curve_table(console, run)).rows:
        terminal.section(console, f"The run, in {words.steps(run.steps[0], run.steps[-1])}", drawn)
    if notices := turns.notices(run):
        rows = ((f"step {each.step}", _notice(each)) for each in notices)
        terminal.section(console, "Warnings" if run.health else "How the conclusion changed", terminal.pairs(rows))
    if not run.watched:
        return
    console.print()
    console.print(plain(words.summary(run), "bold"), soft_wrap=True)
    for remark in overview.remarks(run):
        console.print(plain(remark))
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


def _notice(notice: turns.Notice) -> Text:
    text = Text(" ").join([plain(f"{notice.name}:", "bold")] * bool(notice.name) + [plain(notice.text)])
    return (
        Text("\n").join([text, plain(notice.standing, "green" if notice.stands else "dim")])
        if notice.standing
        else text
    )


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
            plain(words.verdict_name(record)),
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
            kinds[words.verdict_name(record), words.why(record)].append(record.global_step)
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


def curve_table(console: Console, run: Run) -> Table:
    """A line for each metric that the page draws too. A mark under it shows where a symptom began."""
    symptoms, width = run.diagnosis.symptoms, min(len(run.steps), _CURVE_WIDTH)
    points: dict[str, list[float | str]] = {}
    first, last = dict[str, float](), dict[str, float]()
    stretches = groupby(enumerate(curves.rows(run)), key=lambda pair: pair[0] * width // len(run.steps))
    for place, stretch in stretches:
        values = defaultdict(list)
        for _, row in stretch:
            for key, value in row.values.items():
                values[key].append(value)
        for key, own in values.items():
            points.setdefault(key, [" "] * width)[place] = _point(own, peaks=key == glossary.NORM)
            first[key], last[key] = first.get(key, own[0]), own[-1]
    table = terminal.table("", ">First", "", ">Last")
    table.columns[2].no_wrap = True
    for key in curves.panels([run], points):
        curve_text = plain("" if console.options.ascii_only else _sparkline(points[key]))
        for onset in (each.since_step for each in symptoms if each.metric == key):
            place = min(bisect_left(run.steps, onset) * width // len(run.steps), width - 1)
            label = f"step {onset}"
            mark = f"{label} ^".rjust(place + 1) if place > len(label) else " " * place + f"^ {label}"
            curve_text += Text("\n") + plain(mark, "red")
        cells = glossary.metric(key)[0], words.number(first[key])
        table.add_row(*map(plain, cells), curve_text, plain(words.number(last[key])))
    return table


def _point(values: list[float], *, peaks: bool) -> float | str:
    """The median of a stretch of steps, or with `peaks` their largest, on a logarithmic scale.

    A zero there reads 0, and anything that is not finite reads x.
    """
    if not all(map(math.isfinite, values)):
        return "x"
    if peaks:
        return math.log(max(values)) if max(values) > 0 else "0"
    return median_low(values)


def _sparkline(points: list[float | str]) -> str:
    halves = [point if isinstance(point, str) else point / 2 for point in points]  # Their range cannot overflow.
    heights = [point for point in halves if isinstance(point, float)]
    low = min(heights, default=0)
    span, top = max(heights, default=0) - low or 1, len(_LEVELS) - 1
    return "".join(point if isinstance(point, str) else _LEVELS[round((point - low) / span * top)] for point in halves)

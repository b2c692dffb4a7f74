"""Draw a run and its spikes in the terminal.

Every string reaches rich as a `Text` made by `plain`, so it is never read as markup and holds no control character.
"""

from collections.abc import Iterable

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from gradloc._record import Advice, Blamed, Record, RowText
from gradloc._tools.report import excerpt, patterns, words
from gradloc._tools.report.load import Run, Spike, Unreadable

_CONTEXT_TOKENS = 30
_PROMPT_CHARACTERS = 300
_TOP_LAYERS = 5
_TOP_RECURRING = 3


def plain(text: str, style: str = "") -> Text:
    return Text(words.safe(text), style)


def print_run(console: Console, run: Run) -> None:
    """The table of spikes, what recurs in them, and the warnings."""
    console.print(plain(words.summary(run), "bold" if run.spikes else ""), soft_wrap=True)
    records = [spike.record for spike in run.spikes]
    if records:
        console.print()
        console.print(_spike_table(records))
    recurring = [
        (title, "; ".join(f"{entry.label} ({len(entry.spikes):,})" for entry in entries[:_TOP_RECURRING]))
        for title, entries in patterns.recurring(records).items()
        if entries
    ]
    if recurring:
        _section(console, "What recurs (in how many spikes)", _pairs(recurring))
    if run.warnings:
        _section(console, "Warnings", _pairs((f"step {step}", warning.message) for step, warning in run.warnings))


def print_spike(console: Console, spike: Spike) -> None:
    """One spike in full. What to do comes last, where the eye lands."""
    record = spike.record
    notes = words.caveats(record)
    try:
        texts = spike.texts()
    except Unreadable as error:
        texts = {}
        notes.append(f"The texts in {spike.file.name} are left out: {error}.")

    console.rule(plain(words.when(record), "bold"), align="left", style="dim")
    console.print(plain(words.headline(record), "bold red"))
    facts = [("Verdict", record.verdict)]
    facts += [(label, f"{value} ({remark})" if remark else value) for label, value, remark in words.figures(record)]
    facts += [("Outcome", words.outcome(record)), ("Record", spike.file.name)]
    console.print(Padding.indent(_pairs(facts), 2))

    if record.path:
        _section(console, "Search path", _path_table(record))
    if layers := patterns.layers_by_growth(record):
        order = "that grew most" if any(layer.healthy for layer in layers) else "with the largest norm"
        title = f"Layers {order} ({min(len(layers), _TOP_LAYERS)} of {len(layers)})"
        _section(console, title, _layer_table(layers[:_TOP_LAYERS]))
    for item in record.blamed:
        _print_blamed(console, item, record, texts.get((item.rank, item.row)))
    if not record.blamed and (record.cause or record.explanation):
        _section(console, "Why", _cause(record.cause, record.explanation))
    if notes:
        _section(console, "Note", Text("\n").join(plain(note, "yellow") for note in notes))
    advised: list[Advice] = []
    for advice in (record.advice, *(item.advice for item in record.blamed)):
        if advice is not None and advice not in advised:
            _print_advice(console, advice, "Also" if advised else "What to do")
            advised.append(advice)


def _print_blamed(console: Console, item: Blamed, record: Record, text: RowText | None) -> None:
    rows: list[tuple[str, str | Text]] = [
        ("Size", words.size(item, record)),
        ("Where", words.place(item)),
        ("Sample", words.sample(item)),
        ("Prompt", excerpt.shorten(text.prompt or "", _PROMPT_CHARACTERS) if text else ""),
    ]
    if passage := excerpt.passage(item, text, _CONTEXT_TOKENS):
        # The brackets keep the mark where colour is lost: in a pipe, a log or a pasted message.
        marked = plain(f"⟦{passage.marked}⟧" if passage.marked else "", "bold white on red")
        rows.append(("Text", Text.assemble(plain(passage.before), marked, plain(passage.after))))
    rows += [("Cause", _cause(item.cause, item.explanation)), ("Evidence", words.evidence(item))]
    _section(console, f"{words.kind(item)} {words.subject(item)}", _pairs(rows))
    if factors := patterns.factors(item):
        table = _table("Factor", ">Value", ">Typical", ">Ratio", "")
        for name, factor in factors:
            cells = name, words.number(factor.value), words.number(factor.typical), words.times(factor.ratio)
            table.add_row(*map(plain, cells), plain("█" * round(16 * patterns.factor_bar(factor)), "red"))
        console.print()
        console.print(Padding.indent(table, 2))


def _print_advice(console: Console, advice: Advice, title: str) -> None:
    preset = f" The preset {advice.preset} of gradloc launch does the same." if advice.preset else ""
    _section(console, title, plain((advice.text or "") + preset))
    if advice.overrides:
        console.print()
        # No hard line breaks, so that it can be pasted.
        console.print(plain("  " + " ".join(words.paste(advice)), "bold green"), soft_wrap=True)


def _cause(cause: str | None, explanation: str | None) -> Text:
    return Text(": ").join(part for part in (plain(cause or "", "bold"), plain(explanation or "")) if part)


def _spike_table(records: list[Record]) -> Table:
    several = any(record.epoch or record.mini_batch for record in records)
    table = _table(">Step\nepoch/mini" if several else ">Step", ">Norm", ">Threshold", "Verdict", "Cause", "Blamed")
    for column in table.columns[:5]:
        column.no_wrap = True
    for record in records:
        step = plain(str(record.global_step), "bold")
        if several:
            step = Text.assemble(step, plain(f" {record.epoch}/{record.mini_batch}", "dim"))
        action = record.remedy.action if record.remedy else None
        remarks = [action] if action and action != "none" else []
        if not record.complete and record.verdict != "unattributed":
            remarks.append("incomplete")
        table.add_row(
            step,
            plain(words.number(record.grad_norm)),
            plain(words.number(record.norm_threshold)),
            plain(record.verdict),
            plain(record.reason or words.cause(record) or words.UNDEFINED),
            Text.assemble(plain(words.blamed(record), "red"), plain("".join(f" ({r})" for r in remarks), "dim")),
        )
    return table


def _path_table(record: Record) -> Table:
    table = _table("Level", "Probe", ">Tokens", ">Norm", ">Share")
    for probe in record.path:
        cells = probe.level, probe.label, words.value(probe.tokens), words.number(probe.norm)
        table.add_row(*map(plain, cells), plain(words.percent(probe.share)))
    return table


def _layer_table(layers: list[patterns.Layer]) -> Table:
    table = _table("Layer", ">Spike", ">Healthy", ">Ratio")
    for layer in layers:
        cells = layer.name, words.number(layer.spike), words.number(layer.healthy), words.times(layer.growth)
        table.add_row(*map(plain, cells))
    return table


def _table(*headers: str) -> Table:
    """A header that starts with ">" is aligned right."""
    columns = (
        Column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
        for header in headers
    )
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), header_style="dim")


def _pairs(rows: Iterable[tuple[str, str | Text]]) -> Table:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in rows:
        if value:
            table.add_row(plain(label), plain(value) if isinstance(value, str) else value)
    return table


def _section(console: Console, title: str, body: RenderableType) -> None:
    console.print()
    console.print(plain(title, "bold"))
    console.print(Padding.indent(body, 2))

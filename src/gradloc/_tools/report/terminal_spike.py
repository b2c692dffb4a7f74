"""The spikes of one step in the terminal. The cause and the advice come first, and what repeats is folded."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradloc._record import Advice, Blamed, Input, Record, RowText, Token
from gradloc._runlog.errors import Unusable
from gradloc._tools.report import excerpt, glossary, patterns, terminal, words
from gradloc._tools.report.profiles import Usual
from gradloc._tools.report.run import Spike
from gradloc._tools.report.terminal import plain
from gradloc._tools.report.terminal_run import spike_table

_CONTEXT_TOKENS = 30
_PROMPT_CHARACTERS = 300
_TOP_LAYERS = 5
_SPIKES_OF_A_KIND, _IN_FULL, _FOLDED_ROWS = 2, 3, 10


@dataclass(frozen=True)
class Extent:
    """How much to print. `whole` folds nothing, and `path` adds the search path."""

    whole: bool = False
    path: bool = False


def print_spikes(console: Console, spikes: Sequence[Spike], usual: Usual, extent: Extent) -> None:
    """Of spikes with the same verdict and cause, the first few in full and the others in a table."""
    seen, folded, advised = Counter[tuple[str, str]](), [], list[Advice]()
    for spike in sorted(spikes, key=lambda spike: spike.abandoned):
        kind = words.verdict_name(spike.record), words.why(spike.record)
        seen[kind] += 1
        if extent.whole or seen[kind] <= _SPIKES_OF_A_KIND:
            _print_spike(console, spike, usual, extent, advised)
            console.print()
        else:
            folded.append(spike)
    if folded:
        console.print(plain(f"{len(folded):,} more of the same verdict and cause (--all shows them in full)", "bold"))
        console.print(spike_table(folded))


def _print_spike(console: Console, spike: Spike, usual: Usual, extent: Extent, advised: list[Advice]) -> None:
    """`advised` holds the advice that has been printed already, and grows."""
    record = spike.record
    notes = words.caveats(record)
    try:
        texts = spike.texts()
    except Unusable as error:
        texts = {}
        notes.append(f"The texts in {spike.file.name} are left out: {error}.")

    console.rule(plain(words.when(record) + ", abandoned in a rollback" * spike.abandoned, "bold"), align="left")
    console.print(plain(words.headline(record), "bold" if spike.ordinary else "bold red"))
    explanation = record.explanation or next((item.explanation for item in record.blamed), None)
    if cause := _cause(words.cause(record), explanation):
        terminal.section(console, "Why", cause)
    if record.advice in advised:
        terminal.section(console, "What to do", plain("The same as above."))
    for index, advice in enumerate(filter(None, (record.advice, *(item.advice for item in record.blamed)))):
        if advice not in advised:
            terminal.print_advice(console, advice, "Also" if index else "What to do")
            advised.append(advice)
    if notes:
        terminal.section(console, "Note", terminal.lines(notes, "yellow"))

    _print_all_blamed(console, record, texts, explanation or "", whole=extent.whole)
    if record.profile:
        terminal.print_profile(console, record, record.profile, usual, whole=extent.whole)
    facts = [("Verdict", words.verdict(record))]
    facts += [(label, f"{value} ({remark})" if remark else value) for label, value, remark in words.figures(record)]
    facts += [("Outcome", words.outcome(record)), ("Record", spike.file.name)]
    if record.path and not extent.path:
        facts.append(("Search path", f"{words.count(len(record.path), 'measurement')}; --path lists them"))
    terminal.section(console, "The step", terminal.pairs(facts))
    if layers := patterns.layers_by_growth(record):
        order = "that grew most" if any(layer.healthy for layer in layers) else "with the largest norm"
        title = f"Layers {order} ({min(len(layers), _TOP_LAYERS)} of {len(layers)})"
        terminal.section(console, title, _layer_table(layers[:_TOP_LAYERS]))
    if record.path and extent.path:
        terminal.section(console, "Search path", _path_table(record))
    if spike.can_replay:
        console.print()
        console.print(plain(f"To run the blamed rows again: {words.replay(spike.file)}", "dim"), soft_wrap=True)


def _print_all_blamed(
    console: Console, record: Record, texts: dict[tuple[int, int], RowText], said: str, *, whole: bool
) -> None:
    """Things are alike if they are the same token, or whole responses, with the same cause."""
    alike: dict[object, list[Blamed]] = defaultdict(list)
    for index, item in enumerate(record.blamed):
        key = words.kind(item), words.token(item) if isinstance(item, Token) else "", item.cause
        alike[index if whole or len(record.blamed) <= _IN_FULL else key].append(item)
    groups = list(alike.values())
    in_full = len(groups) if whole else _IN_FULL
    for first, *others in groups[:in_full]:
        _print_blamed(console, first, record, texts.get((first.rank, first.row)), said)
        if others:
            rows = words.count(len({(item.rank, item.row) for item in (first, *others)}), "row")
            share = _joint_share([first, *others])
            together = (
                "" if share is None or isinstance(first, Input) else f" Together they hold {words.percent(share)}."
            )
            text = f"{len(others):,} more are like it, and all lie in {rows}.{together} --all shows each."
            console.print(Padding.indent(plain(text, "bold"), 2))
    if rest := groups[in_full:]:
        table = terminal.table("Blamed", ">Places", ">Share", "Cause")
        for group in rest[:_FOLDED_ROWS]:
            share = _joint_share(group)
            held = "joint" if words.shared_by(group[0], record) > len(group) else words.percent(share)
            subject = words.subject(group[0]) if isinstance(group[0], Token) or not group[1:] else "whole responses"
            table.add_row(*map(plain, (subject, f"{len(group):,}", held, group[0].cause or "")))
        if rest[_FOLDED_ROWS:]:
            table.add_row(plain("all others"), plain(f"{sum(map(len, rest[_FOLDED_ROWS:])):,}"))
        terminal.section(console, f"{sum(map(len, rest)):,} more are blamed (--all shows each)", table)


def _joint_share(items: list[Blamed]) -> float | None:
    """Inputs that were probed together all carry one share, which counts once."""
    shares = [item.share for item in items if item.share is not None]
    return math.fsum(set(shares) if isinstance(items[0], Input) else shares) if len(shares) == len(items) else None


def _print_blamed(console: Console, item: Blamed, record: Record, text: RowText | None, said: str) -> None:
    rows: list[tuple[str, str | Text]] = [
        ("Prompt", excerpt.shorten(text.prompt or "", _PROMPT_CHARACTERS) if text else "")
    ]
    if passage := excerpt.passage(item, text, _CONTEXT_TOKENS):
        # The brackets keep the mark where colour is lost: in a pipe, a log or a pasted message.
        marked = plain(f"⟦{passage.marked}⟧" if passage.marked else "", "bold white on red")
        rows.append(("Text", Text.assemble(plain(passage.before), marked, plain(passage.after))))
    rows += [("Size", words.size(item, record)), ("Where", words.place(item)), ("Sample", words.sample(item))]
    if item.cause != words.cause(record) or not said.startswith(item.explanation or ""):
        rows.append(("Cause", _cause(item.cause, item.explanation)))
    rows.append(("Evidence", words.evidence(item)))
    terminal.section(console, f"{words.kind(item)} {words.subject(item)}", terminal.pairs(rows))
    if factors := patterns.factors(item):
        table = terminal.table("Factor of its gradient", ">Value", ">Typical", ">Ratio", "")
        for name, factor in factors:
            cells = name, words.number(factor.value), words.number(factor.typical), words.times(factor.ratio)
            table.add_row(*map(plain, cells), terminal.bar(console, patterns.factor_bar(factor), "red"))
        console.print()
        console.print(Padding.indent(table, 2))
        if meaning := glossary.FACTORS.get(factors[0][0]):
            console.print(Padding.indent(plain(f"{factors[0][0]}: {meaning}", "dim"), 2))


def _cause(cause: str | None, explanation: str | None) -> Text:
    return Text(": ").join(part for part in (plain(cause or "", "bold"), plain(explanation or "")) if part)


def _path_table(record: Record) -> Table:
    table = terminal.table("Level", "Probe", ">Tokens", ">Norm", ">Share")
    for probe in record.path:
        cells = probe.level, probe.label, words.value(probe.tokens), words.number(probe.norm)
        table.add_row(*map(plain, cells), plain(words.percent(probe.share)))
    return table


def _layer_table(layers: list[patterns.Layer]) -> Table:
    table = terminal.table("Layer", ">Spike", ">Healthy", ">Ratio")
    for layer in layers:
        cells = layer.name, words.number(layer.spike), words.number(layer.healthy), words.times(layer.growth)
        table.add_row(*map(plain, cells))
    return table

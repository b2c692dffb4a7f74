"""The pieces that the terminal's views are drawn with.

Every string reaches rich as a `Text` made by `plain`, so it is never read as markup and holds no control character.
"""

import math
from collections.abc import Iterable

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from gradloc._record import Advice, KeptResponse, OfOneStep, Profile
from gradloc._tools.report import glossary, profiles, responses, words

_BAR = 16
_TOP_FACETS, _TOP_LABELS = 3, 4


def plain(text: str, style: str = "") -> Text:
    return Text(words.safe(text), style)


def lines(texts: Iterable[str], style: str = "") -> Text:
    return Text("\n").join(plain(text, style) for text in texts)


def table(*headers: str) -> Table:
    """A header that starts with ">" is aligned right."""
    columns = (
        Column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
        for header in headers
    )
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), header_style="dim")


def pairs(rows: Iterable[tuple[str, str | Text]]) -> Table:
    grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in rows:
        if value:
            grid.add_row(plain(label), plain(value) if isinstance(value, str) else value)
    return grid


def bullets(texts: Iterable[str]) -> Table:
    grid = Table.grid(Column(style="dim"), Column(overflow="fold"), padding=(0, 2))
    for text in texts:
        grid.add_row("-", plain(text))
    return grid


def section(console: Console, title: str, *body: RenderableType) -> None:
    console.print()
    console.print(plain(title, "bold"))
    for part in body:
        console.print(Padding.indent(part, 2))


def bar(console: Console, fill: float, style: str) -> Text:
    length = round(_BAR * min(max(fill, 0), 1)) if math.isfinite(fill) else 0
    return plain(("#" if console.options.ascii_only else "█") * length, style)


def print_advice(console: Console, advice: Advice, title: str) -> None:
    preset = f" The preset {advice.preset} of gradloc launch does the same." if advice.preset else ""
    section(console, title, plain((advice.text or "") + preset))
    if advice.overrides:
        console.print()
        # No hard line breaks, so that it can be pasted.
        console.print(plain("  " + " ".join(words.paste(advice)), "bold green"), soft_wrap=True)


def print_response(console: Console, title: str, kept: KeptResponse, *, whole: bool) -> None:
    reward = responses.reward(kept)
    prompt, response = (responses.excerpt(each, whole=whole) for each in (kept.prompt, kept.response))
    console.print(plain(f"{title} ({words.count(kept.response.length, 'token')})"))
    console.print(Padding.indent(pairs([("Prompt", prompt), ("Response", response), ("Reward", reward)]), 4))


def print_profile(console: Console, record: OfOneStep, profile: Profile, usual: profiles.Usual, *, whole: bool) -> None:
    """All of a profile, or the few facets that stand out."""
    facets = profiles.facets(profile, usual, 16 if whole else _TOP_LABELS)
    shown = facets if whole else profiles.standing_out(facets, _TOP_FACETS)
    rows = table("Facet", "Label", ">Tokens", ">Share", *([">Usual"] if usual else []), "")
    for name, bars in shown.items():
        for index, each in enumerate(bars):
            cells = ["" if index else glossary.facet(name)[0], each.label]
            cells += map(words.percent, (each.token_share, each.share, *([each.usual] if usual else [])))
            rows.add_row(*map(plain, cells), bar(console, each.share, "red"))
    legend = "Tokens is a label's part of the tokens, and Share its part of the gradient."
    legend += " Usual is its median share before any trouble." if usual else " Healthy steps are uneven too."
    legend += f" --all adds {words.count(len(facets) - len(shown), 'facet')}." if len(shown) < len(facets) else ""
    terms = [f"{name}: {meaning}" for name, meaning in map(glossary.facet, shown) if meaning]
    body: list[RenderableType] = [rows, lines([legend, *terms], "dim")] if shown else []
    section(console, "Where the gradient lies", plain(profiles.caption(record, profile)), *body)

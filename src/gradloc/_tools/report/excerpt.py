"""Cut a long response down to the parts that matter."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gradloc._record import Blamed, Culprit, Input, RowText


@dataclass(frozen=True)
class Passage:
    """Text around a marked token."""

    before: str
    marked: str
    after: str


def response_position(item: Blamed, text: RowText) -> int | None:
    """Where a blamed token lies in the row's response; None for a row, for padding and for the prompt."""
    position = None
    if isinstance(item, Culprit) and not item.padding:
        position = item.position
    elif isinstance(item, Input):
        position = item.response_position
    return position if position is not None and 0 <= position < len(text.tokens) else None


def character_span(tokens: list[str], position: int) -> range:
    """The token at `position`, and those that follow it up to the one that was given their shared character."""
    end = position
    while end + 1 < len(tokens) and not tokens[end]:
        end += 1
    return range(position, end + 1)


def shade(value: float | None) -> int:
    """How dark to draw a token, from 0 to 100. The cube root keeps the rest of a row visible beside a culprit."""
    if value is None:
        return 0
    return round(100 * min(max(value, 0), 1) ** (1 / 3)) if math.isfinite(value) else 100


def darkest(text: RowText) -> int:
    """The first position with the largest shade."""
    shades = (text.shades or [])[: len(text.tokens)]
    try:
        return shades.index(1.0)  # Shades are relative to the largest, so this nearly always answers.
    except ValueError:
        return max(range(len(shades)), key=lambda position: shade(shades[position]), default=0)


def windows(length: int, centres: Iterable[int], budget: int) -> list[range]:
    """Ordered, disjoint ranges that hold every centre, and about `budget` positions in all."""
    if length <= budget:
        return [range(length)]
    ordered = sorted(set(centres))
    width = min(length, max(budget // len(ordered), 16))
    found: list[range] = []
    for centre in ordered:
        start = min(max(centre - width // 2, 0), length - width)
        stop = start + width
        if found and start <= found[-1].stop:
            start = found.pop().start
        found.append(range(start, stop))
    return found


def passage(item: Blamed, text: RowText | None, reach: int) -> Passage | None:
    """A blamed token among `reach` tokens on each side, or the start of a blamed row. None if no text is known."""
    if text is not None and (position := response_position(item, text)) is not None:
        span = character_span(text.tokens, position)
        start, stop = max(span.start - reach, 0), span.stop + reach
        return Passage(
            ("…" if start else "") + "".join(text.tokens[start : span.start]),
            "".join(text.tokens[span.start : span.stop]) or f"<{getattr(item, 'token_id', '')}>",
            "".join(text.tokens[span.stop : stop]) + ("…" if stop < len(text.tokens) else ""),
        )
    if isinstance(item, Culprit | Input):
        if item.context is None:
            return None
        marked = "<padding>" if isinstance(item, Culprit) and item.padding else item.token_text
        return Passage(item.context.before, marked or f"<{item.token_id}>", item.context.after)
    if text is None or not text.tokens:
        return None
    return Passage("".join(text.tokens[: 2 * reach]) + ("…" if len(text.tokens) > 2 * reach else ""), "", "")


def shorten(text: str, most: int) -> str:
    """Keep both ends: a prompt starts with its instructions and ends with its question."""
    if len(text) <= most:
        return text
    head, tail = most // 3, most - most // 3
    return f"{text[:head]} [… {len(text) - most:,} characters left out …] {text[-tail:]}"

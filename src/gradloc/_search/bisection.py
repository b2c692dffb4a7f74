"""The published search: follow the larger share through micro-batch, rank, row and token, with no estimate.

Shares add up, so one probe answers for both halves.
"""

from collections.abc import Callable

from gradloc._search.census import FAR, Census
from gradloc._search.probe import TOTAL_TOLERANCE, Unfinished
from gradloc._search.selection import Span, select, size, without
from gradloc._search.state import Search, Suspect


def bisect(search: Search) -> None:
    """Take out the heaviest token or row, one at a time, while as many as there is room for could explain the spike."""
    census = search.census
    while not search.settle():
        least = 1 / (2 * max(search.room("token"), 1))  # the smallest part of which that many make half
        row, row_part = _narrow(search, *_heaviest_micro_batch(search), least, census.row_of)
        if abs(row_part) < least:
            break
        token, part = _narrow(search, row, row_part, max(least, abs(row_part) / FAR), int)
        suspects = [search.token(token[0])] if size([token]) == 1 and abs(part) >= abs(row_part) / FAR else []
        if row_part >= 1 / (search.room("row") + 1):  # or else not even all of them would outweigh the rest
            suspects.append(search.row(census.row_of(row[0])))
        if not any(_settle_suspect(search, suspect) for suspect in suspects):
            break


def heaviest_rank(search: Search) -> int:
    span, _ = _narrow(search, *_heaviest_micro_batch(search), 0, search.census.rank_of)
    return search.census.rank_of(span[0])


def _settle_suspect(search: Search, suspect: Suspect) -> bool:
    """Take it out if it is guilty, and set a token aside that another cancels. Returns whether it did either."""
    if not without(suspect.selection, search.left_out) or not search.room(suspect.kind):
        return False
    if search.confirm(suspect):
        return True
    if cancelled := suspect.kind == "token" and search.is_cancelled(search.probe(suspect.selection)):
        search.cleared = select(search.cleared + suspect.selection)
    return cancelled


def split(census: Census, span: Span) -> tuple[Span, Span]:
    """Cut near the middle: between ranks if there are several, else between rows, else between tokens."""
    start, stop = span
    rows = [row for row in census.rows[census.row_of(start) : census.row_of(stop - 1) + 1] if row.span[0] < row.span[1]]
    pairs = list(zip(rows, rows[1:], strict=False))
    cuts = [after.span[0] for before, after in pairs if before.rank != after.rank]
    cuts = cuts or [after.span[0] for _, after in pairs] or [(start + stop) // 2]
    cut = min(cuts, key=lambda cut: abs(2 * cut - start - stop))
    return (start, cut), (cut, stop)


def _heaviest_micro_batch(search: Search) -> tuple[Span, float]:
    parts: dict[Span, float] = {}
    for span in search.census.micro_batches:
        parts[span] = search.rest_of(span).part
        if max(parts.values()) >= 1 - sum(parts.values()) and max(parts.values()) > TOTAL_TOLERANCE:
            break
    else:
        if sum(parts.values()) < 1 - TOTAL_TOLERANCE and not search.cleared:
            search.replay()  # it raises, unless the rest lies in outputs that belong to no token
    if not any(start < stop for start, stop in parts):
        raise Unfinished("not_reproducible")
    return max(((span, part) for span, part in parts.items() if span[0] < span[1]), key=lambda pair: abs(pair[1]))


def _narrow(search: Search, span: Span, part: float, least: float, home: Callable[[int], int]) -> tuple[Span, float]:
    """Halve until the first and last token have the same `home`, or the size of the part is under `least`."""
    while abs(part) >= least and home(span[0]) != home(span[1] - 1):
        left, right = split(search.census, span)
        left_part = search.rest_of(left).part
        span, part = (left, left_part) if abs(left_part) >= abs(part - left_part) else (right, part - left_part)
    return span, part

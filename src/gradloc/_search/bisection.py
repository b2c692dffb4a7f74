"""The published search: follow the larger share through micro-batch, rank, row and token, with no estimate.

Shares add up, so one probe answers for both halves.
"""

from collections.abc import Callable

from gradloc._search.census import FAR, Census
from gradloc._search.probe import TOTAL_TOLERANCE
from gradloc._search.ranking import is_guilty
from gradloc._search.selection import Span, size, without
from gradloc._search.state import NotReproducible, Search, Suspect


def bisect(search: Search, *, suspect_ranks: bool = False) -> int | None:
    """Take out the heaviest token or row, one at a time, while as many as there is room for could explain the spike.

    With `suspect_ranks`, it returns the heaviest rank instead if that is faulty.
    """
    census = search.census
    suspect_ranks = suspect_ranks and len({row.rank for row in census.rows}) > 1
    while not search.settle():
        least = 1 / (2 * max(search.room("token"), 1))  # the smallest part of which that many make half
        span, part = _heaviest_micro_batch(search)
        if suspect_ranks:
            span, part = _narrow(search, span, part, 0, census.rank_of)
            if _is_faulty(search, census.rank_of(span[0])):
                return census.rank_of(span[0])
            suspect_ranks = False
        row, row_part = _narrow(search, span, part, least, census.row_of)
        if row_part < least:
            break
        token, part = _narrow(search, row, row_part, max(least, row_part / FAR), int)
        suspects = [search.token(token[0])] if size([token]) == 1 and part >= row_part / FAR else []
        if row_part >= 1 / (search.room("row") + 1):  # or else not even all of them would outweigh the rest
            suspects.append(search.row(census.row_of(row[0])))
        if not any(_take_if_guilty(search, suspect) for suspect in suspects):
            break
    return None


def _take_if_guilty(search: Search, suspect: Suspect) -> bool:
    fresh = bool(without(suspect.selection, search.left_out)) and search.room(suspect.kind) > 0
    if guilty := fresh and is_guilty(search, suspect, search.probe(suspect.selection)):
        search.take_out(suspect)
    return guilty


def _is_faulty(search: Search, rank: int) -> bool:
    """Whether a rank makes far more of its cotangents than the others do, in two different rows."""
    rows, estimates, whole = search.census.rows, search.census.row_estimates, search.whole_rows
    own, others = ([index for index in whole if (rows[index].rank == rank) == mine] for mine in (True, False))
    if len(own) < 2 or not others:
        return False

    def gain(index: int) -> float:
        return search.probe((rows[index].span,)).norm / estimates[index] ** 0.5

    usual = gain(others[0])
    return all(gain(index) > FAR * usual for index in (own[0], own[-1]))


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
        parts[span] = search.part(span)
        if max(parts.values()) >= 1 - sum(parts.values()) and max(parts.values()) > TOTAL_TOLERANCE:
            break
    else:
        if sum(parts.values()) < 1 - TOTAL_TOLERANCE:
            search.replay()  # it raises, unless the rest lies in outputs that belong to no token
    if not any(start < stop for start, stop in parts):
        raise NotReproducible
    return max(((span, part) for span, part in parts.items() if span[0] < span[1]), key=lambda pair: pair[1])


def _narrow(search: Search, span: Span, part: float, least: float, home: Callable[[int], int]) -> tuple[Span, float]:
    """Halve until the first and last token have the same `home`, or the part is under `least`."""
    while part >= least and home(span[0]) != home(span[1] - 1):
        left, right = split(search.census, span)
        left_part = search.part(left)
        span, part = (left, left_part) if left_part >= part - left_part else (right, part - left_part)
    return span, part

"""The published search: follow the larger share through micro-batch, rank, row and token, with no estimate.

Shares add up, so one probe answers for both halves.
"""

from collections.abc import Callable

from gradloc._search.census import FAR, Census
from gradloc._search.probe import TOTAL_TOLERANCE
from gradloc._search.ranking import is_guilty
from gradloc._search.selection import Span, holds, size, without
from gradloc._search.state import NotReproducible, Search


def bisect(search: Search) -> None:
    """Take out the heaviest token or row, one at a time, while as many as there is room for could explain the spike."""
    census = search.census
    while not search.settle():
        least = 1 / (2 * max(search.room("token"), 1))  # the smallest part of which that many make half
        span, part = _heaviest_micro_batch(search)
        row, row_part = _narrow(search, span, part, least, lambda a, b: census.row_of(a) == census.row_of(b))
        token, part = _narrow(search, row, row_part, max(least, row_part / FAR), lambda a, b: a == b)
        if row_part < least:
            return
        suspects = [search.token(token[0])] if size([token]) == 1 and part >= row_part / FAR else []
        if row_part >= 1 / (search.room("row") + 1):  # or else not even all of them would outweigh the rest
            suspects.append(search.row(census.row_of(row[0])))
        for suspect in suspects:
            fresh = suspect.selection and not holds(search.left_out, suspect.selection[0][0])
            if fresh and search.room(suspect.kind) and is_guilty(search, suspect, search.probe(suspect.selection)):
                search.take_out(suspect)
                break
        else:
            return


def faulty_rank(search: Search) -> int | None:
    """A rank that makes far more of its cotangents than the others do, in two sets of rows that have none in common."""
    census = search.census
    ranks = {row.rank for row in census.rows}
    if len(ranks) < 2:
        return None
    span, part = _heaviest_micro_batch(search)
    span, _ = _narrow(search, span, part, 0, lambda a, b: _rank_of(census, a) == _rank_of(census, b))
    rank = _rank_of(census, span[0])
    own: list[int] = []
    others: list[int] = []
    for index, row in enumerate(census.rows):
        if census.row_estimates[index] > 0 and search.row(index).selection == (row.span,):
            (own if row.rank == rank else others).append(index)
    if len(own) < 2 or not others:
        return None

    def gain(index: int) -> float:
        return search.probe((census.rows[index].span,)).norm / census.row_estimates[index] ** 0.5

    usual = gain(others[0])
    return rank if all(gain(index) > FAR * usual for index in (own[0], own[-1])) else None


def split(census: Census, span: Span) -> tuple[Span, Span]:
    """Cut near the middle: between ranks if there are several, else between rows, else between tokens."""
    start, stop = span
    rows = [row for row in census.rows[census.row_of(start) : census.row_of(stop - 1) + 1] if row.span[0] < row.span[1]]
    pairs = list(zip(rows, rows[1:], strict=False))
    cuts = [after.span[0] for before, after in pairs if before.rank != after.rank]
    cuts = cuts or [after.span[0] for _, after in pairs] or [(start + stop) // 2]
    cut = min(cuts, key=lambda cut: abs(2 * cut - start - stop))
    return (start, cut), (cut, stop)


def _rank_of(census: Census, token: int) -> int:
    return census.rows[census.row_of(token)].rank


def _part(search: Search, span: Span) -> float:
    return search.probe(without([span], search.left_out)).part


def _heaviest_micro_batch(search: Search) -> tuple[Span, float]:
    parts: dict[Span, float] = {}
    for span in search.census.micro_batches:
        parts[span] = _part(search, span)
        if max(parts.values()) >= 1 - sum(parts.values()) and max(parts.values()) > TOTAL_TOLERANCE:
            break
    else:
        if sum(parts.values()) < 1 - TOTAL_TOLERANCE:
            search.replay()  # it raises, unless the rest lies in outputs that belong to no token
    if not any(start < stop for start, stop in parts):
        raise NotReproducible
    return max(((span, part) for span, part in parts.items() if span[0] < span[1]), key=lambda pair: pair[1])


def _narrow(
    search: Search, span: Span, part: float, least: float, alike: Callable[[int, int], bool]
) -> tuple[Span, float]:
    """Halve until the first and last token are `alike`, or the part is under `least`."""
    while part >= least and not alike(span[0], span[1] - 1):
        left, right = split(search.census, span)
        left_part = _part(search, left)
        span, part = (left, left_part) if left_part >= part - left_part else (right, part - left_part)
    return span, part

"""Follow the larger share: micro-batch, rank, row, token. Shares add up, so one probe answers for both halves."""

from gradloc._search.census import Census
from gradloc._search.ledger import Ledger
from gradloc._search.selection import Span, holds, select, without


class NotReproducible(Exception):
    """The micro-batches, run again, do not add up to the spike."""


def split(census: Census, span: Span) -> tuple[Span, Span]:
    """Cut near the middle: between ranks if there are several, else between rows, else between tokens."""
    start, stop = span
    rows = [row for row in census.rows[census.row_of(start) : census.row_of(stop - 1) + 1] if row.span[0] < row.span[1]]
    pairs = list(zip(rows, rows[1:], strict=False))
    cuts = [after.span[0] for before, after in pairs if before.rank != after.rank]
    cuts = cuts or [after.span[0] for _, after in pairs] or [(start + stop) // 2]
    cut = min(cuts, key=lambda cut: abs(2 * cut - start - stop))
    return (start, cut), (cut, stop)


def part_of(ledger: Ledger, span: Span) -> float:
    """The part of the reference that a span's unblamed tokens hold.

    Culprits are subtracted afterwards rather than masked, so that the probes of one descent serve the next.
    """
    masked = select(ledger.gone + ledger.cleared + ledger.blamed_rows)
    selection = without([span], masked)
    inside = (measure.part for token, measure in ledger.culprits.items() if holds(selection, token))
    return ledger.measure(selection).part - sum(inside)


def open_part(ledger: Ledger) -> float:
    """The part of the reference that is not blamed yet."""
    return 1 - ledger.measure(without(ledger.blamed, ledger.gone)).part


def least_useful_part(ledger: Ledger, room: int) -> float:
    """Half of what the largest of `room` more items must hold if they are to explain the remainder."""
    return (open_part(ledger) - (ledger.allowed / ledger.reference) ** 2) / (2 * room)


def heaviest_micro_batch(ledger: Ledger) -> tuple[Span, float]:
    census, total = ledger.census, open_part(ledger)
    waiting = dict(enumerate(census.micro_batches))
    parts: dict[Span, float] = {}

    if ledger.question.guided and not ledger.blamed:
        first = max(waiting, key=census.growth.__getitem__)
        span = waiting.pop(first)
        parts[span] = part_of(ledger, span)
        expected = census.growth[first] / ledger.reference**2
        # A probe that agrees with the running norms vouches for what they say of the other micro-batches.
        if expected * len(census.growth) >= 1 and expected / 2 <= parts[span] <= expected * 2:
            return span, parts[span]

    for span in waiting.values():
        if parts and max(parts.values()) >= total - sum(parts.values()):
            break
        parts[span] = part_of(ledger, span)
    # A replayed reference reproduces by construction.
    if len(parts) == len(census.micro_batches) and not ledger.gone and sum(parts.values()) + 1 - total < 0.5:
        raise NotReproducible
    return max(parts.items(), key=lambda item: item[1])


def descend(ledger: Ledger, span: Span, part: float, *, floor: float, to_row: bool = False) -> int | None:
    """Return a token of the heaviest row, or the heaviest token; None once the heavier half holds less than `floor`."""
    census = ledger.census
    while part > max(floor, 0):
        if span[1] - span[0] == 1 or (to_row and census.row_of(span[0]) == census.row_of(span[1] - 1)):
            return span[0]
        left, right = split(census, span)
        left_part = part_of(ledger, left)
        span, part = (left, left_part) if left_part >= part - left_part else (right, part - left_part)
    return None

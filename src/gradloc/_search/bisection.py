"""Follow the larger share: micro-batch, rank, row, token. Shares add up, so one probe answers for both halves."""

import math
from statistics import fmean

from gradloc._search.census import Census
from gradloc._search.ledger import Ledger
from gradloc._search.selection import Span, holds, select, size, without

# A spike replays if the micro-batches, run again, hold this part of it.
_REPLAYED = 2 / 3
_MARGIN = 1.5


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
    return 1 - ledger.measure(ledger.fresh).part


def least_useful_part(ledger: Ledger, part: float, room: int) -> float:
    """What the largest of `room` items must hold to bring this part of the reference under the limit, less a margin."""
    return (part - (ledger.allowed / ledger.reference) ** 2) / (_MARGIN * room)


def heaviest_micro_batch(ledger: Ledger, *, to_row: bool = False) -> tuple[Span, float]:
    """Once the search is on track, any micro-batch that cannot stay as it is will do."""
    census, total = ledger.census, open_part(ledger)
    spans = census.micro_batches
    # With a single one, the first probe of the descent can also show that the spike replays.
    if len(spans) == 1 and size(spans) > 1 and part_of(ledger, split(census, spans[0])[0]) > _REPLAYED * total / 2:
        return spans[0], total

    spoilt = census.touched(ledger.blamed)
    order = [*spoilt, *(index for index in range(len(spans)) if index not in spoilt)]
    known = [index for index in order[len(spoilt) :] if math.isfinite(census.growth[index])]
    if ledger.question.guided and known:
        first = max(known, key=census.growth.__getitem__)
        if not spoilt and _vouches(ledger, spans[first], census.growth[first]):
            return spans[first], part_of(ledger, spans[first])
        order.sort(key=lambda index: index != first)

    parts: dict[int, float] = {}
    for index in order:
        parts[index] = part_of(ledger, spans[index])
        if _on_track(ledger, to_row) and _must_shrink(ledger, parts[index]) and parts[index] > total / len(spans):
            return spans[index], parts[index]
        if len(parts) < len(spans) and max(parts.values()) >= total - sum(parts.values()):
            break
    # A replayed reference reproduces by construction.
    if len(parts) == len(spans) and not ledger.gone and sum(parts.values()) + 1 - total < _REPLAYED:
        raise NotReproducible
    heaviest = max(parts, key=parts.__getitem__)
    return spans[heaviest], parts[heaviest]


def _on_track(ledger: Ledger, to_row: bool) -> bool:
    """Whether more of what is already blamed could explain the spike. A lighter item is then worth finding too."""
    if to_row or not ledger.culprits:
        return bool(ledger.blamed_rows)
    sizes = [measure.norm**2 for measure in ledger.culprits.values()]
    return fmean(sizes) * ledger.room > ledger.remainder**2 - ledger.allowed**2


def _must_shrink(ledger: Ledger, part: float) -> bool:
    return part > 2 * (ledger.allowed / ledger.reference) ** 2


def _vouches(ledger: Ledger, span: Span, growth: float) -> bool:
    """A probe that agrees with the running norms vouches for what they say of the other micro-batches."""
    measure, count = ledger.measure(without([span], ledger.cleared)), len(ledger.census.growth)
    # A micro-batch adds its own square, and twice its overlap with the earlier ones: none, or all the others.
    own = (measure.norm / ledger.reference) ** 2
    least, most = sorted([own, 2 * measure.part - own])
    return max(own, measure.part) * count > _REPLAYED and least / 2 <= growth / ledger.reference**2 <= most * 2


def descend(ledger: Ledger, span: Span, part: float, room: int, *, to_row: bool = False) -> tuple[int, float] | None:
    """The heaviest token, or a token of the heaviest row, and its part. None if it is too light for `room` to do."""
    census, floor = ledger.census, least_useful_part(ledger, open_part(ledger), room)
    if _on_track(ledger, to_row) and _must_shrink(ledger, part):
        floor = least_useful_part(ledger, part, room)
    while part > max(floor, 0):
        if span[1] - span[0] == 1 or (to_row and census.row_of(span[0]) == census.row_of(span[1] - 1)):
            return span[0], part
        left, right = split(census, span)
        left_part = part_of(ledger, left)
        span, part = (left, left_part) if left_part >= part - left_part else (right, part - left_part)
    return None

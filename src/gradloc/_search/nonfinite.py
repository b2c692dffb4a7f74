"""Find what makes a gradient NaN or infinite. Shares mean nothing here: a probe is either finite or not."""

import math

from gradloc._search.bisection import split
from gradloc._search.census import TOKENS_IN_A_ROW
from gradloc._search.probe import Unfinished
from gradloc._search.selection import Span, size, without
from gradloc._search.state import Search


def clear_nonfinite(search: Search) -> bool:
    """Blame what is not finite. Returns whether the remainder is finite, so that the usual search can go on."""
    census = search.census
    for micro_batch in sorted({row.micro_batch for row in census.rows if row.bad_output}):
        if _blame_activations(search, micro_batch):
            return False
    if census.bad_weights or not _blame_cotangents(search):
        return False
    search.settle()
    for micro_batch, span in enumerate(census.micro_batches):
        if math.isfinite(search.remainder.norm):
            return True
        if span[0] < span[1] and not _is_bad(search, span):
            continue
        if _blame_activations(search, micro_batch) or not _blame_overflows(search, micro_batch):
            return False
        search.settle()
    if not math.isfinite(search.remainder.norm):
        if search.taken or math.isfinite(search.replay().norm):
            raise Unfinished("inconclusive" if search.taken else "not_reproducible")
        return False  # it lies in an output that belongs to no token
    return True


def _is_bad(search: Search, span: Span) -> bool:
    return not math.isfinite(search.rest_of(span).norm)


def _blame_activations(search: Search, micro_batch: int) -> bool:
    """A bad activation spoils even a probe of no token, so its row cannot be taken out."""
    rows = search.inspect(micro_batch)
    if rows == {}:  # it is not finite whatever is probed, and no row shows why
        raise Unfinished("inconclusive")
    search.poisoned += rows or {}
    census = search.census
    if census.distinct(search.poisoned) <= search.settings.max_sequences:
        copies = census.copies(rows or ())
        for other in sorted({census.rows[index].micro_batch for index in copies} - {micro_batch}):
            search.poisoned += [index for index in search.inspect(other) or () if index in copies]
    return rows is not None


def _blame_cotangents(search: Search) -> bool:
    """Returns False if too much is affected to blame."""
    census = search.census
    counts = {index: row.bad_tokens for index, row in enumerate(census.rows) if row.bad_tokens}
    whole = [index for index, count in counts.items() if 1 < count == size([census.rows[index].span])]
    for index in sorted(counts, key=counts.__getitem__, reverse=True):
        if index not in whole and sum(count for each, count in counts.items() if each not in whole) > search.room(
            "token"
        ):
            whole.append(index)
    if census.distinct(whole) > min(search.room("row"), max(len(census.rows) // 2, 1)):
        return False
    for index in whole:
        search.confirm(search.row(index))
    # Removing the padding can keep a bad cotangent from the model, so each needs its probe.
    for token in census.bad_tokens:
        if census.row_of(token) not in whole:
            search.confirm(search.token(token))
    return True


def _blame_overflows(search: Search, micro_batch: int) -> bool:
    """Bisect for finite cotangents that turn bad on the way down. Returns False if there are too many."""
    census = search.census
    while _is_bad(search, span := census.micro_batches[micro_batch]):
        search.inspect(micro_batch, without([span], search.blamed))
        while span[1] - span[0] > 1:
            left, right = split(census, span)
            span = left if _is_bad(search, left) else right
        row = census.row_of(span[0])
        neighbours = sum(census.row_of(each.suspect.selection[0][0]) == row for each in search.taken)
        copies = [index for index in census.copies([row]) if search.row(index).selection]
        if len(copies) > search.room("token") and search.room("row"):  # too many to blame token by token
            if not sum(search.confirm(search.row(index)) for index in copies):
                return False
            continue
        if search.room("token") and neighbours < TOKENS_IN_A_ROW and search.confirm(search.token(span[0])):
            continue
        if not (search.room("row") and search.confirm(search.row(row))):
            return False
    return True

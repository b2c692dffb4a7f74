"""Find what makes a gradient NaN or infinite. Shares mean nothing here: a probe is either finite or not."""

import math

from gradloc._search.bisection import NotReproducible, split
from gradloc._search.ledger import Ledger
from gradloc._search.selection import Span, size, without

# A row whose backward pass overflows for more tokens than this is blamed whole.
_TOKENS_IN_A_ROW = 3


class Inconclusive(Exception):
    """The gradient is not finite whatever is probed, and no row shows why."""


def clear_nonfinite(ledger: Ledger) -> bool:
    """Blame what is not finite. Returns whether the remainder is finite, so that the usual search can go on."""
    census = ledger.census
    for micro_batch in sorted({row.micro_batch for row in census.rows if row.bad_output}):
        _blame_activations(ledger, micro_batch)
    if ledger.bad_layers or not _blame_cotangents(ledger):
        return False
    ledger.settle()

    # Only the first overflow shows in the running norms, so start there.
    order = sorted(range(len(census.micro_batches)), key=lambda index: math.isfinite(census.growth[index]))
    for micro_batch in order:
        if math.isfinite(ledger.remainder):
            return True
        span = census.micro_batches[micro_batch]
        if span[0] < span[1] and not _is_bad(ledger, span):
            continue
        if _blame_activations(ledger, micro_batch) or not _blame_overflows(ledger, span):
            return False
        ledger.settle()
    if not math.isfinite(ledger.remainder):
        raise Inconclusive if ledger.blamed else NotReproducible
    return True


def _is_bad(ledger: Ledger, span: Span) -> bool:
    return not math.isfinite(ledger.measure(without([span], ledger.blamed)).norm)


def _blame_activations(ledger: Ledger, micro_batch: int) -> bool:
    rows = ledger.inspect(micro_batch)
    if rows == {}:
        raise Inconclusive
    ledger.bad_layers.update(rows or {})
    return rows is not None


def _blame_cotangents(ledger: Ledger) -> bool:
    """Returns False if too much is affected to blame."""
    census, question = ledger.census, ledger.question
    counts = {index: row.bad_tokens for index, row in enumerate(census.rows) if row.bad_tokens}
    whole = [index for index, count in counts.items() if 1 < count == size([census.rows[index].span])]
    for index in sorted(counts, key=counts.__getitem__, reverse=True):
        if index not in whole and sum(count for each, count in counts.items() if each not in whole) > ledger.room:
            whole.append(index)
        if len(whole) > question.max_sequences:
            return False
    for index in whole:
        if not math.isfinite((measure := ledger.measure_row(index)).norm):
            ledger.sequences[index] = measure
    # Removing the padding can keep a non-finite cotangent from the model, so each needs its probe.
    for token in census.bad_tokens:
        if census.row_of(token) not in whole and not math.isfinite((measure := ledger.measure_token(token)).norm):
            ledger.culprits[token] = measure
    return True


def _blame_overflows(ledger: Ledger, micro_batch: Span) -> bool:
    """Bisect for finite cotangents that overflow on the way down. Returns False if there are too many."""
    census = ledger.census
    while _is_bad(ledger, micro_batch):
        span = micro_batch
        while span[1] - span[0] > 1:
            left, right = split(census, span)
            span = left if _is_bad(ledger, left) else right
        row = census.row_of(span[0])
        neighbours = sum(census.row_of(token) == row for token in ledger.culprits)
        if ledger.room and neighbours < _TOKENS_IN_A_ROW and _is_bad(ledger, span):
            ledger.culprits[span[0]] = ledger.measure_token(span[0])
        elif len(ledger.sequences) < ledger.question.max_sequences and _is_bad(ledger, census.rows[row].span):
            ledger.sequences[row] = ledger.measure_row(row)
        else:
            return False
    return True

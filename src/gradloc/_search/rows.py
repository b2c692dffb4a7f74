"""Try to explain the remainder with inputs, or with a few rows."""

import math

from gradloc._search.bisection import descend, heaviest_micro_batch, least_useful_part, open_part, part_of
from gradloc._search.ledger import Ledger
from gradloc._search.prior import FAR, Prior
from gradloc._search.selection import holds, select, without


def blame_inputs(ledger: Ledger) -> bool:
    """Blame inputs if their rows hold the remainder, and turn ordinary once the signal is blocked there."""
    question, rows = ledger.question, ledger.census.rows
    for inputs in Prior(ledger).suspect_inputs():
        selection = without((rows[index].span for index in inputs), ledger.cleared)
        if without(selection, ledger.blamed) != selection:
            return False
        measure = ledger.measure(selection)
        if not measure.norm > max(ledger.allowed, ledger.remainder / 2):
            return False
        ordinary = min(question.limit, 1.5 * question.tau * measure.weight, measure.norm / 2)
        if ledger.measure_blocked(selection, inputs).norm <= ordinary:
            ledger.inputs.append((inputs, measure))
            ledger.settle()
            return True
    return False


def blame_rows(ledger: Ledger) -> None:
    """Blame the heaviest rows, one by one, for as long as that can still explain the spike."""
    for token, measure in list(ledger.culprits.items()):
        if measure.norm <= ledger.question.limit and not holds(ledger.gone, token):
            del ledger.culprits[token]
    ledger.settle()
    while not ledger.explained and (room := ledger.question.max_sequences - len(ledger.sequences)) > 0:
        index = _heaviest_row(ledger, room)
        if index is None or index in ledger.sequences:
            return
        ledger.sequences[index] = ledger.measure_row(index)
        ledger.settle()


def _heaviest_row(ledger: Ledger, room: int) -> int | None:
    census, guided = ledger.census, ledger.question.guided
    floor, prior = least_useful_part(ledger, room), Prior(ledger)
    suspects = prior.suspect_rows() if guided else []
    if suspects and part_of(ledger, census.rows[suspects[0]].span) > max(floor, 0):
        return suspects[0]

    token = descend(ledger, *heaviest_micro_batch(ledger), floor=floor, to_row=True)
    if token is None:
        return None
    index = census.row_of(token)
    if guided and not suspects:
        # The prior saw no row stand out. If it was right about the heaviest, there is no need to probe the others.
        expected = prior.row_shares().get(index, 0.0) * open_part(ledger)
        if part_of(ledger, census.rows[index].span) < min(1.5 * expected, open_part(ledger) / 2):
            return None
    return index


def rows_stand_out(ledger: Ledger) -> bool:
    """Whether the blamed rows are the few among many, and each far larger than the rest."""
    rows, taken = ledger.census.rows, select(ledger.blamed + ledger.cleared)
    others = sum(bool(without([row.span], taken)) for row in rows)
    typical = ledger.remainder / math.sqrt(max(others, 1))
    few = 2 * len(ledger.sequences) <= len(rows)
    return few and not any(measure.norm < FAR * typical for measure in ledger.sequences.values())

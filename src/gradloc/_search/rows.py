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
        blocked = ledger.measure_blocked(selection, inputs)
        if blocked.norm <= ordinary:
            ledger.inputs.append((inputs, measure))
            ledger.settle()
            return True
        # The last layer lies above every input. If it explodes all the same, blocking other positions cannot help.
        if blocked.layers and blocked.layers[-1] > max(ordinary, 0.99 * measure.layers[-1]):
            return False
    return False


def blame_rows(ledger: Ledger) -> None:
    """Blame the heaviest rows, one by one, for as long as that can still explain the spike."""
    for token, measure in list(ledger.culprits.items()):
        if measure.norm <= ledger.question.limit and not holds(ledger.gone, token):
            del ledger.culprits[token]
    ledger.settle()
    most = min(ledger.question.max_sequences, len(ledger.census.rows) // 2)
    while not ledger.explained and (room := most - len(ledger.sequences)) > 0:
        index = _heaviest_row(ledger, room)
        if index is None and ledger.look_again():
            index = _heaviest_row(ledger, room)
        if index is None or index in ledger.sequences:
            return
        ledger.sequences[index] = ledger.measure_row(index)
        ledger.settle()


def _heaviest_row(ledger: Ledger, room: int) -> int | None:
    census, guided, prior = ledger.census, ledger.question.guided, Prior(ledger)
    suspects = prior.suspect_rows() if guided else []
    # Even beside as many more of its size as there is room for, a lighter row would not stand far out.
    lightest = 0.7 * FAR**2 * open_part(ledger) / (len(prior.row_shares()) + (FAR**2 - 1) * room)
    floor = max(lightest, least_useful_part(ledger, open_part(ledger), room), 0)
    if suspects and part_of(ledger, census.rows[suspects[0]].span) > floor:
        return suspects[0]

    found = descend(ledger, *heaviest_micro_batch(ledger, to_row=True), room, to_row=True)
    if found is None:
        return None
    index, part = census.row_of(found[0]), found[1]
    if part < lightest and not ledger.blamed_rows:
        return None
    if guided and not suspects and not ledger.blamed:
        # The prior saw no row stand out. If it was right about the heaviest, there is no need to probe the others.
        expected = max(prior.row_shares().get(index, 0.0), prior.own_share(index))
        if part < min(2 * expected, (1 + expected) / 2):
            return None
    return index


def rows_stand_out(ledger: Ledger) -> bool:
    """Whether the blamed rows are the few among many, and each far larger than the rest."""
    rows, taken = ledger.census.rows, select(ledger.blamed + ledger.cleared)
    others = sum(bool(without([row.span], taken)) for row in rows)
    typical = ledger.remainder / math.sqrt(max(others, 1))
    few = 2 * len(ledger.sequences) <= len(rows)
    return few and not any(measure.norm < FAR * typical for measure in ledger.sequences.values())

"""Fetch the blamed rows from the ranks that hold them, for a later replay on one device."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradloc._backends.devices import uses_tensor_float
from gradloc._diagnose.evidence import Evidence
from gradloc._log import Log
from gradloc._probe.collectives import Collectives
from gradloc._probe.tokens import TokenTable
from gradloc._record import Blamed, Input
from gradloc._saved import Conditions, Place, SavedRow, SavedRows
from gradloc._search.run import Finding

UNSAVED = "could not save a spike's rows, so `gradloc replay` cannot run them"
_MOST_INPUT_ROWS = 8  # for each blamed input, which can stand in every row of a batch


def gather_rows(
    evidence: Evidence, finding: Finding, tables: Sequence[TokenTable], ranks: Collectives, loss_scale: float, log: Log
) -> SavedRows | None:
    """Every rank calls it. A failure on any of them gives None, and leaves the search's result as it is."""
    entries, topology = [each.entry for each in evidence.observed], ranks.topology
    if not entries:
        return None
    own = None
    with log.surviving(UNSAVED):
        if topology.speaks:
            estimates = torch.cat([table.estimate[table.live & ~table.mask(finding.blamed)] for table in tables])
            usual = float(estimates.square().sum()), len(estimates)
            own = _own_rows(entries, tables, topology.data_rank), usual, _conditions(tables[0], loss_scale)
    replies = ranks.exchange_by_data_rank(own)
    parts = [part for part in replies if part is not None]
    if len(parts) < len(replies):
        return None
    square, count = (sum(part[1][index] for part in parts) for index in (0, 1))
    (precision, other_terms), remainder = parts[0][2], finding.remainder
    measured = square and remainder.method and 0 < remainder.norm < math.inf
    conditions = Conditions(
        precision=precision,
        loss_scale=loss_scale,
        data_size=topology.data_size,
        usual_estimate=math.sqrt(square / count) if square else None,
        usual_gain=remainder.norm / math.sqrt(square) if measured else None,
        other_terms=other_terms,
    )
    return SavedRows(conditions, {place: row for part in parts for place, row in part[0].items()})


def _own_rows(entries: Sequence[Blamed], tables: Sequence[TokenTable], rank: int) -> dict[Place, SavedRow]:
    """This rank's blamed rows. The first rank adds its longest ordinary one."""
    homes = {(rank, int(row)): (table, index) for table in tables for index, row in enumerate(table.recorded.rows)}
    wanted: dict[Place, list[int]] = {}  # with the columns of the blamed inputs
    rows_of_input = Counter[int | None]()
    for entry in entries:
        place = entry.rank, entry.row
        if not isinstance(entry, Input):
            wanted.setdefault(place, [])
        elif place in wanted or rows_of_input[entry.token_id] < _MOST_INPUT_ROWS:
            rows_of_input[entry.token_id] += place not in wanted
            wanted.setdefault(place, []).append(entry.position)
    if rank == 0:
        blamed = {(entry.rank, entry.row) for entry in entries}
        lengths = {
            place: int((table.weights[index] > 0).sum())
            for place, (table, index) in homes.items()
            if place not in blamed and bool(table.log_probs[index].isfinite().all())
        }
        if any(lengths.values()):
            wanted[max(lengths, key=lengths.__getitem__)] = []
    return {place: _row(*homes[place], inputs) for place, inputs in wanted.items() if place in homes}


def _row(table: TokenTable, index: int, inputs: list[int]) -> SavedRow:
    """No token attends to a masked column, so one is kept only if it is scored, predicts a scored one, or is blamed."""
    split = table.prompt_width
    scored = pad(table.live[index] | (table.weights[index] != 0), (split, 0))
    kept = table.attended[index] | scored | pad(scored[1:], (0, 1))
    kept[inputs] = True
    columns = kept.nonzero().flatten()

    def by_column(values: Tensor) -> Tensor:
        return pad(values[index], (split, 0))[columns].float()

    entropies = [table.cotangents[each] for each in table.per_token if each and table.term_of(each) == "entropy"]
    return SavedRow(
        columns=columns.int(),
        response_positions=(columns - split).int(),
        input_ids=table.ids[index, columns].int(),
        attention_mask=table.attended[index, columns],
        log_probs=by_column(table.log_probs),
        weights=by_column(table.weights),
        cotangents=by_column(table.cotangent),
        entropy_cotangents=by_column(sum(entropies, torch.zeros_like(table.weights))),
    )


def _conditions(table: TokenTable, loss_scale: float) -> tuple[str, bool]:
    """The precision, and whether a token has outputs besides its log-prob and entropy."""
    precision, device = table.recorded.computed_in, table.recorded.device
    if precision == torch.float16 and uses_tensor_float(device) and loss_scale == 1:  # a pass counts that as float16
        precision = torch.float32
    others = any(each and table.term_of(each) != "entropy" and table.cotangents[each].any() for each in table.per_token)
    return str(precision).removeprefix("torch."), others

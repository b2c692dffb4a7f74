"""What a record blames, as tokens of its saved rows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from gradloc._record import Blamed, Culprit, Record
from gradloc._saved import Place, SavedRow, SavedRows, record_name
from gradloc._storage import ROWS_SUFFIX
from gradloc._tools.replay.result import CannotReplay


@dataclass(frozen=True, eq=False)
class Target:
    """One culprit, one row, or all rows that hold one input."""

    entry: Blamed
    parts: list[tuple[SavedRow, Tensor]]  # each row, with a mask of the tokens that count
    recorded_norm: float
    rows_blamed: int = 1  # not all of an input's rows are saved

    def values(self, name: str) -> Tensor:
        """One of the saved tensors, at this target's tokens."""
        return torch.cat([getattr(row, name)[chosen] for row, chosen in self.parts]).double()

    @property
    def recorded_log_prob(self) -> float:
        return float(self.values("log_probs").mean())

    @property
    def bad_in_loss(self) -> str | None:
        """What made a cotangent NaN or infinite, if the model's own output did not."""
        source = (self.entry.evidence or {}).get("not_finite")
        return None if source == "log_probs" else source


def read_rows(path: Path, record: Record) -> SavedRows:
    file = path.with_suffix(ROWS_SUFFIX)
    try:
        saved = SavedRows.read(file)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CannotReplay(f"{file} cannot be read ({error}). If it is damaged, copy it from the run again.") from error
    if saved.conditions.record != record_name(record.update, record.time):
        raise CannotReplay(f"{file} belongs to another record ({saved.conditions.record}). Copy both from the run.")
    return saved


def targets_of(record: Record, saved: SavedRows) -> list[Target]:
    """In the order of `Record.blamed`."""
    together: dict[tuple[float | None, ...], list[Blamed]] = defaultdict(list)
    for each in record.inputs:  # those that one probe measured have its norms
        together[tuple(each.layers or ())].append(each)
    targets = [_whole_rows(entries, saved) for entries in (*together.values(), *([row] for row in record.sequences))]
    return targets + [_token(each, saved) for each in record.culprits]


def witnesses(record: Record, saved: SavedRows) -> list[SavedRow]:
    """The rows by which to recognize the weights: the ordinary one, or else those that are blamed."""
    blamed = {(each.rank, each.row) for each in record.blamed}
    usable = {
        place: row
        for place, row in saved.rows.items()
        if bool(counted(row).any()) and bool(row.log_probs[counted(row)].isfinite().all())
    }
    return [row for place, row in usable.items() if place not in blamed] or list(usable.values())


def counted(row: SavedRow) -> Tensor:
    return row.weights > 0


def _whole_rows(entries: Sequence[Blamed], saved: SavedRows) -> Target:
    places: dict[Place, None] = dict.fromkeys((each.rank, each.row) for each in entries)
    rows = [saved.rows[place] for place in places if place in saved.rows] or [_row(entries[0], saved)]
    parts = [(row, counted(row) | (row.cotangents != 0) | (row.entropy_cotangents != 0)) for row in rows]
    return Target(entries[0], parts, _norm(entries[0]), len(places))


def _token(culprit: Culprit, saved: SavedRows) -> Target:
    row = _row(culprit, saved)
    return Target(culprit, [(row, row.response_positions == culprit.position)], _norm(culprit))


def _row(entry: Blamed, saved: SavedRows) -> SavedRow:
    if (entry.rank, entry.row) not in saved.rows:
        raise CannotReplay(f"The saved rows lack row {entry.row} of rank {entry.rank}. Copy both files from the run.")
    return saved.rows[entry.rank, entry.row]


def _norm(entry: Blamed) -> float:
    """A row whose activations were not finite has no probe."""
    return math.hypot(*(math.nan if each is None else each for each in entry.layers or [None]))

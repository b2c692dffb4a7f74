"""What the normal pass tells about a spike: a few numbers for each row, and each rank's largest tokens.

A token's prior is `|cotangent| * (1 - probability)`, which is close to proportional to its gradient's norm. An input
position's signal is the norm of the gradient that reached its embedding.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from gradloc._search.selection import Selection, Span


@dataclass(frozen=True, kw_only=True)
class Signal:
    """One row's input signal."""

    energy: float  # squared, summed over positions
    calm_energy: float  # the same, without the first suspects
    token_id: int  # at the strongest position
    suspects: tuple[tuple[int, ...], ...]  # sets of positions at which the signal may explode, likeliest first
    loss_token: int | None  # the token that the last strong position predicts, counted from the row's first


@dataclass(frozen=True, kw_only=True)
class Row:
    micro_batch: int
    rank: int
    row: int
    span: Span
    prior_sq: float  # sum of squared priors, without the candidates', which could swamp it
    load: float = 0.0  # the largest |cotangent| / weight
    signal: Signal | None = None
    bad_tokens: int = 0  # how many cotangents are not finite
    bad_output: bool = False  # whether the model's own output is not finite


@dataclass(frozen=True)
class Candidate:
    token: int
    prior: float  # signed like the cotangent
    weight: float
    prefix: int  # a hash of the text up to and with this token: equal prefixes have parallel gradients


@dataclass(frozen=True, kw_only=True)
class Census:
    rows: list[Row]  # in the order of their tokens
    candidates: list[Candidate]  # largest prior first
    bad_tokens: list[int]  # each rank's first few tokens whose cotangent is not finite
    growth: list[float]  # what each micro-batch added to the accumulated gradient's squared norm

    @cached_property
    def micro_batches(self) -> list[Span]:
        spans: dict[int, Span] = {}
        for row in self.rows:
            spans[row.micro_batch] = (spans.get(row.micro_batch, row.span)[0], row.span[1])
        return list(spans.values())

    @cached_property
    def _stops(self) -> list[int]:
        return [row.span[1] for row in self.rows]

    def row_of(self, token: int) -> int:
        """The index in `rows` of the row that holds a token."""
        return bisect_right(self._stops, token)

    def touched(self, selection: Selection) -> list[int]:
        """The micro-batches that a probe of these tokens has to run."""
        return [
            index
            for index, (first, last) in enumerate(self.micro_batches)
            if any(max(start, first) < min(stop, last) for start, stop in selection)
        ]

    def describe(self, selection: Selection) -> tuple[str, str]:
        """The level that a selection belongs to, and words for it."""
        first, last = self.rows[self.row_of(selection[0][0])], self.rows[self.row_of(selection[-1][1] - 1)]
        if first is last:
            whole = (selection[0][0], selection[-1][1]) == first.span and first.span[1] - first.span[0] > 1
            where = f"rank {first.rank}, row {first.row}"
            return ("sequence", where) if whole else ("token", f"part of {where}")
        if all(stop - start == 1 for start, stop in selection):
            return "token", "tokens from several rows"
        if first.micro_batch != last.micro_batch:
            return "sequence", "rows from several micro-batches"
        where = f"micro-batch {first.micro_batch}"
        if (selection[0][0], selection[-1][1]) == self.micro_batches[first.micro_batch]:
            return "micro-batch", where
        if first.rank != last.rank:
            return "rank", f"{where}, ranks {first.rank} to {last.rank}"
        return "rank", f"{where}, rows of rank {first.rank}"

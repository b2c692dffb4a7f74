"""What the normal pass tells about a spike: a few numbers for each row, and each rank's largest tokens.

A token's estimate is `|cotangent| * (1 - probability)`, which is roughly proportional to its gradient's norm. An input
position's signal is the norm of the gradient that reached its embedding.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from gradloc._search.selection import Selection, Span

FAR = 4.0
"""One norm is far above another from this multiple up. The model alone turns equal estimates into norms that differ by
up to about 3."""

TOKENS_IN_A_ROW = 3
"""This many bad tokens in one row are still blamed one by one, however short it is."""


@dataclass(frozen=True, kw_only=True)
class Signal:
    """One row's input signal."""

    energy: float  # squared, summed over positions
    calm_energy: float  # the same, without the strong positions
    cliff: bool = False  # whether the last strong position is far above all later ones or, if none, the earlier ones
    source_id: int  # the token at the last strong position
    sources: tuple[int, ...]  # the strong positions of that token
    strong: tuple[int, ...]  # all strong positions
    loss_token: int | None  # the token that the last strong position predicts, counted from the row's first
    least_gain: float = 0.0  # the lowest signal over estimate among its heavy tokens; 0 if that is not known


@dataclass(frozen=True, kw_only=True)
class Row:
    """One response, and the span of its tokens that have a cotangent."""

    micro_batch: int
    rank: int
    row: int
    span: Span
    signal: Signal | None = None
    bad_tokens: int = 0  # how many cotangents are not finite
    bad_output: bool = False  # whether the model's own output is not finite
    prompt: int | None = None  # a hash of its prompt
    text: int | None = None  # and of its whole text
    foreign: bool = False  # whether the policy, as the trainer sees it, cannot have written it


@dataclass(frozen=True)
class Ranked:
    """One token in a ranking."""

    token: int
    share: float
    weight: float  # its aggregation weight
    sign: int = 1  # of its cotangent
    prefix: int = 0  # a hash of the text up to and with this token: equal prefixes have parallel gradients


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Shares, as a sweep measured them or as squared estimates."""

    tokens: list[Ranked]  # each rank's largest, largest first
    rows: list[float]  # for each row, the sum over its other tokens
    auxiliary: float = 0.0  # the share of the outputs that belong to no token

    @property
    def total(self) -> float:
        return sum(each.share for each in self.tokens) + sum(self.rows) + self.auxiliary


@dataclass(frozen=True, kw_only=True)
class Census:
    """The same on every rank."""

    rows: list[Row]  # in the order of their tokens
    micro_batches: list[Span]
    estimate: Ranking
    bad_tokens: list[int]  # each rank's first few tokens whose cotangent is not finite
    bad_weights: bool = False  # whether an aggregation weight is not finite

    @cached_property
    def _stops(self) -> list[int]:
        return [row.span[1] for row in self.rows]

    @cached_property
    def row_estimates(self) -> list[float]:
        """Each row's summed squared estimates."""
        return self.by_row(self.estimate)

    def by_row(self, ranking: Ranking) -> list[float]:
        sums = list(ranking.rows)
        for each in ranking.tokens:
            sums[self.row_of(each.token)] += each.share
        return sums

    def distinct(self, rows: Iterable[int]) -> int:
        """How many different texts these rows have. Copies of a row are one finding."""
        return len({(index,) if (text := self.rows[index].text) is None else text for index in rows})

    def copies(self, rows: Iterable[int]) -> list[int]:
        """All rows that have the text of one of these."""
        texts = {self.rows[index].text for index in rows} - {None}
        return [index for index, row in enumerate(self.rows) if row.text in texts]

    def row_of(self, token: int) -> int:
        """The index in `rows` of the row that holds a token."""
        return bisect_right(self._stops, token)

    def rank_of(self, token: int) -> int:
        return self.rows[self.row_of(token)].rank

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

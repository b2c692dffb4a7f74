"""The search's only view of the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from gradloc._search.census import Ranking
from gradloc._search.selection import Selection

Inputs = Mapping[int, tuple[int, ...]]
"""Positions in `input_ids`, by index in `Census.rows`."""

TOTAL_TOLERANCE = 0.25
"""How far from 1 a sweep's shares may add up. Sound sweeps in 16 bits stay within about 0.1."""

MOST_NOISE = 0.1
"""How far repeats of a pass may differ. GPU kernels give a few percent, and dropout that is drawn anew gives 30."""


class Unfinished(Exception):
    """Ends a search early, for one of a record's reasons."""

    def __init__(self, reason: str, message: str = "") -> None:
        super().__init__(message or reason)
        self.reason = reason


class NotTheRecordedPass(Unfinished):
    """A micro-batch, run again, had other inputs or outputs than the first time."""

    def __init__(self) -> None:
        super().__init__("not_replayable", "`forward` does not repeat its micro-batch; bind it with functools.partial")


@dataclass(frozen=True, kw_only=True)
class Measure:
    """The gradient G_S of a set of tokens, against the spike G and the remainder R. R is G until something is out."""

    norm: float
    share: float  # <G_S, G> / |G|^2
    part: float  # <G_S, R> / |R|^2
    distance: float  # |R - G_S|
    weight: float  # the root of the set's summed squared aggregation weights
    layers: tuple[float, ...] = ()  # |G_S| by layer
    distance_layers: tuple[float, ...] = ()


@dataclass(frozen=True, order=True)
class FirstBad:
    """Where a row's values stop being finite. The layer is None if no hook saw it."""

    layer: str | None
    direction: str  # forward or backward


class Prober(Protocol):
    """Measures parts of the gradient. Every rank makes the same calls, and gets the same answers."""

    rounding: float
    """The error that rounding alone puts on a probe, as a fraction of its norm."""
    difference: float
    """The most by which the replays so far have been seen to differ from the recorded passes, as a fraction."""

    def probe(self, selection: Selection, blocked: Inputs | None = None) -> Measure:
        """Measure these tokens' gradient, with no backward signal passing the `blocked` positions.

        It takes one pass for each micro-batch that holds any of them.
        """

    def take_out(self) -> None:
        """Subtract the last probe from the remainder."""

    def replay(self, removed: Selection) -> Measure:
        """Compute the gradient of everything else anew, in one pass for each micro-batch. It becomes the remainder."""

    def noise(self, selection: Selection) -> float:
        """A probe's error as a fraction of its norm, from two probes of the same tokens."""

    def sweep(self, left_out: Selection, limit: float, *, behind: bool) -> Ranking:
        """Every other token's share of the spike or, `behind` what is taken out, of the remainder.

        A sound gradient has at most the norm `limit`.
        """

    def inspect(self, micro_batch: int, selection: Selection) -> dict[int, FirstBad] | None:
        """Probe in one pass, watching every layer.

        Returns:
            None if the result is finite. Otherwise the rows in which values that are not finite begin.
        """

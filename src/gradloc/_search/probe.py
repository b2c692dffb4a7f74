"""The search's only view of the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from gradloc._search.selection import Selection

Inputs = Mapping[int, tuple[int, ...]]
"""Positions in `input_ids`, by index in `Census.rows`."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    """The gradient G_S of a set of tokens, against the spike G and the reference R. R is G until a rebase."""

    norm: float
    share: float  # <G_S, G> / |G|^2
    part: float  # <G_S, R> / |R|^2
    distance: float  # |R - G_S|
    weight: float  # the root of the set's summed squared aggregation weights
    layers: tuple[float, ...] = ()  # |G_S| by layer
    distance_layers: tuple[float, ...] = ()


class Prober(Protocol):
    resolution: float
    """The rounding error of `Measure.distance`, as a fraction of |R|."""

    def cost(self, selection: Selection, blocked: Inputs | None = None) -> int:
        """How many model passes `probe` would take now."""

    def probe(self, selection: Selection, blocked: Inputs | None = None) -> Measure:
        """Measure these tokens' gradient, with no backward signal passing the `blocked` positions."""

    def replay(self, removed: Selection) -> Measure:
        """Measure the gradient of everything else, in one pass for each micro-batch."""

    def rebase(self) -> None:
        """Make the remainder the reference: the last replay, or the reference less the last probe."""

    def inspect(self, micro_batch: int) -> dict[int, str | None] | None:
        """Probe no token at all, in one pass.

        Returns:
            None if the result is finite, as it should be. Otherwise the rows whose activations are not finite, each
            with its first bad layer if the forward pass shows one.
        """

"""A measure: named values over chosen tokens or rows, and the metrics that follow from their sums.

For each measure, GradLoc keeps the count, the sum of each value, and the sum of each product of two values. Those add
up over pieces, ranks and optimizer steps, and give means, deviations and correlations.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from gradloc._measure.pieces import Rows, Tokens

Metrics = dict[str, float | None]
"""By name, without `gradloc/`; None where undefined."""


class Selection:
    """Values of one shape, and the mask of the entries that count. A value that is not finite counts as 0."""

    def __init__(self, mask: Tensor, /, **values: Tensor) -> None:
        self._mask, self._values = mask, values

    def matrix(self, names: Sequence[str], columns: slice = slice(None)) -> Tensor:
        """A line of ones, and one for each value, with a column for each entry. Columns outside the mask are 0."""
        if self._values.keys() != set(names):
            raise ValueError(f"the measure declares {sorted(names)}, but gives {sorted(self._values)}")
        mask = _as_float(self._mask)
        lines = torch.stack([mask, *(_as_float(self._values[name]) for name in names)])
        return lines.nan_to_num_(0, 0, 0).mul_(mask)[..., columns].flatten(1)


class Sums:
    """One measure's sums, by the names of its values."""

    def __init__(self, names: Sequence[str], products: Sequence[float]) -> None:
        """`products` is a flat square matrix over a 1 and the values. Only its lower triangle is read."""
        self._names, self._products = names, products

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self._names, [ours + theirs for ours, theirs in zip(self._products, other._products, strict=True)])

    @property
    def count(self) -> float:
        return self._products[0]

    def total(self, name: str) -> float:
        return self._products[(self._names.index(name) + 1) * (len(self._names) + 1)]

    def product(self, first: str, second: str) -> float:
        column, line = sorted(self._names.index(name) + 1 for name in (first, second))
        return self._products[line * (len(self._names) + 1) + column]

    def squares(self, name: str) -> float:
        return self.product(name, name)

    def mean(self, name: str) -> float | None:
        return ratio(self.total(name), self.count)

    def root_mean_square(self, name: str) -> float | None:
        return math.sqrt(self.squares(name) / self.count) if self.count else None

    def centred(self, first: str, second: str) -> float:
        """The sum of the products of two values' distances from their means."""
        return self.product(first, second) - self.total(first) * self.total(second) / max(self.count, 1)

    def deviation(self, name: str) -> float | None:
        return math.sqrt(max(self.centred(name, name) / self.count, 0.0)) if self.count > 1 else None

    def correlation(self, first: str, second: str) -> float | None:
        """Pearson's. None if either value varies by no more than rounding."""
        spreads = {name: self.centred(name, name) for name in (first, second)}
        if self.count < 2 or not all(spread > 1e-12 * self.squares(name) for name, spread in spreads.items()):
            return None
        return self.centred(first, second) / math.sqrt(spreads[first] * spreads[second])


class Measure:
    """A subclass of one of the three kinds below is a whole measure. Its `select` gives None without its evidence."""

    values: ClassVar[tuple[str, ...]]
    """The names of what `select` gives."""

    @property
    def size(self) -> int:
        return (len(self.values) + 1) ** 2


class TokenMeasure(Measure, ABC):
    @abstractmethod
    def select(self, tokens: Tokens) -> Selection | None: ...

    def metrics(self, sums: Sums) -> Metrics:
        return {}


class RowMeasure(Measure, ABC):
    @abstractmethod
    def select(self, rows: Rows) -> Selection | None: ...

    def metrics(self, sums: Sums) -> Metrics:
        return {}


class LabelledMeasure(Measure, ABC):
    """Sums that are kept apart by a label, such as a data source. Ranks may see different labels."""

    @abstractmethod
    def select(self, rows: Rows) -> tuple[Sequence[str], Selection] | None:
        """A label for each entry of the selection, which may hold a row several times, as for each part of a reward."""

    def metrics(self, sums: Mapping[str, Sums]) -> Metrics:
        return {}


AnyMeasure = TokenMeasure | RowMeasure | LabelledMeasure
M = TypeVar("M", bound=AnyMeasure)
HEALTH_MEASURES: list[AnyMeasure] = []


def health_measure(measure: type[M]) -> type[M]:
    """Take this measure in every step, and log its metrics after each global step. health.py must import its module."""
    HEALTH_MEASURES.append(measure())
    return measure


def _as_float(values: Tensor) -> Tensor:
    """A CPU converts bytes three times as fast as booleans."""
    return (values.view(torch.uint8) if values.dtype == torch.bool else values).double()


def ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None

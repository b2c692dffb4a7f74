"""The running sums of some measures on one rank, and how to read them once the ranks have added theirs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._measure.labels import LabelTable, read_labels
from gradloc._measure.measures import AnyMeasure, LabelledMeasure, Measure, Metrics, RowMeasure, Sums, TokenMeasure
from gradloc._measure.pieces import Rows


def size_of(measures: Sequence[AnyMeasure]) -> int:
    return sum(LabelTable.size(each.size) if isinstance(each, LabelledMeasure) else each.size for each in measures)


class Tally:
    def __init__(self, measures: Sequence[AnyMeasure], salt: int, device: torch.device) -> None:
        self._device = device
        self._products = {
            each: torch.zeros(len(each.values) + 1, len(each.values) + 1, dtype=torch.float64, device=device)
            for each in measures
            if not isinstance(each, LabelledMeasure)
        }
        self._tables = {
            each: LabelTable(each.size, salt, device) for each in measures if isinstance(each, LabelledMeasure)
        }

    def add(self, rows: Rows) -> None:
        for tokens in rows.pieces():
            for measure, products in self._products.items():
                if isinstance(measure, TokenMeasure) and (selection := measure.select(tokens)):
                    self._add(products, selection.matrix(measure.values, tokens.own))
        for measure, products in self._products.items():
            if isinstance(measure, RowMeasure) and (selection := measure.select(rows)):
                self._add(products, selection.matrix(measure.values))
        for labelled, table in self._tables.items():
            if selected := labelled.select(rows):
                entries = selected[1].matrix(labelled.values).T
                table.add(selected[0], (entries[:, :, None] * entries[:, None, :]).flatten(1))

    def vector(self) -> Tensor:
        tables = (table.vector() for table in self._tables.values())
        return torch.cat([*(products.flatten() for products in self._products.values()), *tables])

    def _add(self, products: Tensor, matrix: Tensor) -> None:
        """The lower triangle of `matrix @ matrix.T`, in half the time that a product of so thin matrices takes."""
        matrix = on_device(matrix, self._device)
        for count, line in enumerate(matrix.unbind(), start=1):
            products[count - 1, :count].addmv_(matrix[:count], line)


class Totals:
    """The measures' sums over all ranks, from the sum of their tallies' vectors. Without one, they are 0."""

    def __init__(self, measures: Sequence[AnyMeasure], vector: Sequence[float] | None = None) -> None:
        vector, start = vector or [0.0] * size_of(measures), 0
        self._measures = measures
        self._plain: dict[type[Measure], Sums] = {}
        self._labelled: dict[type[Measure], dict[str, Sums]] = {}
        for each in sorted(measures, key=lambda each: isinstance(each, LabelledMeasure)):
            own = vector[start : (start := start + size_of([each]))]
            if isinstance(each, LabelledMeasure):
                self._labelled[type(each)] = {name: Sums(each.values, sums) for name, sums in read_labels(own).items()}
            else:
                self._plain[type(each)] = Sums(each.values, own)

    def __getitem__(self, measure: type[TokenMeasure | RowMeasure]) -> Sums:
        return self._plain[measure]

    def by_label(self, measure: type[LabelledMeasure]) -> dict[str, Sums]:
        return self._labelled[measure]

    def add(self, other: "Totals") -> None:
        for measure, sums in other._plain.items():
            self._plain[measure] += sums
        for measure, theirs in other._labelled.items():
            ours = self._labelled[measure]
            ours |= {label: ours[label] + sums if label in ours else sums for label, sums in theirs.items()}

    def metrics(self) -> Metrics:
        metrics: Metrics = {}
        for each in self._measures:
            if isinstance(each, LabelledMeasure):
                metrics |= each.metrics(self.by_label(type(each)))
            else:
                metrics |= each.metrics(self[type(each)])
        return metrics

"""What the reward selects for: within each group, which responses have the higher advantage, and who decides that.

A group's responses may lie on several ranks, so its sums go to its line in a table like that of `group_sums`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._measure.group_sums import LINES, place
from gradloc._measure.labels import checksum
from gradloc._measure.measures import Metrics
from gradloc._measure.pieces import Rows, finite
from gradloc._measure.reward_sums import in_a_name

MOST_PARTS = 8
"""Each part widens every line. With more of them, groups are not told apart by the part that decides them."""


class Group(NamedTuple):
    """Sums over a group's responses. A score is the advantage, or without one the reward."""

    responses: float
    tag: float  # the group's second hash
    tag_sq: float
    source: float  # the checksum of its name
    prompt: float  # the checksum of its identity in the data set; 0 without one, or without a reward
    reward: float
    reward_sq: float
    score: float
    score_sq: float
    length: float
    length_sq: float
    length_by_score: float
    cut_off: float
    cut_off_by_score: float
    parts: Sequence[float]  # for each: the sum, that of the squares, and that of the products with the score

    def spread(self, total: float, squares: float) -> float:
        """The sum of the squared distances from the mean; 0 if that is no more than rounding."""
        spread = squares - total * total / self.responses
        return spread if spread > 1e-12 * squares else 0.0

    def covariance(self, total: float, by_score: float) -> float:
        return by_score - total * self.score / self.responses

    def correlation(self, total: float, squares: float, by_score: float) -> float:
        """Of a trait with the score; 0 if the responses do not differ in it."""
        spreads = self.spread(total, squares) * self.spread(self.score, self.score_sq)
        return self.covariance(total, by_score) / math.sqrt(spreads) if spreads else 0.0


_PLAIN = len(Group._fields) - 1
_WIDTH = _PLAIN + 3 * MOST_PARTS
SIZE = LINES * _WIDTH


class SelectionTable:
    """One rank's sums, over the responses that are in the loss."""

    def __init__(self, device: torch.device) -> None:
        self._table = torch.zeros(LINES, _WIDTH, dtype=torch.float64, device=device)

    def add(self, rows: Rows) -> None:
        if rows.groups is None:
            return
        sums = {source: checksum(source) for source in set(rows.sources)}
        names = [(*place(str(group)), sums[source]) for group, source in zip(rows.groups, rows.sources, strict=True)]
        line, tag, source = on_device(torch.tensor(names, device="cpu"), rows.reward.device).unbind(1)
        score = torch.where(finite(rows.advantage), rows.advantage, rows.reward)
        rewarded, length, cut_off, tag = finite(rows.reward), rows.length, rows.full.double(), tag.double()
        reward = torch.where(rewarded, rows.reward, score)
        columns = [rows.filled(1), tag, tag * tag, source.double(), rows.prompt_ids * rewarded, reward, reward * reward]
        columns += [score, score * score, length, length * length, length * score, cut_off, cut_off * score]
        for part in list(rows.parts.values())[:MOST_PARTS]:
            columns += [part, part * part, part * score]  # a part that gave none adds nothing to the reward
        values = torch.stack(columns, dim=1).nan_to_num_(0, 0, 0).mul_((finite(score) & (length > 0))[:, None])
        device = self._table.device
        self._table[:, : len(columns)].index_add_(0, on_device(line, device), on_device(values, device))

    def vector(self) -> Tensor:
        return self._table.flatten()


class Groups:
    """All ranks' sums over a global step."""

    def __init__(self) -> None:
        self._lines: dict[int, Sequence[float]] = {}

    def update(self, vector: Sequence[float]) -> None:
        for start in range(0, SIZE, _WIDTH):
            if vector[start]:
                line, earlier = vector[start : start + _WIDTH], self._lines.get(start)
                self._lines[start] = line if earlier is None else [a + b for a, b in zip(earlier, line, strict=True)]

    def lone(self) -> list[Group]:
        """The lines that hold exactly one group. Tags are whole numbers, so the test is exact."""
        groups = (Group._make([*line[:_PLAIN], line[_PLAIN:]]) for line in self._lines.values())
        return [each for each in groups if each.responses * each.tag_sq == each.tag * each.tag]


def selection_metrics(groups: Sequence[Group], parts: Sequence[str], sources: Sequence[str], *, cut: bool) -> Metrics:
    """Means over the groups whose rewards differ. A trait's values by part add up to its own, as do those by source.

    Args:
        cut: whether a response that reaches the last column was cut off.
    """
    varied = [each for each in groups if each.spread(each.reward, each.reward_sq)]
    metrics: Metrics = {"length": None, "cut_off": None}
    if not varied:
        return _named(metrics)
    traits = {"length": [each.correlation(each.length, each.length_sq, each.length_by_score) for each in varied]}
    if cut:
        traits["cut_off"] = [each.correlation(each.cut_off, each.cut_off, each.cut_off_by_score) for each in varied]
    metrics |= {trait: fmean(values) for trait, values in traits.items()}

    def split(by: str, names: Sequence[str], owners: Sequence[str | None]) -> None:
        for trait, values in traits.items():
            for name in names:
                total = sum(value for value, owner in zip(values, owners, strict=True) if owner == name)
                metrics[f"{trait}_by_{by}/{in_a_name(name)}"] = total / len(varied)

    if 1 < len(parts) <= MOST_PARTS:
        fits = [[_fit(each, slot) for slot in range(len(parts))] for each in varied]
        deciders = [parts[each.index(max(each))] if max(each)[0] > 0 else None for each in fits]
        counts = Counter(deciders)
        for slot, name in enumerate(parts):
            metrics[f"part/{in_a_name(name)}"] = fmean(each[slot][0] for each in fits)
            metrics[f"decided_by/{in_a_name(name)}"] = counts[name] / len(varied)
        split("part", parts, deciders)
    if len(sources) > 1:
        by_checksum = {float(checksum(name)): name for name in sources}
        split("source", sources, [by_checksum.get(each.source / each.responses) for each in varied])
    return _named(metrics)


def _named(metrics: Metrics) -> Metrics:
    return {f"selection/{name}": value for name, value in metrics.items()}


def _fit(group: Group, slot: int) -> tuple[float, float]:
    """The part that goes best with the advantages decides a group, and of equally good ones the largest.

    A correlation needs no weights, which not every host gives.
    """
    total, squares, by_score = group.parts[3 * slot : 3 * slot + 3]
    return round(group.correlation(total, squares, by_score), 6), group.covariance(total, by_score)

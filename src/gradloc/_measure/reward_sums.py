"""Each reward function and each data source by itself."""

from collections.abc import Mapping, Sequence

import torch

from gradloc._measure.measures import LabelledMeasure, Metrics, Selection, Sums, health_measure, ratio
from gradloc._measure.pieces import Rows, finite
from gradloc._text import printable

MOST_NAMES = 16
"""Of reward parts, and of data sources, in one step. Each name adds several series to every logger."""


def in_a_name(label: str) -> str:
    """Hosts print metric names as they are, so control characters are spelled out. MLflow refuses a backslash."""
    return printable(label).replace("\\", "_")


@health_measure
class RewardParts(LabelledMeasure):
    """`slot` is a part's place among a micro-batch's parts. It shows whether all of them had the same parts."""

    values = ("given", "reward", "slot")

    def select(self, rows: Rows) -> tuple[Sequence[str], Selection] | None:
        if not (names := list(rows.parts)[:MOST_NAMES]):
            return None
        rewards, count = torch.cat([rows.parts[name] for name in names]), len(rows.sources)
        slots = torch.arange(len(rewards), device=rewards.device) // count
        selection = Selection(rows.responses.repeat(len(names)), given=finite(rewards), reward=rewards, slot=slots)
        return [name for name in names for _ in range(count)], selection


@health_measure
class Sources(LabelledMeasure):
    values = ("reward",)

    def select(self, rows: Rows) -> tuple[Sequence[str], Selection] | None:
        return (rows.sources, Selection(finite(rows.reward), reward=rows.reward)) if any(rows.sources) else None


def part_metrics(sums: Mapping[str, Sums]) -> Metrics:
    metrics: Metrics = {}
    for label, each in sums.items():
        name, given = in_a_name(label), each.total("given")
        mean = metrics[f"reward_part/{name}"] = ratio(each.total("reward"), given)
        metrics[f"reward_part_given/{name}"] = ratio(given, each.count)
        if mean is not None:
            variance = each.squares("reward") / given - mean * mean
            metrics[f"reward_part_std/{name}"] = variance**0.5 if variance > 1e-12 * mean * mean else 0.0
    return metrics


def source_metrics(sums: Mapping[str, Sums], labels: Sequence[str]) -> Metrics:
    metrics: Metrics = {}
    for label in labels:
        metrics[f"source_reward/{in_a_name(label)}"] = sums[label].mean("reward")
        metrics[f"source_share/{in_a_name(label)}"] = sums[label].count / sum(each.count for each in sums.values())
    return metrics


def largest_sources(sums: Mapping[str, Sums]) -> list[str]:
    named = (label for label, each in sums.items() if label and each.count)
    return sorted(named, key=lambda label: -sums[label].count)[:MOST_NAMES]


def parts_by_slot(sums: Mapping[str, Sums]) -> list[str]:
    """The parts in the order in which every micro-batch had them; none if those did not all have the same."""
    names = sorted((name for name in sums if sums[name].count), key=lambda name: sums[name].mean("slot") or 0)
    agree = all(
        sums[name].count == sums[names[0]].count and sums[name].squares("slot") == slot * sums[name].total("slot")
        for slot, name in enumerate(names)
    )
    return names if agree else []

"""Gather one global step's sums, and turn them into metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from operator import add
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.base import Topology
from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._measure import group_sums as groups
from gradloc._measure import repeats, reward_sums, selection
from gradloc._measure.measures import HEALTH_MEASURES, Metrics
from gradloc._measure.memory import Memory
from gradloc._measure.pieces import PIECE, Block, Conditions, Rows
from gradloc._measure.pipeline_sums import Move
from gradloc._measure.route_sums import RouteSums, route_metrics, route_sums
from gradloc._measure.signal_sums import RankSums, estimate_squares, rank_metrics, signal_sums
from gradloc._measure.tally import Tally, Totals, size_of
from gradloc._measure.token_sums import Advantages, Lengths, Rewards


class AdvantageBounds(NamedTuple):
    """The most that squared advantages can add up to. Infinite without such a bound, and None without a signal."""

    group: float | None  # over one group's rows: its size, if each group is divided by its deviation
    batch: float | None  # over a step's tokens: the batch's count of them, if it is divided by its deviation


class HealthSums:
    """One rank's part of one optimizer step."""

    def __init__(self, topology: Topology, salt: int, device: torch.device, *, fresh: bool) -> None:
        self._topology, self._device, self._fresh = topology, device, fresh
        self._tally, self._groups = Tally(HEALTH_MEASURES, salt, device), groups.GroupTable(device)
        self._selection, self._repeats = selection.SelectionTable(device), repeats.RepeatTable(device)
        self._routes = torch.zeros(len(RouteSums._fields), dtype=torch.float64, device=device)
        self._signal, self._estimate_sq = self._routes.new_zeros(2), self._routes.new_zeros(1)

    @staticmethod
    def size(data_size: int) -> int:
        tables = groups.SIZE + selection.SIZE + repeats.SIZE
        return tables + len(RouteSums._fields) + data_size * len(RankSums._fields) + size_of(HEALTH_MEASURES)

    def add(self, rows: Rows) -> None:
        self._tally.add(rows)
        self._groups.add(rows, with_changes=not self._fresh)
        self._selection.add(rows)
        self._repeats.add(rows)
        if self._topology.data_size > 1:  # it serves only to compare ranks
            self._estimate_sq += estimate_squares(rows)

    def add_pass(self, recorded: RecordedPass, positions: int) -> None:
        """What each peer sees a part of, whether or not it speaks for the rows."""
        if (signal := signal_sums(recorded, positions)) is not None:
            self._signal += on_device(signal, self._device)
        # After an update, that has changed routes too.
        if self._fresh and (routes := route_sums(recorded, positions)) is not None:
            self._routes += on_device(routes, self._device)

    def vector(self, *, held_out: bool) -> Tensor:
        by_rank = self._signal.new_zeros(self._topology.data_size, len(RankSums._fields))
        by_rank[self._topology.data_rank] = torch.cat([self._signal, self._estimate_sq])
        by_group = self._groups.vector(with_changes=held_out)
        once = [self._selection.vector(), self._repeats.vector()]
        if not (self._fresh or held_out):  # a later epoch's rows would count as repeated responses
            once = [torch.zeros_like(each) for each in once]
        return torch.cat([by_group, *once, self._routes, by_rank.flatten(), self._tally.vector()])


class Health:
    """The health metrics of one global step, with no collective and no wait of their own.

    The caller adds the ranks' `HealthSums` and hands the result to `update`. Every rank then holds the same numbers.
    """

    def __init__(self, data_size: int = 1, memory: Memory | None = None) -> None:
        self._memory, self._selection, self._repeats = memory or Memory(), selection.Groups(), repeats.Repeats()
        self._groups, self._in_sample = [0.0] * groups.SIZE, [0.0] * groups.SIZE
        self._routes = RouteSums(*[0.0] * len(RouteSums._fields))
        self._ranks = [RankSums(0.0, 0.0, 0.0)] * data_size
        self._totals = Totals(HEALTH_MEASURES)
        self._clipped: list[bool] = []
        self._moves: dict[str, float] = {}

    def update(self, vector: Sequence[float], *, fresh: bool, clipped: bool | None) -> None:
        """Take in one optimizer step. `clipped` is None if its norm never met the clip."""
        values = iter(vector)

        def added(sums: Sequence[float]) -> Iterable[float]:
            return map(add, sums, islice(values, len(sums)))

        self._groups = list(added(self._groups))
        self._selection.update(list(islice(values, selection.SIZE)))
        self._repeats.update(list(islice(values, repeats.SIZE)))
        self._routes = RouteSums(*added(self._routes))
        self._ranks = [RankSums(*added(each)) for each in self._ranks]
        step = Totals(HEALTH_MEASURES, list(values))
        self._totals.add(step)
        if (move := step[Move].root_mean_square("move")) is not None:
            name = "pipeline/pass_gap" if fresh else "update/policy_shift"
            self._moves[name] = max(self._moves.get(name, 0), move)
        if clipped is not None:
            self._clipped.append(clipped)

    def update_in_sample(self, vector: Sequence[float]) -> None:
        """Take in the sum of all ranks' `in_sample_sums`."""
        self._in_sample = list(map(add, self._in_sample, vector))

    def advantage_bounds(self, epochs: int) -> AdvantageBounds:
        """Each row was counted once in every epoch."""
        sums = self._totals[Advantages]
        count, squares = sums.count / epochs, sums.squares("size") / epochs
        batch = count if groups.is_standard(count, squares) else math.inf
        has_signal = squares > count * NEGLIGIBLE_ADVANTAGE**2
        of_group = groups.advantage_bound(groups.lone_prompts(self._groups), epochs)
        return AdvantageBounds(of_group, batch if has_signal else None)

    def metrics(self, host_metrics: Mapping[str, float]) -> Metrics:
        """By their full names; None where undefined. Call it once, at the end of the global step."""
        metrics = self._totals.metrics() | rank_metrics(self._ranks) | route_metrics(self._routes)
        metrics |= {name: self._moves.get(name) for name in ("pipeline/pass_gap", "update/policy_shift")}
        for name in ("entropy", "truncated_share", "reward", "reward_std"):
            if host_metrics.get(name) is not None:
                metrics[f"health/{name}"] = host_metrics[name]
        metrics["health/clipped_share"] = fmean(self._clipped) if self._clipped else None

        prompts = groups.lone_prompts(self._groups)
        flat = groups.zero_variance_share(prompts)
        # Within groups, advantages must rank exactly as rewards do; across the batch only roughly. A critic's do
        # neither, and the whole batch is then the larger sample.
        has_critic = self._repeats.has_critic
        metrics["pipeline/has_critic"] = None if metrics["health/advantage_size"] is None else float(has_critic)
        if flat is not None and not has_critic:
            metrics["pipeline/advantage_agreement"] = groups.advantage_agreement(prompts)
        if metrics["health/advantage_size"] is None:
            metrics["pipeline/advantage_agreement"] = None
        # With one response to a prompt and several epochs, a group is one row seen again, and learning goes on.
        has_signal = (metrics["health/advantage_size"] or 0) > 0.1
        metrics["health/zero_variance_share"] = None if flat == 1 and has_signal else flat
        for source, lines in (("held_out", prompts), ("in_sample", groups.lone_prompts(self._in_sample))):
            metrics |= {f"{source}/{name}": value for name, value in groups.step_size_metrics(lines).items()}
        metrics |= self._reward_metrics(truncates=bool(metrics["health/truncated_share"]))
        return {f"gradloc/{name}": _finite(value) for name, value in metrics.items()}

    def _reward_metrics(self, *, truncates: bool) -> Metrics:
        totals, memory, lone = self._totals, self._memory, self._selection.lone()
        parts, sources = totals.by_label(reward_sums.RewardParts), totals.by_label(reward_sums.Sources)
        parts = {name: sums for name, sums in parts.items() if memory.has_room_for("part", name)}
        largest = [name for name in reward_sums.largest_sources(sources) if memory.has_room_for("source", name)]
        cut = truncates and Lengths().metrics(totals[Lengths])["health/truncated_share"] is not None
        by_prompt = {each.prompt / each.responses: each.reward / each.responses for each in lone if each.prompt}
        return {
            "health/responses": self._repeats.responses or None,
            **reward_sums.part_metrics(parts),
            **reward_sums.source_metrics(sources, largest),
            **selection.selection_metrics(lone, reward_sums.parts_by_slot(parts), largest, cut=cut),
            **self._repeats.metrics(totals[Rewards].deviation("reward")),
            **memory.on_same_prompts(by_prompt),
        }


def largest_group(vector: Sequence[float]) -> float:
    """The largest sum of one group's squared advantages, in the vector of one optimizer step."""
    return max((each.advantage.squares for each in groups.lone_prompts(vector[: groups.SIZE])), default=0)


def in_sample_sums(seen: Iterable[tuple[RecordedPass, Tensor]], device: torch.device) -> Tensor:
    """This rank's vector, from passes and their log-probs after the update that trained on them."""
    table = groups.GroupTable(device)
    for recorded, after in seen:
        whole = Block.of(recorded)
        whole.tensors.update(old_log_probs=recorded.log_probs, log_probs=after)
        for block in whole.split(PIECE):
            table.add(Rows(block, PIECE, Conditions()), with_changes=True)
    return table.vector(with_changes=True)


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None

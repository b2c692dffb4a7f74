"""Gather one global step's sums, and turn them into metrics."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.recorded import RecordedPass
from gradloc._batch import NEGLIGIBLE_ADVANTAGE, MicroBatch
from gradloc._measure import group_sums as groups
from gradloc._measure import pipeline_sums as pipeline
from gradloc._measure import route_sums as routes
from gradloc._measure import token_sums as tokens
from gradloc._measure.flat import FlatTokens

_MOVES = pipeline.FIELDS.index("moved")


class Room(NamedTuple):
    """The most that squared advantages can add up to. Infinite without such a bound, and None without a signal."""

    group: float | None  # over one group's rows: its size, if each group is divided by its deviation
    batch: float | None  # over a step's tokens: the batch's count of them, if it is divided by its deviation


class Health:
    """The health metrics of one global step, with no collective and no wait of their own.

    The caller adds `sums` over all ranks and hands the result to `update`. Every rank then holds the same numbers.
    """

    def __init__(self, data_size: int = 1, vocabulary: int | None = None) -> None:
        self._vocabulary = vocabulary
        self._sizes = [len(tokens.FIELDS), len(pipeline.FIELDS), groups.SIZE, 3 * data_size, len(routes.FIELDS)]
        self.size = sum(self._sizes)
        self._sums = torch.zeros(self.size, dtype=torch.float64, device="cpu")
        self._in_sample = torch.zeros(groups.SIZE, dtype=torch.float64, device="cpu")
        self._by_token = dict.fromkeys(tokens.FIELDS, 0.0)  # the first part of the sums
        self._clipped: list[bool] = []
        self._moves: dict[str, float] = {}
        self._prompts: list[list[list[float]]] | None = None

    def sums(
        self, passes: Sequence[RecordedPass], flat: FlatTokens | None, data_rank: int, *, fresh: bool, held_out: bool
    ) -> Tensor:
        """This rank's float64 vector for one optimizer step.

        Args:
            flat: the passes' tokens; None on a rank that does not speak for its rows.
            fresh: no update has been made since the rows were sampled.
            held_out: the weights have changed since then, and not by training on these rows.
        """
        vector = torch.zeros(self.size, dtype=torch.float64, device=passes[0].device)
        by_token, of_pipeline, by_group, by_rank, by_route = vector.split(self._sizes)
        own = by_rank.view(-1, 3)[data_rank]
        own[:2] += pipeline.signal_sums(passes, vector.device)
        if fresh:  # later, the updates have changed routes too
            by_route += routes.route_sums(passes, vector.device)
        if flat is not None:
            by_token += tokens.token_sums(flat)
            of_pipeline += pipeline.pipeline_sums(flat, self._vocabulary, fresh=fresh)
            changes = [(each.batch, each.batch.old_log_probs if held_out else None, each.log_probs) for each in passes]
            by_group += groups.group_sums(changes)
            own[2:] += (flat.pull * flat.doubt).square().nan_to_num(0, 0).sum()
        return vector

    def update(self, sums: Sequence[float], *, fresh: bool, clipped: bool | None) -> None:
        """Take in one optimizer step. `clipped` is None if its norm never met the clip."""
        self._sums += _on_host(sums)
        self._by_token = dict(zip(tokens.FIELDS, self._sums[: self._sizes[0]].tolist(), strict=True))
        self._prompts = None
        count, squares = sums[self._sizes[0] + _MOVES :][:2]
        if count:
            name = "pipeline/pass_gap" if fresh else "update/policy_shift"
            self._moves[name] = max(self._moves.get(name, 0), math.sqrt(squares / count))
        if clipped is not None:
            self._clipped.append(clipped)

    def in_sample_sums(self, seen: Sequence[tuple[MicroBatch, Tensor, Tensor]]) -> Tensor:
        """This rank's float64 vector, from log-probs before and after the update that trained on them."""
        return groups.group_sums(seen) if seen else torch.zeros(groups.SIZE, dtype=torch.float64)

    def update_in_sample(self, sums: Sequence[float]) -> None:
        self._in_sample += _on_host(sums)

    def largest_group(self, sums: Sequence[float]) -> float:
        """The largest sum of one group's squared advantages, in one optimizer step's sums."""
        start = sum(self._sizes[:2])
        return groups.largest_group(sums[start : start + groups.SIZE])

    def advantage_room(self, epochs: int) -> Room:
        """Each row was counted once in every epoch."""
        count, squares = self._by_token["with_advantage"] / epochs, self._by_token["advantage_squared"] / epochs
        batch = count if groups.is_standard(count, squares) else math.inf
        has_signal = squares > count * NEGLIGIBLE_ADVANTAGE**2
        return Room(groups.advantage_room(self._lone_prompts(), epochs), batch if has_signal else None)

    def _lone_prompts(self) -> list[list[list[float]]]:
        if self._prompts is None:
            self._prompts = groups.lone_prompts(self._sums.split(self._sizes)[2])
        return self._prompts

    def metrics(self, host_metrics: Mapping[str, float]) -> dict[str, float | None]:
        """By their full names; None where undefined."""
        _, of_pipeline, _, by_rank, by_route = self._sums.split(self._sizes)
        metrics = tokens.token_metrics(self._by_token)
        metrics |= pipeline.pipeline_metrics(dict(zip(pipeline.FIELDS, of_pipeline.tolist(), strict=True)))
        metrics |= pipeline.rank_metrics(by_rank.view(-1, 3).tolist())
        metrics |= routes.route_metrics(dict(zip(routes.FIELDS, by_route.tolist(), strict=True)))
        metrics |= {name: self._moves.get(name) for name in ("pipeline/pass_gap", "update/policy_shift")}
        for name in ("entropy", "truncated_share", "reward", "reward_std"):
            if host_metrics.get(name) is not None:
                metrics[f"health/{name}"] = host_metrics[name]
        metrics["health/clipped_share"] = fmean(self._clipped) if self._clipped else None

        prompts = self._lone_prompts()
        flat = groups.zero_variance_share(prompts)
        if flat is not None:  # within groups, advantages must rank exactly as rewards do; across the batch only roughly
            metrics["pipeline/advantage_agreement"] = groups.advantage_agreement(prompts)
        if metrics["health/advantage_size"] is None:
            metrics["pipeline/advantage_agreement"] = None
        # With one response to a prompt and several epochs, a group is one row seen again, and learning goes on.
        has_signal = (metrics["health/advantage_size"] or 0) > 0.1
        metrics["health/zero_variance_share"] = None if flat == 1 and has_signal else flat
        for source, lines in (("held_out", prompts), ("in_sample", groups.lone_prompts(self._in_sample))):
            metrics |= {f"{source}/{name}": value for name, value in groups.step_size_metrics(lines).items()}
        return {f"gradloc/{name}": _finite(value) for name, value in metrics.items()}


def _on_host(sums: Sequence[float]) -> Tensor:
    return torch.as_tensor(sums, dtype=torch.float64, device="cpu")


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None

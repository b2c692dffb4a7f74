"""What a mixture of experts adds to a spike's evidence: each token's routes, and the expert that holds the gradient."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradloc._backends.base import Backend, Replay
from gradloc._diagnose.evidence import Evidence, Observed
from gradloc._diagnose.routing import LEAST_GAP
from gradloc._probe.collectives import Collectives
from gradloc._probe.tokens import TokenTable, on_host
from gradloc._record import Culprit, Expert, Input


@dataclass(frozen=True)
class TokenRoutes:
    """For each response token of one micro-batch, the routes of the position that predicts it, in all layers."""

    margin: Tensor  # the smallest; infinite where none is known
    closest: Tensor  # its layer
    known: Tensor  # how many of the routes could be compared with the rollout's
    differs: Tensor  # (rows, width, layers)


class Routing:
    """Every rank builds one, while the parameters still hold the step's gradient. `layers` is its norm in each."""

    def __init__(
        self, backend: Backend, ranks: Collectives, tables: Sequence[TokenTable], layers: Sequence[float]
    ) -> None:
        self._backend, self._ranks, self._tables = backend, ranks, tables
        own = max((table.recorded.routes.layers for table in tables), key=len)
        names, experts = zip(*ranks.exchange((own, self._expert_squares(layers))), strict=True)
        self._layers: list[str] = max(names, key=len)
        self._expert = _largest_expert(experts)
        self.tokens = [self._gather(table) for table in tables] if self._layers else []
        """For each micro-batch. It is empty for a dense model."""
        self.passes = 0

    def add_to(self, evidence: Evidence) -> Evidence:
        """Every rank has all that is blamed, and gives the facts on what lies in its own rows."""
        if not self.tokens:
            return replace(evidence, expert=self._expert)
        own = {
            index: place
            for index, each in enumerate(evidence.observed)
            if each.entry.rank == self._ranks.topology.data_rank and (place := self._place(each))
        }
        facts = {index: self._facts(*place) for index, place in own.items()}
        retraced = self._retrace({place[0] for place in own.values() if self._may_be_routing(*place)})
        for index, (micro_batch, row, where) in own.items():
            if micro_batch in retraced and self._may_be_routing(micro_batch, row, where):
                facts[index]["gap"] = self._gap(micro_batch, row, where, self._tables[micro_batch].log_probs)
                facts[index]["gap_on_rollout_routes"] = self._gap(micro_batch, row, where, retraced[micro_batch])
        parts = self._ranks.exchange_by_data_rank((facts, any(bool(each.known.any()) for each in self.tokens)))
        facts = {index: each for part, _ in parts for index, each in part.items()}
        return replace(
            evidence,
            observed=[replace(each, facts=each.facts | facts.get(at, {})) for at, each in enumerate(evidence.observed)],
            absent=evidence.absent + ["rollout_routes"] * (not any(known for _, known in parts)),
            expert=self._expert,
        )

    def _expert_squares(self, layers: Sequence[float]) -> tuple[str, float, dict[int | None, float]] | None:
        """The layer that holds most of the gradient, its share, and this rank's part of its squares by expert."""
        layout, norm = self._backend.layout, math.hypot(*layers)
        if not 0 < norm < math.inf or (share := (max(layers) / norm) ** 2) <= 0.5:
            return None
        layer = layout.layers[list(layers).index(max(layers))]
        return layer, share, layout.expert_squares(self._backend.gradient(), layer)

    def _gather(self, table: TokenTable) -> TokenRoutes:
        routes, numbers = table.recorded.routes, {layer: index for index, layer in enumerate(self._layers)}
        planes = torch.zeros(4, *table.live.shape, len(numbers), device=table.recorded.device)
        for layer, saw, margins in routes.margins():
            saw = saw & margins.isfinite()
            planes[:2, ..., numbers[layer]] = torch.stack([saw.float(), torch.where(saw, margins, 0)])
        for layer, *compared in routes.differences():
            planes[2:, ..., numbers[layer]] = torch.stack(compared)
        # Peers hold other layers, other positions, or the same ones, which is why `seen` counts them.
        self._backend.by_position(planes, self._ranks.agree)
        seen, margins, known, differs = planes
        margin, closest = torch.where(seen > 0, margins / seen, math.inf).min(dim=-1)
        return TokenRoutes(margin.cpu(), closest.cpu(), (known > 0).sum(dim=-1).cpu(), (differs > 0).cpu())

    def _place(self, observed: Observed) -> tuple[int, int, Tensor] | None:
        """The micro-batch, the row in it, and the blamed tokens of that row."""
        entry = observed.entry
        if isinstance(entry, Input) or entry.micro_batch is None:
            return None
        table = self._tables[entry.micro_batch]
        row = list(table.recorded.rows).index(entry.row)
        where = table.weights[row] > 0
        if isinstance(entry, Culprit):
            where &= torch.arange(len(where)) == entry.position
        return (entry.micro_batch, row, where) if bool(where.any()) else None

    def _facts(self, micro_batch: int, row: int, where: Tensor) -> dict[str, Any]:
        routes, facts = self.tokens[micro_batch], dict[str, Any]()
        alone = int(where.sum()) == 1
        if known := int(routes.known[row, where].sum()):
            differs = routes.differs[row, where]
            facts["routes_differ"] = bool(differs.any())
            if alone:
                facts["routes_differ_in"] = [self._layers[index] for index in differs[0].nonzero().flatten().tolist()]
            else:
                facts["differing_route_share"] = int(differs.sum()) / known
        if alone and math.isfinite(margin := float(routes.margin[row, where])):
            pairs = zip(self.tokens, self._tables, strict=True)
            usual = torch.cat([each.margin[(table.weights > 0) & each.margin.isfinite()] for each, table in pairs])
            facts["router_margin"], facts["usual_router_margin"] = margin, float(usual.median())
            facts["router_margin_layer"] = self._layers[int(routes.closest[row, where])]
        return facts

    def _gap(self, micro_batch: int, row: int, where: Tensor, log_probs: Tensor) -> float:
        return float((log_probs - self._tables[micro_batch].given["rollout_log_probs"])[row, where].sum())

    def _may_be_routing(self, micro_batch: int, row: int, where: Tensor) -> bool:
        """Whether trainer and rollout disagree there, and a route differs there or earlier, where attention looks."""
        table, last = self._tables[micro_batch], int(where.nonzero().max())
        return (
            "rollout_log_probs" in table.given
            and LEAST_GAP < abs(self._gap(micro_batch, row, where, table.log_probs)) < math.inf
            and bool(self.tokens[micro_batch].differs[row, : last + 1].any())
        )

    def _retrace(self, wanted: set[int]) -> dict[int, Tensor]:
        """The log-probs on the rollout's routes, from a forward pass of each micro-batch that some rank wants.

        In a deep model nearly every token has a route that differs, so that alone proves nothing.
        """
        indices = sorted(set[int]().union(*self._ranks.exchange_by_data_rank(wanted)))
        if not indices:
            return {}
        recorded = [self._tables[index].recorded for index in indices]
        with ExitStack() as stack:
            for each in recorded:
                stack.enter_context(each.routes.following_rollout())
            results = self._backend.replay([Replay(each) for each in recorded], self._ranks.agree)
        self.passes += len(indices)
        return {
            index: on_host(result.outputs[0])
            for index, result in zip(indices, results, strict=True)
            if result.same_inputs and result.outputs and result.outputs[0] is not None
        }


def _largest_expert(by_rank: Sequence[tuple[str, float, dict[int | None, float]] | None]) -> Expert | None:
    """The expert that holds most of the gradient, if one does."""
    if by_rank[0] is None:
        return None
    squares = sum((Counter(part[2]) for part in by_rank if part), Counter[int | None]())
    (layer, share, _), whole = by_rank[0], sum(squares.values())
    found = (Expert(layer, number, share * each / whole) for number, each in squares.items() if number is not None)
    return next((each for each in found if each.share > 0.5), None)

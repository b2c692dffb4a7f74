"""Probes on the real model. Every rank runs every pass; a rank with no selected token gives zero cotangents."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradloc._backends import devices
from gradloc._backends.base import Backend, Parked, Replay, Replayed
from gradloc._backends.shards import subtract_from
from gradloc._probe.census import rank_tokens
from gradloc._probe.collectives import Collectives, add
from gradloc._probe.repeats import output_difference, signal_difference
from gradloc._probe.spare_memory import SpareMemory
from gradloc._probe.sweep import Sweep, Swept
from gradloc._probe.targets import Target
from gradloc._probe.tokens import TokenTable, on_host
from gradloc._search.census import Census, Ranking
from gradloc._search.probe import MOST_NOISE, FirstBad, Inputs, Measure, NotTheRecordedPass
from gradloc._search.selection import Selection

# Measured errors of G - G_S, as fractions of |G|, rounded up.
_ROUNDING_16_BIT, _ROUNDING_32_BIT = 4e-3, 2e-6
# Any factor that is no power of two makes a pass round differently.
_OTHER_ROUNDING = 0.7


class ModelProber:
    """The search's prober on a backend. It parks the spike's gradient; `close` gives it back.

    Besides the spike and a probe there is the remainder, once something is taken out and the search goes on. What the
    device has no `spare` room for waits on the host.
    """

    def __init__(
        self,
        backend: Backend,
        ranks: Collectives,
        tables: Sequence[TokenTable],
        census: Census,
        *,
        loss_scale: float,
        layers: Sequence[float],
        spare: SpareMemory,
        most_tokens: int,
        swept: Swept | None,
    ) -> None:
        """`swept` is an earlier sweep of the whole spike, which need not be made again."""
        self._backend, self._ranks, self._tables, self._census = backend, ranks, tables, census
        self._loss_scale, self._spare, self._most_tokens = loss_scale, spare, most_tokens
        shard = backend.gradient()
        narrow = any(piece is not None and piece.element_size() < 4 for piece in shard)
        kinds = ranks.exchange(([table.recorded.computed_in for table in tables], narrow))
        self._computed_in = max((each for kind, _ in kinds for each in kind), key=lambda each: torch.finfo(each).eps)
        self.rounding = _ROUNDING_16_BIT if self._computed_in.itemsize < 4 else _ROUNDING_32_BIT
        if any(narrow for _, narrow in kinds):  # then every accumulation rounds too
            self.rounding = _ROUNDING_16_BIT * math.sqrt(len(tables))
        self.difference = self._own_difference = 0.0
        self.layers = tuple(layers)
        """The spike's norm by layer."""
        if math.inf in self.layers:  # perhaps only because a float32 norm overflowed
            self.layers = self._norms(add(ranks.exchange(backend.layout.compare(shard, shard)[0])))
        self.norm = self._remainder_norm = self._next_norm = math.hypot(*self.layers)
        self.sweeps: list[tuple[Swept, bool]] = [] if swept is None else [(swept, False)]
        """Each with whether it was along the remainder."""
        self._earlier, self.sweep_passes = swept, 0 if swept is None else swept.passes
        # The remainder changes only when the next measurement needs it, so a search that ends here never stores it.
        self._pending: str | None = None
        self._spike = self._remainder = backend.park_gradient()

    def make_room(self) -> None:
        if not self._spare.gradients:
            self._spike.move_to_host()

    def close(self, *, restore: bool) -> None:
        """Free all that is parked. With `restore`, the spike's gradient first goes back to its place."""
        del self._remainder
        if restore:
            self._spike.restore()
        del self._spike
        self._backend.end_probes(restore=restore)
        devices.release_host_buffers()

    def probe(self, selection: Selection, blocked: Inputs | None = None) -> Measure:
        indices = self._census.touched(selection)
        replays = [self._replay(index, selection, blocked=self._blocked(index, blocked)) for index in indices]
        weights = (table.weights[table.mask(selection)] for table in self._tables)
        self._begin()
        measure = self._measure(self._run(indices, replays), sum(float(each.square().sum()) for each in weights))
        self._next_norm = measure.distance
        return measure

    def take_out(self) -> None:
        self._pending = "subtract"

    def replay(self, removed: Selection) -> Measure:
        indices = range(len(self._tables))
        self._begin()
        results = self._run(indices, [self._replay(index, removed, others=True) for index in indices])
        for table, result in zip(self._tables, results, strict=True):
            whole_rows = ~table.mask(removed).any(dim=1)
            self._own_difference = max(self._own_difference, signal_difference(table, result, whole_rows))
        measure = self._measure(results)
        self._pending, self._next_norm = "adopt" if removed else None, measure.norm
        return measure

    def noise(self, selection: Selection) -> float:
        indices, layout = self._census.touched(selection), self._backend.layout
        self._begin()
        once = self._measure(self._run(indices, [self._replay(i, selection, -_OTHER_ROUNDING) for i in indices])).norm
        layout.scale(self._backend.gradient(), dict.fromkeys(layout.layers, 1 / _OTHER_ROUNDING))
        twice = self._measure(self._run(indices, [self._replay(index, selection) for index in indices])).norm
        return twice / math.sqrt(2) / (once / _OTHER_ROUNDING) if once else 0.0

    def sweep(self, left_out: Selection, limit: float, *, behind: bool) -> Ranking:
        self._begin()
        swept = self._earlier
        if swept is None or left_out or behind:
            along, norm = (self._remainder, self._remainder_norm) if behind else (self._spike, self.norm)
            kept = [table.live & ~table.mask(left_out) for table in self._tables]
            sweep = Sweep(self._backend, self._ranks, self._tables, kept, self._spare)
            try:
                swept = sweep.run(along.shard, norm, limit, self._loss_scale, self._computed_in)
            finally:
                self.sweep_passes += sweep.passes
            self.sweeps.append((swept, behind))
        shares = [sum(terms.values(), torch.zeros(())) for terms in swept.shares]
        return rank_tokens(self._tables, shares, self._ranks, self._most_tokens, swept.auxiliary)

    def toward(self, target: Target, stretch: float | None) -> tuple[Swept, float]:
        """Each token's effect on a target, as `Sweep.toward` gives it. Its gradient waits as a remainder does."""
        backend, ranks, scale = self._backend, self._ranks, self._loss_scale
        self._begin()
        target.differentiate(backend, ranks, self._tables, scale)
        shard = backend.gradient()
        norm = math.hypot(*self._norms(add(ranks.exchange(backend.layout.compare(shard, shard)[0]))))
        if not 0 < norm < math.inf:
            raise ValueError(f"the norm of its gradient is {norm}")
        self._pending, self._next_norm = "adopt", norm
        self._begin()
        sweep = Sweep(backend, ranks, self._tables, [table.live for table in self._tables], self._spare)
        return sweep.toward(self._remainder.shard, (self.norm, norm), stretch, scale, self._computed_in)

    def inspect(self, micro_batch: int, selection: Selection) -> dict[int, FirstBad] | None:
        self._begin()
        [result] = self._run([micro_batch], [replace(self._replay(micro_batch, selection), watch=True)])
        if math.isfinite(self._measure([result]).norm):
            return None
        rows = self._own_rows(micro_batch)
        sightings = [(rows[row], depth, where) for row, depth, where in _bad_rows(self._tables[micro_batch], result)]
        first: dict[int, tuple[int, FirstBad]] = {}
        for row, depth, where in sorted(sum(self._ranks.exchange(sightings), []), key=lambda each: each[:2]):
            first.setdefault(row, (depth, where))
        # In a packed pass, attention can carry a NaN from its row to the others. The source shows it first.
        homes = {row: self._census.rows[row].rank for row in first}
        earliest = {rank: min(first[row][0] for row in first if homes[row] == rank) for rank in homes.values()}
        return {row: where for row, (depth, where) in first.items() if depth == earliest[homes[row]]}

    def _begin(self) -> None:
        """Bring the remainder up to date, and clear the place for a new gradient."""
        pending, self._pending = self._pending, None
        if pending is not None:
            if self._remainder is self._spike:
                self._spare.make_sure_of_remainder(self._ranks)
            earlier = self._remainder.shard
            if pending == "subtract":
                subtract_from(earlier, self._backend.gradient())
            if self._spare.gradients < 2:
                self._spike.move_to_host()
            remainder: Parked = self._backend.park_gradient()
            if not self._spare.gradients:
                remainder.move_to_host()
            if pending == "subtract":  # an expert that the probe did not reach has no gradient in it
                kept = self._spike.shard if self._remainder is self._spike else earlier
                remainder.shard = [old if new is None else new for new, old in zip(remainder.shard, kept, strict=True)]
            self._remainder, self._remainder_norm = remainder, self._next_norm
        self._backend.clear_gradient()

    def _own_rows(self, micro_batch: int) -> list[int]:
        here = (micro_batch, self._backend.topology.data_rank)
        return [index for index, row in enumerate(self._census.rows) if (row.micro_batch, row.rank) == here]

    def _blocked(self, micro_batch: int, inputs: Inputs | None) -> Tensor | None:
        table = self._tables[micro_batch]
        if not inputs or table.places is None:
            return None
        width, rows = table.ids.shape[1], self._own_rows(micro_batch)
        flat = [row * width + at for row, index in enumerate(rows) for at in inputs.get(index, ())]
        return torch.isin(table.places, torch.tensor(flat, dtype=torch.long, device=table.places.device))

    def _replay(
        self,
        index: int,
        selection: Selection,
        factor: float = 1,
        *,
        others: bool = False,
        blocked: Tensor | None = None,
    ) -> Replay:
        """A pass for the selected tokens, or for all `others` and the outputs that belong to no token."""
        table = self._tables[index]
        kept = table.mask(selection) != others
        cotangents = list(table.recorded.cotangents)
        for output, cotangent in enumerate(cotangents):
            if cotangent is not None:
                keep = kept if output in table.per_token else torch.tensor(others)
                # A product with the mask would keep a NaN.
                cotangents[output] = torch.where(keep.to(cotangent.device), cotangent * factor, 0)
        return Replay(table.recorded, cotangents, blocked)

    def _run(self, indices: Sequence[int], replays: Sequence[Replay]) -> list[Replayed]:
        results = self._backend.replay(replays, self._ranks.agree)
        for index, result in zip(indices, results, strict=True):
            table = self._tables[index]
            difference = output_difference(table, result) if result.same_inputs else math.inf
            result.same_inputs, self._own_difference = difference <= MOST_NOISE, max(self._own_difference, difference)
            table.embedding_norms = on_host(table.by_input(result.embedding_norms))
        return results

    def _measure(self, results: Sequence[Replayed], weight_sq: float = 0.0) -> Measure:
        shard, compare = self._backend.gradient(), self._backend.layout.compare
        sums = compare(shard, self._remainder.shard)
        with_spike = sums[1] if self._remainder is self._spike else compare(shard, self._spike.shard)[1]
        strays = sum(not result.same_inputs for result in results)
        own = [*sums, [sum(with_spike), weight_sq * self._backend.topology.speaks, strays]]
        parts, differences = zip(*self._ranks.exchange((own, self._own_difference)), strict=True)
        squares, dots, distances, (spike, weight_sq, all_strays) = map(add, zip(*parts, strict=True))
        self.difference = max(differences)
        if all_strays:
            raise NotTheRecordedPass
        scale = self._loss_scale
        return Measure(
            norm=math.sqrt(sum(squares)) / scale,
            share=spike / (self.norm * scale) ** 2 if self.norm else 0.0,
            part=sum(dots) / (self._remainder_norm * scale) ** 2 if self._remainder_norm else 0.0,
            distance=math.sqrt(sum(distances)) / scale,
            weight=math.sqrt(weight_sq),
            layers=self._norms(squares),
            distance_layers=self._norms(distances),
        )

    def _norms(self, squares: Sequence[float]) -> tuple[float, ...]:
        return tuple(math.sqrt(square) / self._loss_scale for square in squares)


def _bad_rows(table: TokenTable, result: Replayed) -> Iterator[tuple[int, int, FirstBad]]:
    """Rows with a value that is not finite, each with a depth to order them by, and the place."""
    packed = table.places is not None and len(table.places) < len(table.ids)
    seen = {key: table.by_input(bad).any(dim=1).cpu() for key, bad in result.nonfinite.items()}
    forward = [(FirstBad(*key), rows) for key, rows in seen.items() if key[1] == "forward"]
    backward = [(FirstBad(*key), rows) for key, rows in seen.items() if key[1] == "backward"]
    forward.append((FirstBad("the output layers" if seen else None, "forward"), ~table.log_probs.isfinite().all(dim=1)))
    backward.append((FirstBad(None, "backward"), ~table.signal.isfinite().all(dim=1)))
    for depth, (where, rows) in enumerate(forward + backward):
        for row in rows.nonzero().flatten().tolist():
            yield row, depth if packed else 0, where

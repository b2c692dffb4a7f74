"""Probes on the real model. Every rank runs every pass; a rank with no selected token gives zero cotangents."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from gradloc._engine import signals
from gradloc._engine.gradients import Gradients
from gradloc._engine.parking import Parked
from gradloc._engine.ranks import Ranks
from gradloc._engine.recording import random_state, set_random_state
from gradloc._engine.tokens import Tokens
from gradloc._search.census import Census
from gradloc._search.probe import Inputs, Measure
from gradloc._search.selection import Selection, without

# Measured errors of G - G_S, as fractions of |G|, rounded up.
_RESOLUTION_16_BIT, _RESOLUTION_32_BIT = 4e-3, 2e-6


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Undo what extra passes do to random generators, to training modes, and to buffers such as running statistics."""
    state = random_state(device)
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        set_random_state(device, state)
        for module, training in modes:
            module.training = training
        for buffer, before in buffers:
            buffer.data.copy_(before)


class ModelProber:
    """It takes the gradient away from the parameters; `restore` gives it back."""

    def __init__(
        self,
        model: nn.Module,
        gradients: Gradients,
        ranks: Ranks,
        local: Sequence[Tokens],
        census: Census,
        loss_scale: float,
        layers: Sequence[float],
    ) -> None:
        self._model, self._gradients, self._ranks = model, gradients, ranks
        self._local, self._census, self._loss_scale = local, census, loss_scale
        low_precision = any(ranks.exchange(any(tokens.recording.low_precision for tokens in local)))
        self.resolution = _RESOLUTION_16_BIT if low_precision else _RESOLUTION_32_BIT
        self.passes = 0
        self._off_device = False
        # What the parameters hold now: the gradient of these tokens, or of all but those.
        self._held: Selection = ()
        self._replayed: tuple[Selection, Measure] | None = None
        self.layers = tuple(layers)
        """The spike's norm by layer."""
        if math.inf in self.layers:  # perhaps only because a float32 norm overflowed
            shard = gradients.shard()
            self.layers = self._norms(_add(ranks.exchange(gradients.compare(shard, shard)[0])))
        self.norm = math.sqrt(sum(layer * layer for layer in self.layers))
        self._spike_square = self._reference_square = (self.norm * loss_scale) ** 2
        self._remainder = self.norm  # what a rebase would make the reference's norm
        self._spike = self._reference = Parked(gradients)

    def keep_off_device(self) -> None:
        """For a device that has no room for a second gradient."""
        self._off_device = True
        self._spike.move_to_host()

    def restore(self) -> None:
        self._reference = self._spike
        self._spike.restore()

    def cost(self, selection: Selection, blocked: Inputs | None = None) -> int:
        return len(self._census.touched(self._missing(selection, blocked)))

    def probe(self, selection: Selection, blocked: Inputs | None = None) -> Measure:
        missing = self._missing(selection, blocked)
        if missing == selection:
            self._gradients.clear()
        self._held, self._replayed = (), None
        for index in self._census.touched(missing):
            self._run(index, self._local[index].mask(missing), around=self._blocking(index, blocked))
        self._held = () if blocked else selection
        weights = (tokens.weights[tokens.mask(selection)] for tokens in self._local)
        measure = self._measure(sum(float(each.square().sum()) for each in weights))
        self._remainder = measure.distance
        return measure

    def replay(self, removed: Selection) -> Measure:
        if self._replayed is None or self._replayed[0] != removed:
            self._discard()
            for index, tokens in enumerate(self._local):
                self._run(index, ~tokens.mask(removed), whole=True)
            self._replayed = removed, self._measure(0.0)
            self._remainder = self._replayed[1].norm
        return self._replayed[1]

    def rebase(self) -> None:
        # The spike leaves the device, so that the remainder and the next probe are all that is there.
        self._spike.move_to_host()
        if self._replayed is None:
            for ours, theirs in zip(self._gradients.shard(), self._reference.shard, strict=True):
                if ours is not None and theirs is not None:
                    ours.neg_().add_(theirs.to(ours.device))
        earlier = self._reference.shard
        self._reference = Parked(self._gradients)
        if self._off_device:
            self._reference.move_to_host()
        self._reference_square = (self._remainder * self._loss_scale) ** 2
        if self._replayed is None:
            # An expert that the probe did not reach has no gradient in it.
            pairs = zip(self._reference.shard, earlier, strict=True)
            self._reference.shard = [theirs if ours is None else ours for ours, theirs in pairs]
        self._discard()

    def inspect(self, micro_batch: int) -> dict[int, str | None] | None:
        tokens = self._local[micro_batch]
        self._discard()
        with signals.finding_nonfinite(self._model) as found:
            self._run(micro_batch, torch.zeros_like(tokens.live))
        if math.isfinite(self._measure(0.0).norm):
            return None
        rows = self._own_rows(micro_batch)
        sightings = [(rows[row], depth, layer) for row, depth, layer in _bad_rows(tokens, found)]
        first: dict[int, tuple[int, str | None]] = {}
        for row, depth, layer in sorted(sum(self._ranks.exchange(sightings), []), key=lambda each: each[:2]):
            first.setdefault(row, (depth, layer))
        # In a packed pass, attention can carry a NaN from its row to the others. The source shows it first.
        homes = {row: self._census.rows[row].rank for row in first}
        earliest = {rank: min(first[row][0] for row in first if homes[row] == rank) for rank in homes.values()}
        return {row: layer for row, (depth, layer) in first.items() if depth == earliest[homes[row]]}

    def _discard(self) -> None:
        self._gradients.clear()
        self._held, self._replayed = (), None

    def _missing(self, selection: Selection, blocked: Inputs | None) -> Selection:
        """What a probe has to run: gradients accumulate, so it can build on a last probe that it contains."""
        rest = without(selection, self._held)
        return rest if rest and not blocked and not without(self._held, selection) else selection

    def _own_rows(self, micro_batch: int) -> list[int]:
        here = (micro_batch, self._ranks.data_rank)
        return [index for index, row in enumerate(self._census.rows) if (row.micro_batch, row.rank) == here]

    def _blocking(self, micro_batch: int, inputs: Inputs | None) -> AbstractContextManager[None]:
        tokens = self._local[micro_batch]
        if not inputs or tokens.places is None:
            return nullcontext()
        width = tokens.ids.shape[1]
        flat = [
            row * width + at for row, index in enumerate(self._own_rows(micro_batch)) for at in inputs.get(index, ())
        ]
        chosen = torch.tensor(flat, dtype=torch.long, device=tokens.places.device)
        return signals.blocking(self._model, torch.isin(tokens.places, chosen))

    def _run(
        self, index: int, kept: Tensor, *, whole: bool = False, around: AbstractContextManager[None] | None = None
    ) -> None:
        """One pass with the cotangents of the `kept` tokens. An output that is not per token counts only if `whole`."""
        recording = self._local[index].recording
        cotangents: list[Tensor | None] = []
        for cotangent in recording.cotangents:
            if cotangent is not None and cotangent.shape == kept.shape:
                cotangent = torch.where(kept.to(cotangent.device), cotangent, 0)  # a product would keep NaN
            elif cotangent is not None and not whole:
                cotangent = torch.zeros_like(cotangent)
            cotangents.append(cotangent)
        with around or nullcontext(), self._ranks.model_pass(self._model):
            self.passes += 1
            recording.rerun(cotangents)

    def _measure(self, weight_sq: float) -> Measure:
        shard = self._gradients.shard()
        sums = self._gradients.compare(shard, self._reference.shard)
        versus_spike = sums if self._reference is self._spike else self._gradients.compare(shard, self._spike.shard)
        own = [*sums, [sum(each) for each in versus_spike], [weight_sq if self._ranks.peer == 0 else 0.0]]
        squares, dots, distances, spike, weights = map(_add, zip(*self._ranks.exchange(own), strict=True))
        scale = self._loss_scale
        return Measure(
            norm=math.sqrt(sum(squares)) / scale,
            share=spike[1] / self._spike_square if self._spike_square else 0.0,
            part=sum(dots) / self._reference_square if self._reference_square else 0.0,
            distance=math.sqrt(sum(distances)) / scale,
            weight=math.sqrt(weights[0]),
            layers=self._norms(squares),
            distance_layers=self._norms(distances),
        )

    def _norms(self, squares: Sequence[float]) -> tuple[float, ...]:
        return tuple(math.sqrt(square) / self._loss_scale for square in squares)


def _add(by_rank: Sequence[Sequence[float]]) -> list[float]:
    return [sum(values) for values in zip(*by_rank, strict=True)]


def _bad_rows(tokens: Tokens, found: dict[str, Tensor]) -> Iterator[tuple[int, int, str | None]]:
    """Rows with a non-finite activation, each with a depth to order them by, and the layer."""
    packed = tokens.places is not None and len(tokens.places) < len(tokens.ids)
    for depth, (layer, bad) in enumerate(found.items()):
        if tokens.places is not None and bad.shape == tokens.places.shape:
            for row in signals.by_input(bad, tokens.places, tokens.recording).any(dim=1).nonzero().flatten().tolist():
                yield row, depth if packed else 0, layer
    # The last layers, and the backward pass, show only in the outputs and in the input signal.
    late = ~tokens.log_probs.isfinite().all(dim=1) | ~tokens.signal().isfinite().all(dim=1).cpu()
    for row in late.nonzero().flatten().tolist():
        yield row, len(found) if packed else 0, None

"""Arithmetic on one rank's pieces of a gradient, or of the weights.

Every sum here is this rank's contribution: added over the world, it counts each element once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradloc._backends.devices import is_accelerator, on_device
from gradloc._backends.experts import Span

Shard = list[Tensor | None]
"""A view for each piece, with any shape and strides. It is None where a parameter has no gradient."""

# Elements at a time: on a CPU what stays in its cache, elsewhere what bounds the temporaries.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 17, 1 << 24
# The bits of a float32 that each 16-bit type lacks.
_LOST_BITS = {torch.bfloat16: 16, torch.float16: 13}


@dataclass(frozen=True)
class Piece:
    """The part of one parameter that this rank holds."""

    layer: str
    replicas: float
    """How many ranks hold this very piece."""
    experts: tuple[Span, ...] = field(default=(), kw_only=True)


class ShardLayout:
    """Which layer each piece belongs to. Its methods reduce a shard to numbers by layer."""

    def __init__(self, layers: Sequence[str], pieces: Sequence[Piece]) -> None:
        self.layers, self._pieces = list(layers), list(pieces)
        numbers = {name: index for index, name in enumerate(layers)}
        self._layer_numbers = torch.tensor([numbers[piece.layer] for piece in pieces], dtype=torch.long, device="cpu")
        self._fractions = torch.tensor([1 / piece.replicas for piece in pieces], dtype=torch.float64, device="cpu")
        self._on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def squares(self, shard: Shard, device: torch.device) -> Tensor:
        """Each layer's squared norm, as float64 on `device`. This is the quiet path: it never waits for the device."""
        home, dtype = next(((piece.device, piece.dtype) for piece in shard if piece is not None), (device, None))
        if home not in self._on_device:
            self._on_device[home] = on_device(self._layer_numbers, home), on_device(self._fractions, home)
        layers, fractions = self._on_device[home]
        nothing = torch.zeros(1, device=home, dtype=dtype)
        pieces = [nothing if piece is None or not piece.numel() else piece for piece in shard]
        pieces = [piece.coalesce().values() if piece.is_sparse else piece for piece in pieces]
        if not is_accelerator(home):
            # A CPU has no fused norm, and its dot product is several times faster than its norm.
            squares = torch.stack([_cpu_square(piece) for piece in pieces]).double()
        else:
            squares = torch.stack(torch._foreach_norm(pieces, 2, dtype=torch.float32)).double().square()
        return on_device(fractions.new_zeros(len(self.layers)).index_add_(0, layers, squares * fractions), device)

    def compare(self, probe: Shard, reference: Shard) -> list[list[float]]:
        """For each layer: |probe|^2, <probe, reference> and |reference - probe|^2, in one read of both."""
        totals = self._compare(probe, reference, torch.float32)
        # Squares of finite numbers overflow float32 from 2e19 up.
        return (self._compare(probe, reference, torch.float64) if totals.isinf().any() else totals).tolist()

    def _compare(self, probe: Shard, reference: Shard, dtype: torch.dtype) -> Tensor:
        sums, places = [], []
        for index, pair in enumerate(zip(probe, reference, strict=True)):
            for ours, theirs in _flat_chunks(pair, dtype):
                difference = theirs - ours
                sums += [ours.dot(ours), ours.dot(theirs), difference.dot(difference)]
                places.append(index)
        totals = torch.zeros(len(self.layers), 3, dtype=torch.float64, device="cpu")
        if sums:
            values = torch.stack([each.to(sums[0].device) for each in sums]).cpu().double().view(-1, 3)
            totals.index_add_(0, self._layer_numbers[places], values * self._fractions[places, None])
        return totals.T

    def expert_squares(self, shard: Shard, layer: str) -> dict[int | None, float]:
        """One layer's squared norm by expert. What belongs to no expert is under None."""
        totals: dict[int | None, float] = {None: 0.0}
        for piece, view in zip(self._pieces, shard, strict=True):
            if piece.layer == layer and view is not None:
                flat = view.reshape(-1)
                parts = [flat, *(flat[start:stop] for _, start, stop in piece.experts)]
                norms = torch.stack(torch._foreach_norm(parts, 2, dtype=torch.promote_types(flat.dtype, torch.float)))
                whole, *squares = (norms.double().square() / piece.replicas).tolist()
                totals[None] += max(whole - sum(squares), 0)
                for (expert, _, _), square in zip(piece.experts, squares, strict=True):
                    totals[expert] = totals.get(expert, 0.0) + square
        return totals

    def grain(self, weights: Shard, direction: Shard, norm: float, computed_in: torch.dtype) -> float:
        """The variance that `move_along` puts on the distance moved, divided by that distance.

        With u = direction / norm, a move of h u has a variance of at most h |u| times each weight's spacing.
        """
        total = 0.0
        for piece, fraction, along in zip(weights, self._fractions.tolist(), direction, strict=True):
            if piece is not None and along is not None:
                spacing = 2.0 ** (_lost_bits(piece, computed_in) - 23)
                chunks = _flat_chunks((piece, along), torch.float32)
                total += fraction * spacing * float(sum(w.abs().dot((u / norm).abs() ** 3) for w, u in chunks))
        return total

    def sample(self, shard: Shard, sizes: Sequence[int], stride: int) -> Tensor:
        """Every `stride`th element of the pieces whose size is not 0, end to end. A missing piece counts as zeros."""
        like = next(piece for piece in shard if piece is not None)
        pairs = [(piece, size) for piece, size in zip(shard, sizes, strict=True) if size]
        pieces = [like.new_zeros(size // stride) if piece is None else _every(piece, stride) for piece, size in pairs]
        return torch.cat(pieces).float()

    def sample_fractions(self, sizes: Sequence[int], stride: int) -> Tensor:
        """For each element of a sample, this rank's part in it."""
        return self._fractions.float().repeat_interleave(torch.tensor(sizes, device="cpu") // stride)

    def scale(self, shard: Shard, factors: Mapping[str, float]) -> None:
        """Multiply the named layers in place."""
        pairs = zip(self._pieces, shard, strict=True)
        chosen = [(view, factors[piece.layer]) for piece, view in pairs if view is not None and piece.layer in factors]
        if chosen:
            torch._foreach_mul_([view for view, _ in chosen], [factor for _, factor in chosen])


def size_in_bytes(shard: Shard) -> int:
    return sum(piece.nbytes for piece in shard if piece is not None)


def subtract_from(reference: Shard, shard: Shard) -> None:
    """Turn `shard` into `reference - shard`, in place."""
    for ours, theirs in zip(shard, reference, strict=True):
        if ours is not None and theirs is not None:
            for mine, other in zip(_chunks(ours, ours), _chunks(theirs, ours), strict=True):
                mine.neg_().add_(other.to(mine.device))


def move_along(weights: Shard, origin: Shard, direction: Shard, step: float, computed_in: torch.dtype) -> None:
    """Set `weights` to `origin + step * direction`, for a pass that rounds them to `computed_in`.

    Rounding to nearest would undo most of a small move, so it rounds at random, up or down in proportion. The noise is
    the same at every call and on every rank. It starts from the origin as the recorded pass rounded it, so that a
    weight that does not move adds no noise.
    """
    generators: dict[torch.device, torch.Generator] = {}
    for index, (target, start, along) in enumerate(zip(weights, origin, direction, strict=True)):
        if target is None or start is None or along is None:
            continue
        device, lost = target.device, _lost_bits(target, computed_in)
        generator = generators.setdefault(device, torch.Generator(device)).manual_seed(index)
        for chunk, base, part in zip(*(_chunks(each, target) for each in (target, start, along)), strict=True):
            wide = torch.float32 if lost else torch.promote_types(chunk.dtype, torch.float32)
            base, move = base.to(device, wide), step * part.to(device, wide)
            if lost:
                noise = torch.randint(1 << lost, move.shape, generator=generator, dtype=torch.int32, device=device)
                chunk.copy_(_rounded(_rounded(base, lost, 1 << lost - 1) + move, lost, noise))
            else:
                chunk.copy_(base + move)


def _lost_bits(weights: Tensor, computed_in: torch.dtype) -> int:
    return _LOST_BITS.get(weights.dtype) or _LOST_BITS.get(computed_in, 0)


def _rounded(values: Tensor, lost: int, carry: Tensor | int) -> Tensor:
    """Add `carry` to the last bits of each float32, and then clear the `lost` ones."""
    return ((values.contiguous().view(torch.int32) + carry) & -(1 << lost)).view(torch.float32)


def _every(piece: Tensor, stride: int) -> Tensor:
    if (count := piece.numel() // stride) and piece.is_contiguous():  # the same in one call, of which there are many
        return piece.as_strided((count,), (stride,), piece.storage_offset() + stride - 1)
    return piece.reshape(-1)[stride - 1 :: stride]


def _cpu_square(piece: Tensor) -> Tensor:
    if piece.numel() <= 8 * _CPU_CHUNK:
        flat = piece.reshape(-1).float()
        return flat.dot(flat)
    return torch.stack([_cpu_square(chunk) for chunk in piece.reshape(-1).split(8 * _CPU_CHUNK)]).sum()


def _chunks(piece: Tensor, like: Tensor) -> Sequence[Tensor]:
    """Views along the first dimension, which exist whatever the strides. Their size suits the device of `like`."""
    if not piece.numel():
        return []
    piece, most = torch.atleast_1d(piece), _DEVICE_CHUNK if is_accelerator(like.device) else _CPU_CHUNK
    return piece.split(max(most * len(piece) // piece.numel(), 1))


def _flat_chunks(pieces: Sequence[Tensor | None], dtype: torch.dtype) -> Iterator[list[Tensor]]:
    """Matching chunks of the pieces, on the device of the first. A missing piece counts as zeros."""
    like = next((piece for piece in pieces if piece is not None), None)
    if like is None:
        return
    nothing = torch.zeros((), dtype=dtype, device=like.device).expand(like.shape)
    for chunks in zip(*(_chunks(nothing if piece is None else piece, like) for piece in pieces), strict=True):
        yield [chunk.to(like.device, dtype).reshape(-1) for chunk in chunks]

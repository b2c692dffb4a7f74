"""How far a batch's updates have moved the policy, with no extra pass and no ratio to read it from.

Let D be the change of the weights, and G the next batch's gradient, with cotangents c. Then <G, D> is the sum of c
times the change of each token's log-prob. Over tokens that the policy samples, those changes have a mean of zero and a
mean square of twice the KL divergence. So <G, D>^2 / (2 |c|^2) estimates that divergence, with one degree of freedom.
A run that learns also makes that product negative, by its gain. So only positive products count, and they count twice.

The same product with the gradient that led to D, over the root of its number of tokens, is a lower bound on how far its
own tokens moved. That one is still there when the update has left the next batch nothing to learn from.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._backends.devices import on_device
from gradloc._backends.shards import Shard

_SAMPLE = 1 << 20  # elements on each rank


class UpdateSize:
    """It keeps an even sample of this rank's weights from one batch to the next."""

    SIZE = 3

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sizes: list[int] = []
        self._stride = 1
        self._before: tuple[Tensor, Tensor, Tensor] | None = None  # the weights, the gradient and its loss scale
        self._unit = 0.0
        self._fractions = torch.zeros(0)

    def sums(self, gradient: Shard, loss_scale: Tensor) -> Tensor:
        """At a batch's first step, this rank's part of <G, D>, of its sampling variance, and of the bound's product."""
        layout, device = self._backend.layout, loss_scale.device
        if self._before is None:
            self._sizes = [0 if piece is None else piece.numel() for piece in gradient]
            self._stride = sum(self._sizes) // _SAMPLE | 1  # an odd stride does not keep to one column of a matrix
        if not any(self._sizes) or all(piece is None for piece in gradient):
            return torch.zeros(self.SIZE, dtype=torch.float64, device=device)
        stride = self._stride
        weights, grads = (layout.sample(each, self._sizes, stride) for each in (self._backend.weights(), gradient))
        scale = loss_scale.reshape(()).clone()
        if self._before is None:
            self._before = weights, grads, scale
            self._fractions = on_device(layout.sample_fractions(self._sizes, stride), grads.device)
            return torch.zeros(self.SIZE, dtype=torch.float64, device=device)
        (change, earlier, earlier_scale), self._before = self._before, (weights, grads, scale)
        # The old samples are not needed again, so all of this is done in their place.
        bound = earlier.mul_(change.neg_().add_(weights)).mul_(self._fractions).sum()
        product = torch.mul(change.mul_(grads), self._fractions, out=earlier).sum()
        variance = (stride - 1) * earlier.mul_(change).sum()
        # An offloaded gradient lies on the host, which would have to wait for the scale. So the sums go to it.
        sums = on_device(stride * torch.stack([product, variance, bound]).double(), device)
        return sums / torch.stack([scale, scale.square(), earlier_scale])

    def estimated_kl(self, sums: Sequence[float], cotangents: float, tokens: float) -> float | None:
        """`cotangents` is their norm. Call it once for each call of `sums`."""
        (product, variance, earlier), unit, self._unit = sums, self._unit, cotangents * math.sqrt(tokens)
        estimates = [2 * max(max(product, 0) ** 2 - variance, 0) / cotangents**2] if product and cotangents else []
        estimates += [(earlier / unit) ** 2] if earlier and unit else []
        return max((each / 2 for each in estimates if math.isfinite(each)), default=None)

"""The quiet path: everything that one optimizer step needs from all ranks, in one collective and one wait."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from gradloc._backends.base import Backend, Topology
from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.shards import Shard
from gradloc._batch import PER_TOKEN_EVIDENCE
from gradloc._log import Log
from gradloc._measure.flat import FlatTokens
from gradloc._measure.health import Health
from gradloc._measure.step_sums import StepSums, step_sums
from gradloc._measure.update_size import UpdateSize
from gradloc._probe.collectives import Collectives

# Beyond this |cotangent| / weight, an overflow under a loss scale is the token's doing and not the scale's.
_ORDINARY_LOAD = 50.0


class Scaler(Protocol):
    """The part of `torch.amp.GradScaler` that GradLoc uses."""

    def is_enabled(self) -> bool: ...
    def scale(self, outputs: Tensor, /) -> Tensor: ...
    def get_backoff_factor(self) -> float: ...
    def update(self, new_scale: float, /) -> None: ...


@dataclass(frozen=True, kw_only=True)
class PassSums:
    """This rank's sums that need the passes but not the gradient. Each is computed once, when it is first used."""

    topology: Topology
    passes: Sequence[RecordedPass]
    health: Health = field(compare=False)  # every batch's gives the same sums
    scaler: Scaler | None
    usual_advantage: float
    fresh: bool  # no update has been made since the rows were sampled
    held_out: bool  # there has been one, but not on these rows

    def launch(self) -> None:
        """Compute them now. What fails here fails again when it is used, and is logged then."""
        with suppress(Exception):
            _ = self.of_step, self.of_health

    @cached_property
    def loss_scale(self) -> Tensor:
        one = torch.ones((), device=self.passes[0].device)
        return (one if self.scaler is None else self.scaler.scale(one)).double()  # `get_scale` would wait

    @cached_property
    def of_step(self) -> Tensor:
        return step_sums(self.passes, self._flat, self.usual_advantage, self.topology.data_size)

    @cached_property
    def of_health(self) -> Tensor:
        rank = self.topology.data_rank
        return self.health.sums(self.passes, self._flat, rank, fresh=self.fresh, held_out=self.held_out)

    @cached_property
    def _flat(self) -> FlatTokens | None:
        return FlatTokens(self.passes, self.loss_scale) if self.topology.speaks else None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One optimizer step, summed over all ranks."""

    layers: tuple[float, ...]  # the gradient's norm in each, without the loss scale
    sums: StepSums
    loss_scale: float
    host_norm: float
    wants_profile: bool
    health: list[float] | None
    update: list[float] | None

    @property
    def norm(self) -> float:
        return math.hypot(*self.layers)


def measure_step(
    backend: Backend, own: PassSums, update: UpdateSize, log: Log, *, host_norm: Tensor | float, wants_profile: bool
) -> Measurement | None:
    """None if some rank could not do its part. That rank still joins the collective, and rank 0 gives the warning.

    Args:
        host_norm: what the host's own clipping found at the step before.
        wants_profile: rank 0's wish counts, since it rests on that rank's clock.
    """
    device, topology, guard, ranks = backend.device, backend.topology, backend.guard, Collectives(backend)
    gradient: Shard = []
    sizes = [5, len(backend.layout.layers), len(fields(StepSums)), own.health.size, update.SIZE]
    vector = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
    (measured, watched, scale, norm, wish), squares, sums, health_sums, update_sums = vector.split(sizes)
    with guard:
        if not own.passes:
            raise RuntimeError("no forward pass of this step went through GradLoc's hooks")
        gradient = backend.gradient()
        squares += backend.layout.squares(gradient, device)
        scale += on_device(own.loss_scale, device)
        norm += host_norm
        wish += float(wants_profile and topology.rank == 0)
        sums += on_device(own.of_step, device)
        sums[-3:-1] = squares[-2:].flip(0) / scale**2
    if (error := guard.take_error()) is None:
        measured += 1
        with log.surviving("could not compute the health metrics"):
            health_sums += on_device(own.of_health, device)
            if own.fresh:
                update_sums += update.sums(gradient, scale)
            watched += 1
            if misfit := own.passes[0].routes.misfit:
                log.once_for_all("cannot use the rollout's routes", misfit)

    # Over the world: shards add up to the gradient, and data-parallel ranks' tokens to the mini-batch.
    values = iter(ranks.add_up(vector))
    (able, healthy_ranks, scales, norms, wishes), layers, *totals = ([next(values) for _ in range(n)] for n in sizes)
    if able < topology.size:
        errors = [f"rank {rank}: {each}" for rank, each in enumerate(ranks.exchange(error)) if each is not None]
        log.once_for_all("could not measure a step, and applies such steps unchecked", errors[0])
        return None
    whole, loss_scale = healthy_ranks == topology.size, scales / topology.size
    return Measurement(
        layers=tuple(math.sqrt(square) / loss_scale for square in layers),
        sums=replace(StepSums(*totals[0]), group_sq=own.health.largest_group(totals[1])),
        loss_scale=loss_scale,
        host_norm=norms / topology.size,
        wants_profile=wishes > 0,
        health=totals[1] if whole else None,
        update=totals[2] if whole and own.fresh else None,
    )


def routine_overflow(passes: Sequence[RecordedPass], loss_scale: float) -> bool:
    """Whether nothing on this rank but the loss scale can have made the gradient non-finite."""
    for recorded in (each for each in passes if each.outputs):  # a pipeline's earlier stages have none
        batch, counted = recorded.batch, recorded.batch.weights > 0
        given = [recorded.log_probs, batch.weights, *(getattr(batch, name) for name in PER_TOKEN_EVIDENCE)]
        if not all(bool(each[counted].isfinite().all()) for each in given if each is not None):
            return False
        # A cotangent that overflowed is at least the largest float16. No scale gives one to a masked position.
        pulls = sum((each.abs() for each in recorded.per_token_cotangents()), torch.zeros_like(batch.weights))
        too_large = pulls.nan_to_num(0, torch.finfo(torch.float16).max) > _ORDINARY_LOAD * loss_scale * batch.weights
        if bool(too_large[counted].any()) or not bool(pulls[~counted].isfinite().all()):
            return False
    return True

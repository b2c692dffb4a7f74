"""The quiet path: everything that one optimizer step needs from all ranks, in one collective and one wait."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import NEGLIGIBLE_ADVANTAGE, PER_TOKEN_EVIDENCE
from gradloc._detect.health import Health
from gradloc._detect.trigger import Mass
from gradloc._log import Log
from gradloc._probe.collectives import Collectives

# Beyond this |cotangent| / weight, an overflow under a loss scale is the token's doing and not the scale's.
_ORDINARY_LOAD = 50.0


@dataclass(frozen=True)
class Measurement:
    """One optimizer step, summed over all ranks."""

    layers: tuple[float, ...]  # the gradient's norm in each, without the loss scale
    mass: Mass
    loss_scale: float
    health: list[float] | None
    host_norm: float  # what the host's own clipping found at the step before

    @property
    def norm(self) -> float:
        return math.hypot(*self.layers)


def measure_step(
    backend: Backend,
    recordings: Sequence[RecordedPass],
    log: Log,
    *,
    scaler: "torch.amp.GradScaler | None",
    host_norm: Tensor | float,
    advantage_level: float,
    health_sums: Callable[[], Tensor],
) -> Measurement | None:
    """None if some rank could not do its part. That rank still joins the collective."""
    device, ranks = recordings[0].device, backend.topology
    sizes = [2, 2, len(backend.layout.layers), len(fields(Mass)), Health.SIZE]
    vector = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
    done, (scale, host), squares, mass, health = vector.split(sizes)
    with log.surviving("could not measure the gradient"):
        scale += 1.0 if scaler is None else scaler.scale(torch.ones((), device=device))  # `get_scale` would wait
        host += host_norm
        squares += backend.layout.squares(backend.gradient(), device)
        if ranks.speaks:
            mass += _mass(recordings, scale, advantage_level, ranks.data_size)
        done[:1] += 1
    with log.surviving("could not compute the early warnings"):
        if ranks.speaks:
            health += health_sums()
        done[1:] += 1

    # Over the world: shards add up to the gradient, and data-parallel ranks' tokens to the mini-batch.
    values = iter(Collectives(backend).add_up(vector))
    (measured, watched), (scales, hosts), layers, masses, sums = ([next(values) for _ in range(size)] for size in sizes)
    if measured < ranks.size:
        return None
    factor = scales / ranks.size
    norms = tuple(math.sqrt(square) / factor for square in layers)
    return Measurement(norms, Mass(*masses), factor, sums if watched == ranks.size else None, hosts / ranks.size)


def _mass(recordings: Sequence[RecordedPass], loss_scale: Tensor, advantage_level: float, data_size: int) -> Tensor:
    weights = torch.cat([each.batch.weights.flatten() for each in recordings]).double()
    pulls = torch.cat([_pull(each).flatten() for each in recordings]).double() / loss_scale
    advantages = [each.batch.advantages for each in recordings]
    counted, loads = weights > 0, (pulls / weights).nan_to_num(1)
    drive = loads if advantages[0] is None else torch.cat([each.flatten() for each in advantages if each is not None])
    drive = torch.where(counted, drive.double().abs(), 0)
    activity = torch.where(drive > NEGLIGIBLE_ADVANTAGE * advantage_level, 1, loads.clamp(max=1))
    activity = torch.where(counted, activity, 0)
    weights = torch.where(counted, weights, 0) / data_size
    terms = [counted.double(), weights, weights**2, activity**2, (activity * weights) ** 2, drive**2, drive**4]
    return torch.stack(terms).sum(dim=1)


def _pull(recording: RecordedPass) -> Tensor:
    """The size of each token's cotangents."""
    return sum((each.abs() for each in recording.per_token_cotangents()), torch.zeros_like(recording.batch.weights))


def routine_overflow(recordings: Sequence[RecordedPass], loss_scale: float) -> bool:
    """Whether nothing on this rank but the loss scale can have made the gradient non-finite."""
    for recording in recordings:
        batch, counted = recording.batch, recording.batch.weights > 0
        given = [recording.log_probs, *(getattr(batch, name) for name in PER_TOKEN_EVIDENCE)]
        if not all(bool(each[counted].isfinite().all()) for each in given if each is not None):
            return False
        if batch.advantages is not None and not bool(batch.advantages.isfinite().all()):
            return False
        # A cotangent that overflowed is at least the largest float16.
        pulls = _pull(recording).nan_to_num(0, torch.finfo(torch.float16).max)
        if bool((pulls > _ORDINARY_LOAD * loss_scale * batch.weights)[counted].any()):
            return False
    return True

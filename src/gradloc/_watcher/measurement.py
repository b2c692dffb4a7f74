"""The quiet path: everything that one optimizer step needs from all ranks, in one collective and one wait."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradloc._backends.base import Backend, Topology
from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.shards import Shard
from gradloc._batch import PER_TOKEN_EVIDENCE
from gradloc._log import Log
from gradloc._measure import step_sums
from gradloc._measure.health import HealthSums, largest_group
from gradloc._measure.pieces import PIECE, Conditions, tiles
from gradloc._measure.reduction import Reduction
from gradloc._measure.step_sums import StepSums
from gradloc._measure.update_size import UpdateSize
from gradloc._probe.collectives import Collectives
from gradloc._watcher.update_checks import UpdateChecks

# Beyond this |cotangent| / weight, an overflow under a loss scale is the token's doing and not the scale's.
_ORDINARY_COEFFICIENT = 50.0


class Scaler(Protocol):
    """The part of `torch.amp.GradScaler` that GradLoc uses."""

    def is_enabled(self) -> bool: ...
    def scale(self, outputs: Tensor, /) -> Tensor: ...
    def get_backoff_factor(self) -> float: ...
    def update(self, new_scale: float, /) -> None: ...


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """All that a step's sums depend on, apart from its passes."""

    topology: Topology
    conditions: Conditions
    scaler: Scaler | None  # only one that is enabled
    number: int  # of the optimizer step, counted alike on all ranks

    def begin(self, device: torch.device) -> Reduction:
        one = torch.ones((), device=device)
        loss_scale = one if self.scaler is None else self.scaler.scale(one)  # `get_scale` would wait
        return Reduction(self.topology, self.conditions, loss_scale.double(), self.number)


class StepReducer:
    """Reduces each pass to its sums after its backward half, while the device is still busy with that.

    A loop tells its step's context only at the end, so these sums rest on a guess. If the guess or the passes turn out
    otherwise, the step is summed again from what is kept for a search, in no more memory. The next step then waits.
    """

    def __init__(self) -> None:
        self._guess: StepContext | None = None
        self._reduction: Reduction | None = None
        self._summed: set[RecordedPass] = set()
        self._guesses_well = self._usable = True

    def add(self, recorded: RecordedPass, guess: StepContext) -> None:
        """It never raises. What fails here fails again in `finish`, and is logged then."""
        self._guess = self._guess or guess
        # A second backward pass has changed cotangents that are already in the sums.
        usable, self._usable = self._usable and self._guesses_well and recorded not in self._summed, False
        if usable:
            with suppress(Exception):
                self._reduction = self._reduction or self._guess.begin(recorded.device)
                self._reduction.add(recorded)
                self._summed.add(recorded)
                self._usable = True

    def finish(self, passes: Sequence[RecordedPass], context: StepContext) -> Reduction:
        reduction, self._guesses_well = self._reduction, self._guess == context
        if reduction is None or not (self._usable and self._guesses_well and self._summed == set(passes)):
            reduction = context.begin(passes[0].device)
            for recorded in passes:
                reduction.add(recorded)
        return reduction

    def reset(self) -> None:
        self._guess, self._reduction, self._summed, self._usable = None, None, set(), True


class Wishes(NamedTuple):
    """What the run's diagnosis asks of a step. Those of rank 0 count, since clocks and a loop's metrics may differ."""

    profile: bool
    blame: bool
    stop: bool


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One optimizer step, summed over all ranks."""

    layers: tuple[float, ...]  # the gradient's norm in each, without the loss scale
    sums: StepSums
    loss_scale: float
    has_scaler: bool
    host_norm: float
    wishes: Wishes
    health: list[float] | None
    update: list[float] | None
    along: list[float]
    checks: list[float] | None

    @property
    def norm(self) -> float:
        return math.hypot(*self.layers)

    @property
    def must_be_withheld(self) -> bool:
        """Whatever the remedy. A loss scaler skips such a step by itself, and has to see it to lower its scale."""
        return not math.isfinite(self.norm) and not self.has_scaler


@dataclass(frozen=True)
class Unmeasured:
    """A step in which some rank could not do its part."""

    finite: bool  # whether its gradient is, as far as any rank could read it


class Meter:
    """Measures one optimizer step after another."""

    def __init__(self, backend: Backend, log: Log) -> None:
        self._backend, self._log, self._ranks = backend, log, Collectives(backend)
        self.reducer, self.update_size, self.checks = StepReducer(), UpdateSize(backend), UpdateChecks(backend)
        self._vector = torch.zeros(0, dtype=torch.float64, device="cpu")
        self._sizes: list[int] = []

    def prepare(self) -> None:
        """Allocate the collective's vector ahead, so that a rank that runs out of memory can still take part."""
        backend = self._backend
        of_health = HealthSums.size(backend.topology.data_size)
        self._sizes = [7, len(backend.layout.layers), step_sums.SIZE, of_health, UpdateSize.SIZE, UpdateChecks.SIZE]
        if (len(self._vector), self._vector.device) != (sum(self._sizes), backend.device):
            self._vector = torch.zeros(sum(self._sizes), dtype=torch.float64, device=backend.device)

    def measure(
        self,
        passes: Sequence[RecordedPass],
        context: StepContext,
        *,
        held_out: bool,
        host_norm: Tensor | float,
        wishes: Wishes,
        along: Tensor | None,
        accumulated: Tensor | None,
    ) -> Measurement | Unmeasured:
        """A rank that fails still joins the collective, and rank 0 gives the warning.

        Args:
            held_out: there has been an update since the rows were sampled, but not on these rows.
            host_norm: what the host's own clipping found at the step before.
            along: values of this rank alone, to be read in the same wait.
            accumulated: the recorder's sums.
        """
        self.prepare()
        backend, log, topology, fresh = self._backend, self._log, context.topology, context.conditions.fresh
        device, vector = self._vector.device, self._vector.zero_()
        flags, squares, for_trigger, for_health, for_update, for_checks = vector.split(self._sizes)
        measured, watched, scale, norm, *wished = flags
        with backend.guard:
            gradient = self._read_gradient(squares)
            if not passes:
                raise RuntimeError("no forward pass of this step went through GradLoc's hooks")
            if backend.guard.error is None:
                reduction = self.reducer.finish(passes, context)
                scale += on_device(reduction.loss_scale, device)
                norm += host_norm
                for flag, wish in zip(wished, wishes, strict=True):
                    if wish and topology.rank == 0:
                        flag += 1
                for_trigger += on_device(reduction.for_trigger(), device)
        self.reducer.reset()
        if (error := backend.guard.take_error()) is None:
            measured += 1
            with reduction.health_guard:
                for_health += on_device(reduction.for_health(held_out=held_out), device)
                if fresh:
                    for_update += self.update_size.sums(gradient, scale)
                for_checks += self.checks.sums(passes, gradient, accumulated, context.conditions, scale, context.number)
                if misfit := passes[0].routes.misfit:
                    log.once_for_all("cannot use the rollout's routes", misfit)
            if reduction.health_guard.error is None:
                watched += 1
            else:
                log.once("could not compute the health metrics", reduction.health_guard.error)

        # Over the world: shards add up to the gradient, and data-parallel ranks' tokens to the mini-batch.
        # A rank that could not measure may be short of memory, so it reads only what decides the step.
        values = iter(self._ranks.add_up(vector, along, first=None if error is None else len(flags) + len(squares)))
        (able, with_health, scales, norms, *granted), layers, sums, health, update, checks = (
            list(islice(values, size)) for size in self._sizes
        )
        if able < topology.size:
            errors = [f"rank {rank}: {each}" for rank, each in enumerate(self._ranks.exchange(error)) if each]
            log.once_for_all("could not measure a step, and only checks that such steps are finite", errors[0])
            self.update_size = UpdateSize(backend)  # some ranks have sampled this step's weights, and some not
            return Unmeasured(finite=math.isfinite(sum(layers)))
        whole, loss_scale = with_health == topology.size, scales / topology.size
        return Measurement(
            layers=tuple(math.sqrt(square) / loss_scale for square in layers),
            sums=step_sums.read(sums, [square / loss_scale**2 for square in layers], largest_group(health)),
            loss_scale=loss_scale,
            has_scaler=context.scaler is not None,
            host_norm=norms / topology.size,
            wishes=Wishes(*map(bool, granted)),
            along=list(values),
            health=health if whole else None,
            update=update if whole and fresh else None,
            checks=checks if whole else None,
        )

    def _read_gradient(self, squares: Tensor) -> Shard:
        """Add each layer's squared norm. If that fails, they still end up NaN for a gradient that is not finite."""
        gradient = self._backend.gradient()
        try:
            squares += self._backend.layout.squares(gradient, squares.device)
        except Exception:
            # The extremes need no copy and cannot overflow. Times 0, they are NaN unless they are finite.
            for piece in (each for each in gradient if each is not None and each.numel()):
                squares += on_device(piece.amin() * 0 + piece.amax() * 0, squares.device)
            raise
        return gradient


def routine_overflow(passes: Sequence[RecordedPass], loss_scale: float) -> bool:
    """Whether nothing on this rank but the loss scale can have made the gradient non-finite."""
    for recorded in (each for each in passes if each.outputs):  # a pipeline's earlier stages have none
        batch = recorded.batch
        given = [recorded.log_probs, batch.weights, *(getattr(batch, name) for name in PER_TOKEN_EVIDENCE)]
        for tile in tiles(batch.weights.shape, PIECE):
            weights = batch.weights[tile]
            counted, limit = weights > 0, _ORDINARY_COEFFICIENT * loss_scale * weights
            if not all(bool(each[tile][counted].isfinite().all()) for each in given if each is not None):
                return False
            # A cotangent that overflowed is at least the largest float16. No scale gives one to a masked position.
            sizes = sum((each[tile].abs() for each in recorded.per_token_cotangents()), torch.zeros_like(weights))
            too_large = sizes.nan_to_num(0, torch.finfo(torch.float16).max) > limit
            if bool(too_large[counted].any()) or not bool(sizes[~counted].isfinite().all()):
                return False
    return True

"""Record the passes of Megatron's schedule, and replay any of them through it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from gradloc._backends import activations, memory
from gradloc._backends.base import Backend, Objective, PassFailed, Replay, Replayed, Topology
from gradloc._backends.guard import Guard
from gradloc._backends.lockstep import Lockstep
from gradloc._backends.megatron import routers, state
from gradloc._backends.megatron.model import Model, add_over_peers
from gradloc._backends.megatron.parking import ParkedCopy
from gradloc._backends.megatron.passes import OUTPUT_LAYERS, Cut, Forward, MegatronPass, Rerun, Unrecorded, Visits
from gradloc._backends.operations import Operations
from gradloc._backends.outside import OutsideGradients
from gradloc._backends.reach import Reach
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.shards import Shard
from gradloc._backends.side_effects import OwnGenerators
from gradloc._batch import MicroBatch

T = TypeVar("T")
Describe = Callable[[Any, int], tuple[MicroBatch, Cut]]
"""From one of the host's micro-batches, and how many the step has."""


@dataclass(frozen=True, kw_only=True)
class _Step:
    """What the latest run of the schedule in training has left for its replays."""

    schedule: Callable[..., Any]
    routers: state.RouterState  # as they were before it
    of_routers: Tensor | None  # the cotangent of their losses
    device: torch.device
    activation_bytes: int


class MegatronBackend(Backend):
    """Chunks under Megatron's DistributedDataParallel, with any mix of its kinds of parallelism."""

    def __init__(self, chunks: Sequence[nn.Module], optimizer: Any) -> None:
        self._model = model = Model(chunks, optimizer)
        self.layout, self.vocabulary = model.layout, model.vocabulary
        self.topology = Topology(
            rank=dist.get_rank(),
            size=dist.get_world_size(),
            data_rank=parallel_state.get_data_parallel_rank(),
            data_size=parallel_state.get_data_parallel_world_size(),
            speaks=model.chunks[-1].is_last and parallel_state.get_tensor_and_context_parallel_group().rank() == 0,
        )
        self._step: _Step
        self._buffers_in_use = False
        self._weights_are_new = self._gathered_new_weights = False
        self.guard, self.peak = Guard(), memory.StepPeak()
        self._generators, self._operations = OwnGenerators(), Operations((), ())
        self._outside, self._outside_gradients = list[Tensor](), OutsideGradients()

    @property
    def device(self) -> torch.device:
        return next(self._model.chunks[0].wrapped.parameters()).device

    def record(self, schedule: Callable[..., T], describe: Describe, **options: Any) -> tuple[T, list[MegatronPass]]:
        """Run all passes of a step, as `schedule(**options)` would. They are whole unless the guard has an error."""
        model, guard, visits, totals = self._model, self.guard, Visits(self.guard), list[Tensor]()
        forwards, passes, before = list[Forward](), dict[int, MegatronPass](), None
        host_step, count = options.pop("forward_step_func"), options.pop("num_microbatches")
        sources, finalize = options.pop("data_iterator"), model.config.finalize_model_grads_func
        schedule = partial(schedule, **options)
        with guard:
            self.peak.begin_step(self.device)
            self._generators.begin_step()
            if self._generators.must_look:
                self._generators.learn(self._reach([host_step]))
            before = state.RouterState(model.routers)

        def forward_step(indices: Iterator[int], wrapped: nn.Module, *args: Any) -> Any:
            if (index := next(indices)) == len(forwards):
                micro_batch = next(sources[0] if isinstance(sources, list) else sources)
                forwards.append(bound(host_step, micro_batch))
                with guard:
                    own = self._generators.of(host_step)
                    passes[index] = MegatronPass(model, guard, forwards[index], *describe(micro_batch, count), own)
            return passes[index].run(wrapped, visits, *args) if index in passes else forwards[index](wrapped, *args)

        def counting(chunks: Any, tokens: Tensor, **more: Any) -> None:
            finalize(chunks, tokens, **more)
            totals.append(tokens)

        with closing(visits), ExitStack() as stack:
            if model.config.calculate_per_token_loss:
                stack.enter_context(state.replaced(model.config, "finalize_model_grads_func", counting))
            result = self._run(schedule, forward_step, count)
        if before is not None:
            with guard:
                self._keep_step(list(passes.values()), schedule, before, totals)
        return result, list(passes.values())

    def _keep_step(
        self, passes: list[MegatronPass], schedule: Callable[..., Any], before: state.RouterState, totals: list[Tensor]
    ) -> None:
        # GradLoc takes the gradient for a mean over the data ranks. Megatron may also divide by a count of tokens.
        factor = self._part_in_reduction() / (totals[0].clamp(min=1) if totals else 1)
        for recorded in passes:
            recorded.cotangents = [None if each is None else each * factor for each in recorded.cotangents]
            recorded.signal = None if recorded.signal is None else recorded.signal * factor
        self._gathered_new_weights = False
        self.peak.end_step(self.device)
        self._step = _Step(
            schedule=schedule,
            routers=before,
            of_routers=routers.loss_factor() * factor if self._model.has_auxiliary_loss else None,
            device=passes[0].device,
            activation_bytes=max(each.activation_bytes for each in passes),
        )

    def complete(self, passes: Sequence[RecordedPass], agree: Callable[[], None]) -> None:
        """The routers' losses become one further output, as they are on other backends."""
        own = [each for each in passes if isinstance(each, MegatronPass) and not each.is_complete]
        if not own:
            return
        of_routers, group = self._step.of_routers, parallel_state.get_pipeline_model_parallel_group()
        parcel = [[(_moved(each.outputs, "cpu"), _moved(each.cotangents, "cpu")) for each in own]]
        losses = torch.stack([each.router_loss for each in own])
        agree()
        if group.size() > 1:
            dist.broadcast_object_list(parcel, parallel_state.get_pipeline_model_parallel_last_rank(), group)
        if of_routers is not None:
            add_over_peers(losses)
        for recorded, (outputs, cotangents), loss in zip(own, parcel[0], losses, strict=True):
            if of_routers is not None:
                outputs, cotangents = [*outputs, loss], [*cotangents, of_routers]
            recorded.outputs, recorded.cotangents = (_moved(each, recorded.device) for each in (outputs, cotangents))
            recorded.is_complete = True

    def gradient(self) -> Shard:
        return [piece.of(piece.parameter.main_grad) for piece in self._model.pieces]

    def weights(self) -> Shard:
        return [piece.of(piece.parameter) for piece in self._model.pieces]

    def weights_changed(self) -> None:
        # The other ranks' pieces come by a collective, which has to wait until the ranks have agreed to go on.
        self._weights_are_new = True

    def clear_gradient(self) -> None:
        self._clear_buffers()
        self._outside_gradients.clear()

    def _clear_buffers(self) -> None:
        for chunk in self._model.chunks:
            chunk.wrapped.zero_grad_buffer()
        self._buffers_in_use = False

    def park_gradient(self) -> ParkedCopy:
        needed = self.peak.of_a_pass(self._step.activation_bytes)
        parked = ParkedCopy(self.gradient(), self._step.device, needed, self._put_back)
        self._clear_buffers()
        return parked

    def end_probes(self, *, restore: bool) -> None:
        self._outside_gradients.release(restore=restore)

    def withhold(self) -> None:
        """For a step that is not applied. Its backward pass has already moved the routers' bias."""
        self._step.routers.restore_buffers()

    @contextmanager
    def undisturbed(self, *passes: RecordedPass, also: object = None) -> Iterator[None]:
        own = [each for each in passes if isinstance(each, MegatronPass)]
        self._generators.learn(reach := self._reach([*(each.host_forward for each in own), also]))
        inside = {id(each) for chunk in self._model.chunks for each in chunk.wrapped.parameters()}
        self._outside = [each for each in reach.leaves if id(each) not in inside]
        generators = [generator for each in own for generator in each.generators]
        with state.undisturbed(self._model, reach, passes[0].device, generators):
            self._operations = Operations(reach.tensors, self.gradient())
            try:
                yield
            finally:
                self._operations.restore_generators()
                self._operations, self._outside = Operations((), ()), []

    def _reach(self, forwards: Sequence[Any]) -> Reach:
        return Reach([*forwards, *(chunk.wrapped for chunk in self._model.chunks)])

    def by_position(self, values: Tensor, agree: Callable[[], None]) -> None:
        if self.topology.data_size < self.topology.size:
            agree()
            add_over_peers(values)

    def replay(self, replays: Sequence[Replay], agree: Callable[[], None]) -> list[Replayed]:
        backward = replays[0].cotangents is not None
        # The buffers are reduced in place, so a second backward pass cannot add to them.
        earlier = self.park_gradient() if backward and self._buffers_in_use else None
        reruns = [self._rerun(each) for each in (*replays, *self._fillers(replays))]
        if backward:
            self._outside_gradients.park(self._outside, copy=False)
        agree()
        with self._unwinding(agree) as lockstep, self._operations.undone():
            self._run_again(reruns, lockstep, backward=backward)
        if earlier is not None:
            for piece, before in zip(self.gradient(), earlier.shard, strict=True):
                assert piece is not None and before is not None
                piece.add_(before.to(piece.device))
        return [self._result(rerun, replay, agree) for rerun, replay in zip(reruns, replays, strict=False)]

    def differentiate(self, objectives: Sequence[Objective], scale: float, agree: Callable[[], None]) -> None:
        passes = [Unrecorded(each, scale / self._part_in_reduction()) for each in objectives]
        passes += [Unrecorded(objectives[-1], 0)] * self._missing(len(passes))
        self._outside_gradients.park(self._outside, copy=False)
        agree()
        with self._unwinding(agree) as lockstep, self._operations.undone(), routers.seeing_losses(lambda _: False):
            self._run_again(passes, lockstep, backward=True)

    @contextmanager
    def _unwinding(self, agree: Callable[[], None]) -> Iterator[Lockstep | None]:
        """Pipeline stages wait for each other at different points of a pass, so they cannot vote."""
        if self._model.config.pipeline_model_parallel_size == 1:
            lockstep = Lockstep(self.topology, self.device)
            with lockstep.of_pass(partial(state.abandon_pass, self._model), agree):
                yield lockstep
            return
        try:
            yield None
        except Exception as error:
            raise PassFailed.on(self.topology.rank, error) from error

    def _run(self, schedule: Callable[..., T], forward_step: Callable[..., Any], count: int, **options: Any) -> T:
        indices = [iter(range(count)) for _ in self._model.chunks]
        return schedule(
            forward_step_func=forward_step,
            data_iterator=indices if len(indices) > 1 else indices[0],
            num_microbatches=count,
            **options,
        )

    def _run_again(self, reruns: Sequence[Rerun | Unrecorded], lockstep: Lockstep | None, *, backward: bool) -> None:
        model, visits = self._model, Visits()

        def forward_step(indices: Iterator[int], wrapped: nn.Module, *args: Any) -> Any:
            return reruns[next(indices)].run(model.chunk_of(wrapped), visits, *args)

        if self._weights_are_new:
            self._gather_weights()
            self._gathered_new_weights = True
        self._step.routers.restore_buffers()
        self._step.routers.restore_replay()
        self._buffers_in_use |= backward
        with closing(visits), torch.set_grad_enabled(backward), self._operations.seen(lockstep):
            self._run(self._step.schedule, forward_step, len(reruns), forward_only=not backward)

    def _part_in_reduction(self) -> float:
        """What Megatron's reduction makes of one data rank's gradient, as a multiple of its part in a mean."""
        if self._model.config.calculate_per_token_loss:
            return self.topology.data_size
        return 1 / parallel_state.get_context_parallel_world_size()

    def _rerun(self, replay: Replay) -> Rerun:
        if replay.cotangents is None:
            return Rerun(self._model, replay, None, None)
        cotangents = [None if each is None else each / self._part_in_reduction() for each in replay.cotangents]
        of_routers = cotangents.pop() if self._step.of_routers is not None else None
        return Rerun(self._model, replay, cotangents, of_routers if of_routers is not None and of_routers else None)

    def _missing(self, given: int) -> int:
        """A virtual pipeline takes micro-batches in groups."""
        config, count = self._model.config, given
        if len(self._model.chunks) > 1:
            group = config.microbatch_group_size_per_vp_stage
            while count < group or 0 < count % group < config.pipeline_model_parallel_size:
                count += 1
        return count - given

    def _fillers(self, replays: Sequence[Replay]) -> list[Replay]:
        """The last one is repeated, and adds no gradient."""
        last = replays[-1]
        if last.cotangents is not None:
            last = replace(
                last, cotangents=[each if each is None else torch.zeros_like(each) for each in last.cotangents]
            )
        return [last] * self._missing(len(replays))

    def _result(self, rerun: Rerun, replay: Replay, agree: Callable[[], None]) -> Replayed:
        """Earlier stages have no new outputs, and do not speak. They give the recorded ones, if they have those."""
        recorded, step = rerun.recorded, self._step
        result = Replayed(outputs=list(recorded.outputs or [None]))
        result.outputs[: len(rerun.outputs)] = rerun.outputs
        self.by_position(rerun.embedding_norms, agree)
        result.embedding_norms = rerun.embedding_norms
        if replay.cotangents is None and step.of_routers is not None and recorded.is_complete:
            self.by_position(rerun.router_loss, agree)
            result.outputs[-1] = rerun.router_loss
        if replay.watch:
            result.nonfinite = self._nonfinite(rerun, agree)
        return result

    def _nonfinite(self, rerun: Rerun, agree: Callable[[], None]) -> dict[tuple[str, str], Tensor]:
        blocks, recorded = self._model.block_names, rerun.recorded
        keys = [(name, "forward") for name in (activations.EMBEDDING, *blocks)]
        keys += [(name, "backward") for name in (OUTPUT_LAYERS, *reversed(blocks))]
        bad = torch.zeros(len(keys), *recorded.batch.input_ids.shape, device=recorded.device)
        for chunk, found in rerun.nonfinite.items():
            for key, positions in found.items():
                if chunk.is_last or key[0] != OUTPUT_LAYERS:  # above any other chunk lies the next one
                    bad[keys.index(key)] = recorded.places.by_input(positions)
        self.by_position(bad, agree)
        return dict(zip(keys, bad > 0, strict=True))

    def _put_back(self, shard: Shard) -> None:
        """Every rank gets here when a search has ended, also after an error."""
        for piece, before in zip(self.gradient(), shard, strict=True):
            assert piece is not None and before is not None
            piece.copy_(before)
        if self._gathered_new_weights:
            self._gather_weights()
        self._weights_are_new = self._gathered_new_weights = False

    def _gather_weights(self) -> None:
        with state.keeping_gather_due(self._model):
            for chunk in self._model.chunks:
                if chunk.wrapped.ddp_config.use_distributed_optimizer:
                    chunk.wrapped.start_param_sync(force_sync=True)
        self._weights_are_new = False


def bound(host_step: Callable[..., Any], micro_batch: Any) -> Forward:
    return lambda *args: host_step(iter([micro_batch]), *args)


def _moved(tensors: Sequence[Tensor | None], device: torch.device | str) -> list[Tensor | None]:
    return [None if each is None else each.to(device) for each in tensors]

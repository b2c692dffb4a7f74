"""The backend for a plain torch model, and for one under DDP, FSDP1 or FSDP2."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradloc._backends import activations, devices, layers, memory
from gradloc._backends.base import Backend, BorrowedGraph, Bypass, Objective, Replay, Replayed, Topology
from gradloc._backends.bypass import Bypasses
from gradloc._backends.generators import random_state
from gradloc._backends.graph import graph_of, next_node_number
from gradloc._backends.guard import Guard
from gradloc._backends.lockstep import Lockstep
from gradloc._backends.operations import Operations
from gradloc._backends.outside import OutsideGradients, sharding_outside
from gradloc._backends.parking import ParkedGrads
from gradloc._backends.places import places_of
from gradloc._backends.reach import Reach
from gradloc._backends.recorded import UNGUARDED, RecordedPass, as_outputs, backward_with, position_norms
from gradloc._backends.routers import routing_modules, watching_routers
from gradloc._backends.sharding import Sharding
from gradloc._backends.shards import Shard, ShardLayout
from gradloc._backends.side_effects import OwnGenerators, leaving_no_trace
from gradloc._backends.torch_pass import TorchPass
from gradloc._batch import MicroBatch

T = TypeVar("T")


class TorchBackend(Backend):
    """A model whose gradient is in `.grad`, trained by all ranks of the default process group."""

    def __init__(
        self, model: nn.Module, sequence_group: "dist.ProcessGroup | None" = None, *, finds_bypasses: bool = False
    ) -> None:
        """`finds_bypasses` is for a run that may train on a replay, in a loop that may add gradients of its own."""
        self._model, self._distributed = model, dist.is_available() and dist.is_initialized()
        rank, size = (dist.get_rank(), dist.get_world_size()) if self._distributed else (0, 1)
        self.topology = Topology(rank=rank, size=size)
        self.share_rows_in(sequence_group)
        self._sharding = Sharding(model, size)
        order = {name: index for index, name in enumerate(layers.modules_by_name(model))}
        names = sorted({piece.layer for piece in self._sharding.pieces}, key=lambda name: (order.get(name, -1), name))
        self.layout = ShardLayout(names, self._sharding.pieces)
        self._embedding, self._routers = layers.input_embedding(model), routing_modules(model)
        self.vocabulary = getattr(self._embedding, "num_embeddings", None)
        self._compiled = layers.is_compiled(model)
        self.guard, self.peak = Guard(), memory.StepPeak()
        self._generators, self._operations = OwnGenerators(), Operations((), ())
        self._outside, self._outside_gradients = Sharding(nn.ModuleList(), size), OutsideGradients()
        self._finds_bypasses = finds_bypasses
        self._bypasses: Bypasses | None = None

    @property
    def device(self) -> torch.device:
        return self._sharding.device

    @property
    def sharding(self) -> Sharding:
        return self._sharding

    def share_rows_in(self, group: "dist.ProcessGroup | None") -> None:
        """Name this rank's sequence-parallel peers. They are consecutive ranks, and the first speaks for them."""
        self._sequence_group, topology = group, self.topology
        peers = 1 if group is None else dist.get_world_size(group)
        data_rank, peer = divmod(topology.rank, peers)
        first = data_rank * peers
        if group is not None and dist.get_process_group_ranks(group) != list(range(first, first + peers)):
            raise ValueError("GradLoc needs each sequence-parallel group to hold consecutive ranks.")
        self.topology = replace(
            topology, data_rank=data_rank, data_size=topology.size // peers, speaks=peer == 0, sequence_slice=peer
        )

    def record(self, forward: Callable[[], T], batch: MicroBatch) -> tuple[T, TorchPass | None]:
        """`forward` runs once, whatever else fails. The pass is whole only if the guard has caught nothing."""
        recorded = before = bypasses = None
        with ExitStack() as hooks:
            with self.guard:
                if self._generators.must_look:
                    self._learn(Reach([forward, self._model]))
                if self._finds_bypasses:
                    bypasses = self._bypasses = self._bypasses or Bypasses(self._sharding, self._outside)
                random = random_state(batch.weights.device, self._generators.of(forward))
                recorded = TorchPass(forward, batch, self.guard, self._sharding.holders, random)
                hooks.enter_context(self._hooked(recorded, partial(_keep_embedded, recorded), again=False))
                if bypasses is not None:
                    recorded.bypasses = bypasses
                    bypasses.before_forward()
                before = memory.allocated(recorded.device)
            result = forward()
        if recorded is not None and before is not None:
            with self.guard:
                recorded.activation_bytes = max(memory.allocated(recorded.device) - before, 0)
                self._keep(recorded, as_outputs(result))
                if bypasses is not None:
                    bypasses.after_forward(as_outputs(result))
        return result, recorded

    def _keep(self, recorded: TorchPass, outputs: Sequence[Any]) -> None:
        batch = recorded.batch
        recorded.keep(outputs)
        if recorded.routes.choices and recorded.fed_ids is not None:
            recorded.routes.places = places_of(recorded.fed_ids, batch, self.topology.sequence_slice)
        if recorded.fed_ids is None and self.guard.error is None:  # the hook did not run, as in a compiled function
            self._compiled |= self._embedding is not None and bool(batch.input_ids.numel())
            recorded.note_type(layers.computing_type(self._model, recorded.device))
        if devices.uses_tensor_float(recorded.device):
            recorded.note_type(torch.float16)

    def _learn(self, reach: Reach) -> None:
        self._generators.learn(reach)
        self._outside = sharding_outside(reach, self._model, self.topology.size)

    def gradient(self) -> Shard:
        return [piece.of(piece.holder.grad) for piece in self._sharding.pieces]

    def weights(self) -> Shard:
        return [piece.of(piece.holder) for piece in self._sharding.pieces]

    def weights_changed(self) -> None:
        self._sharding.reshard()
        torch.clear_autocast_cache()

    def clear_gradient(self) -> None:
        for holder in self._sharding.holders:
            holder.grad = None
        self._outside_gradients.clear()

    def park_gradient(self) -> ParkedGrads:
        def cut(grads: Mapping[int, Tensor | None]) -> Shard:
            return [piece.of(grads[id(piece.holder)]) for piece in self._sharding.pieces]

        return ParkedGrads(self._sharding.holders, cut, copy=self._sharding.reuses_buffers)

    def end_probes(self, *, restore: bool) -> None:
        self._outside_gradients.release(restore=restore)

    def begin_step(self) -> None:
        self._bypasses = None
        self._generators.begin_step()
        self.peak.begin_step(self.device)

    def end_step(self) -> None:
        self.peak.end_step(self.device)
        if self._bypasses is not None:
            self._bypasses.close()

    def bypass(self) -> Bypass | None:
        return None if self._bypasses is None else self._bypasses.found(self._outside_gradients.reached())

    @contextmanager
    def undisturbed(self, *passes: RecordedPass, also: object = None) -> Iterator[None]:
        own = [each for each in passes if isinstance(each, TorchPass)]
        self._learn(reach := Reach([*(each.forward for each in own), self._model, also]))
        generators = [generator for each in own for generator in each.random_state.generators]
        gradients = [each.grad for each in (*self._sharding.holders, *self._outside.holders)]
        with leaving_no_trace(reach, passes[0].device, generators):
            self._operations = Operations(reach.tensors, gradients)
            try:
                yield
            finally:
                self._operations.restore_generators()
                self._operations = Operations((), ())

    def by_position(self, values: Tensor, agree: Callable[[], None]) -> None:
        if self.topology.data_size < self.topology.size:
            agree()
            # Over the sequence-parallel group, whose members each saw a slice of the positions.
            dist.all_reduce(values, group=self._sequence_group)

    def replay(self, replays: Sequence[Replay], agree: Callable[[], None]) -> list[Replayed]:
        results = []
        for replay in replays:
            lockstep, forward_only = Lockstep(self.topology, self.device), replay.cotangents is None
            agree()
            with lockstep.of_pass(partial(self._abandon_pass, forward_only), agree), self._operations.undone():
                results.append(self._replay(replay, lockstep))
            if forward_only:
                self._sharding.reshard()
                self._outside.reshard()
        return results

    def differentiate(self, objectives: Sequence[Objective], scale: float, agree: Callable[[], None]) -> None:
        for objective in objectives:
            lockstep = Lockstep(self.topology, self.device)
            agree()
            with lockstep.of_pass(partial(self._abandon_pass, False), agree), self._operations.undone():
                self._park_outside(self._outside.holders)
                with self._operations.seen(lockstep), torch.enable_grad():
                    first_node = next_node_number()
                    output = objective.cut(objective.forward())
                    self._prepare_backward([output], first_node)
                    backward_with([output], [(scale * objective.weights).to(output)])
                self._sharding.check_reduced()

    def _prepare_backward(self, outputs: Sequence[Any], first_node: int) -> None:
        if (graph := graph_of(outputs, first_node=first_node)).is_borrowed:
            raise BorrowedGraph
        self._park_outside(graph.leaves)

    def _abandon_pass(self, forward_only: bool) -> bool:
        """Activation offload counts its way through a pass in training mode, and has no way back."""
        self._sharding.abandon_pass()
        self._outside.abandon_pass()
        return forward_only or not _offloading(self._sharding.units)

    def _park_outside(self, leaves: Sequence[Tensor]) -> None:
        own = self._sharding.leaves()
        others = (each for each in leaves if id(each) not in own)
        self._outside_gradients.park(others, copy=self._outside.reuses_buffers)

    def _replay(self, replay: Replay, lockstep: Lockstep) -> Replayed:
        recorded, result = replay.recorded, Replayed()
        assert isinstance(recorded, TorchPass)
        fed: list[Tensor] = []

        def embedded(ids: Tensor, output: Tensor) -> None:
            if not fed:
                fed.append(ids)
                result.embedding_norms = position_norms(output)
                if output.requires_grad:
                    output.register_hook(lambda grad: setattr(result, "signal", position_norms(grad)))

        with ExitStack() as stack:
            stack.enter_context(self._hooked(recorded, embedded, again=True))
            if replay.blocked is not None and not self._compiled:
                stack.enter_context(activations.blocking(self._embedding, layers.blocks(self._model), replay.blocked))
            if replay.watch and not self._compiled:
                blocks = layers.blocks(self._model)
                stack.enter_context(activations.finding_nonfinite(self._embedding, blocks, result.nonfinite))
            if replay.cotangents is None:
                stack.enter_context(_without_offload(self._sharding.units))
            else:
                self._park_outside(self._outside.holders)
            stack.enter_context(self._operations.seen(lockstep))
            first_node = next_node_number()
            with torch.set_grad_enabled(replay.cotangents is not None):
                outputs = recorded.forward_again()
            result.outputs = [None if each is None else each.detach().clone() for each in outputs]
            result.same_inputs = _shapes(outputs) == _shapes(recorded.outputs) and (
                not fed or recorded.fed_ids is None or torch.equal(fed[0], recorded.fed_ids)
            )
            if replay.cotangents is not None:
                self._prepare_backward(outputs, first_node)
                # Even the wrong pass needs its backward half, or this rank would leave the others waiting.
                zeros = [
                    torch.zeros_like(each) if each is not None and each.requires_grad else None for each in outputs
                ]
                backward_with(outputs, replay.cotangents if result.same_inputs else zeros)
        return result

    @contextmanager
    def _hooked(
        self, recorded: TorchPass, embedded: Callable[[Tensor, Tensor], None], *, again: bool
    ) -> Iterator[None]:
        """Note or hold the routes, and show the embedding's input and output. Hooks would recompile a model."""

        def after_embedding(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
            if not torch.compiler.is_compiling():
                with UNGUARDED if again else self.guard:
                    if args and output.dim() == 3:
                        embedded(args[0], output)

        with ExitStack() as hooks:
            if not self._compiled:
                if self._embedding is not None:
                    hooks.enter_context(self._embedding.register_forward_hook(after_embedding))
                hooks.enter_context(watching_routers(self._routers, recorded, recorded.picks, hold=again))
            yield


def _offloading(units: Sequence[nn.Module]) -> list[nn.Module]:
    inner = (getattr(unit, "_fsdp_wrapped_module", unit) for unit in units[1:])
    return [module for module in inner if module.training and "forward" in vars(module)]


@contextmanager
def _without_offload(units: Sequence[nn.Module]) -> Iterator[None]:
    """Activation offload replaces a unit's `forward`, and in training mode expects a backward pass after each call.

    Only that module leaves training mode. Dropout lies further in, and stays as it was recorded.
    """
    wrapped = _offloading(units)
    for module in wrapped:
        module.training = False
    try:
        yield
    finally:
        for module in wrapped:
            module.training = True


def _keep_embedded(recorded: TorchPass, ids: Tensor, output: Tensor) -> None:
    if torch.is_autocast_enabled(output.device.type):
        recorded.note_type(torch.get_autocast_dtype(output.device.type))
    if recorded.fed_ids is None:
        recorded.keep_embedding(ids, output)


def _shapes(outputs: Sequence[Any]) -> list[Any]:
    return [getattr(output, "shape", None) for output in outputs]

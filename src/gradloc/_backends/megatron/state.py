"""What a pass of Megatron's depends on and changes, besides weights and gradients."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from gradloc._backends.generators import random_state
from gradloc._backends.megatron.model import Model
from gradloc._backends.reach import Reach
from gradloc._backends.side_effects import leaving_no_trace


class RandomState:
    """The usual generators, the pass's `own`, and Megatron's for dropout on tensor-parallel activations."""

    def __init__(self, device: torch.device, own: Iterable[Any] = ()) -> None:
        self.usual = random_state(device, own)
        self._tracked = _copied_states(get_cuda_rng_tracker().get_states())

    def restore(self) -> None:
        self.usual.restore()
        get_cuda_rng_tracker().set_states(_copied_states(self._tracked))


class RouterState:
    """The routers' bias and counts, which every backward pass moves, and how far routing replay has come."""

    def __init__(self, routers: Sequence[Any]) -> None:
        self._buffers = [(each, each.clone()) for router in routers for each in router.buffers()]
        replays = (getattr(router, "router_replay", None) for router in routers)
        self._replays = [(each, _copied_fields(vars(each))) for each in replays if each is not None]

    def restore_buffers(self) -> None:
        for buffer, value in self._buffers:
            buffer.data.copy_(value)

    def restore_replay(self) -> None:
        for replay, fields in self._replays:
            vars(replay).update(_copied_fields(fields))


@contextmanager
def undisturbed(model: Model, reach: Reach, device: torch.device, generators: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(leaving_no_trace(reach, device, generators))
        stack.enter_context(keeping_gather_due(model))
        stack.callback(RandomState(device).restore)
        stack.callback(RouterState(model.routers).restore_replay)
        yield


@contextmanager
def keeping_gather_due(model: Model) -> Iterator[None]:
    """With `overlap_param_gather`, an extra gather would pass for the one that is due after the optimizer's step."""
    wrappers = [chunk.wrapped for chunk in model.chunks]
    groups = [group for each in wrappers for group in each.bucket_groups + each.expert_parallel_bucket_groups]
    with ExitStack() as stack:
        for group in groups:
            stack.callback(setattr, group, "param_gather_dispatched", group.param_gather_dispatched)
        yield


def abandon_pass(model: Model) -> bool:
    """Forget a pass that ended halfway, before the same collective on every rank. So those begun can all end."""
    for wrapper in (chunk.wrapped for chunk in model.chunks):
        for group in wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups:
            for name in ("grad_reduce_handle", "param_gather_handle"):
                if (handle := getattr(group, name, None)) is not None:
                    handle.wait()
                    setattr(group, name, None)
            group.is_last_microbatch = True  # the schedule has left `no_sync` open
        for parameter in wrapper.parameters():
            parameter.grad = None
    return True


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a block. One that was inherited is inherited again afterwards."""
    own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def _copied_states(states: dict[str, Any]) -> dict[str, Any]:
    """A tracker replaces a state that is a tensor, but advances one that is a generator."""
    return {name: each.clone_state() if isinstance(each, torch.Generator) else each for name, each in states.items()}


def _copied_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, list) else value for name, value in fields.items()}

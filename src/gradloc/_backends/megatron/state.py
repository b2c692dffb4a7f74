"""What a pass of Megatron's depends on and changes, besides weights and gradients."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from gradloc._backends.megatron.model import Model
from gradloc._backends.side_effects import leaving_no_trace, random_state, set_random_state


class RandomState:
    """torch's generators, and those that Megatron keeps for dropout on tensor-parallel activations."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._torch = device, random_state(device)
        self._tracked = _copied_states(get_cuda_rng_tracker().get_states())

    def restore(self) -> None:
        set_random_state(self._device, self._torch)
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
def undisturbed(model: Model, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        modules = [module for chunk in model.chunks for module in chunk.wrapped.modules()]
        stack.enter_context(leaving_no_trace(modules, device))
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

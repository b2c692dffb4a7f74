"""Planted failures in GradLoc's own code, one for each optimizer step, on any host."""

import contextlib
import pkgutil
from unittest import mock

import torch.distributed as dist

from gradloc._watcher.monitor import Monitor

_BACKENDS = "gradloc._backends"
ON_ANY_BACKEND = [
    f"{_BACKENDS}.recorded.RecordedPass.note_type",
    f"{_BACKENDS}.memory.allocated",
    f"{_BACKENDS}.recorded.check_shapes",
    f"{_BACKENDS}.recorded.RecordedPass._keep_cotangent",  # in the backward pass
]
ON_TORCH = [
    *ON_ANY_BACKEND,
    f"{_BACKENDS}.torch_backend.random_state",
    f"{_BACKENDS}.torch_backend.watching_routers",
    f"{_BACKENDS}.torch_backend.TorchPass.was_discarded",
    f"{_BACKENDS}.devices.uses_tensor_float",
    f"{_BACKENDS}.recorded.RecordedPass.keep_embedding",
    f"{_BACKENDS}.recorded.position_norms",  # at the far end of the backward pass
]


@contextlib.contextmanager
def failing_in_turn(targets, on_ranks):
    """In the nth step, the nth function raises on those ranks. Yields a list of whether each step was measured."""
    measured, finish_step = [], Monitor.finish_step

    def counted(*args, **options):
        outcome = finish_step(*args, **options)
        measured.append(outcome.measured)
        return outcome

    def in_step(step, original):
        def replacement(*args, **options):
            if step == len(measured) and dist.get_rank() in on_ranks:
                raise RuntimeError("planted failure")
            return original(*args, **options)

        return replacement

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(Monitor, "finish_step", counted))
        for step, target in enumerate(targets):
            owner, name = target.rsplit(".", 1)
            patches.enter_context(mock.patch(target, in_step(step, getattr(pkgutil.resolve_name(owner), name))))
        yield measured


def assert_survived(targets, on_ranks, measured, results, plain):
    """Each failure cost one step its measurement on every rank, and nothing else. The step after them has a spike."""
    assert measured == [[False] * len(targets) + [True]] * len(results)
    assert [each.state for each in results] == [each.state for each in plain]
    warnings = [[line for line in each.messages if "Training goes on" in line] for each in results]
    assert [len(each) for each in warnings] == [1] + [0] * (len(results) - 1)
    assert f"rank {on_ranks[0]}: RuntimeError: planted failure" in warnings[0][0]
    (record,) = results[0].records
    assert (record["verdict"], record["global_step"]) == ("tokens", len(targets) + 1)
    extra = record["probes"] + record["replay_passes"]
    assert [each.passes for each in results] == [each.passes + extra for each in plain]

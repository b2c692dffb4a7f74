"""One rank of two is short of memory, or fails inside the model. Both train on as they would without GradLoc."""

import contextlib
import ctypes
import resource
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.ranks import RankPool
from support.small_loop import WRAPPERS, SmallLoop, flat, gradient

from gradloc._backends import memory
from gradloc._backends.shards import size_in_bytes

_M_MMAP_THRESHOLD = -3


@pytest.fixture(scope="module")
def own_ranks():
    """These tests change how their processes allocate."""
    with RankPool(mix_devices=True) as pool:
        yield pool.run


@contextlib.contextmanager
def limited(kind, room):
    used, before = memory._process_memory(), resource.getrlimit(kind)
    if dist.get_rank() == 1:
        resource.setrlimit(kind, (int((used.mapped if kind == resource.RLIMIT_AS else used.data) + room), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def under_a_limit(folder, wrapper, kind, gradients, *, foresees=True):
    """The limit leaves room for so many more `gradients`, from the end of the backward passes on."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # or else malloc keeps freed tensors as room of its own

    def train(folder):
        loop, record = (
            SmallLoop(folder, wrapper=wrapper, width=768, depth=6, grad_norm_threshold=300.0, size=1e6),
            None,
        )
        loop.backward()
        room = gradients * size_in_bytes([gradient(loop.model)])
        blind = mock.patch.object(memory, "host_room", return_value=1e12)
        with contextlib.nullcontext() if foresees else blind, limited(kind, room):
            record = folder and loop.finish()[1]
        loop.update()
        return flat([*loop.model.parameters(), gradient(loop.backward().model)]), record

    (stock, _), (ours, record) = train(None), train(folder)
    return torch.equal(ours, stock), record["reason"], record["probes"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it limits a Linux process's memory")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_under_a_real_limit(own_ranks, tmp_path, wrapper):
    def run(*args, **options):
        return own_ranks(2, lambda: under_a_limit(tmp_path, wrapper, *args, **options), timeout=40)

    assert run(resource.RLIMIT_AS, 0.5) == [(True, "no_memory", 0)] * 2
    assert run(resource.RLIMIT_DATA, 0.5) == [(True, "no_memory", 0)] * 2
    assert [each[:2] for each in run(resource.RLIMIT_DATA, 0.3, foresees=False)] == [(True, "error")] * 2
    assert run(resource.RLIMIT_AS, 30) == [(True, None, 1)] * 2


def failing_once(folder, wrapper, where, search):
    def train(folder):
        armed, records = [], []

        def fail(*_):
            if armed and dist.get_rank() == 1:
                raise RuntimeError(armed.pop())

        def on_hidden(hidden):
            if where == "forward":
                fail()
            elif hidden.requires_grad:
                hidden.register_hook(fail)
            return hidden

        loop = SmallLoop(folder, on_hidden, wrapper=wrapper, **search)
        for step in (1, 2, 3):
            loop.backward()
            if folder:
                armed[:] = ["planted failure"] * (step < 3)
                records.append(loop.finish(step)[1]["reason"])
                armed.clear()
            loop.update()
        return flat(loop.model.parameters()), records

    (ours, reasons), (stock, _) = train(folder), train(None)
    return torch.equal(ours, stock), reasons


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_pass_that_fails_on_one_rank_is_unwound_on_both(ranks, tmp_path, wrapper):
    for where, search in (("forward", {}), ("backward", {}), ("forward", {"size": 1.0, "grad_norm_threshold": 1e-3})):
        results = ranks(2, failing_once, tmp_path, wrapper, where, search, timeout=60)
        assert results == [(True, ["error", "error", None])] * 2, (where, search)


def test_the_peak_counts_only_if_a_step_has_raised_it():
    """The device's figures are made up."""
    books, peak, device = {"current": 20, "peak": 139}, memory.StepPeak(), torch.device("cuda")

    def step(highest):
        peak.begin_step(device)
        books["peak"] = max(books["peak"], highest)
        peak.end_step(device)
        return peak.of_a_pass(activations=10)

    with mock.patch.object(memory, "_books", return_value=books):
        after_a_rollout, books["peak"] = step(70), 20
        assert (after_a_rollout, step(70), step(70)) == (20, 50, 50)

"""Where the tests' ranks run on a machine with one GPU. That GPU is simulated: only its count is given."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.ranks import RankPool


def whereabouts():
    """A forked process still shows the environment in which its server started, and imported torch and verl."""
    at_start = dict(entry.partition(b"=")[::2] for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return at_start.get(b"CUDA_VISIBLE_DEVICES"), dist.get_world_size()


def test_ranks_that_lack_gpus_run_on_the_cpu_and_the_others_keep_theirs(ranks, monkeypatch):
    ranks(torch.cuda.device_count() + 1, os.getpid)  # The one forkserver must start with the session's imports.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with RankPool(mix_devices=True) as pool:
        assert pool.run(2, whereabouts) == [(b"", 2)] * 2
        assert pool.run(1, whereabouts) == [(b"0", 1)]
    with RankPool() as pool, pytest.raises(RuntimeError, match="2 ranks need 2 GPUs"):
        pool.run(2, whereabouts)

"""Run a function on forked gloo ranks, over the loopback interface."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist


def run_on_ranks(count: int, work: Callable[[], None], timeout: float) -> None:
    """Forking saves each run the seconds that importing verl takes. The caller must use a single thread.

    Raises:
        RuntimeError: if a rank fails or does not end in time. The others are then ended.
    """

    def rank_main(rank: int, store: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=timeout), count, rank)
        work()
        dist.barrier()

    with tempfile.TemporaryDirectory() as folder:
        context, deadline = multiprocessing.get_context("fork"), time.monotonic() + timeout
        ranks = [context.Process(target=rank_main, args=(rank, f"{folder}/store")) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            for rank, process in enumerate(ranks):
                process.join(max(deadline - time.monotonic(), 0))
                if process.exitcode != 0:
                    raise RuntimeError(f"rank {rank} {'did not end in time' if process.exitcode is None else 'failed'}")
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()

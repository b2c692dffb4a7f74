"""Run ordinary functions on real ranks: NCCL where there are enough GPUs, else gloo on the loopback interface."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import cloudpickle


def _serve(pipe, rank, size, store):
    import torch
    import torch.distributed as dist

    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{store}", timedelta(minutes=10), size, rank)
    while True:
        try:
            function, args = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            pipe.send_bytes(cloudpickle.dumps((True, function(*args))))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


class RankPool:
    """Keeps one process group for each size, since starting costs far more than a tiny case.

    A group with more ranks than there are GPUs runs on the CPU if `mix_devices` is set. That suits tests, but not
    measurements, which are reported under the name of one device.
    """

    def __init__(self, preload=(), *, mix_devices=False):
        multiprocessing.set_forkserver_preload(["torch", *preload])
        self._mix_devices = mix_devices
        self._folder = tempfile.TemporaryDirectory()
        self._groups = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for size in list(self._groups):
            self._end(size)
        self._folder.cleanup()

    def run(self, size, function, *args, timeout=180):
        module = sys.modules.get(function.__module__)
        if module is not None and not function.__module__.startswith("support."):
            cloudpickle.register_pickle_by_value(module)  # the ranks cannot import a test module
        pipes = [pipe for _, pipe in self._groups.get(size) or self._start(size)]
        for pipe in pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args)))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while len(results) < size:
                ready = wait([pipe for pipe in pipes if pipe not in results], deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"the ranks did not finish in {timeout} s")
                for pipe in ready:
                    passed, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    if not passed:
                        raise RuntimeError(f"on rank {pipes.index(pipe)}:\n{results[pipe]}")
        except BaseException:
            self._end(size)  # the other ranks may be waiting in a collective
            raise
        return [results[pipe] for pipe in pipes]

    def _start(self, size):
        import torch

        gpus = torch.cuda.device_count()
        if 0 < gpus < size and not self._mix_devices:
            raise RuntimeError(f"{size} ranks need {size} GPUs; set CUDA_VISIBLE_DEVICES= to run on the CPU")
        # verl chooses its device when it is imported, and CUDA does not survive a fork. So the forkserver, which starts
        # with the first CPU rank, never sees a GPU, and each GPU rank is a fresh interpreter.
        method, environment = ("spawn", {}) if gpus >= size else ("forkserver", {"CUDA_VISIBLE_DEVICES": ""})
        context = multiprocessing.get_context(method)
        store = os.path.join(tempfile.mkdtemp(dir=self._folder.name), "store")
        self._groups[size] = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, size, store), daemon=True)
            with mock.patch.dict(os.environ, environment):
                process.start()
            theirs.close()
            self._groups[size].append((process, ours))
        return self._groups[size]

    def _end(self, size):
        for process, _ in self._groups.pop(size):
            process.kill()
            process.join()

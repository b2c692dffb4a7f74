"""GradLoc's own time and a step's peak memory, measured from outside the package."""

import contextlib
import ctypes
import re
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from gradloc._engine.recording import Recording
from torch.overrides import TorchFunctionMode

from gradloc._watcher import Watcher
from gradloc.hosts.verl_actor import ActorHooks

_M_MMAP_THRESHOLD = -3
_WAITS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


class Stopwatch:
    """Charges every moment of a step to one account: `host`, `hooks`, `bookkeeping` or `passes`."""

    def __init__(self):
        self.wall, self.cpu = Counter(), Counter()
        self.account = "host"
        self._since = self._now()

    @contextlib.contextmanager
    def running(self):
        own = [
            (ActorHooks, "hooks", ["begin_update", "begin_step", "end_update"]),
            (Recording, "hooks", ["_watch_embedding", "_keep_signal", "_keep_cotangent"]),
            (Watcher, "bookkeeping", ["_handle_spike"]),
            (Recording, "passes", ["rerun"]),
        ]
        tap, step = ActorHooks.tap, self._charging("hooks", ActorHooks.step)

        def timed_step(hooks, optimizer_step):
            return step(hooks, self._charging("host", optimizer_step))

        def timed_tap(hooks, forward, factor):
            return self._charging("hooks", tap(hooks, self._charging("host", forward), factor))

        with contextlib.ExitStack() as patches:
            for owner, account, names in own:
                for name in names:
                    patches.enter_context(mock.patch.object(owner, name, self._charging(account, getattr(owner, name))))
            patches.enter_context(mock.patch.multiple(ActorHooks, tap=timed_tap, step=timed_step))
            self._since = self._now()
            yield
            self._switch("host")

    def _charging(self, account, function):
        def charged(*args, **options):
            outer = self._switch("passes" if self.account == "passes" else account)
            try:
                return function(*args, **options)
            finally:
                self._switch(outer)

        return charged

    def _switch(self, account):
        outer, now = self.account, self._now()
        self.wall[outer] += now[0] - self._since[0]
        self.cpu[outer] += now[1] - self._since[1]
        self.account, self._since = account, now
        return outer

    @staticmethod
    def _now():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter(), time.thread_time()


class Traffic(TorchFunctionMode):
    """Counts GradLoc's collectives and the calls that would wait for a device."""

    def __init__(self, stopwatch):
        super().__init__()
        self.counts, self._stopwatch = Counter(collectives=0, waits=0), stopwatch

    def __torch_function__(self, function, _, args=(), options=None):
        if self._stopwatch.account == "hooks":
            self.counts["waits"] += getattr(function, "__name__", "") in _WAITS
        return function(*args, **(options or {}))

    @contextlib.contextmanager
    def counting(self):
        end_update = ActorHooks.end_update

        def on_host(hooks):
            """The metrics are built from sums that are already on the host, so reading them waits for nothing."""
            waits, metrics = self.counts["waits"], end_update(hooks)
            self.counts["waits"] = waits
            return metrics

        def counted(function):
            def call(*args, **options):
                self.counts["collectives"] += self._stopwatch.account == "hooks"
                return function(*args, **options)

            return call

        with contextlib.ExitStack() as patches:
            for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier"):
                patches.enter_context(mock.patch.object(dist, name, counted(getattr(dist, name))))
            patches.enter_context(mock.patch.object(ActorHooks, "end_update", on_host))
            patches.enter_context(self)
            yield


def return_freed_memory():
    """Make glibc map every tensor by itself, so that resident memory is live memory. This slows the process down."""
    if sys.platform == "linux" and not torch.cuda.is_available():
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 4096)


def peak_memory(work):
    """The most bytes that `work` held beyond what was held before it; None where the system does not tell."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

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

from gradloc._backends.recorded import RecordedPass
from gradloc._backends.torch_backend import TorchBackend, TorchPass
from gradloc._watcher.handler import StepHandler
from gradloc.hosts.verl_actor import ActorHooks

_M_MMAP_THRESHOLD = -3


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
            (RecordedPass, "hooks", ["keep_embedding", "_keep_signal"]),
            (TorchPass, "hooks", ["_keep_cotangent", "_note_backward_end"]),
            (StepHandler, "bookkeeping", ["_search", "_profile"]),
            (TorchBackend, "passes", ["_replay"]),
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
        return time.perf_counter(), time.process_time()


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

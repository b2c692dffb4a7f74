"""A quiet step's own memory and CPU time on very long rows, here and in an earlier commit.

Each case runs in a fresh process, on the public interface alone. The model is so small that GradLoc is most of the
work.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import gradloc

BASELINE = "9407527"
ROOT = Path(__file__).parents[2]
PROMPT, WIDTH, VOCABULARY = 1024, 32768, 64
_ROUNDS = 3
_M_MMAP_THRESHOLD = -3


def side_by_side(rows, micro_batch_rows, padding):
    """GradLoc's bytes and seconds. The baseline is left out where git does not have it, or where it needs gigabytes."""
    case = {"rows": rows, "micro_batch_rows": micro_batch_rows, "padding": padding}
    result = case | {"positions": rows * WIDTH, "now": _in_process(ROOT / "src", case)}
    archive = subprocess.run(["git", "archive", BASELINE, "src"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode == 0 and rows * WIDTH < 2e6:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            result["baseline"] = _in_process(Path(folder, "src"), case)
    return result


def _in_process(source, case):
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.bench.long_rows", json.dumps(case)]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=1800))


class Loop:
    """It gives every piece of evidence, and its loss has an entropy term."""

    def __init__(self, rows, micro_batch_rows, padding):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(VOCABULARY, 1), nn.Linear(1, 1))
        self.batches = [
            self._batch(first, micro_batch_rows, rows, padding) for first in range(0, rows, micro_batch_rows)
        ]
        self.steps = 0

    def _batch(self, first, count, rows, padding):
        ids = torch.randint(VOCABULARY, (count, PROMPT + WIDTH))
        mask = (torch.arange(PROMPT + WIDTH) < PROMPT + (1 - padding) * WIDTH).repeat(count, 1)
        live, old = mask[:, PROMPT:], self.forward(ids)[0].detach()
        rewards = torch.rand(count)
        return gradloc.MicroBatch(
            input_ids=ids,
            attention_mask=mask.long(),
            weights=live / (rows * live[0].sum()),
            advantages=(rewards[:, None] - 0.5) * live,
            old_log_probs=old * live,
            rollout_log_probs=(old + 0.01 * torch.randn_like(old)).clamp(max=0) * live,
            groups=[row // 8 for row in range(first, first + count)],
            samples=[{"data_source": f"source {row % 3}"} for row in range(first, first + count)],
            rewards=rewards,
        )

    def forward(self, ids):
        hidden = self.model(ids)[:, -WIDTH - 1 : -1, 0]
        return -hidden.square(), hidden.abs()

    def step(self, watcher):
        self.steps += 1
        for batch in self.batches:
            forward = partial(self.forward, batch.input_ids)
            log_probs, entropy = watcher.record(forward, batch) if watcher else forward()
            (-batch.weights * (log_probs * batch.advantages + 0.01 * entropy)).sum().backward()
            del log_probs, entropy
        if watcher:
            outcome = watcher.finish_step(self.steps)
            assert outcome.grad_norm > 0 and not outcome.spike
            assert watcher.finish_batch()["gradloc/pipeline/gap"] > 0
        self.model.zero_grad()


def _seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def _peak(work):
    """With glibc told to map each tensor by itself, resident memory is live memory."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 4096)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def _measure(case):
    loop = Loop(**case)
    with tempfile.TemporaryDirectory() as folder:
        watcher = gradloc.Watcher(loop.model, gradloc.Settings(grad_norm_threshold=1e6, bisect_dump_dir=folder))
        plain, watched = partial(loop.step, None), partial(loop.step, watcher)
        watched()
        with_it, without = zip(*((_seconds(watched), _seconds(plain)) for _ in range(_ROUNDS)), strict=True)
        peaks = {"peak": _peak(watched), "plain_peak": _peak(plain)} if sys.platform == "linux" else {}
    return {"seconds": min(with_it) - min(without)} | peaks


if __name__ == "__main__":
    print(json.dumps(_measure(json.loads(sys.argv[1]))))

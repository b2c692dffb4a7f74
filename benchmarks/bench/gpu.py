"""What a quiet step and a search cost on one device, by the clock. Without a GPU it runs a small model of that kind."""

import copy
import time
from dataclasses import replace
from statistics import median

import torch
from support import faults
from support.actor import Setup, device
from support.case import Case
from torch.backends.cuda import enable_cudnn_sdp
from transformers import Qwen2Config, Qwen2ForCausalLM

from .stage import Stage

_ROUNDS = 10
_MICRO_BATCHES = 8
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
# On a GPU: the shape of Qwen2.5-1.5B, and 61,440 positions.
_SHAPE, _BATCH = (
    ((1536, 8960, 28, 12, 151936), Setup(rows=8 * _MICRO_BATCHES, micro=8, prompt=64, width=896))
    if torch.cuda.is_available()
    else ((64, 128, 2, 4, 258), Setup(rows=_MICRO_BATCHES, micro=1))
)


class _QwenCase(Case):
    def model(self):
        config = Qwen2Config(**dict(zip(_SIZES, _SHAPE, strict=True)), num_key_value_heads=2, tie_word_embeddings=True)
        with torch.random.fork_rng(), device():
            torch.manual_seed(self.setup.seed)
            return Qwen2ForCausalLM(config)


def on_one_device(strategy, rounds=_ROUNDS):
    # A left-padded position attends to nothing, and cuDNN's attention may turn that into NaN gradients.
    enable_cudnn_sdp(False)
    # Random weights have a large gradient, and GradLoc would search one that is far above the clip limit.
    healthy = _QwenCase(replace(_BATCH, strategy=strategy, dtype="bfloat16", config={"grad_clip": 1e3}))
    spiking, stage = copy.deepcopy(healthy), Stage(healthy)
    planted, tau = faults.token_mismatch(spiking, nats=10.0), stage.threshold()

    actors = {"stock": stage.cast().actor, "quiet": stage.cast("guided", grad_norm_threshold="auto").actor}
    steps = {name: [] for name in actors}
    for index in range(rounds):
        for name in sorted(actors, reverse=index % 2):
            stage.actor = actors[name]
            steps[name].append(_seconds(stage.update))
    assert not stage.records(), "a step that was timed as quiet has a record"

    def search(name):
        stage.cast(name, spiking, grad_norm_threshold=tau).update()
        [record] = stage.records()
        found = tuple((spiking.global_row(each), each["position"]) for each in record["culprits"])
        return {"passes": record["probes"], "seconds": record["seconds"], "right": found == planted.tokens}

    search("guided")  # the first search loads code
    searches = {name: search(name) for name in ("guided", "bisect")}
    if torch.cuda.is_available():
        torch.empty(int(0.95 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
        searches["after a peak"] = search("guided")
    return {
        "step": median(steps["stock"]),
        "ratios": [ours / stock for ours, stock in zip(steps["quiet"], steps["stock"], strict=True)],
        "profile": _seconds(stage.cast("guided", healthy, profile_every=1).update) - median(steps["quiet"]),
        "searches": searches,
    }


def _seconds(work):
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started

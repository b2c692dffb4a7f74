"""A rollout for verl 0.9.1's trainer on CPU, with a planted fault. Name it in `VERL_USE_EXTERNAL_MODULES`.

It answers with random tokens, at the log-prob that an untrained model gives every token. In the first answer to
each prompt as long as `PLANTED_PROMPT`, it lowers that of one token by 10.
"""

import functools
import math
import random
import zlib
from types import SimpleNamespace

import torch.distributed as dist
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

import support.hosts.cpu_platform  # noqa: F401

PLANTED_PROMPT, PLANTED_POSITION = "the longest of all prompts", 5
_VOCABULARY = 258
_random, _planted = random.Random(0), set()


class Weights(BaseRollout):
    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, **_):
        list(weights)  # gathering them is a collective


async def generate(prompt_ids, **_):
    ids = [_random.randrange(2, _VOCABULARY) for _ in range(_random.randrange(8, 16))]
    log_probs = [-math.log(_VOCABULARY)] * len(ids)
    if len(prompt_ids) > len(PLANTED_PROMPT) and tuple(prompt_ids) not in _planted:
        _planted.add(tuple(prompt_ids))
        log_probs[PLANTED_POSITION] -= 10
    return TokenOutput(token_ids=ids, log_probs=log_probs, stop_reason="completed", extra_fields={"global_steps": 0})


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_address = f"canned-{self.replica_rank}"
        self._server_handle = SimpleNamespace(generate=SimpleNamespace(remote=generate))


def compute_score(solution_str, ground_truth, **_):
    """A prompt's `ground_truth` may plant its level."""
    noise = zlib.crc32(solution_str.encode()) / 2**32
    return float(ground_truth) + noise / 20 if ground_truth else noise


def _on_gloo(initialize, backend=None, **options):
    initialize("gloo", **options)


dist.init_process_group = functools.partial(_on_gloo, dist.init_process_group)
_ROLLOUT_REGISTRY["canned", "async"] = f"{__name__}.Weights"
RolloutReplicaRegistry.register("canned", lambda: Replica)

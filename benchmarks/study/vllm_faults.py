"""Planted faults in the real vLLM's requests and weights, for `VERL_USE_EXTERNAL_MODULES`. See on_vllm.py.

The driver tells the other processes which phase the next step has, through the file that `PHASE_FILE` names.
"""

import os
import zlib
from pathlib import Path

from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.workers.rollout.base import BaseRollout

from .on_vllm import PHASES, SCHEDULE

FILE = Path(os.environ["PHASE_FILE"])
_compute, _initialize = RayPPOTrainer._compute_old_log_prob, BaseRollout.__init__
_generate = AsyncLLMServerManager.generate


def compute(trainer, batch):
    FILE.write_text(SCHEDULE[trainer.global_steps % len(SCHEDULE)])
    return _compute(trainer, batch)


def initialize(rollout, *arguments, **options):
    _initialize(rollout, *arguments, **options)
    update = rollout.update_weights

    async def update_unless_withheld(weights, **details):
        phase = PHASES[FILE.read_text()]
        if phase.withheld:
            list(weights)  # The ranks gather them together.
        else:
            await update(((name, phase.convert(name, each)) for name, each in weights), **details)

    rollout.update_weights = update_unless_withheld


async def generate(manager, request_id, *, prompt_ids, sampling_params, **options):
    phase = PHASES[FILE.read_text()]
    if phase.cuts_prompts and zlib.crc32(repr(prompt_ids).encode()) % 4 == 0:
        prompt_ids = prompt_ids[: len(prompt_ids) // 2]
    sampling = sampling_params | phase.sampling
    return await _generate(manager, request_id, prompt_ids=prompt_ids, sampling_params=sampling, **options)


RayPPOTrainer._compute_old_log_prob, BaseRollout.__init__ = compute, initialize
AsyncLLMServerManager.generate = generate

"""A planted fault, for `VERL_USE_EXTERNAL_MODULES`: in the run's last step, the engine keeps the step before's weights.

It goes after the demo's modules. The driver tells the workers by creating the file that `STALE_FLAG` names.
"""

import os
from pathlib import Path

from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.workers.rollout.base import BaseRollout

FLAG = Path(os.environ["STALE_FLAG"])
_compute, _initialize = RayPPOTrainer._compute_old_log_prob, BaseRollout.__init__


def compute(trainer, batch):
    last = trainer.total_training_steps
    result = _compute(trainer, batch)
    trainer.total_training_steps = last  # The demo ends a run one step after its own fault.
    if trainer.global_steps == last - 1:
        FLAG.touch()
    return result


def initialize(rollout, *arguments, **options):
    _initialize(rollout, *arguments, **options)
    update = rollout.update_weights

    async def update_unless_stale(weights, **details):
        if FLAG.exists():
            list(weights)  # The ranks gather them together.
        else:
            await update(weights, **details)

    rollout.update_weights = update_unless_stale


RayPPOTrainer._compute_old_log_prob, BaseRollout.__init__ = compute, initialize

"""How good a policy is, whatever its run's reward says."""

import torch
from torch import nn

from gradloc._tools.demo.cases.rollout import Sampling, roll_out
from gradloc._tools.demo.cases.tasks import Task


def evaluate(task: Task, model: nn.Module) -> float:
    """The share of right responses under plain sampling. Top-p or a low temperature flatters a run's own reward."""
    generator, policy = torch.Generator().manual_seed(1 << 20), task.model()
    policy.load_state_dict(model.state_dict())
    prompts = task.prompts(512, generator)
    return float(task.reward(prompts, roll_out(policy, task, prompts, Sampling(), generator).responses).mean())

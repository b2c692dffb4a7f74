"""What the study reads from a finished run: what its owner would see."""

import torch

from gradloc._tools.demo.cases.rollout import Sampling, roll_out
from gradloc._tools.report.load import load

from .arms import MISTAKES


def result(job, folder):
    """What only the training knows. What is concluded from its log is left to `replay`."""
    recipe, steps = job.recipe(), [step for line in load(folder).health for step in line.steps]
    return vars(job) | {
        "cause": MISTAKES[job.arm].cause if job.arm in MISTAKES else None,
        "start": recipe.start,
        "updates_per_batch": recipe.epochs * (recipe.mini_batches if job.host == "verl" else 1),
        "optimizer_steps": len(steps),
        "withheld": sum(step.action != "none" for step in steps),
        "alarms": sum(step.spike for step in steps),
        "ordinary": sum(step.cause == "ordinary" for step in steps),
    }


def evaluate(task, model):
    """The share of right responses under plain sampling. Top-p or a low temperature flatters a run's own reward."""
    generator, policy = torch.Generator().manual_seed(1 << 20), task.model()
    policy.load_state_dict(model.state_dict())
    prompts = task.prompts(512, generator)
    return float(task.reward(prompts, roll_out(policy, task, prompts, Sampling(), generator).responses).mean())

"""What the study reads from a finished run: what its owner would see."""

from dataclasses import asdict
from statistics import fmean

import torch

from gradloc._tools.demo.cases.rollout import Sampling, roll_out
from gradloc._tools.report.explain import conclusion_of
from gradloc._tools.report.load import load

from .arms import MISTAKES

FALL = 0.15


def result(job, folder):
    run, recipe = load(folder), job.recipe()
    steps = [step for line in run.health for step in line.steps]
    cause = MISTAKES[job.arm].cause if job.arm in MISTAKES else None
    # On TRL, each epoch is a global step of its own.
    epochs = recipe.epochs if job.host == "trl" else 1
    named = (line.global_step for line in run.health if cause and line.conclusion.cause == cause)
    return vars(job) | {
        "cause": cause,
        "start": recipe.start,
        "updates_per_batch": recipe.epochs * (recipe.mini_batches if job.host == "verl" else 1),
        "conclusion": asdict(conclusion_of(run)),
        "named_at": next((-(-step // epochs) for step in named), None),
        "optimizer_steps": len(steps),
        "withheld": sum(step.action != "none" for step in steps),
        "alarms": sum(step.spike for step in steps),
        "ordinary": sum(step.cause == "ordinary" for step in steps),
        "warnings": [warning.rule for line in run.health for warning in line.warnings],
    }


def evaluate(task, model):
    """The share of right responses under plain sampling. Top-p or a low temperature flatters a run's own reward."""
    generator, policy = torch.Generator().manual_seed(1 << 20), task.model()
    policy.load_state_dict(model.state_dict())
    prompts = task.prompts(512, generator)
    return float(task.reward(prompts, roll_out(policy, task, prompts, Sampling(), generator).responses).mean())


def final_reward(run):
    return fmean(run["rewards"][-10:])


def fall_step(run):
    """The first step of a lasting fall: it, the next five and the last five are FALL under the best mean of five."""
    rewards, best = run["rewards"], 0.0
    for index in range(1, len(rewards) - 4):
        best = max(best, fmean(rewards[max(index - 5, 0) : index]))
        if max(rewards[index], fmean(rewards[index : index + 5]), fmean(rewards[-5:])) < best - FALL:
            return index + 1
    return None

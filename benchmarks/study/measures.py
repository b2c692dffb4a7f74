"""What the study reads from a finished run: what its owner would see."""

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

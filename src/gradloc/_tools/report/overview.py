"""What is said of a run as a whole, beside its conclusion. The terminal and the page say the same."""

from collections import defaultdict
from dataclasses import dataclass

from gradloc._tools.report import words
from gradloc._tools.report.load import Run

_MOST_ROLLBACKS = 3


@dataclass(frozen=True)
class Repeated:
    """All the warnings of one rule: the steps that gave it, and its first words."""

    rule: str
    steps: list[int]
    first: str

    @property
    def again(self) -> str:
        if len(self.steps) == 1:
            return ""
        return f"(Given {len(self.steps):,} times, last at step {self.steps[-1]}.)"


def warnings(run: Run) -> list[Repeated]:
    """One entry for each rule, in the order in which they first warned."""
    given = defaultdict(list)
    for step, warning in run.warnings:
        given[warning.rule].append((step, warning.message))
    return [Repeated(rule, [step for step, _ in each], each[0][1]) for rule, each in given.items()]


def remarks(run: Run) -> list[str]:
    """What the count of spikes leaves out."""
    said = []
    if run.nonfinite:
        where = words.steps(min(run.nonfinite)[0], max(run.nonfinite)[0])
        said.append(f"The gradient was not finite in {words.count(len(run.nonfinite), 'optimizer step')} ({where}).")
    if zero := [line.global_step for line in run.health for step in line.steps if step.grad_norm == 0]:
        where = words.steps(zero[0], zero[-1])
        said.append(f"The gradient was zero in {words.count(len(zero), 'optimizer step')} ({where}).")
    if run.ordinary:
        said.append(
            f"Not counted as spikes: {words.count(len(run.ordinary), 'optimizer step')} that GradLoc looked at, "
            "judged ordinary, and let pass."
        )
    if more := run.rollbacks[:-_MOST_ROLLBACKS]:
        said.append(f"The run was rolled back {words.count(len(more), 'time')} before the following.")
    for rollback in run.rollbacks[-_MOST_ROLLBACKS:]:
        lost = words.steps(rollback.abandoned[0].global_step, rollback.abandoned[-1].global_step)
        said.append(f"The run went back to step {rollback.resumed.global_step}, and abandoned an attempt at {lost}.")
    if undone := sum(spike.abandoned for spike in run.listed):
        said.append(f"Marked as abandoned, and not counted: {words.count(undone, 'spike')}.")
    return said

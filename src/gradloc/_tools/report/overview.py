"""What is said of a run as a whole, beside its conclusion. The terminal and the page say the same."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from gradloc._record import Conclusion
from gradloc._tools.report import words
from gradloc._tools.report.load import Run

_CHECKPOINT = re.compile(r"(?:global_step_|checkpoint-)(\d+)")
_MOST_ROLLBACKS = 3


@dataclass(frozen=True)
class Checkpoint:
    """A folder that the host saved after `step`."""

    step: int
    path: Path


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


def checkpoints_in(*folders: Path) -> list[Checkpoint]:
    """The earliest first."""
    paths = [path for folder in folders for path in folder.glob("[gc]*[-_][0-9]*") if path.is_dir()]
    found = [Checkpoint(int(match[1]), path) for path in paths if (match := _CHECKPOINT.fullmatch(path.name))]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def last_good_checkpoint(run: Run, conclusion: Conclusion) -> tuple[Checkpoint | None, str]:
    """Where to go back to, and a sentence on it. A run that is not in trouble has neither."""
    if conclusion.since_step is None:
        return None, ""
    good = conclusion.since_step - 1 if conclusion.last_good_step is None else conclusion.last_good_step
    saved = checkpoints_in(run.folder.resolve().parent, run.folder.resolve())
    if earlier := [checkpoint for checkpoint in saved if checkpoint.step <= good]:
        return earlier[-1], f"The last good checkpoint is {earlier[-1].path}"
    if saved:
        return None, f"Every checkpoint here is from after the trouble began: the earliest is {saved[0].path.name}."
    if conclusion.last_good_step is None:
        return None, ""
    return None, "No checkpoint (global_step_N or checkpoint-N) lies beside the folder of records."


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

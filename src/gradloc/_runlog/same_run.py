"""Tell which logs belong to one run, and join them.

Names and folders prove little, so the numbers decide. Logs that agree at the steps they share are the same run.
A log that begins in the middle of a run resumes one that got that far.
"""

import math
import re
from collections.abc import Callable

from gradloc._runlog.search import in_order
from gradloc._runlog.steps import Run, interval, starts_afresh, unpack
from gradloc._runlog.trl_console import COUNTED

# Two runs differ in these, if in anything.
_COMPARED = ("reward", "grad_norm", "length", "entropy", "loss")
_COMPARED_STEPS = 50
# Two runs with one seed are alike until their first updates have changed what they sample.
_ALIKE_STEPS = 3
# verl prints three decimals, and transformers four digits.
_PRINTED_PRECISION = 1e-3
# Files whose times are this close were copied together, and their times say nothing about their order.
_SAME_TIME_S = 5
_EVALUATION_FILE = re.compile(r"(^|[\W_])(eval|evals|evaluation|val|validation|test)([\W_]|$)", re.IGNORECASE)


def join(runs: list[Run], start: Run | None) -> tuple[Run, list[Run]]:
    """The run that `start` is a part of, or else the newest; and the other runs."""
    _number_counted(runs)
    waiting = sorted(runs, key=lambda run: (run.time, in_order(run.files[0])), reverse=True)
    start = start or _newest(waiting)
    parts = [start]
    for run in waiting:
        if run is not start:
            if same := next((part for part in parts if _same_run(part, run)), None):
                if not same.metrics() & run.metrics() and not run.name:
                    same.notes.append(f"{run.files[0].name} lies beside the log, and is taken to be of the same run.")
                same.fill_in(run)
            else:
                parts.append(run)
    run, *others = parts
    while pair := next(filter(None, (_in_turn(run, other) for other in others)), None):
        earlier, run = pair
        others = [other for other in others if other is not earlier and other is not run]
        step = run.training_steps()[0]
        run.notes.append(f"The run was resumed at step {step}, in {run.files[-1].name}, and its logs are joined there.")
        run.resume(earlier, step)
    # A launch whose last steps were trained again is no other run.
    return run, [other for other in others if not _agree(run, other, lambda steps: steps[:_ALIKE_STEPS])]


def _newest(runs: list[Run]) -> Run:
    """Of those that look most like a log of RL training."""

    def promise(run: Run) -> tuple[bool, bool, bool]:
        evaluation = not run.host and _EVALUATION_FILE.search(run.files[0].stem)
        return "reward" in run.metrics(), not evaluation, len(run.rows) > 1 or bool(run.host)

    best = max(map(promise, runs))
    runs = [run for run in runs if promise(run) == best]
    return max((run for run in runs if runs[0].time - run.time < _SAME_TIME_S), key=lambda run: in_order(run.files[0]))


def _number_counted(runs: list[Run]) -> None:
    """Printed lines that could only be counted get their steps from the logging_steps of another log."""
    settings = {run.config["logging_steps"] for run in runs if isinstance(run.config.get("logging_steps"), int)}
    if len(settings) == 1 and (every := settings.pop()) > 0:
        for run in runs:
            if COUNTED in run.notes:
                run.rows = {step * every: packed for step, packed in run.rows.items()}
                run.notes.remove(COUNTED)


def _same_run(run: Run, other: Run) -> bool:
    if not run.metrics() & other.metrics():  # One file for each chart, or one for training and one for validation.
        named_apart = run.name and other.name and run.name != other.name
        return not named_apart and any(file.parent == other.files[0].parent for file in run.files)
    # Two runs with one seed begin alike, so the last shared step is always among those compared.
    return _agree(run, other, lambda steps: steps[:: -1 - len(steps) // _COMPARED_STEPS])


def _agree(run: Run, other: Run, choose: Callable[[list[int]], list[int]]) -> bool:
    """At those of the steps they share that are chosen."""
    metrics = run.metrics() & other.metrics()
    compared = metrics.intersection(_COMPARED) or metrics
    shared = sorted(run.rows.keys() & other.rows.keys())
    steps = [step for step in shared if compared.intersection(run.rows[step][0], other.rows[step][0])]
    for step in choose(steps):
        ours, theirs = unpack(run.rows[step]), unpack(other.rows[step])
        if not all(_close(ours[name], theirs[name]) for name in compared.intersection(ours, theirs)):
            return False
    return bool(steps)


def _close(one: float, other: float) -> bool:
    if not math.isfinite(one):
        return not math.isfinite(other)
    return math.isclose(one, other, rel_tol=_PRINTED_PRECISION, abs_tol=_PRINTED_PRECISION)


def _in_turn(run: Run, other: Run) -> tuple[Run, Run] | None:
    """The earlier and the later, if one resumes the other."""
    if run.host and other.host and run.host != other.host:
        return None
    for earlier, later in ((other, run), (run, other)):
        before, after = earlier.training_steps(), later.training_steps()
        # The step of a checkpoint may be missing: it is saved before it is logged.
        reaches = before and after and before[0] < after[0] <= before[-1] + 2 * interval(after)
        if reaches and not starts_afresh(after) and (later is run or later.time > earlier.time - _SAME_TIME_S):
            return earlier, later
    return None

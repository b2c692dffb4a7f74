"""Tell the steps that stand from those that a rollback abandoned.

A resumed run appends to the same folder. When its log goes back to step N, all that was logged from N on is abandoned.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gradloc._record import HealthLine, OfOneStep, Record

ORDINARY = "ordinary"
"""The cause of a step that has a record, but is no spike."""


@dataclass(frozen=True)
class Rollback:
    """The lines that were abandoned, and the first line of the attempt that took their place."""

    abandoned: list[HealthLine]
    resumed: HealthLine


def split(lines: Iterable[HealthLine]) -> tuple[list[HealthLine], list[Rollback]]:
    """From lines in the order of writing: those that stand, in the order of their steps, and the rollbacks."""
    standing: list[HealthLine] = []
    rollbacks = []
    for line in lines:
        kept = len(standing)
        while kept and standing[kept - 1].global_step >= line.global_step:
            kept -= 1
        if kept < len(standing):
            rollbacks.append(Rollback(standing[kept:], line))
            del standing[kept:]
        standing.append(line)
    return standing, rollbacks


def abandoned(
    stored: Sequence[OfOneStep], standing: Mapping[int, HealthLine], rollbacks: Sequence[Rollback]
) -> list[bool]:
    """Which records or profiles belong to an abandoned attempt. They come sorted by update, and then by time."""
    latest = {each.update: each for each in stored}
    return [
        latest[each.update] is not each or _was_undone(each, standing.get(each.global_step), rollbacks)
        for each in stored
    ]


def _was_undone(stored: OfOneStep, line: HealthLine | None, rollbacks: Sequence[Rollback]) -> bool:
    logged = next((s for s in line.steps if (s.epoch, s.mini_batch) == stored.update[1:]), None) if line else None
    confirmed = logged is not None and (logged.spike or logged.cause == ORDINARY or not isinstance(stored, Record))
    for rollback in rollbacks:
        if stored.global_step < rollback.resumed.global_step:
            continue
        ended, resumed = rollback.abandoned[-1].time, rollback.resumed.time
        if stored.time and resumed and stored.time > resumed:
            continue
        # Times are to the second, and a killed step leaves no line. Between the attempts, the log decides.
        if (stored.time and ended and stored.time < ended) or not confirmed:
            return True
    # A run that died within a step, and did not spike when it took that step again.
    return bool(logged and not confirmed and line and line.time and stored.time and stored.time < line.time)

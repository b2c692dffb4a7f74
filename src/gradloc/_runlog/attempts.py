"""Sort a folder's attempts into runs, and tell the steps that stand from those that a rollback abandoned.

A resumed run appends to the same log. When it goes back to step N, all that it logged from N on is abandoned.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from gradloc._record import HealthLine, OfOneStep, Record
from gradloc._runlog import joining
from gradloc._runlog.health import Attempt, Lines
from gradloc._runlog.memory import within_limit

ORDINARY = "ordinary"
"""The cause of a step that has a record, but is no spike."""


@dataclass(frozen=True, slots=True)
class Rollback:
    """The lines that were abandoned, and the step and offset of the line that took their place."""

    abandoned: Lines
    step: int
    offset: int


@dataclass
class History:
    """All that one run wrote to the health log.

    Attributes:
        own: its attempts, the earliest first.
        shared: the attempts of a run that it was forked from, each with the step at which the two part.
        foreign: the names of the other attempts with its identity.
        latest: whether it is the last with its identity. It then owns what an attempt without a line stored.
    """

    run: str | None = None
    own: list[Attempt] = field(default_factory=list)
    shared: list[tuple[Attempt, float]] = field(default_factory=list)
    foreign: set[str | None] = field(default_factory=set)
    latest: bool = True

    @property
    def name(self) -> str:
        """The run's identity, and for a fork that of its first attempt too."""
        return (self.run or "unnamed") + (f"-{self.own[0].name}" if self.shared else "")

    @property
    def end(self) -> float:
        """The offset of its last line."""
        return max((attempt.lines.offsets[-1] for attempt in self.own), default=math.inf)

    @property
    def standing(self) -> Lines:
        """One line for each step, in rising order."""
        return self._split[0]

    @property
    def rollbacks(self) -> list[Rollback]:
        return self._split[1]

    def owns(self, run: str | None, attempt: str | None, step: int) -> bool:
        """Whether a record, a profile or a checkpoint is of this run."""
        if run != self.run or attempt in self.foreign:
            return False
        return next((step < until for each, until in self.attempts() if each.name == attempt), self.latest)

    def attempts(self) -> list[tuple[Attempt, float]]:
        """Each with the step before which it belongs to this run."""
        return [*self.shared, *((attempt, math.inf) for attempt in self.own)]

    def mark_abandoned(self, stored: Sequence[OfOneStep]) -> list[bool]:
        """Which of its records or profiles, sorted by time, were abandoned. It numbers them as their joined steps."""
        if not stored:
            return []
        joining.renumber(stored, self._written.parts_at({each.global_step for each in stored}))
        latest = {each.update: each for each in stored}
        returns = [
            (each.step, each.abandoned[-1].time, each.abandoned.with_places([(each.step, each.offset)])[0].time)
            for each in self.rollbacks
        ]
        return [
            latest[each.update] is not each or _was_undone(each, self.standing.at(each.global_step), returns)
            for each in stored
        ]

    @cached_property
    def _written(self) -> Lines:
        if not self.own:
            return Lines()
        places = ([place for place in each.lines.places() if place[0] < until] for each, until in self.shared)
        own = (each.lines.places() for each in self.own)
        return self.own[0].lines.with_places(chain(*places, *own)).joined()

    @cached_property
    def _split(self) -> tuple[Lines, list[Rollback]]:
        standing, rollbacks = self._written[:0], []
        for step, offset in within_limit(self._written.places()):
            if standing.steps and standing.steps[-1] >= step:
                kept = bisect_left(standing.steps, step)
                rollbacks.append(Rollback(standing[kept:], step, offset))
                del standing.steps[kept:], standing.offsets[kept:]
            standing.add(step, offset)
        return standing, rollbacks


def histories(attempts: Iterable[Attempt]) -> list[History]:
    """The runs, from attempts in the order in which they began.

    An attempt goes on with the run that saved its checkpoint. It is a fork, and so a run of its own, if that run still
    wrote after it had begun, or if that run had abandoned the checkpoint.
    """
    by_identity: dict[str | None, list[History]] = {}
    for attempt in attempts:
        family = by_identity.setdefault(attempt.run, [])
        if not family:
            family.append(History(attempt.run, [attempt]))
            continue
        parent = next((run for run in family if attempt.resumed_from in (each.name for each in run.own)), family[-1])
        lineage, first_step = parent.attempts(), attempt.lines.steps[0]
        saver = next((i for i, (each, _) in enumerate(lineage) if each.name == attempt.resumed_from), len(lineage))
        was_abandoned = any(each.lines.steps[0] < first_step for each, _ in lineage[saver + 1 :])
        if parent.end < attempt.lines.offsets[0] and not was_abandoned:
            parent.own.append(attempt)
        else:
            shared = [(each, min(until, first_step)) for each, until in lineage[: saver + 1]]
            family.append(History(attempt.run, [attempt], shared))
    for family in by_identity.values():
        names, last = {attempt.name for run in family for attempt in run.own}, max(family, key=lambda run: run.end)
        for run in family:
            run.foreign, run.latest = names - {attempt.name for attempt, _ in run.attempts()}, run is last
    return [run for family in by_identity.values() for run in family]


def _was_undone(
    stored: OfOneStep, line: HealthLine | None, returns: Sequence[tuple[int, str | None, str | None]]
) -> bool:
    """`returns` has each rollback's step, the time of the last line before it, and that of the first after it."""
    logged = next((s for s in line.steps if (s.epoch, s.mini_batch) == stored.update[1:]), None) if line else None
    confirmed = logged is not None and (logged.spike or logged.cause == ORDINARY or not isinstance(stored, Record))
    if line and line.attempt != stored.attempt:  # A later attempt that has no line yet has abandoned nothing.
        return (stored.time or "") <= (line.time or "")
    for step, ended, resumed in returns:
        if stored.global_step < step or (stored.time and resumed and stored.time > resumed):
            continue
        # Times are to the second, and a killed step leaves no line. Between the attempts, the log decides.
        if (stored.time and ended and stored.time < ended) or not confirmed:
            return True
    # A run that died within a step, and did not spike when it took that step again.
    return bool(logged and not confirmed and line and line.time and stored.time and stored.time < line.time)

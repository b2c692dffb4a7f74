"""GradLoc's health log as a `RunLog`, alone or together with the trainer's own log of the same run."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from operator import attrgetter

from gradloc._runlog.health import Lines
from gradloc._runlog.log import Row, RunLog
from gradloc._runlog.metrics import Columns

# Two logs agree at a step if one of these does. A trainer may average the reward over several steps, and logs another
# norm after a remedy, so neither agrees at every step.
_COMPARED = ("grad_norm", "reward")
_RELATIVE, _ABSOLUTE = 0.005, 0.00051  # a norm in bfloat16, and a console's three decimals
_IN_A_ROW = 3  # steps that must agree, or differ, before it is no accident


@dataclass(frozen=True)
class Match:
    """How a trainer's log compares with one run's health log.

    Attributes:
        agreeing: how many steps agree before the two part.
        parts_at: the step from which they differ, as when the trainer's log is of an attempt that was abandoned.
    """

    agreeing: int
    parts_at: int | None

    @property
    def same_run(self) -> bool:
        return self.agreeing >= (1 if self.parts_at is None else _IN_A_ROW)

    @property
    def undecided(self) -> bool:
        """The logs have nothing in common that could be compared."""
        return not self.agreeing and self.parts_at is None


@dataclass(frozen=True)
class _Rows:
    """Rows that are made anew for each pass."""

    make: Callable[[], Iterator[Row]]

    def __iter__(self) -> Iterator[Row]:
        return self.make()


def columns_for(named: Mapping[str, str]) -> Columns:
    """`named` is the user's `--metric NAME=COLUMN`, by name. Only a trainer's log can lack a known column of steps."""
    return Columns({name: column for name, column in named.items() if name != "step"})


def own_log(lines: Lines, named: Mapping[str, str]) -> RunLog:
    columns = columns_for(named)
    rows = _Rows(lambda: (Row(line.global_step, columns.values(line.metrics), line) for line in lines))
    return RunLog(rows=rows, files=[lines.file] if lines else [])


def match(lines: Lines, trainers: RunLog) -> Match:
    """Nothing names the run in a trainer's log, so its numbers have to tell."""
    theirs = {row.step: [row.values.get(name) for name in _COMPARED] for row in trainers.rows}
    columns, agreeing, differing = Columns(), 0, list[int]()
    for line in lines.with_places(place for place in lines.places() if place[0] in theirs):
        changed = any(step.action != "none" for step in line.steps) or line.metrics.get("gradloc/clipped_layers")
        own = columns.values({key: line.metrics.get(key) for key in ("gradloc/grad_norm", "gradloc/health/reward")})
        pairs = zip(map(own.get, _COMPARED), theirs[line.global_step], strict=True)
        agrees = [_close(a, b) for a, b in pairs if a is not None and b is not None and math.isfinite(a - b)]
        if any(agrees):
            agreeing, differing = agreeing + 1, []
        elif agrees and not changed:
            differing.append(line.global_step)
            if len(differing) == _IN_A_ROW:
                return Match(agreeing, differing[0])
    return Match(agreeing, differing[0] if len(differing) > agreeing else None)


def until(log: RunLog, step: int) -> RunLog:
    """Without the rows from `step` on."""
    return replace(log, rows=_Rows(lambda: takewhile(lambda row: row.step < step, log.rows)))


def merged(own: RunLog, trainers: RunLog) -> RunLog:
    """Where both have a metric, GradLoc's value stands: it is the one that training was judged by."""
    rows = _Rows(lambda: _merged_rows(trainers.rows, own.rows))
    return replace(trainers, rows=rows, files=[*own.files, *trainers.files])


def _merged_rows(trainers: Iterable[Row], own: Iterable[Row]) -> Iterator[Row]:
    step_of = attrgetter("step")
    for step, same in groupby(heapq.merge(trainers, own, key=step_of), key=step_of):
        first, *others = same
        yield Row(step, first.values | others[-1].values, others[-1].line, first.resumed) if others else first


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)

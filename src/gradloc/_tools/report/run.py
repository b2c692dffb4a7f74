"""One run as the commands see it: its log, its records and profiles, and its diagnosis."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from gradloc._diagnose.afresh import Diagnosis, diagnose
from gradloc._record import Blame, HealthLine, OfOneStep, Record, RecordWithTexts, RowText
from gradloc._runlog.attempts import ORDINARY, History, Rollback
from gradloc._runlog.errors import Unusable
from gradloc._runlog.health import Lines
from gradloc._runlog.log import RunLog
from gradloc._runlog.memory import within_limit
from gradloc._runlog.stored import decode, read
from gradloc._storage import ROWS_SUFFIX
from gradloc._thinning import kept_among
from gradloc.hosts._known import host_for

Update = tuple[int, int, int]
"""An optimizer step: its global step, epoch and mini-batch."""

_Step = TypeVar("_Step", bound=OfOneStep)


@dataclass(frozen=True)
class Spike:
    """A record, without its texts, and its file."""

    file: Path
    record: Record
    abandoned: bool = False

    @property
    def ordinary(self) -> bool:
        return self.record.cause == ORDINARY

    @property
    def can_replay(self) -> bool:
        """Whether its blamed rows were saved beside it."""
        return bool(self.record.blamed) and os.path.isfile(self.file.with_suffix(ROWS_SUFFIX))

    def texts(self) -> dict[tuple[int, int], RowText]:
        """The blamed rows' texts, by rank and row. Raises Unusable."""
        return {(text.rank, text.row): text for text in decode(read(self.file), RecordWithTexts).texts}

    def stored(self) -> dict[str, Any]:
        """Every field as it was written, the name of the file, and a mark if it was abandoned. Raises Unusable."""
        added = {"file": self.file.name} | ({"abandoned": True} if self.abandoned else {})
        try:
            return {**added, **json.loads(read(self.file), parse_constant=lambda name: str(float(name)))}
        except ValueError as error:
            raise Unusable(f"damaged ({error})") from error


@dataclass(frozen=True)
class Profiled:
    """The profile of an ordinary step."""

    file: Path
    record: OfOneStep
    abandoned: bool = False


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


@dataclass
class Events:
    """What stands out in a health log, from one pass over it.

    Attributes:
        warnings: by rule, in the order in which they first warned.
        spikes: the norm of each.
        zero: the global step of each update whose gradient was zero.
    """

    warnings: dict[str, Repeated] = field(default_factory=dict)
    spikes: dict[Update, float | None] = field(default_factory=dict)
    ordinary: set[Update] = field(default_factory=set)
    nonfinite: set[Update] = field(default_factory=set)
    zero: list[int] = field(default_factory=list)

    def add(self, line: HealthLine) -> None:
        for each in line.warnings:
            self.warnings.setdefault(each.rule, Repeated(each.rule, [], each.message)).steps.append(line.global_step)
        for step in line.steps:
            update = line.global_step, step.epoch, step.mini_batch
            if step.spike:
                self.spikes[update] = step.grad_norm
            if step.cause == ORDINARY:
                self.ordinary.add(update)
            if step.grad_norm == 0:
                self.zero.append(line.global_step)
            elif not math.isfinite(step.grad_norm or 0):
                self.nonfinite.add(update)


@dataclass
class Run:
    """One run, from GradLoc's own files, from a trainer's log, or from both.

    Attributes:
        path: what to give a command to read it again.
        folder: that of GradLoc's files, or else that of the trainer's log.
        name: tells it from the other runs at its path.
        log: the steps that stand, from both logs.
        trainers: the trainer's part of `log`.
        history: what it wrote to the health log.
        spikes: every record, in training order, with those of abandoned attempts.
        skipped: what could not be read in its folder, and why.
        shares_path: whether `path` holds other runs too.
        named: the `--metric NAME=COLUMN` that it was read with.
    """

    path: Path
    folder: Path
    name: str = ""
    log: RunLog = field(default_factory=lambda: RunLog(rows=()))
    trainers: RunLog | None = None
    history: History = field(default_factory=History)
    spikes: list[Spike] = field(default_factory=list)
    profile_files: list[Path] = field(default_factory=list)
    blame_files: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    shares_path: bool = False
    named: Mapping[str, str] = field(default_factory=dict)

    @property
    def health(self) -> Lines:
        """The lines that stand, one for each step. `rollbacks` has the others."""
        return self.history.standing

    @property
    def rollbacks(self) -> list[Rollback]:
        return self.history.rollbacks

    @cached_property
    def steps(self) -> Sequence[int]:
        """Those of the log's rows."""
        if self.trainers is None:
            return self.health.steps
        return sorted({*self.health.steps, *(row.step for row in self.trainers.rows)})

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """Worked out afresh, so that today's rules reach old runs."""
        stored: list[OfOneStep] = [spike.record for spike in self.alarms]
        if self.health and self.health[0].setup is None:  # Lines of earlier releases say nothing of their profiles.
            stored += [each.record for each in self.profiles if not each.abandoned]
        return diagnose(self.log, host_for, sorted(stored, key=lambda each: each.update))

    @cached_property
    def profiles(self) -> list[Profiled]:
        """In training order. They are read on first use, which may add to `skipped`."""
        found = read_steps(self.profile_files, OfOneStep, self.skipped)
        return [Profiled(*each) for each in in_history(found, self.history) if each[1].profile]

    @cached_property
    def blames(self) -> list[Blame]:
        """Those that stand, in training order. They too are read on first use."""
        found = in_history(read_steps(self.blame_files, Blame, self.skipped), self.history)
        return [each for _, each, abandoned in found if not abandoned]

    @cached_property
    def responses(self) -> dict[int, Path]:
        """By step, the files of the responses that it kept, without those of steps that were abandoned."""
        names, found, until = [], dict[int, Path](), math.inf
        with suppress(OSError):
            names = os.listdir(self.folder)
        kept = kept_among(names)
        for attempt, parts_at in reversed(self.history.attempts()):
            own = (each for each in kept if each.attempt == attempt.name and each.step < min(until, parts_at))
            found |= {each.step: self.folder / each.name for each in own}
            until = min(until, attempt.lines.steps[0])
        return found

    @cached_property
    def listed(self) -> list[Spike]:
        """The records that are shown as spikes. That of an ordinary step is, only if it alone was asked for."""
        alone = len(self.spikes) == 1 and not self.health
        return [spike for spike in self.spikes if alone or not spike.ordinary]

    @property
    def alarms(self) -> list[Spike]:
        """The records that count: those that stand, and are not of an ordinary step."""
        return [spike for spike in self.spikes if not spike.abandoned and not spike.ordinary]

    @cached_property
    def events(self) -> Events:
        found = Events()
        for line in self.health:
            found.add(line)
        return found

    @property
    def warnings(self) -> list[Repeated]:
        return list(self.events.warnings.values())

    @cached_property
    def ordinary(self) -> set[Update]:
        """The optimizer steps that were looked at, and found to be like any other. They are no alarm."""
        recorded = {spike.record.update for spike in self.spikes if spike.ordinary and not spike.abandoned}
        return recorded | self.events.ordinary

    @cached_property
    def unrecorded(self) -> set[Update]:
        """The optimizer steps that the health log counts as alarms, but that have no readable record."""
        return self.events.spikes.keys() - self.ordinary - {spike.record.update for spike in self.alarms}

    @cached_property
    def nonfinite(self) -> set[Update]:
        """The optimizer steps whose gradient was NaN or infinite, whether or not they count as spikes."""
        recorded = {spike.record.update for spike in self.alarms if not math.isfinite(spike.record.grad_norm)}
        return recorded | self.events.nonfinite

    @property
    def last_written(self) -> str:
        """When GradLoc last wrote for it, in ISO 8601. It is empty if that is not known."""
        times = [spike.record.time for spike in self.spikes] + [line.time for line in self.health[-1:]]
        return max(filter(None, times), default="")

    @property
    def watched(self) -> bool:
        """Whether anything that GradLoc itself wrote was read."""
        return bool(self.spikes or self.health or self.profiles)

    @property
    def is_empty(self) -> bool:
        return not (self.watched or self.steps)


def read_steps(files: Iterable[Path], kind: type[_Step], skipped: list[str]) -> list[tuple[Path, _Step]]:
    """Each readable record or profile, in the order of writing. The others are added to `skipped`."""
    found = []
    for file in within_limit(files):
        try:
            found.append((file, decode(read(file), kind)))
        except Unusable as error:
            skipped.append(f"{file.name}: {error}")
    # A repeated step's file has a longer name than the first.
    return sorted(found, key=lambda pair: (pair[1].time or "", len(pair[0].name)))


def in_history(found: Iterable[tuple[Path, _Step]], history: History) -> list[tuple[Path, _Step, bool]]:
    """Those of one run, in training order, each with whether it was abandoned."""
    own = [(file, each) for file, each in found if history.owns(each.run, each.attempt, each.global_step)]
    marks = history.mark_abandoned([each for _, each in own])
    return sorted(((*pair, mark) for pair, mark in zip(own, marks, strict=True)), key=lambda each: each[1].update)

"""The numbers of a run by step, held compactly, and how a run that was resumed is put together."""

import re
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from gradloc._runlog.log import Changes, Row

Packed = tuple[tuple[str, ...], "array[float]"]
# Settings that say where a launch reads and writes, and so differ at any resume.
_OF_A_LAUNCH = re.compile(r"resume|(^|[._])(dir|name|id|port|addr|address)$")


@lru_cache(maxsize=1024)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    return names


def pack(values: Mapping[str, float]) -> Packed:
    """Steps with the same names share them, so that a number takes 8 bytes instead of about 100."""
    return _shared(tuple(values)), array("d", list(values.values()))


def unpack(packed: Packed | None) -> dict[str, float]:
    return dict(zip(*packed, strict=True)) if packed else {}


def is_training(metric: str) -> bool:
    """Validation scores come at their own pace, so they say nothing about where training is."""
    return not metric.startswith("validation")


@dataclass
class Run:
    """A run, or a part of one.

    Attributes:
        error: the message with which it ended.
        name: the run's name in the export of a chart.
        time: when its last step was logged, in seconds since 1970.
        rounded: it was read from printed text, which has fewer digits than the run's other logs.
        resumes: the steps at which it was resumed, each with the settings that changed.
    """

    rows: dict[int, Packed] = field(default_factory=dict)
    host: str = ""
    error: str = ""
    planned_steps: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    unknown_columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    name: str = ""
    time: float = 0.0
    rounded: bool = False
    resumes: dict[int, Changes] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Row]:
        return (Row(step, unpack(self.rows[step]), None, self.resumes.get(step)) for step in sorted(self.rows))

    def metrics(self) -> set[str]:
        return {name for names in {names for names, _ in self.rows.values()} for name in names}

    def training_steps(self) -> list[int]:
        return sorted(step for step, (names, _) in self.rows.items() if any(map(is_training, names)))

    def fill_in(self, other: "Run") -> None:
        """Add what this run lacks from another log of it."""
        # The error is that of the log that got furthest.
        if max(other.rows, default=0) > max(self.rows, default=0) - (not self.error):
            self.error = other.error
        theirs_first = self.rounded and not other.rounded
        for step, packed in other.rows.items():
            if step not in self.rows:
                self.rows[step] = packed
            elif theirs_first:
                self.rows[step] = pack(unpack(self.rows[step]) | unpack(packed))
            elif self.rows[step][0] != packed[0]:
                self.rows[step] = pack(unpack(packed) | unpack(self.rows[step]))
        # ms-swift is built on TRL, so some of its logs look like TRL's.
        self.host = other.host if other.host == "ms-swift" else self.host or other.host
        self.name = self.name or other.name
        self.planned_steps = self.planned_steps or other.planned_steps
        self.config = other.config | self.config
        self.resumes = other.resumes | self.resumes
        self.files = list(dict.fromkeys(other.files + self.files))
        self.unknown_columns = list(dict.fromkeys(self.unknown_columns + other.unknown_columns))
        self.notes = list(dict.fromkeys(other.notes + self.notes))
        self.time = max(self.time, other.time)
        self.rounded &= other.rounded

    def resume(self, earlier: "Run", start: int) -> None:
        """Put before this part the steps that it was resumed from. Those from `start` on were trained again."""
        earlier.rows = {step: packed for step, packed in earlier.rows.items() if step < start}
        earlier.resumes = {step: changes for step, changes in earlier.resumes.items() if step < start}
        self.resumes[start] = _changes(earlier.config, self.config)
        self.fill_in(earlier)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Changes:
    """A text may be a secret, such as the key of a judge's service, so only numbers are passed on."""
    pairs = {key: (before[key], after[key]) for key in after if key in before and not _OF_A_LAUNCH.search(key)}
    return {
        key: pair if all(isinstance(each, int | float | None) for each in pair) else None
        for key, pair in pairs.items()
        if repr(pair[0]) != repr(pair[1])  # NaN differs from itself
    }


def starts_afresh(steps: list[int]) -> bool:
    """Whether training steps begin at a run's beginning. One that logs every tenth step begins at step 10."""
    return steps[0] <= max(1, interval(steps))


def interval(steps: list[int]) -> int:
    """The number of steps from one logged step to the next, at the start."""
    return min((later - step for step, later in zip(steps[:2], steps[1:3], strict=False)), default=1)

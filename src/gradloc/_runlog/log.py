"""What a reader makes of a run's log, and the diagnosis is given."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradloc._record import HealthLine

Changes = dict[str, tuple[Any, Any] | None]


@dataclass(slots=True)
class Row:
    """One step of a run.

    Attributes:
        values: by the names of the table of metrics. What the step did not log is left out, and what it logged as NaN
            or infinite stays so.
        line: what GradLoc itself wrote at this step, if it was in the run.
        resumed: if the trainer's own log shows that it was resumed at this step, the settings that changed. Each has
            its values before and after, or None where they are not numbers.
    """

    step: int
    values: dict[str, float]
    line: HealthLine | None = None
    resumed: Changes | None = None


@dataclass(kw_only=True)
class RunLog:
    """One run.

    Attributes:
        rows: one for each step that stands, in rising order. They can be gone through more than once.
        host: the trainer that wrote the log: verl, trl or ms-swift. It is empty if that is not known.
        planned_steps: the step at which the run was to end, if the log says so.
        config: the trainer's settings under their dotted names, as far as the log has them.
        files: those that were read.
        unknown_columns: the log's columns that are not in the table of metrics.
        notes: what the user should be told about the reading, such as that the log holds an earlier run too.
    """

    rows: Iterable[Row]
    host: str = ""
    planned_steps: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    unknown_columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

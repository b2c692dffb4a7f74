"""Takes what a reader finds in one file, entry by entry, and makes a run of it."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradloc._runlog.cells import number
from gradloc._runlog.metrics import Columns
from gradloc._runlog.steps import Packed, Run, is_training, pack, starts_afresh, unpack

# What a learning rate becomes when it is printed with a fixed number of decimals. A true 0 is printed as 0.0.
_ROUNDED_AWAY = re.compile(r"0\.000+")
# Columns that only one host logs. ms-swift has TRL's too, so it comes first.
_HOSTS = {
    "ms-swift": re.compile(r"global_step/max_steps|(train/)?(memory\(GiB\)|train_speed\(.*)"),
    "verl": re.compile(r"critic/(score|rewards)/mean|actor/(pg_loss|grad_norm)|val-core/.*"),
    "trl": re.compile(r"(train/)?(completions/mean_length|completion_length|objective/scores|frac_reward_zero_std)"),
}


@dataclass
class _Launch:
    """What was logged from one start of the trainer to the next, under the log's own column names.

    Attributes:
        reached: the highest step of each column of training.
        repeats: the entries of steps that have several for one column.
        held: validation scores of earlier steps. They came late, or a new launch begins with them.
    """

    rows: dict[int, Packed] = field(default_factory=dict)
    planned_steps: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    top: int = -1
    reached: dict[str, int] = field(default_factory=dict)
    repeats: dict[int, list[Packed]] = field(default_factory=dict)
    held: list[tuple[int, dict[str, float]]] = field(default_factory=list)

    def put(self, step: int, values: dict[str, float]) -> None:
        if known := unpack(self.rows.get(step)):
            # Tables fill the columns that a row lacks with NaN.
            values = known | {name: value for name, value in values.items() if value == value or name not in known}
        self.rows[step] = pack(values)
        self.top = max(self.top, step)

    def release(self, into: "_Launch") -> None:
        while self.held:
            into.put(*self.held.pop(0))


class Collector:
    """A reader calls `add` for each entry in the order of the file, and sets what else it learns.

    Args:
        named: the user's `--metric NAME=COLUMN`, by name. It may name the column of the `step` too.
        asked_for: the user gave this very file. One that a search found must prove to be a log by its step numbers.

    Attributes:
        seen: each column so far, with its metric, or None if it has none.
        entries: how many have had a metric.
        error: the message of an error that came after the last of them.
        counted: the file has no step numbers, so its entries were numbered 1, 2, 3.
        sortable: the file is a table, whose rows a user may have sorted.
    """

    def __init__(self, named: Mapping[str, str], asked_for: bool = True) -> None:
        self.named, self.asked_for = named, asked_for
        self.columns = Columns({name: column for name, column in named.items() if name != "step"})
        self.seen: dict[str, str | None] = {}
        self.host = self.name = self.error = ""
        self.entries = 0
        self.notes: list[str] = []
        self.time = 0.0
        self.rounded = self.counted = self.sortable = False
        self._launches = [_Launch()]
        self._validation: set[str] = set()
        self._rates: list[str] = []
        self._rate_was_rounded = False

    def fresh(self) -> "Collector":
        return Collector(self.named, self.asked_for)

    @property
    def launch(self) -> _Launch:
        """The current launch, whose `planned_steps` and `config` a reader may set."""
        return self._launches[-1]

    @property
    def has_steps(self) -> bool:
        return any(launch.rows for launch in self._launches)

    def new_launch(self) -> None:
        """The file says that the trainer was started again. Steps that go back say so too, without this call."""
        if self.launch.rows:
            self._launches.append(_Launch())

    def extend(self, later: "Collector") -> None:
        self._launches += later._launches
        self.seen |= later.seen

    def numbers(self, logged: Mapping[str, Any]) -> dict[str, float]:
        """The numbers in those columns of an entry that hold a metric."""
        seen = self.seen
        if not logged.keys() <= seen.keys():
            for column in logged:
                self._meet(column)
        values = {name: value for name, cell in logged.items() if seen[name] and (value := number(cell)) is not None}
        self.entries += bool(values)
        for column in self._rates:
            if values.get(column) == 0 and _ROUNDED_AWAY.fullmatch(str(logged[column])):
                self._rate_was_rounded = True
                del values[column]
        # transformers ends a run with a summary, in which this is the mean over all steps.
        for prefix in ("", "train/"):
            if f"{prefix}train_runtime" in logged:
                values.pop(f"{prefix}train_loss", None)
        return values

    def trains(self, values: Mapping[str, float]) -> bool:
        return not values.keys() <= self._validation

    def add(self, step: int, logged: Mapping[str, Any]) -> None:
        if values := self.numbers(logged):
            self.add_numbers(step, values)

    def add_numbers(self, step: int, values: dict[str, float]) -> None:
        launch = self.launch
        if not self.trains(values):
            if step < launch.top:
                launch.held.append((step, values))
            else:
                launch.put(step, values)
            return
        if step <= launch.top:
            reached = max(launch.reached.get(column, -1) for column in values.keys() - self._validation)
            if reached > step:
                self._launches.append(_Launch())
            elif reached == step:
                launch.repeats.setdefault(step, [launch.rows[step]]).append(pack(values))
        launch.release(self.launch)
        self.launch.put(step, values)
        self.launch.reached.update(dict.fromkeys(values, step))

    def last_run(self) -> Run:
        """The last run in the file. It has no rows if the file has none."""
        parts = [self._as_run(launch) for launch in self._launches if launch.rows]
        # A launch that ended before its first step of training is no run.
        parts = [part for part in parts if part.training_steps()] or parts[-1:] or [Run()]
        steps = [step for part in parts for step in part.rows]
        run = self._sorted(parts) if self.sortable and len(steps) == len(set(steps)) else self._last(parts)
        if self._rate_was_rounded:
            self.notes.append("The learning rate is printed with too few decimals to be read, so it is left out.")
        run.host = self.host_by_columns() or self.host
        run.unknown_columns = [column for column, metric in self.seen.items() if not metric]
        run.notes = list(dict.fromkeys(self.notes))
        run.name, run.time, run.rounded, run.error = self.name, self.time, self.rounded, self.error
        return run

    def host_by_columns(self) -> str:
        return next((host for host, columns in _HOSTS.items() if any(map(columns.fullmatch, self.seen))), "")

    def _meet(self, column: str) -> None:
        if column in self.seen:
            return
        metric = self.seen[column] = self.columns.metric_of(column)
        if metric == "learning_rate":
            self._rates.append(column)
        elif metric and not is_training(metric):
            self._validation.add(column)

    def _as_run(self, launch: _Launch) -> Run:
        launch.release(launch)
        # A step that is logged twice was trained twice. If most are, the rows are those of samples or of ranks.
        if len(launch.repeats) > len(launch.rows) / 2:
            self.notes.append("Most steps have several rows, so each number is the mean over a step's rows.")
            for step, entries in launch.repeats.items():
                launch.put(step, _mean(entries))
        run = Run(planned_steps=launch.planned_steps, config=launch.config)
        kl_in_use = False
        for step in sorted(launch.rows):
            values = self.columns.values(unpack(launch.rows.pop(step)))
            # Trainers log NaN for a KL that they do not compute, and tables for a step without validation.
            kl_in_use = kl_in_use or not math.isnan(values.get("kl", math.nan))
            if not kl_in_use:
                values.pop("kl", None)
            if math.isnan(values.get("validation", 0)):
                values = {name: value for name, value in values.items() if is_training(name) or value == value}
            run.rows[step] = pack(values)
        return run

    def _sorted(self, parts: list[Run]) -> Run:
        for part in parts[1:]:
            parts[0].fill_in(part)
        return parts[0]

    def _last(self, parts: list[Run]) -> Run:
        run, runs, resumed = parts[0], 1, list[int]()
        for part in parts[1:]:
            steps, before = part.training_steps(), run.training_steps()
            if starts_afresh(steps):
                runs, resumed = runs + 1, []
            else:
                if steps[0] <= before[-1]:
                    resumed.append(steps[0])
                part.resume(run, steps[0])
            run = part
        if runs > 1:
            self.notes.append(f"The log holds {runs} runs, each starting again from the first step. This is the last.")
        if resumed:
            times = "" if len(resumed) == 1 else f" {len(resumed)} times, last"
            self.notes.append(
                f"The run was resumed{times} at step {resumed[-1]}. Of a step that was repeated, the later one counts."
            )
        return run


def _mean(entries: list[Packed]) -> dict[str, float]:
    columns = defaultdict(list)
    for entry in entries:
        for column, value in unpack(entry).items():
            columns[column].append(value)
    return {column: sum(values) / len(values) for column, values in columns.items()}

"""Entries that carry their step in a column, as the rows of a table and the lines of JSON do."""

import re
from collections.abc import Mapping
from typing import Any

from gradloc._runlog.cells import number
from gradloc._runlog.collector import Collector

# The names of the step's column, the likeliest first. W&B's `_step` counts calls of `wandb.log`: those are steps in
# verl, but transformers makes several in a step, and adds `train/global_step`.
_STEP_COLUMNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"((train|trainer|eval)/)?global[_ -]?steps?(/max_steps)?",
        r"step",
        r"((train|training|grpo|ppo|rl|optimizer|update|current)[_/ ])?(steps?|iter(ation)?s?)([_ ](idx|id|num|no))?",
        r"_step",
        r"training/global_step|update|(progress/)?batch(_idx)?|episode|round",
    )
]
# The ranks of the names that mean nothing but the step. TRL's PPO prints an `episode`, which counts prompts.
SURE_STEP = range(len(_STEP_COLUMNS) - 1)
_RUN_COLUMN = re.compile(r"run([_ ]?(name|id))?|experiment([_ ]name)?|seed", re.IGNORECASE)
_PHASE_COLUMN = re.compile(r"type|split|phase|mode|event|stage|kind", re.IGNORECASE)
_HELD_OUT = re.compile(r"eval|val|test", re.IGNORECASE)
_TAG_COLUMN = re.compile(r"tag|metric|key|name", re.IGNORECASE)
# A file that a search found is given up as a data set if this many entries hold no metric at a step.
_PATIENCE = 1000


def step_rank(column: str, named: Mapping[str, str]) -> int | None:
    """How likely a column is to hold the step, with 0 as the likeliest. None if it does not."""
    if "step" in named:
        return 0 if column == named["step"] else None
    return next((rank for rank, pattern in enumerate(_STEP_COLUMNS) if pattern.fullmatch(column)), None)


class Entries:
    """Finds each entry's step and run, and passes it on. `close` must follow the last."""

    def __init__(self, into: Collector) -> None:
        self._into = into
        self._runs: dict[str, Collector] = {}
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._step_column: str | None = None
        self._waiting: list[tuple[int, dict[str, float]]] = []
        self._step, self._epoch, self._offset, self._count = 0, 0.0, 0, 0

    @property
    def hopeless(self) -> bool:
        return not self._into.asked_for and self._count > _PATIENCE and self._step_column is None

    def add(self, entry: dict[str, Any], keep_step: bool = False) -> None:
        """With `keep_step` the step counts even if the entry has no metric."""
        self._count += 1
        if (layout := self._layouts.get(columns := tuple(entry))) is None:
            layout = self._layouts[columns] = _Layout(columns, self._into.named)
        # A row of totals, or one whose step was cut off. W&B's tables leave cells empty, but have its own count.
        unreadable = layout.steps == [self._step_column]
        steps = {column: found for column in layout.steps if (found := _step_and_total(entry.pop(column)))}
        label = "/".join(str(entry.pop(column)) for column in layout.run)
        if layout.tag:
            entry = {str(entry[layout.tag[0]]): entry[layout.tag[1]]}
        if any(_HELD_OUT.match(str(entry.get(column))) for column in layout.phase):
            entry = {column if _HELD_OUT.match(column) else f"eval_{column}": cell for column, cell in entry.items()}
        if "global_step/max_steps" in steps:
            self._into.seen["global_step/max_steps"] = None
        values = self._into.numbers(entry)
        if not values and not (keep_step and self._step_column in steps):
            return
        best = next(iter(steps), None)
        if self._step_column is None:
            if best in (None, "_step") or not self._into.trains(values):
                # A better column may still come, so these wait.
                self._waiting.append((steps[best][0] if best else -1, values))
                if best == "_step" and len(self._waiting) > _PATIENCE:
                    self._settle(best)
                return
            self._settle(best)
        if unreadable and self._step_column not in steps:
            return
        # An entry without the step's column, such as one from a reward function, belongs to the step before it.
        step, total = steps.get(self._step_column or "", (self._step, None))
        run = self._run(label)
        outer = [number(entry.get("epoch")), *(each[0] for name, each in steps.items() if name != self._step_column)]
        step = self._across_epochs(step, next((each for each in outer if each is not None), None))
        run.add_numbers(step, values if run is self._into else run.numbers(values))
        run.launch.planned_steps = total or run.launch.planned_steps

    def close(self) -> None:
        into = self._into
        if any(step >= 0 for step, _ in self._waiting):
            self._settle("_step")
        elif self._waiting and into.asked_for:
            into.counted, step = True, 0
            into.notes.append("No column holds the step, so the rows are counted. Name one with --metric step=COLUMN.")
            for _, values in self._waiting:
                step += into.trains(values)
                into.add_numbers(step, values)
        for run in self._runs.values():
            if run is not into:
                into.extend(run)

    def _settle(self, column: str | None) -> None:
        self._step_column = column
        for step, values in self._waiting:
            if column == "_step" and step >= 0:
                self._into.add_numbers(step, values)
            elif not self._into.trains(values):
                self._into.add_numbers(max(step, 0), values)
        self._waiting.clear()

    def _run(self, label: str) -> Collector:
        """Rows of several runs may alternate, so each run is collected by itself."""
        if label not in self._runs:
            self._runs[label] = self._into.fresh() if self._runs else self._into
        return self._runs[label]

    def _across_epochs(self, step: int, epoch: float | None) -> int:
        """Some loops count their steps from the start of each epoch, or of each iteration."""
        if step < self._step and step <= 1 and epoch is not None:
            if epoch == self._epoch + 1:
                self._offset += self._step + 1 - step
                self._into.notes.append("The log counts steps within each epoch. Here they are counted through.")
            elif epoch < self._epoch:
                self._offset = 0
        self._step, self._epoch = step, self._epoch if epoch is None else epoch
        return step + self._offset


class _Layout:
    """The columns of an entry that say where it belongs."""

    def __init__(self, columns: tuple[str, ...], named: Mapping[str, str]) -> None:
        columns = tuple(column for column in columns if column == named.get("step") or column not in named.values())
        ranks = {column: rank for column in columns if (rank := step_rank(column, named)) is not None}
        self.steps = sorted(ranks, key=ranks.__getitem__)
        self.run = list(filter(_RUN_COLUMN.fullmatch, columns))
        self.phase = list(filter(_PHASE_COLUMN.fullmatch, columns))
        # A long table has a row for each metric and step.
        tag = next(filter(_TAG_COLUMN.fullmatch, columns), None)
        value = next((column for column in columns if column.lower() == "value"), None)
        self.tag = (tag, value) if tag and value else None


def _step_and_total(cell: Any) -> tuple[int, int | None] | None:
    """ms-swift writes step 5 of 100 as `5/100`."""
    text, _, total = cell.partition("/") if isinstance(cell, str) else (cell, "", "")
    step = number(text)
    if step is None or step < 0 or not step.is_integer():
        return None
    return int(step), int(total) if total.isdecimal() else None

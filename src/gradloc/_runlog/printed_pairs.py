"""Names and numbers that a loop prints: after the step on one line, or on the lines below it, as EasyR1 does."""

import re

from gradloc._runlog.cells import NUMBER
from gradloc._runlog.collector import Collector

STEP = re.compile(r"\b(?:global[_ ])?(?:step|iter|iteration)\b[\s:=#\[]*(\d+)(?:\s*/\s*(\d+))?(?![\d.])", re.IGNORECASE)
OTHER_COUNTER = re.compile(r"(?:\b(?:episode|update|round)\b[\s:=#\[]*|\[ *(?=\d+/))(\d+)(?:/(\d+))?", re.IGNORECASE)
"""`Episode 5` and `[5/100]`, which may also count something within a step."""

# `reward=0.5`, `Mean reward: 0.5 ± 0.1` and `reward 0.5`.
_PAIR = re.compile(
    rf"(?<![\w/@.-])([A-Za-z][\w/@.-]*(?: [A-Za-z]\w*)?)( *[:=] *| +)({NUMBER}%?)(?=[\s,;|()\]±]|\+/?-|$)"
)
# A line with one name, and its number or the names indented below it. YAML writes `.nan`.
_ITEM = re.compile(rf"([\s*-]*)([A-Za-z][\w/@. -]*?) *[:=] *(?:\.(?=nan|inf))?({NUMBER}%?)?(?: *(?:[±(]|\+/?-).*)?")
_RULE = re.compile(r"\W*")
_HELD_OUT = re.compile(r"\b(eval|evaluation|val|validation|test)\b(?!/)", re.IGNORECASE)


class PrintedPairs:
    """`close` must follow the last line.

    Args:
        counter: finds the step in a line, and the planned steps.
    """

    def __init__(self, into: Collector, counter: re.Pattern[str]) -> None:
        self._into, self._counter = into, counter
        self._step: int | None = None
        self._planned: int | None = None
        self._speaker = self._prefix = ""
        self._logged: dict[str, str] = {}
        self._parents: list[tuple[int, str]] = []  # each with its indentation

    def take(self, line: str, speaker: str, maybe_cut: bool) -> None:
        """`speaker` is Ray's name for the process. The lines of others may come between those of a step."""
        if step := self._counter.search(line):
            self.close()
            self._step, self._speaker = int(step[1]), speaker
            self._prefix = "eval_" if _HELD_OUT.search(line) else ""
            for pair in _PAIR.finditer(line, step.end()):
                name = self._name(pair[1])
                # Without a colon or an equals sign, any word before a number would be a name.
                is_name = pair[2].strip() or self._into.columns.metric_of(name)
                if is_name and not (maybe_cut and pair.end() == len(line)):
                    self._logged[name] = pair[3]
            self._planned = int(step[2]) if step[2] else None
        elif self._step is not None and speaker == self._speaker and not _RULE.fullmatch(line):
            if (item := _ITEM.fullmatch(line)) and not maybe_cut:
                self._take_item(len(item[1]), item[2], item[3])
            else:
                self.close()

    def close(self) -> None:
        if self._step is not None and (values := self._into.numbers(self._logged)):
            self._into.add_numbers(self._step, values)
            self._into.launch.planned_steps = self._planned or self._into.launch.planned_steps
        self._step, self._logged, self._parents = None, {}, []

    def _take_item(self, indent: int, name: str, value: str | None) -> None:
        self._parents = [parent for parent in self._parents if parent[0] < indent]
        if value is None:
            self._parents.append((indent, name))
        else:
            column = "/".join([*(parent for _, parent in self._parents), name.replace(" ", "_")])
            self._logged.setdefault(self._prefix + column, value)

    def _name(self, text: str) -> str:
        """The first of two words may belong to what stands before."""
        words = text.split()
        names = (self._prefix + "_".join(words), self._prefix + words[-1])
        return next((name for name in names if self._into.columns.metric_of(name)), names[0])

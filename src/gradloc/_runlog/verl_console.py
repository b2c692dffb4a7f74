"""What verl prints: a line for each step, and its config and number of steps at the start."""

import ast
import re
from contextlib import suppress

from gradloc._runlog.cells import NUMBER, is_whole
from gradloc._runlog.collector import Collector

# `training/global_step:5 - ` and the like stand within such a line.
_STEP = re.compile(r"step:(?<![A-Za-z_/]step:)(\d+) - ")
_TOTAL = re.compile(r"Total training steps: (\d+)")
# A complete number, and what may follow it on the line: Ray's remarks, or a progress bar.
_LAST_VALUE = re.compile(rf"[\w.]+\({NUMBER}\)|{NUMBER}(?=$|\s|\(\w+ pid=|Training Progress)")
_CONFIG_START = re.compile(r"\{'(actor_rollout_ref|data)': \{")
_CONFIG_TOKEN = re.compile(r"""'([^']+)': (?:(\{)|(\[[^][]*\]|'[^']*'|"[^"]*"|[\w.+-]+)(?=[,}]))?|\}""")


class VerlConsole:
    def __init__(self, into: Collector) -> None:
        self._into = into
        self._columns_before: dict[str, str] = {}
        self._last_columns: set[str] = set()
        # The dicts of the config that are open, each with the column at which its name is printed.
        self._open: list[tuple[int, str]] | None = None

    def take(self, line: str, maybe_cut: bool) -> bool:
        """Returns whether the line was verl's."""
        into = self._into
        if len(parts := _STEP.split(line)) > 1:
            self._open = None
            # Two steps share a line if the trainer was killed within the first, and started again.
            for at in range(1, len(parts), 2):
                into.add(int(parts[at]), self._columns(parts[at + 1], maybe_cut or at + 2 < len(parts)))
        elif total := _TOTAL.search(line):
            into.new_launch()
            into.host, into.launch.planned_steps = "verl", int(total[1])
        elif _CONFIG_START.match(line):
            into.new_launch()
            into.launch.config, self._open = {}, []
            self._read_config(line)
        elif self._open is not None and line.startswith(" ") and line.lstrip().startswith("'"):
            self._read_config(line)
        else:
            return False
        return True

    def _columns(self, text: str, maybe_cut: bool) -> dict[str, str]:
        *pairs, last = text.split(" - ")
        columns = {column: value for column, _, value in [pair.rpartition(":") for pair in pairs]}
        columns.pop("", None)
        column, _, rest = last.partition(":")
        # A line that ends in a column after which the line before went on was cut, whatever follows it.
        early = column in self._columns_before and column not in self._last_columns
        if (value := _LAST_VALUE.match(rest)) and (not (maybe_cut or early) or is_whole(value[0], columns.values())):
            columns[column] = value[0]
        if not maybe_cut and not (early and len(columns) < len(self._columns_before) - 1):
            self._last_columns.add(column)
        self._columns_before = columns
        return columns

    def _read_config(self, line: str) -> None:
        """Ray drops and mixes lines, so the config cannot be evaluated whole. Its indentation shows the nesting."""
        indent = len(line) - len(line.lstrip())
        self._open = path = [(column, name) for column, name in self._open or [] if column < indent]
        for token in _CONFIG_TOKEN.finditer(line):
            name, opens, value = token.groups()
            if opens:
                path.append((token.start(), name))
            elif value:
                with suppress(ValueError, SyntaxError):
                    self._into.launch.config[".".join([*(each for _, each in path), name])] = ast.literal_eval(value)
                if path and path[0][1] == "actor_rollout_ref":
                    self._into.host = "verl"
            elif not name and path:
                path.pop()
            elif not name:
                self._open = None

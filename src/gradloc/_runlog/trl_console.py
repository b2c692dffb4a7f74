"""What the trainers of transformers print: a dict for each logged step, without the step's number.

The number comes from the progress bar where that is printed in time with the dicts. Often it is not: Python buffers
the dicts when they go to a file, and W&B keeps only the bar's last state. Then the dicts are counted.
"""

import math
import re
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from gradloc._runlog.cells import number
from gradloc._runlog.collector import Collector
from gradloc._runlog.steps import Packed, interval, pack, starts_afresh, unpack

# The training bar has no title, unlike those of loading and of generating. Evaluation's has none either.
_BAR = re.compile(r"([^\d\s]: *)?\d{1,3}%\|[^|]*\| *(\d+)/(\d+) \[")
_BANNER = re.compile(r"Total (?:optimization )?steps = ([\d,]+)")
# transformers 4 prints the epoch with two decimals.
_EPOCH_DECIMALS = 2
COUNTED = (
    "The log has no step numbers and no progress bar, so its lines are counted. If logging_steps was above 1, multiply "
    "the steps by it, or give the run's output_dir, whose checkpoints have the numbers."
)


@dataclass(slots=True)
class _Line:
    """A dict of training, and the state of each bar, by its total, when it was printed and when next drawn."""

    values: Packed
    epoch: float | None
    tokens: float | None
    before: dict[int, int]
    after: dict[int, int] = field(default_factory=dict)


class TrlConsole:
    """`close` must follow the last line."""

    def __init__(self, into: Collector) -> None:
        self._into = into
        self._lines: list[_Line] = []
        # Each evaluation, with the number of training dicts before it.
        self._evaluations: list[tuple[int, dict[str, float]]] = []
        self._bars: dict[int, int] = {}
        self._restarted_bars: set[int] = set()
        self._total: int | None = None

    def take_text(self, line: str) -> None:
        if "%|" in line:
            for done, total in (map(int, found) for title, *found in _BAR.findall(line) if not title):
                if done < self._bars.get(total, 0):
                    self._restarted_bars.add(total)
                self._bars[total] = done
                if self._lines:
                    self._lines[-1].after.setdefault(total, done)
        elif banner := _BANNER.search(line):
            self.close()
            self._into.host, self._total, self._bars = "trl", int(banner[1].replace(",", "")), {}

    def take_dict(self, logged: dict[str, str]) -> None:
        values, epoch = self._into.numbers(logged), number(logged.get("epoch"))
        if "train_runtime" in logged:
            self._into.host = "trl"
            self.close(finished=True)
            self._bars = {}
        elif self._into.trains(values):
            line = _Line(pack(values), epoch, number(logged.get("num_tokens")), dict(self._bars))
            if self._lines and _went_back(self._lines, line, self._restarted_bars):
                self.close()
            self._into.host = "trl"
            self._lines.append(line)
            self._restarted_bars.clear()
        elif values:
            self._evaluations.append((len(self._lines), values))

    def close(self, finished: bool = False) -> None:
        """Number the dicts since the trainer was last started, and pass them on."""
        if not self._lines:
            return
        copies = _copies(self._lines)
        into, lines = self._into, self._lines[::copies]
        for line, last_copy in zip(lines, self._lines[copies - 1 :: copies], strict=False):
            line.after = last_copy.after | line.after
        total = self._total or _training_total(lines)
        reached = lines[-1].before.get(total) or lines[-1].after.get(total) or (total if finished else 0)
        steps, every = _by_bar(lines, total), 1
        if not steps:
            done = _logged_before(lines)
            every = round(reached / (done + len(lines)))
            steps = [(done + count) * max(every, 1) for count in range(1, len(lines) + 1)]
        into.counted = not every
        into.new_launch()
        into.launch.planned_steps = None if into.counted else total
        for step, line in zip(steps, lines, strict=True):
            into.add_numbers(step, unpack(line.values))
        start = 0 if starts_afresh(steps) else steps[0] - interval(steps)
        for count, values in self._evaluations:
            into.launch.put(steps[(count - 1) // copies] if count else start, values)
        self._lines, self._evaluations, self._total = [], [], None


def _copies(lines: list[_Line]) -> int:
    """How many ranks print each dict. A dead run repeats its dicts too, but not each of them equally often."""
    groups = groupby(lines, key=lambda line: (line.values[1].tobytes(), line.epoch, line.tokens))
    lengths = [len(list(group)) for _, group in groups][:-1]  # The log may end within the last.
    return math.gcd(*lengths) if len(lengths) > 1 else 1


def _went_back(lines: list[_Line], new: _Line, restarted_bars: set[int]) -> bool:
    """The epoch and the count of tokens are rounded, so where they stand still the bar decides."""
    for earlier, later in ((lines[-1].epoch, new.epoch), (lines[-1].tokens, new.tokens)):
        if earlier is not None and later is not None and earlier != later:
            return later < earlier
    return _training_total(lines[-3:]) in restarted_bars


def _training_total(lines: list[_Line]) -> int:
    """From one dict to the next, the training bar is the one that moves. 0 if there is no bar."""
    totals = {total for line in lines for total in (*line.before, *line.after)}
    moves = {total: len({line.before[total] for line in lines if total in line.before}) for total in totals}
    return max(totals, key=lambda total: (max(moves[total], 1), total), default=0)


def _by_bar(lines: list[_Line], total: int) -> list[int]:
    """The steps by the bar before each dict or by the bar after it, whichever are the more even. None may repeat."""
    before = [line.before.get(total, 0) for line in lines]
    after = [max(line.after.get(total, 0), step) for line, step in zip(lines, before, strict=True)]

    def evenness(steps: list[int]) -> tuple[int, ...]:
        """A gap of 1 fits any step, so then the interval that they share decides. A run's last step may lie off it."""
        fitting = sum(later % (later - step) == 0 for step, later in pairwise([0, *steps]))
        return (fitting, math.gcd(*steps[:2], *steps[:-1]), math.gcd(*steps)) if len(steps) > 1 else (fitting,)

    rising = [steps for steps in (before, after) if all(step < later for step, later in pairwise([0, *steps]))]
    return max(rising, key=evenness, default=[])


def _logged_before(lines: list[_Line]) -> int:
    """For a resumed run, how many dicts earlier launches printed. The epoch grows by the same amount with each."""
    epochs = [line.epoch for line in lines if line.epoch is not None]
    if len(epochs) < len(lines) or not epochs[-1] > epochs[0]:
        return 0
    growth = (epochs[-1] - epochs[0]) / (len(epochs) - 1)
    rounding = 10**-_EPOCH_DECIMALS if all(round(epoch, _EPOCH_DECIMALS) == epoch for epoch in epochs) else 0
    return round(epochs[0] / growth) - 1 if epochs[0] > growth + rounding else 0

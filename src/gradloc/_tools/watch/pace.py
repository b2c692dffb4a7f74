"""How often a log grows, and so when it has gone silent."""

from collections import deque
from datetime import datetime
from itertools import pairwise
from statistics import median

from gradloc._tools.report.run import Run

_FAR_LONGER = 10  # times the usual wait
_BEYOND_A_PAUSE = 2  # times the longest wait, which is that of a validation or a checkpoint
_IF_UNKNOWN = 3600.0  # seconds. Few steps take as long
_WAITS = 200


class Pace:
    """It goes by the watch's own clock, since that of the machine which writes the log may differ."""

    def __init__(self, every: float, now: float) -> None:
        self._every, self._since = every, now
        self._waits: deque[float] = deque(maxlen=_WAITS)
        self._logged: list[float] = []
        self._saw_a_step = False

    def begin(self, run: Run, now: float) -> None:
        """With a run that is new to the watch, or was resumed. The wait before that says nothing of its steps."""
        self._logged, self._since, self._saw_a_step = _logged_waits(run), now, False

    def note_step(self, now: float) -> None:
        if self._saw_a_step:
            self._waits.append(now - self._since)
        self._since, self._saw_a_step = now, True

    def waited(self, now: float) -> float:
        return now - self._since

    @property
    def usual(self) -> float | None:
        """The seconds from one growth of the log to the next."""
        return median(waits) if (waits := self._waits or self._logged) else None

    def is_silent(self, now: float) -> bool:
        if (usual := self.usual) is None:
            return self.waited(now) > max(_IF_UNKNOWN, _FAR_LONGER * self._every)
        longest = max([*self._waits, *self._logged])
        return self.waited(now) > max(_FAR_LONGER * max(usual, self._every), _BEYOND_A_PAUSE * longest)


def _logged_waits(run: Run) -> list[float]:
    """Between the latest rows, as far as the log itself says. TRL writes its state file only with each checkpoint."""
    if run.health:
        lines = [(line.attempt, _seconds(line.time)) for line in run.health[-_WAITS:]]
        return [b - a for (first, a), (second, b) in pairwise(lines) if first == second and b >= a]
    if all(file.name == "trainer_state.json" for file in run.log.files):
        return []
    rows = deque(((row.step, row.values.get("step_seconds", -1)) for row in run.log.rows), maxlen=_WAITS)
    return [(step - before) * seconds for (before, _), (step, seconds) in pairwise(rows) if 0 <= seconds < 1e9]


def _seconds(time: str | None) -> float:
    try:
        return datetime.fromisoformat(time or "").timestamp()
    except ValueError:
        return float("nan")

"""When an ordinary step gets a profile: at the first hint of a drift, and once that is a symptom."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gradloc._diagnose.drift import AFTER
from gradloc._diagnose.intake import NORM
from gradloc._diagnose.series import Curve
from gradloc._settings import Settings

_SWEEP_STEPS = 2  # a sweep is two forward passes and some bookkeeping, which is less than two steps of training
BLAME_SWEEPS = 1.5
"""What a blame costs, with its backward pass."""
# The factor by which a series must surely have left its level for a baseline to be taken, and the least level that
# counts. Each is a small part of its symptom's. Any learning lowers the entropy, and a gap may be only rounding.
_HINTS = ((NORM, 1.25, 0.0), ("gap", 1.25, 0.01), ("entropy", 1.15, 0.0), ("entropy", 1 / 3, 0.0))


class Schedule:
    """Which ordinary steps are to be profiled. It counts in steps, so that all ranks and all machines agree."""

    def __init__(self) -> None:
        self._taken = 0.0
        self._baseline_row = 0
        self._served: dict[str, int] = {}

    def affords(self, row: int, settings: Settings, sweeps: float = 1) -> bool:
        """Like searches, the first few profiles may take time that the run has not earned yet."""
        return self._taken + sweeps <= settings.always_search + row * settings.max_time_share / _SWEEP_STEPS

    def owes(self, turns: Sequence[str]) -> bool:
        """`turns` name the symptoms that call for profiles."""
        return any(self._served.get(each, 0) < AFTER for each in turns)

    def lacks_baseline(self, row: int) -> bool:
        """One serves until the run is twice as old, so that a run of any length takes only a few."""
        return row >= 2 * self._baseline_row

    def note(self, row: int, turns: Sequence[str], *, charged: bool) -> None:
        """A profile was taken, or has failed."""
        self._taken += charged
        self._served = {each: self._served.get(each, 0) + 1 for each in turns}
        if self.lacks_baseline(row):
            self._baseline_row = row + 1  # the row that is being made

    def note_blame(self) -> None:
        self._taken += BLAME_SWEEPS

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, "baseline_row": self._baseline_row, "served": dict(self._served)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._taken, self._baseline_row, self._served = state["taken"], state["baseline_row"], dict(state["served"])


def hints_at_drift(curves: Mapping[str, Curve], row: int) -> bool:
    """Whether the norm, the gap or the entropy has begun to move, by the test that every symptom has to pass."""
    return any(
        curve.plain(now.mean) > least and curve.trend.left_behind(now, 1 if factor > 1 else -1, abs(math.log(factor)))
        for metric, factor, least in _HINTS
        if (curve := curves[metric]).row == row
        for now in curve.trend.fresh
    )

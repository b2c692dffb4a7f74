"""Bound the updates that a remedy costs a run, and the overflows that pass for routine."""

from collections import deque
from typing import Any

from gradloc._settings import MOST_OVERFLOWS

LASTING_SPIKES = 5
"""This many spikes that nothing explains, in twice as many steps, may be a new level of the norm."""

# Of this many steps, fewer than LASTING_SPIKES are withheld only because there was no time to search them.
_UNSEARCHED_WINDOW = 64


class Withholding:
    """What became of the latest optimizer steps."""

    def __init__(self) -> None:
        self._unexplained: deque[bool] = deque(maxlen=2 * LASTING_SPIKES - 1)
        self._unsearched: deque[bool] = deque(maxlen=_UNSEARCHED_WINDOW)
        self._overflows = 0
        self.at_new_level = 0
        """The spikes so far that came while the level may have moved."""
        self.last_had_culprit = True
        """Of the last spike that was searched."""
        self.last_sweep_found_spike = False
        """Of the last doubtful step that was swept."""

    @property
    def level_may_move(self) -> bool:
        """Whether one more spike that nothing explains makes a lasting jump."""
        return sum(self._unexplained) + 1 >= LASTING_SPIKES

    @property
    def must_check_level(self) -> bool:
        """Whether to check such a jump even beyond the time budget. The gaps between these checks double."""
        return self.level_may_move and self.at_new_level.bit_count() <= 1

    @property
    def loses_curable_steps(self) -> bool:
        """Whether steps that a search would probably have saved are being withheld for lack of time."""
        return self.last_had_culprit and sum(self._unsearched) + 1 >= LASTING_SPIKES

    def overflows_persist(self, loss_scale: float) -> bool:
        return self._overflows >= MOST_OVERFLOWS and loss_scale <= 2**16 / 2**MOST_OVERFLOWS

    def note(self, *, finite: bool, withheld: bool = False, searched: bool = False, culprit: bool = False) -> None:
        self._overflows = 0 if finite else self._overflows + 1
        self._unsearched.append(withheld and not searched)
        if searched:
            self.last_had_culprit = culprit

    def note_level(self, *, unexplained: bool) -> None:
        """For each step with a finite gradient that is not zero."""
        self.at_new_level = self.at_new_level + unexplained if self.level_may_move else 0
        self._unexplained.append(unexplained)

    def note_adopted(self) -> None:
        self._unexplained.clear()
        self.at_new_level = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "unexplained": list(self._unexplained),
            "at_new_level": self.at_new_level,
            "unsearched": sum(self._unsearched),
            "overflows": self._overflows,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unexplained.extend(map(bool, state["unexplained"]))
        self.at_new_level, self._overflows = int(state["at_new_level"]), int(state["overflows"])
        self._unsearched.extend([True] * int(state["unsearched"]))

"""Bound the updates that a remedy costs a run, and the overflows that pass for routine."""

from collections import deque
from typing import Any

from gradloc._settings import MOST_OVERFLOWS
from gradloc._trigger.trigger import MOST_WITHHELD

_WINDOW = 64


class Withholding:
    """What became of the latest optimizer steps."""

    def __init__(self) -> None:
        self._unblamed = 0  # finite steps in a row that were withheld without a culprit
        self._unsearched: deque[bool] = deque(maxlen=_WINDOW)
        self._overflows = 0
        self.last_had_culprit = True
        """Of the last spike that was searched."""
        self.last_doubt_was_spike = False
        """Of the last doubtful step that was swept."""

    @property
    def must_apply(self) -> bool:
        return self._unblamed >= MOST_WITHHELD

    def must_search(self, *, saves: bool, learns: bool) -> bool:
        """Whether to search even beyond the time budget.

        Args:
            saves: a culprit would save the step. A lost update is dearer than that search, so only a few are lost.
            learns: the level is about to move unless there is a culprit.
        """
        losing = saves and self.last_had_culprit and sum(self._unsearched) >= MOST_WITHHELD - 1
        return losing or (learns and self._unblamed >= MOST_WITHHELD - 1)

    def overflows_persist(self, loss_scale: float) -> bool:
        return self._overflows >= MOST_OVERFLOWS and loss_scale <= 2**16 / 2**MOST_OVERFLOWS

    def note(self, *, finite: bool, withheld: bool = False, searched: bool = False, culprit: bool = False) -> None:
        self._overflows = 0 if finite else self._overflows + 1
        self._unsearched.append(withheld and not searched)
        if searched:
            self.last_had_culprit = culprit
        if finite:
            self._unblamed = self._unblamed + 1 if withheld and not culprit else 0

    def state_dict(self) -> dict[str, Any]:
        return {"unblamed": self._unblamed, "unsearched": sum(self._unsearched), "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unblamed, self._overflows = int(state["unblamed"]), int(state["overflows"])
        self._unsearched.extend([True] * int(state["unsearched"]))

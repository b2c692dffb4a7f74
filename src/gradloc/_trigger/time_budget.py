"""Keep searches within their share of the training time."""

import time
from typing import Any

from gradloc._settings import Settings


class TimeBudget:
    """The time that searches have taken, against the run's. Only rank 0's accounts decide, since clocks differ."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started: float | None = None
        self._earlier = 0.0  # seconds of training before a resume
        self._searches = 0
        self._spent = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = time.monotonic()

    def allows(self, *, worth_it: bool) -> bool:
        """Whether to search now. One more search of the average cost has to fit into the share."""
        if self._searches < self._settings.always_search:
            return True
        expected = self._spent / max(self._searches, 1)
        return worth_it and self._spent + expected <= self._settings.max_time_share * (self._elapsed() + expected)

    def charge(self, seconds: float, *, counts: bool = True) -> None:
        """A search that found its step ordinary takes time, but does not use up `always_search`."""
        self._searches += counts
        self._spent += seconds

    def _elapsed(self) -> float:
        return self._earlier + (0 if self._started is None else time.monotonic() - self._started)

    def state_dict(self) -> dict[str, Any]:
        return {"searches": self._searches, "search_seconds": self._spent, "training_seconds": self._elapsed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._searches, self._spent = int(state["searches"]), float(state["search_seconds"])
        self._earlier, self._started = float(state["training_seconds"]), None

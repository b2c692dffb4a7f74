"""A run's turning points: a resume, a change of settings, a new data source. They are events, and no warnings."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from gradloc._diagnose.series import KEPT, Series
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import listed, number
from gradloc._record import Event, HealthLine, Setup
from gradloc._runlog.log import Row
from gradloc._runlog.metrics import words_for
from gradloc._storage import encode

_MOST_EVENTS = 8  # in the saved state
_MOST_SOURCES = 64  # beyond that, names are those of single tasks, and new ones come all the time
_SOURCES = ("source_share/", "source_reward/")
_BY_CHANCE = 0.01  # a rare source that was there all along passes for a new one no more often than this
_SCHEDULED = ("learning_rate", "entropy_coefficient")
# No smooth schedule moves by half of its value in one step, after three steps within a fifth of each other.
_JUMP, _STEADY = 1.5, 1.2
_LONGEST_VALUE = 40  # characters of a setting that a sentence quotes
_RATE, _OWN = "the learning rate in force", "GradLoc's "
_NAMES = {"resume": "the resume", "settings": "the change of settings", "data_source": "the change of data"}


def name_of(event: Event) -> str:
    return _NAMES[event.kind]


class TurningPoints:
    """Finds them row by row.

    Attributes:
        found: those that the last row has shown. A new data source takes a few rows to show.
        latest: the last few, and any at which a trouble that still lasts began.
    """

    def __init__(self) -> None:
        self.found: list[Event] = []
        self.latest: list[Event] = []
        self._attempts: list[str | None] = []  # that of the last line, once there was one
        self._settings: dict[str, Any] = {}
        self._source_rows = 0
        self._sources: list[str] = []
        self._newcomers: dict[str, list[int]] = {}  # each: its first step, the rows before that, the rows that had it

    def take_in(self, row: Row, series: Mapping[str, Series], onsets: Collection[int]) -> None:
        """`series` hold the row's values already. `onsets` are those of the symptoms and causes that last."""
        found = []
        if (row.line is not None and self._is_resumed(row.line)) or row.resumed is not None:
            found.append(Event("resume", row.step, f"At step {row.step} the run was resumed."))
        changes = self._changes(row.line.setup) if row.line and row.line.setup else {}
        said = [_change(*each) for each in (changes or row.resumed or {}).items()] or list(_jumps(row, series))
        if said:
            found.append(Event("settings", row.step, f"At step {row.step} {listed(said)}."))
        self.found = found + self._new_sources(row)
        if self.found:
            events = self.latest + self.found
            old = [each for each in events[:-_MOST_EVENTS] if any(0 <= since - each.step < KEPT for since in onsets)]
            self.latest = old[:_MOST_EVENTS] + events[-_MOST_EVENTS:]

    def at(self, onset: int, interval: int) -> list[Event]:
        """Those at which something began, in a log with a row every `interval` steps.

        An update shows in the next batch, and an onset is only estimated.
        """
        return [each for each in self.latest if -interval <= onset - each.step < SHORTEST * interval]

    def _is_resumed(self, line: HealthLine) -> bool:
        before, self._attempts = self._attempts, [line.attempt]
        return before != self._attempts if before else line.resumed_from is not None

    def _changes(self, setup: Setup) -> dict[str, tuple[Any, Any]]:
        """A key that only one of the two has tells of another version, and not of another value."""
        rate = {_RATE: max(setup.rates)} if setup.rates else {}
        own = {f"{_OWN}{name}": value for name, value in (setup.settings or {}).items()}
        # In the form that the log gives back, so that training and `explain` compare the same values.
        before, self._settings = self._settings, json.loads(encode(setup.config | rate | own))
        return {key: (before[key], now) for key, now in self._settings.items() if before.get(key, now) != now}

    def _new_sources(self, row: Row) -> list[Event]:
        keys = [key for key in row.values if key.startswith(_SOURCES)]
        present = {key.partition("/")[2] for key in keys if _is_present(key, row.values[key])}
        if not present:
            return []
        for name in sorted(present.difference(self._sources))[: _MOST_SOURCES - len(self._sources)]:
            self._sources.append(name)
            if self._source_rows >= SHORTEST:
                self._newcomers[name] = [row.step, self._source_rows, 0]
        self._source_rows += 1
        by_step: dict[int, list[str]] = {}
        for name, (step, before, count) in list(self._newcomers.items()):
            self._newcomers[name][2] = count = count + (name in present)
            since = self._source_rows - before
            # The chance that a source which was there all along has all its rows among those since its first.
            is_new = math.comb(since, count) / math.comb(self._source_rows, count) < _BY_CHANCE and count >= SHORTEST
            if is_new:
                by_step.setdefault(step, []).append(f'"{name}"')
            if is_new or since >= KEPT:
                del self._newcomers[name]
        return [
            Event("data_source", step, f"At step {step} the data began to include {listed(names)}.")
            for step, names in by_step.items()
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "latest": [asdict(each) for each in self.latest],
            "attempts": list(self._attempts),
            "settings": dict(self._settings),
            "source_rows": self._source_rows,
            "sources": list(self._sources),
            "newcomers": {name: list(each) for name, each in self._newcomers.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest = [Event(**each) for each in state["latest"]]
        self._attempts, self._settings = list(state["attempts"]), dict(state["settings"])
        self._source_rows, self._sources = state["source_rows"], list(state["sources"])
        self._newcomers = {name: list(each) for name, each in state["newcomers"].items()}


def _is_present(key: str, value: float) -> bool:
    return math.isfinite(value) and (value > 0 or not key.startswith(_SOURCES[0]))


def _jumps(row: Row, series: Mapping[str, Series]) -> Iterator[str]:
    """Settings that are logged as metrics, and have left their schedule."""
    for name in _SCHEDULED:
        if name in series and series[name].last == row.values.get(name):
            *before, now = series[name].latest(SHORTEST + 1) or [0.0]
            steady = before and 0 < max(before) <= _STEADY * min(before)
            if steady and not before[-1] / _JUMP < now < before[-1] * _JUMP:
                yield _change(f"the {words_for(name)}", (before[-1], now))


def _change(key: str, values: tuple[Any, Any] | None) -> str:
    shown = [number(each) if isinstance(each, float) else str(each) for each in values or ()]
    if not shown or shown[0] == shown[1] or max(map(len, shown)) > _LONGEST_VALUE:
        return f"{key} changed"
    return f"{key} changed from {shown[0]} to {shown[1]}"

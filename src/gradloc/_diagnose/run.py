"""All that a rule may look at: the run's series up to the present row, and what has been found in them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from gradloc._diagnose.advice import Host
from gradloc._diagnose.blame import Blames
from gradloc._diagnose.drift import Drift
from gradloc._diagnose.series import KEPT, Curve, Series
from gradloc._diagnose.turning_points import TurningPoints
from gradloc._record import Advice, ProfileSummary
from gradloc._settings import ignored

_NOTHING = Series()
_RARE = 1e-4  # a streak with this chance comes in about 1 of 100 runs of 1,000 steps
_ALWAYS_UNUSUAL = 150  # steps in a row. That is rare even for a condition that holds in 9 steps of 10
_LARGEST = 1e100  # a value counts as no more than this, so that its square is finite


@dataclass
class Episode:
    """A symptom while it lasts.

    Attributes:
        since: the step at which it began, as estimated.
        seen: the step at which it was found; for one that `matters`, at which it came to matter.
        matters: it is an alarm by itself. Most changes are part of learning, and are only listed.
        origin: the step from which its onset is looked for.
        surest: how far from that level the series has surely been.
        dated: the size of the change when its onset was last estimated.
    """

    metric: str
    since: int
    seen: int
    before: float | None = None
    after: float | None = None
    matters: bool = False
    origin: int = 0
    surest: float = 0.0
    dated: float = 0.0


class Passed(NamedTuple):
    """The last step of an episode, and its sentence."""

    until: int
    text: str


@dataclass
class Evidence:
    """A cause that has shown, with the first and the last step that showed it."""

    cause: str
    explanation: str
    advice: Advice
    since: int
    until: int
    misses: int = 0  # the times that its rule has found nothing since then
    count: int = 1  # of spikes


@dataclass
class Streak:
    """How long a condition has held without a break, and how often it held before."""

    since: int = 0
    length: int = 0
    held: int = 0
    tried: int = 0

    def add(self, step: int, *, holds: bool) -> None:
        if holds:
            self.since, self.length = self.since if self.length else step, self.length + 1
        else:
            self.held, self.tried, self.length = self.held + self.length, self.tried + self.length + 1, 0

    @property
    def unusual(self) -> bool:
        """Whether it is too long for how often the condition held before it. In tiny batches it often does."""
        if not self.tried or self.length >= _ALWAYS_UNUSUAL:
            return True
        chance = math.prod((self.held + 1 + each) / (self.tried + 2 + each) for each in range(self.length))
        return chance < _RARE  # by Laplace's rule of succession


class Run:
    """`run[name]` is a metric's series. It is empty if the log lacks that metric, or if the metric has stopped.

    Args:
        curves: the metrics whose level is followed over the whole run, and whether each changes by factors.
    """

    def __init__(self, host: Host, curves: Mapping[str, bool]) -> None:
        self.host = host
        self.row = self.step = self.first_step = 0
        self.values: Mapping[str, float] = {}
        """Those of the present row, finite or not."""
        self.series: dict[str, Series] = {}
        self.curves = {name: Curve(by_factor=by_factor) for name, by_factor in curves.items()}
        self.streaks: dict[str, Streak] = {}
        self.totals: dict[str, float] = {}
        """Counts and extremes over the whole run."""
        self.symptoms: dict[str, Episode] = {}
        self.ended: dict[str, Passed] = {}
        """Each symptom's latest episode that is over."""
        self.evidence: dict[str, Evidence] = {}
        """By the name of its rule."""
        self.profile: ProfileSummary | None = None
        self.profile_row = 0
        self.drift, self.turning_points, self.blames = Drift(), TurningPoints(), Blames()

    def __getitem__(self, name: str) -> Series:
        series = self.series.get(name, _NOTHING)
        return series if series.row == self.row or not series.stopped(self.row) else _NOTHING

    def advance(self, step: int, values: Mapping[str, float]) -> None:
        self.row, self.step, self.values = self.row + 1, step, values
        if self.row == 1:
            self.first_step = step
        if self.row - self.profile_row > KEPT:
            self.profile = None
        for name, value in values.items():
            if math.isfinite(value):
                self.add(name, value, step)

    def add(self, name: str, value: float, step: int) -> None:
        if not -_LARGEST < value < _LARGEST:
            value = math.copysign(_LARGEST, value)
        if (series := self.series.get(name)) is None:
            series = self.series[name] = Series()
        series.add(self.row, step, value)
        if (curve := self.curves.get(name)) is not None:
            curve.add(self.row, step, value)

    def streak(self, name: str) -> Streak:
        return self.streaks.get(name) or self.streaks.setdefault(name, Streak())

    def count(self, name: str, more: float) -> None:
        self.totals[name] = self.totals.get(name, 0) + more

    @property
    def ignored(self) -> tuple[str, ...]:
        """The causes and symptoms that the owner has accepted. Rules find them like any other."""
        return ignored(self.host.settings)

    @property
    def fell(self) -> bool:
        return "reward_fall" in self.symptoms

    @property
    def troubled(self) -> bool:
        return any(each.matters and name not in self.ignored for name, each in self.symptoms.items())

    def held(self, rule: str) -> bool:
        """Whether a rule found its cause when it last looked."""
        return rule in self.evidence and not self.evidence[rule].misses

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _NUMBERS},
            "series": {name: each.state_dict() for name, each in self.series.items()},
            "curves": {name: each.state_dict() for name, each in self.curves.items() if each.row},
            "streaks": {name: asdict(each) for name, each in self.streaks.items()},
            "totals": dict(self.totals),
            "symptoms": {name: asdict(each) for name, each in self.symptoms.items()},
            "ended": dict(self.ended),
            "evidence": {name: asdict(each) for name, each in self.evidence.items()},
            "profile": self.profile and asdict(self.profile),
            "blames": self.blames.state_dict(),
            "drift": self.drift.state_dict(),
            "turning_points": self.turning_points.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _NUMBERS:
            setattr(self, name, state[name])
        for name, each in state["series"].items():
            self.series.setdefault(name, Series()).load_state_dict(each)
        for name, each in state["curves"].items():
            self.curves.setdefault(name, Curve(by_factor=False)).load_state_dict(each)  # reward parts have one too
        self.streaks = {name: Streak(**each) for name, each in state["streaks"].items()}
        self.symptoms = {name: Episode(**each) for name, each in state["symptoms"].items()}
        self.totals, self.ended, self.evidence = (
            dict(state["totals"]),
            {name: Passed(*each) for name, each in state["ended"].items()},
            restored(state["evidence"]),
        )
        self.profile = ProfileSummary(**state["profile"]) if state["profile"] else None
        self.blames.load_state_dict(state["blames"])
        self.drift.load_state_dict(state["drift"])
        self.turning_points.load_state_dict(state["turning_points"])


_NUMBERS = ("row", "step", "first_step", "profile_row")


def restored(saved: Mapping[str, Mapping[str, Any]]) -> dict[str, Evidence]:
    return {name: Evidence(**{**each, "advice": Advice(**each["advice"])}) for name, each in saved.items()}

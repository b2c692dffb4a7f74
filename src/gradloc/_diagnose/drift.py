"""When an ordinary step gets a profile, and whose share of the gradient has grown since before a drift."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gradloc._diagnose.wording import FACETS, always_uneven, listed, percent, tokens_with
from gradloc._settings import Settings

DRIFTS = ("norm_growth", "gap_growth", "entropy_rise", "entropy_collapse")
"""The symptoms for which profiles are compared."""
AFTER = 2
"""The profiles that a drift gets. One batch can have a large share anywhere by chance."""
_SWEEP_STEPS = 2  # a sweep is two forward passes and some bookkeeping, which is less than two steps of training
_LONGEST_WAIT = 500  # steps between baselines. They then take under 0.4% of the time
_BASELINES = 5  # that are kept: the first, and the latest
_GROWN = 0.25  # of the gradient. In the study's sound runs, no label gains that much in two profiles in a row
_TOKEN_GROWN, _MOST_TOKENS = 0.05, 3

Shares = Mapping[str, Mapping[str, Sequence[float]]]
"""By facet and label: the share of the gradient, and the part of the tokens."""


class Taken(NamedTuple):
    """The profile of an ordinary step."""

    row: int
    step: int
    shares: Shares


class Drift:
    """The profiles of a run's ordinary steps, as far as a comparison needs them.

    Attributes:
        told: for each symptom that lasts, the sentence on whose share grew.
    """

    def __init__(self) -> None:
        self._baselines: list[Taken] = []
        self._latest: list[Taken] = []
        self.told: dict[str, str] = {}

    def take_in(self, taken: Taken, drifts: Mapping[str, tuple[int, int]]) -> None:
        """`drifts` has the step at which each began, and that at which it was found."""
        self._latest = [*self._latest, taken][-AFTER:]
        for name, (since, seen) in drifts.items():
            after = [each for each in self._latest if each.step > seen]
            earlier = [each for each in self._baselines if each.step <= seen]
            # A slow drift may have begun before the first baseline, which then still had least of it.
            before = [each for each in earlier if each.step < since][-AFTER:] or earlier[:1]
            if before and after:
                self.told[name] = _whose_share_grew(before, after)
        if not self._baselines or taken.row >= _next_baseline(self._baselines[-1].row):
            self._baselines.append(taken)
            del self._baselines[1 : 1 + max(len(self._baselines) - _BASELINES, 0)]

    def state_dict(self) -> dict[str, Any]:
        return {"baselines": list(self._baselines), "latest": list(self._latest), "told": dict(self.told)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._baselines, self._latest = ([Taken(*each) for each in state[key]] for key in ("baselines", "latest"))
        self.told = dict(state["told"])


class Schedule:
    """Which ordinary steps are to be profiled. It counts in steps, so that all ranks and all machines agree."""

    def __init__(self) -> None:
        self._taken = 0
        self._baseline_row = 0
        self._served: dict[str, int] = {}

    def wants(self, row: int, turns: Sequence[str], settings: Settings, *, troubled: bool) -> bool:
        """`turns` name the symptoms that call for profiles. These may take time that the run has not earned yet."""
        earned = row * settings.max_time_share / _SWEEP_STEPS - self._taken
        if any(self._served.get(each, 0) < AFTER for each in turns):
            return earned + settings.always_search >= 1
        return not troubled and earned >= 1 and row >= _next_baseline(self._baseline_row)

    def note(self, row: int, turns: Sequence[str], *, asked: bool) -> None:
        """A profile was taken, or has failed. One that the user `asked` for is not charged."""
        self._taken += not asked
        self._served = {each: self._served.get(each, 0) + 1 for each in turns}
        if row >= _next_baseline(self._baseline_row):
            self._baseline_row = row + 1  # the row that is being made

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, "baseline_row": self._baseline_row, "served": dict(self._served)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._taken, self._baseline_row, self._served = state["taken"], state["baseline_row"], dict(state["served"])


def _next_baseline(row: int) -> int:
    """A run changes fastest at its start."""
    return row + min(row, _LONGEST_WAIT)


def _whose_share_grew(before: Sequence[Taken], after: Sequence[Taken]) -> str:
    def shares(profiles: Sequence[Taken], facet: str, labels: Sequence[str], column: int = 0) -> list[float]:
        """A label that a profile does not list was too small for that."""
        return [sum(each.shares.get(facet, {}).get(label, (0, 0))[column] for label in labels) for each in profiles]

    def gain(facet: str, *labels: str) -> float:
        return min(shares(after, facet, labels)) - max(shares(before, facet, labels))

    def went(facet: str, *labels: str, column: int = 0) -> str:
        first, last = (fmean(shares(profiles, facet, labels, column)) for profiles in (before, after))
        return f"from {percent(round(first, 3))} to {percent(round(last, 3))}"

    latest = after[-1].shares
    known = [facet for facet in ("term", *FACETS) if all(facet in each.shares for each in (*before, *after))]
    tokens = sorted(latest["token"] if "token" in known else (), key=lambda label: -gain("token", label))
    tokens = [label for label in tokens[:_MOST_TOKENS] if gain("token", label) >= _TOKEN_GROWN]
    kinds = [(facet, label) for facet in known if facet != "token" for label in latest[facet]]
    grown = [each for each in kinds if gain(*each) >= _GROWN and each != ("truncated", "false")]
    said = []
    if tokens and gain("token", *tokens) >= _GROWN:
        names = "the token" + "s" * (len(tokens) > 1) + " " + listed([f'"{each}"' for each in tokens])
        said.append(f"{names} went {went('token', *tokens)} (and {went('token', *tokens, column=1)} of the tokens)")
    if grown:
        facet, label = max(grown, key=lambda each: (not always_uneven(each[0]), round(gain(*each), 1)))
        if facet == "term":
            said.append(f"the {label} term went {went(facet, label)}")
        else:
            part = went(facet, label, column=1)
            said.append(f"tokens {tokens_with(facet, label)} went {went(facet, label)} (and {part} of the tokens)")
    when = f"Between the profiles of steps {before[-1].step} and {after[-1].step}"
    if not said:
        return f"{when}, no token or kind of token gained as much as {percent(_GROWN)} of the gradient."
    return f"{when}, the share of the gradient that comes from {', and that from '.join(said)}."

"""Whose share of the gradient has grown since before a drift."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gradloc._diagnose.wording import FACETS, always_uneven, listed, percent, tokens_with

DRIFTS = ("norm_growth", "gap_growth", "entropy_rise", "entropy_collapse")
"""The symptoms for which profiles are compared."""
AFTER = 2
"""The profiles that a drift gets. One batch can have a large share anywhere by chance."""
_BASELINES = 5  # that are kept: the first, and the latest
# Of the gradient. Shares swing from batch to batch, and what is behind a drift comes to hold most of it.
_GROWN, _MOST = 0.25, 0.5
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
            if after:
                self.told[name] = _whose_share_grew(before, after) if before else _whose_share_is_large(after)
        if not self._baselines or taken.row >= 2 * self._baselines[-1].row:
            self._baselines.append(taken)
            del self._baselines[1 : 1 + max(len(self._baselines) - _BASELINES, 0)]

    def state_dict(self) -> dict[str, Any]:
        return {"baselines": list(self._baselines), "latest": list(self._latest), "told": dict(self.told)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._baselines, self._latest = ([Taken(*each) for each in state[key]] for key in ("baselines", "latest"))
        self.told = dict(state["told"])


class _Part(NamedTuple):
    """Some labels of one facet."""

    facet: str
    labels: tuple[str, ...]

    def shares(self, profiles: Sequence[Taken], column: int = 0) -> list[float]:
        """A label that a profile does not list was too small for that. Column 1 has the part of the tokens."""
        listings = (each.shares.get(self.facet, {}) for each in profiles)
        return [sum(each[label][column] for label in self.labels if label in each) for each in listings]

    def mean(self, profiles: Sequence[Taken], column: int = 0) -> str:
        return percent(round(fmean(self.shares(profiles, column)), 3))

    @property
    def words(self) -> str:
        if self.facet == "token":
            return "the token" + "s" * (len(self.labels) > 1) + " " + listed([f'"{each}"' for each in self.labels])
        [label] = self.labels
        return f"the {label} term" if self.facet == "term" else f"tokens {tokens_with(self.facet, label)}"


def _standing_out(facets: Sequence[str], after: Sequence[Taken], usual: Callable[[_Part], float]) -> list[_Part]:
    """The tokens, and the one kind of token or term, that hold most of the gradient and far more than is `usual`."""

    def gain(part: _Part) -> float:
        return min(part.shares(after)) - usual(part)

    def stands_out(part: _Part) -> bool:
        return gain(part) >= _GROWN and fmean(part.shares(after)) >= _MOST

    parts = [_Part(facet, (label,)) for facet in facets for label in after[-1].shares.get(facet, ())]
    tokens = sorted((each for each in parts if each.facet == "token"), key=gain, reverse=True)[:_MOST_TOKENS]
    together = _Part("token", tuple(each.labels[0] for each in tokens if gain(each) >= _TOKEN_GROWN))
    kinds = [each for each in parts if each.facet != "token" and each != ("truncated", ("false",)) and stands_out(each)]
    kinds.sort(key=lambda each: (always_uneven(each.facet), -round(gain(each), 1)))
    return [together] * stands_out(together) + kinds[:1]


def _whose_share_grew(before: Sequence[Taken], after: Sequence[Taken]) -> str:
    known = [facet for facet in ("term", *FACETS) if all(facet in each.shares for each in before)]
    said = []
    for part in _standing_out(known, after, lambda part: max(part.shares(before))):
        count = "" if part.facet == "term" else f" (now {part.mean(after, 1)} of all tokens)"
        said.append(f"{part.words}{count} went from {part.mean(before)} to {part.mean(after)}")
    when = f"Between the profiles of steps {before[-1].step} and {after[-1].step}"
    if not said:
        return f"{when}, no token or kind of token came to hold most of the gradient."
    return f"{when}, the share of the gradient that comes from {', and that from '.join(said)}."


def _whose_share_is_large(after: Sequence[Taken]) -> str:
    """With nothing to compare with, a share is held against its part of the tokens."""
    even = [facet for facet in FACETS if not always_uneven(facet)]
    parts = _standing_out(even, after, lambda part: max(part.shares(after, 1)))
    said = [f"{part.words} ({part.mean(after, 1)} of all tokens) held {part.mean(after)}" for part in parts]
    found = f"{listed(said)} of the gradient" if said else "no token or kind of token stood out"
    lacks = "There is no earlier profile to compare with; profile_every would give one."
    return f"In the profile of step {after[-1].step}, {found}. {lacks}"

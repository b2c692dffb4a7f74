"""Add the effects on a target up over steps, and name what stands out from its error."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import NormalDist
from typing import Any

from gradloc._record import OTHERS, EffectsSummary, LabelEffect

ENTROPY = "entropy"
"""The built-in target. It wants less of that."""
OF_THE_RUN = ("data_source", "reward_part", "term")
"""The facets that the health log keeps, and that a conclusion names."""
CAN_BE_NAMED = (*OF_THE_RUN, "sample", "token")
"""The others, such as the sign of the advantage, are uneven in any run, and nothing could be done about them."""
_SHARED = ("reward_part", "term")  # every token has each of their labels
_BY_CHANCE = 0.002  # that a facet has a label named in error. A conclusion looks again at every measured step
_SLIGHT = 0.05  # of all that its facet does to the target, for and against. A long run can make any trifle sure
_LATEST = 32  # measured steps that a conclusion rests on, so that an early good record hides no later harm
_MOST_LABELS, _MOST_NAMED = 32, 3
_THINGS = {
    "data_source": "the data source `{}`",
    "reward_part": "the reward part `{}`",
    "term": "the {} term of the loss",
    "sample": "the sample {}",
    "token": 'the token "{}"',
}
_DOES = {
    "wanted": "works against the wanted responses",
    "unwanted": "makes the unwanted responses more likely",
    ENTROPY: "drives the entropy up",
}


@dataclass
class Sum:
    """One label's effect over the `steps` that listed it, in `against` of which it was negative."""

    label: str
    effect: float = 0.0
    error: float = 0.0
    token_share: float = 0.0
    steps: int = 0
    against: int = 0
    stands_out: bool = False


def add_up(facet: str, steps: Sequence[Iterable[LabelEffect]]) -> list[Sum]:
    """The worst first. Each of the `steps` lists a label once."""
    sums: dict[str, Sum] = {}
    for each in (each for step in steps for each in step):
        own = sums.setdefault(each.label, Sum(each.label))
        own.effect, own.error = own.effect + each.effect, math.hypot(own.error, each.error)
        own.token_share += each.token_share / len(steps)
        own.steps, own.against = own.steps + 1, own.against + (each.effect < 0)
    ordered = sorted(sums.values(), key=lambda each: each.effect)
    if facet in CAN_BE_NAMED and ordered[1:]:
        _mark(facet, ordered)
    return ordered


def _mark(facet: str, sums: list[Sum]) -> None:
    """A label must surely work against the target, and surely more than the others do for as many tokens."""
    errors = NormalDist().inv_cdf(1 - _BY_CHANCE / len(sums))
    total, squares = sum(each.effect for each in sums), sum(each.error**2 for each in sums)
    least = 0 if facet == "sample" else _SLIGHT * sum(abs(each.effect) for each in sums)
    for each in sums:
        share = 0 if facet in _SHARED or total >= 0 else each.token_share
        others = math.sqrt(max(squares - each.error**2, 0))
        beyond = share * total - each.effect > errors * math.hypot((1 - share) * each.error, share * others)
        each.stands_out = beyond and -each.effect > max(errors * each.error, least) and each.label != OTHERS


def sentence(target: str, facet: str, found: Sum) -> str:
    thing, does = _THINGS[facet].format(found.label), _DOES.get(target, f"works against `{target}`")
    return f"{thing[0].upper()}{thing[1:]} {does}, in {found.against} of {found.steps} measured steps."


def summary_of(target: str, facets: Mapping[str, Sequence[LabelEffect]]) -> EffectsSummary:
    def largest(labels: Sequence[LabelEffect]) -> list[LabelEffect]:
        return sorted(labels, key=lambda each: -abs(each.effect))[:_MOST_LABELS]

    return EffectsSummary(target, {name: largest(facets[name]) for name in OF_THE_RUN if name in facets})


class Blames:
    """Each target's latest measured steps.

    Attributes:
        named: by target, what stands out in them, with its facet.
    """

    def __init__(self) -> None:
        self._latest: dict[str, list[EffectsSummary]] = {}
        self.named: dict[str, list[tuple[str, Sum]]] = {}

    def take_in(self, summary: EffectsSummary) -> None:
        latest = self._latest[summary.target] = [*self._latest.get(summary.target, ()), summary][-_LATEST:]
        sums = ((facet, add_up(facet, [each.facets.get(facet, ()) for each in latest])) for facet in OF_THE_RUN)
        self.named[summary.target] = [(facet, each) for facet, found in sums for each in found if each.stands_out]

    def sentences(self) -> list[str]:
        return [sentence(target, *each) for target, named in self.named.items() for each in named[:_MOST_NAMED]]

    def state_dict(self) -> list[dict[str, Any]]:
        return [asdict(each) for latest in self._latest.values() for each in latest]

    def load_state_dict(self, state: Iterable[Mapping[str, Any]]) -> None:
        for each in state:
            facets = {name: [LabelEffect(**one) for one in labels] for name, labels in each["facets"].items()}
            self.take_in(EffectsSummary(each["target"], facets))

"""A run's effects on each target, added up over its measured steps. The command, the page and the tables share it."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from gradloc._diagnose.blame import CAN_BE_NAMED, Sum, add_up, sentence
from gradloc._record import OTHERS, Blame, KeptResponse, LabelEffect
from gradloc._tools.report import glossary, words
from gradloc._tools.report.run import Run

_MOST_SAID = 3  # of a facet
_IDENTITY: tuple[str, ...] = ("data_source", "id", "index")
_SURE = 3  # errors, for the one sum of all tokens


@dataclass(frozen=True)
class Sample:
    """One prompt of the data set, and the worst of its responses whose text was kept, with that step."""

    identity: dict[str, Any]
    sum: Sum
    worst: tuple[int, KeptResponse] | None


@dataclass(frozen=True)
class Quoted:
    label: str
    step: int
    kept: KeptResponse
    title: str


@dataclass(frozen=True)
class OnTarget:
    """In each of the `facets`, and among the `samples`, the worst comes first."""

    name: str
    steps: list[int]
    total: Sum
    sweep_error: float
    facets: dict[str, list[Sum]]
    samples: list[Sample]

    @property
    def named(self) -> list[tuple[str, Sum]]:
        return [(facet, each) for facet in CAN_BE_NAMED for each in self.facets.get(facet, ()) if each.stands_out]

    def findings(self) -> list[str]:
        said = []
        for facet in CAN_BE_NAMED:
            found = [each for each in self.facets.get(facet, ()) if each.stands_out]
            said += [sentence(self.name, facet, each) for each in found[:_MOST_SAID]]
            if more := found[_MOST_SAID:]:
                said.append(f"So do {len(more):,} more of the facet {facet}.")
        if not said:
            said.append("Nothing stands out from its error. More measured steps make the errors smaller.")
        if abs(self.total.effect) > _SURE * self.total.error:
            said.append(f"As a whole, training works {'against' if self.total.effect < 0 else 'for'} this target.")
        return said

    def basis(self) -> str:
        return (
            f"From {words.count(len(self.steps), 'measured step')} ({words.steps(self.steps[0], self.steps[-1])}). A "
            "negative effect works against the target. Effects rank their causes, and are no parts of the target's "
            f"real change. A single token's effect is typically off by {words.percent(self.sweep_error)}, which the "
            "errors include."
        )

    def excerpt(self, most: int) -> dict[str, list[Sum]]:
        """The facets that have several labels, each with its worst ones and its best."""
        several = {name: sums for name, sums in self.facets.items() if sums[1:]}
        return {name: [*sums[: most - 1], sums[-1]] if sums[most:] else sums for name, sums in several.items()}

    def worst(self, most: int) -> list[Quoted]:
        """The worst samples whose text was kept."""
        quoted: list[Quoted] = []
        for each in (each for each in self.samples if each.sum.effect < 0):
            if each.worst and len(quoted) < most:
                (step, kept), chance = each.worst, ", which may be chance" * (not each.sum.stands_out)
                title = (
                    f"Sample {each.sum.label} has an effect of {words.number(each.sum.effect)}{chance}. At step {step}"
                )
                quoted.append(Quoted(each.sum.label, step, kept, title))
        return quoted

    def to_exclude(self) -> list[Sample]:
        """Those that stand out, or whose data source does."""
        sources = {each.label for facet, each in self.named if facet == "data_source"}
        return [
            each for each in self.samples if each.sum.stands_out or str(each.identity.get("data_source")) in sources
        ]


def on_targets(run: Run, since: float = -math.inf) -> dict[str, OnTarget]:
    by_target = defaultdict(list)
    for each in (each for each in run.blames if each.global_step >= since):
        by_target[each.target].append(each)
    return {name: _on_target(name, steps) for name, steps in sorted(by_target.items())}


def shown_as(facet: str, found: Sum) -> str:
    return words.quoted(found.label) if facet == "token" else found.label


def _on_target(name: str, steps: Sequence[Blame]) -> OnTarget:
    order = [*CAN_BE_NAMED, *glossary.FACETS, *(facet for each in steps for facet in each.effects.facets)]
    samples, facets = _samples(steps), dict[str, list[Sum]]()
    for facet in dict.fromkeys(order):
        listed = [[one for one in each.effects.facets.get(facet, ()) if one.label != OTHERS] for each in steps]
        if sums := [each.sum for each in samples] if facet == "sample" else add_up(facet, listed):
            facets[facet] = sums
    [total] = add_up("", [[each.effects.total] for each in steps])
    error = median(each.effects.sweep_error for each in steps)
    return OnTarget(name, [each.global_step for each in steps], total, error, facets, samples)


def _samples(steps: Sequence[Blame]) -> list[Sample]:
    """A prompt without an id or an index cannot be known again, so it stands for itself."""
    listed, identities = list[list[LabelEffect]](), dict[str, dict[str, Any]]()
    worst: dict[str, tuple[float, int, KeptResponse]] = {}
    for step in steps:
        listed.append([])
        for place, each in enumerate(step.effects.samples):
            identity = {key: each.sample[key] for key in _IDENTITY if key in each.sample}
            known = identity.keys() - {"data_source"}
            key = json.dumps(identity, sort_keys=True) if known else f"{place + 1} of step {step.global_step}"
            identities[key] = identity
            listed[-1].append(LabelEffect(key, each.effect, abs(each.effect), each.token_share))
            if each.worst and each.effect < worst.get(key, (math.inf,))[0]:
                worst[key] = each.effect, step.global_step, each.worst
    return [
        Sample(
            identity := identities[each.label],
            replace(each, label=str(identity.get("id", identity.get("index", each.label)))),
            worst[each.label][1:] if each.label in worst else None,
        )
        for each in add_up("sample", listed)
    ]

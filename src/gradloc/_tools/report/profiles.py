"""Choose and arrange the profiles of a run for reading."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from gradloc._record import OTHERS, Conclusion, LabelShare, OfOneStep, Profile, Record
from gradloc._runlog.attempts import ORDINARY
from gradloc._tools.report import glossary, words
from gradloc._tools.report.run import Run

_POLICY = "policy"
_BANDED = ("position", "probability", "rollout_ratio", "policy_ratio")
_NUMBER = re.compile(r"\d+(\.\d+)?")

Usual = dict[tuple[str, str], float]
"""By facet and label, the median share on ordinary steps."""


@dataclass(frozen=True)
class Bar:
    """One label of a facet. `token_share` is None for a term of the loss, since every token has every term."""

    label: str
    share: float
    token_share: float | None
    usual: float | None

    @property
    def excess(self) -> float:
        """How far the share is above what would be expected of these tokens."""
        expected = self.token_share if self.usual is None else self.usual
        if expected is None:  # Of the terms, only the policy's is meant to drive the gradient.
            expected = self.label == _POLICY
        return 0 if self.label == OTHERS else self.share - expected


def series(run: Run) -> list[OfOneStep]:
    """The profiles of ordinary steps. A run that took none has those of its spikes."""
    ordinary = [each.record for each in run.profiles if not each.abandoned]
    swept = (spike.record for spike in run.spikes if not spike.abandoned)
    return ordinary or [record for record in swept if record.profile and record.profile.of == "gradient"]


def most_telling(steps: Sequence[OfOneStep], conclusion: Conclusion) -> int:
    """The index of the first profile since the trouble began, or else of the latest."""
    since = conclusion.since_step
    return next((i for i, each in enumerate(steps) if since is not None and each.global_step >= since), len(steps) - 1)


def usual(run: Run, conclusion: Conclusion) -> Usual:
    """From the ordinary steps before the trouble, if there are three or more. A label must be in most of them."""
    since = math.inf if conclusion.since_step is None else conclusion.since_step
    calm = [each.record for each in run.profiles if not each.abandoned and each.record.global_step < since]
    shares = defaultdict(list)
    for record in calm if len(calm) >= 3 else ():
        for facet, labels in record.profile.facets.items() if record.profile else ():
            for each in labels:
                shares[facet, each.label].append(each.share)
    return {key: median(values) for key, values in shares.items() if 2 * len(values) > len(calm) and key[1] != OTHERS}


def facets(profile: Profile, typical: Usual, most: int) -> dict[str, list[Bar]]:
    """The facets that say something, each with its `most` largest labels and the sum of the others."""
    order = list(glossary.FACETS)
    names = sorted(profile.facets, key=lambda name: order.index(name) if name in order else len(order))
    arranged = {name: _bars(name, profile.facets[name], typical, most) for name in names}
    return {
        name: bars for name, bars in arranged.items() if bars[1:] or (name == "term" and bars and bars[0].excess > 0.5)
    }


def standing_out(arranged: dict[str, list[Bar]], most: int) -> dict[str, list[Bar]]:
    """The `most` facets in which some label is furthest above its expected share."""
    ordered = sorted(arranged, key=lambda name: -max(bar.excess for bar in arranged[name]))
    return {name: arranged[name] for name in ordered[:most]}


def caption(record: OfOneStep, profile: Profile) -> str:
    subject = "the remainder, without what is blamed" if profile.of == "remainder" else "the gradient"
    kind = "a spike" if isinstance(record, Record) and record.cause != ORDINARY else "not a spike"
    text = f"{words.when(record)} ({kind}): the shares of {subject}. As measured, they add up to "
    text += f"{words.percent(profile.total)}."
    if profile.error is not None:
        text += f" A token's share is typically off by {words.percent(profile.error)} of itself."
    if largest := profile.tokens[:16]:
        text += f" The largest token, {words.quoted(largest[0].token_text, largest[0].token_id)}, holds "
        text += f"{words.percent(largest[0].share)}"
        text += f", and the largest {len(largest)} hold {words.percent(sum(each.share for each in largest))}."
    return text


def _bars(facet: str, labels: list[LabelShare], typical: Usual, most: int) -> list[Bar]:
    named = sorted((each for each in labels if each.label != OTHERS), key=lambda each: -abs(each.share))
    if facet in _BANDED:
        named, most = sorted(named, key=lambda each: _lower_edge(each.label)), len(named)
    bars = [
        Bar(
            words.quoted(each.label) if facet == "token" else each.label,
            each.share,
            None if facet == "term" else each.token_share,
            typical.get((facet, each.label)),
        )
        for each in named[:most]
    ]
    if rest := named[most:] + [each for each in labels if each.label == OTHERS]:
        bars.append(Bar(OTHERS, sum(each.share for each in rest), sum(each.token_share for each in rest), None))
    return bars


def _lower_edge(band: str) -> float:
    edge = _NUMBER.match(band)
    return float(edge[0]) if edge else -1  # The lowest band reads "under ...".

"""One search, from a spike to a verdict."""

import math
from dataclasses import dataclass, field, replace

from gradloc._record import PathStep
from gradloc._search.backward import loud_rank, search_backward_pass
from gradloc._search.bisection import bisect
from gradloc._search.census import FAR
from gradloc._search.guesses import guess
from gradloc._search.nonfinite import clear_nonfinite
from gradloc._search.probe import TOTAL_TOLERANCE, FirstBad, Inputs, Measure, Unfinished
from gradloc._search.ranking import follow
from gradloc._search.selection import Selection, select, without
from gradloc._search.state import Remainder, Search, TakenOut


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What is blamed and, as a second statement, what the remainder is."""

    verdict: str
    reason: str | None = None  # why the search ended early
    remainder: Remainder
    remainder_verdict: str | None = None  # if something is blamed: quiet, diffuse or unattributed
    culprits: dict[int, Measure] = field(default_factory=dict)  # by token
    sequences: dict[int, Measure | None] = field(default_factory=dict)  # by index in the census
    inputs: list[tuple[Inputs, Measure]] = field(default_factory=list)
    first_bad: dict[int, FirstBad] = field(default_factory=dict)
    faulty_rank: int | None = None
    blamed: Selection = ()
    share: float = 0.0
    path: list[PathStep] = field(default_factory=list)

    @property
    def explained(self) -> bool:
        return self.remainder_verdict == "quiet"


def find(search: Search) -> Finding:
    if not search.settings.bisect_budget_steps:
        return _conclude(search, "budget")
    try:
        if math.isfinite(search.norm) and (rank := loud_rank(search.census)) is not None:
            search.faulty_rank = rank
            search.sweep(behind=False)  # for the profile
            return _conclude(search, None)
        if math.isfinite(search.norm) or (clear_nonfinite(search) and not search.explained):
            (_guided if search.settings.search == "guided" else bisect)(search)
        search.check_repeats()
    except Unfinished as end:
        return _conclude(search, end.reason)
    return _conclude(search, None)


def withdrawn(search: Search) -> Finding:
    """For a search whose passes turn out afterwards not to repeat the recorded ones."""
    return _conclude(search, "not_replayable")


def _guided(search: Search) -> None:
    guess(search)
    swept = math.inf
    while not search.settle() and search.is_far_below(swept):
        first, behind = swept == math.inf, not FAR * search.remainder.norm**2 >= search.norm**2
        swept = search.remainder.norm if behind else search.norm
        ranking = search.sweep(behind=behind)
        sound = abs(ranking.total - 1) <= TOTAL_TOLERANCE
        if ranking.total >= 1 / FAR:  # shares that bent are still as good a guess as the estimates
            follow(search, ranking, measured=sound)
        if not sound and not search.settle() and not search_backward_pass(search, ranking, first=first):
            break
    if swept == math.inf and math.isfinite(search.norm) and _confirmed(search, None) != search.taken:
        search.sweep(behind=False)  # the guesses do not stand, and the spike needs its profile


def _conclude(search: Search, reason: str | None) -> Finding:
    taken = [] if reason == "not_replayable" or search.faulty_rank is not None else _confirmed(search, reason)
    poisoned = search.poisoned if search.census.distinct(search.poisoned) <= search.settings.max_sequences else []
    rows = {each.suspect.number: each.measure for each in taken if each.suspect.kind == "row"}
    inputs = [(each.suspect.inputs, each.measure) for each in taken if each.suspect.kind == "input"]
    culprits = {each.suspect.number: each.measure for each in taken if each.suspect.kind == "token"}
    for token in list(culprits):  # a row that is blamed later takes in its tokens
        if (index := search.census.row_of(token)) in rows:
            rows[index] = _together(rows[index], culprits.pop(token))
    blame = "input" if inputs else "sequence" if rows or poisoned else "tokens" if culprits else None
    remainder = Remainder(math.nan) if poisoned else taken[-1].remainder if taken else Remainder(search.norm)
    rest = "unattributed" if reason or (blame and not remainder.method) else "diffuse"
    quiet = not reason and math.isfinite(remainder.norm) and remainder.norm <= search.allowed
    return Finding(
        verdict=blame or rest,
        reason=reason,
        remainder=remainder,
        remainder_verdict=blame and ("quiet" if quiet else rest),
        culprits=culprits,
        sequences={**dict.fromkeys(poisoned), **rows},
        inputs=inputs,
        first_bad=search.first_bad,
        faulty_rank=search.faulty_rank,
        blamed=select(span for each in taken for span in each.suspect.selection),
        share=sum(each.measure.share for each in taken),
        path=list(search.path),
    )


def _confirmed(search: Search, reason: str | None) -> list[TakenOut]:
    """The longest run of what was taken out that explains the spike, or whose last outweighs all that is left.

    If the search ended early, what is left is not known, and it is enough to be too large to stay.
    """
    for count in range(len(search.taken), 0, -1):
        taken = search.taken[:count]
        norm, left = taken[-1].measure.norm, taken[-1].remainder.norm
        enough = left <= max(search.allowed, norm) or (reason and norm > search.limit)
        if not math.isfinite(norm) or (enough and not left >= search.norm and _rows_stand_out(search, taken)):
            return taken
    return []


def _rows_stand_out(search: Search, taken: list[TakenOut]) -> bool:
    """Whether the blamed rows are a few among many, each far above the root mean square of the others."""
    rows, out = search.census.rows, select(span for each in taken for span in each.suspect.selection)
    norms = [each.measure.norm for each in taken if each.suspect.kind == "row" and math.isfinite(each.measure.norm)]
    others = sum(bool(without([row.span], out)) for row in rows)
    typical = taken[-1].remainder.norm / math.sqrt(max(others, 1))
    return 2 * len(norms) <= len(rows) and all(norm >= FAR * typical for norm in norms)


def _together(row: Measure, token: Measure) -> Measure:
    """Shares add up exactly. Norms do so in squares, as far as the two gradients are unrelated."""
    layers = tuple(map(math.hypot, row.layers, token.layers))
    return replace(row, norm=math.hypot(row.norm, token.norm), share=row.share + token.share, layers=layers)

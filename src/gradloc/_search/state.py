"""The state of one search: the passes spent, what is taken out, and what remains."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from gradloc._record import PathStep
from gradloc._search.census import FAR, Census, Ranking
from gradloc._search.probe import FirstBad, Inputs, Measure, Prober
from gradloc._search.selection import Selection, Span, select, size, without

# A replay this close to the subtracted remainder is the same step, and saves the two passes that measure the noise.
_NEGLIGIBLE = 0.01


class BudgetSpent(Exception):
    """The next probe would pass the budget."""


class NotReproducible(Exception):
    """The micro-batches, run again, do not add up to the spike."""


@dataclass(frozen=True, kw_only=True)
class Question:
    """The spike that a search has to explain, and the settings that bound it."""

    norm: float  # |G|
    limit: float  # the norm that a gradient may have
    tau: float
    budget: int
    max_culprits: int
    max_sequences: int
    guided: bool


@dataclass(frozen=True)
class Suspect:
    """A token, a row, or the rows that hold some inputs."""

    kind: str  # token, row or input
    selection: Selection
    number: int = 0  # the token, or the row's index in the census
    inputs: Inputs = field(default_factory=dict)


@dataclass(frozen=True)
class Remainder:
    """The gradient without what is taken out."""

    norm: float
    layers: tuple[float, ...] = ()
    method: str | None = None  # subtracted or replayed; None while nothing is taken out, or if it was not measured


@dataclass(frozen=True)
class TakenOut:
    """A suspect that a probe confirmed. It becomes a culprit if the search's conclusion keeps it."""

    suspect: Suspect
    measure: Measure
    remainder: Remainder  # what was left after it


class Search:
    """Every strategy measures through this class, which counts the passes and keeps the path."""

    def __init__(self, question: Question, census: Census, prober: Prober) -> None:
        self.question, self.census, self._prober = question, census, prober
        self.path: list[PathStep] = []
        self.passes: Counter[str] = Counter()
        """By kind: `probe`, which the budget bounds, and `replay`."""
        self.taken: list[TakenOut] = []
        self.cleared: Selection = ()
        """Tokens that cancel each other. They are never blamed, and never dropped."""
        self.first_bad: dict[int, FirstBad] = {}
        """The rows that spoil even a probe of no token, and where their values stop being finite."""
        self.overflows: dict[int, FirstBad] = {}
        """The same for rows that turn bad only with their cotangents."""
        self.faulty_rank: int | None = None
        self.noise: float | None = None
        """A probe's error as a fraction of its norm, once it has been measured."""
        self._subtracted: list[TakenOut] = []  # since the remainder was last computed anew
        # What the parameters hold now, if it is a probe or a replay.
        self._last: tuple[Selection, Measure] | None = None
        self._replayed: Measure | None = None

    @property
    def blamed(self) -> Selection:
        return select(span for each in self.taken for span in each.suspect.selection)

    @property
    def left_out(self) -> Selection:
        return select(self.blamed + self.cleared)

    @property
    def whole_rows(self) -> list[int]:
        """The rows that have a gradient, and in which nothing is left out."""
        left_out, pairs = self.left_out, enumerate(zip(self.census.rows, self.census.row_estimates, strict=True))
        return [index for index, (row, estimate) in pairs if estimate and without([row.span], left_out) == (row.span,)]

    @property
    def remainder(self) -> Remainder:
        return self.taken[-1].remainder if self.taken else Remainder(self.question.norm)

    @property
    def allowed(self) -> float:
        """The largest remainder that leaves the spike explained: under the limit, and with half of the share gone."""
        norm, limit = self.question.norm, self.question.limit
        return min(limit, norm * math.sqrt(0.5)) if math.isfinite(norm) else limit

    @property
    def explained(self) -> bool:
        return bool(self.taken) and math.isfinite(self.remainder.norm) and self.remainder.norm <= self.allowed

    def is_far_below(self, norm: float) -> bool:
        """Whether the remainder is. Its shares in a gradient of that norm are then mostly overlap with what is out."""
        return FAR * self.remainder.norm**2 < norm**2

    def room(self, kind: str) -> int:
        most = self.question.max_culprits if kind == "token" else self.question.max_sequences
        return most - sum(each.suspect.kind == kind for each in self.taken)

    def token(self, token: int) -> Suspect:
        return Suspect("token", ((token, token + 1),), token)

    def row(self, index: int) -> Suspect:
        return Suspect("row", without([self.census.rows[index].span], self.left_out), index)

    def probe(self, selection: Selection) -> Measure:
        if not selection:
            return Measure(norm=0, share=0, part=0, distance=self.remainder.norm, weight=0)
        if self._last is None or self._last[0] != selection:
            passes = self._afford(len(self.census.touched(selection)))
            measure = self._prober.probe(selection)
            self._note(*self.census.describe(selection), size(selection), passes, measure)
            self._last = selection, measure
        return self._last[1]

    def part(self, span: Span) -> float:
        """The share that these tokens have in the remainder."""
        return self.probe(without([span], self.left_out)).part

    def probe_blocked(self, selection: Selection, inputs: Inputs) -> Measure:
        passes = self._afford(len(self.census.touched(selection)))
        measure = self._prober.probe(selection, inputs)
        self._note("input", "rows, blocked at their suspect inputs", size(selection), passes, measure)
        return measure

    def inspect(self, micro_batch: int, selection: Selection = ()) -> dict[int, FirstBad] | None:
        passes = self._afford(1)
        rows = self._prober.inspect(micro_batch, selection)
        label = f"micro-batch {micro_batch}, layer by layer" + ("" if selection else ", with no token")
        self.path.append(PathStep("micro-batch", label, size(selection), passes, 0.0 if rows is None else math.nan))
        self._last = self._replayed = None
        return rows

    def sweep(self, *, behind: bool) -> Ranking:
        ranking = self._prober.sweep(self.left_out if behind else self.cleared, self.allowed, behind=behind)
        norm, tokens = self.remainder.norm if behind else self.question.norm, size(self.census.micro_batches)
        label = f"every token's share of the {'remainder' if behind else 'spike'}"
        self.path.append(PathStep("sweep", label, tokens, 0, norm, ranking.total))
        self._last = self._replayed = None
        return ranking

    def take_out(self, suspect: Suspect) -> None:
        """Blame it, for now. What is not finite cannot be subtracted, so it leaves the remainder unknown."""
        measure, remainder = self.probe(suspect.selection), Remainder(math.nan)
        if math.isfinite(self.remainder.norm):
            self._prober.take_out()
            remainder = Remainder(measure.distance, measure.distance_layers, "subtracted")
        self.taken.append(TakenOut(suspect, measure, remainder))
        self._subtracted.append(self.taken[-1])
        self._last = self._replayed = None

    def settle(self) -> bool:
        """Make sure that the remainder is no artefact of subtracting. Returns whether all is explained.

        Noise only adds to it, so one under the limit is true, unless rounding could have swallowed the limit whole.
        """
        if self._subtracted:
            if self.explained:
                doubtful = self._prober.rounding * max(each.measure.norm for each in self._subtracted) > self.allowed
            else:
                doubtful = not math.isfinite(self.remainder.norm) or self._within_noise(self.remainder.norm)
            if doubtful:
                self.replay()
        return self.explained

    def replay(self) -> Measure:
        """Compute the remainder anew, unless that was the last measurement. The parameters then hold it.

        Raises:
            NotReproducible: if that differs from the subtracted remainder by more than the noise.
        """
        if self._replayed is not None:
            return self._replayed
        blamed, before, passes = self.blamed, self.remainder.norm, len(self.census.micro_batches)
        self.passes["replay"] += passes
        measure = self._prober.replay(blamed)
        others = size(self.census.micro_batches) - size(blamed)
        self._note("remainder", "everything but what is blamed", others, passes, measure)
        if math.isfinite(before) and not measure.distance <= _NEGLIGIBLE * measure.norm:
            known = self.noise
            if not self._within_noise(measure.distance, whole=True):
                raise NotReproducible
            if self.noise != known:  # measuring it has overwritten the replay
                measure = self._prober.replay(blamed)
                self.passes["replay"] += passes
        if self.taken:
            self.taken[-1] = replace(self.taken[-1], remainder=Remainder(measure.norm, measure.layers, "replayed"))
        self._subtracted, self._replayed = [], measure
        return measure

    def _within_noise(self, norm: float, *, whole: bool = False) -> bool:
        """Whether the error of what was subtracted, or of the `whole` gradient before that, could come near `norm`."""
        scale = math.hypot(*(each.measure.norm for each in self._subtracted), self.remainder.norm if whole else 0)
        if norm <= FAR * self._prober.rounding * scale:
            return True
        if self.noise is None and norm < scale:  # a replay that is further off than that is another pass altogether
            self.noise = self._measure_noise()
        return norm <= FAR * (self.noise or 0) * scale

    def _measure_noise(self) -> float:
        if self._subtracted:
            selection = max(self._subtracted, key=lambda each: each.measure.norm).suspect.selection
        elif not (selection := without(self.census.micro_batches, self.left_out)):
            return 0.0
        first = self.census.micro_batches[self.census.touched(selection)[0]]
        selection = without(selection, without(self.census.micro_batches, (first,)))
        noise = self._prober.noise(selection)
        self.passes["replay"] += 2
        self.path.append(PathStep("noise", "the same tokens twice: the relative error", size(selection), 2, noise))
        self._last = self._replayed = None
        return noise

    def _afford(self, passes: int) -> int:
        if self.passes["probe"] + passes > self.question.budget:
            raise BudgetSpent
        self.passes["probe"] += passes
        return passes

    def _note(self, level: str, label: str, tokens: int, passes: int, measure: Measure) -> None:
        share = measure.share if math.isfinite(measure.share) else None
        self.path.append(PathStep(level, label, tokens, passes, measure.norm, share))
        self._last = self._replayed = None

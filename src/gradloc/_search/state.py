"""The state of one search: the passes spent, what is taken out, and what remains."""

import math
from dataclasses import dataclass, field, replace

from gradloc._record import PathStep
from gradloc._search.census import FAR, Census, Ranking
from gradloc._search.probe import MOST_NOISE, FirstBad, Inputs, Measure, NotTheRecordedPass, Prober, Unfinished
from gradloc._search.selection import Selection, Span, select, size, without
from gradloc._settings import Settings

# A replay this close to the subtracted remainder is the same step, and saves the two passes that measure the noise.
_NEGLIGIBLE = 0.01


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
    """One spike of this `norm`, where `limit` was allowed. Every strategy measures through this class."""

    def __init__(
        self, census: Census, prober: Prober, settings: Settings, norm: float, limit: float, tau: float
    ) -> None:
        self.census, self._prober, self.settings = census, prober, settings
        self.norm, self.limit, self.tau = norm, limit, tau
        self.allowed = min(limit, norm * math.sqrt(0.5)) if math.isfinite(norm) else limit
        """The largest remainder that leaves the spike explained: under the limit, and with half of the share gone."""
        self.path: list[PathStep] = []
        self.probes = 0
        self.taken: list[TakenOut] = []
        self.cleared: Selection = ()
        """Tokens that cancel each other. They are never blamed, and never dropped."""
        self.first_bad: dict[int, FirstBad] = {}
        """By row, where its values stop being finite."""
        self.poisoned: list[int] = []
        """The rows that spoil even a probe of no token."""
        self.faulty_rank: int | None = None
        self.noise: float | None = None
        """A probe's error as a fraction of its norm, once it has been measured."""
        self.unaccounted = 0.0
        """How far the replays have been from what was expected of them, together. It is NaN behind a NaN."""
        self._subtracted: list[TakenOut] = []  # since the remainder was last computed anew
        self._held: dict[Selection | None, Measure] = {}  # what the parameters hold: a probe, or the replay (None)

    @property
    def replay_passes(self) -> int:
        return sum(step.passes or 0 for step in self.path if step.level in ("remainder", "noise"))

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
        return self.taken[-1].remainder if self.taken else Remainder(self.norm)

    @property
    def explained(self) -> bool:
        return bool(self.taken) and math.isfinite(self.remainder.norm) and self.remainder.norm <= self.allowed

    def is_far_below(self, norm: float) -> bool:
        """Whether the remainder is. Its shares in a gradient of that norm are then mostly overlap with what is out."""
        return FAR * self.remainder.norm**2 < norm**2

    def is_cancelled(self, measure: Measure) -> bool:
        return min(measure.norm, measure.distance) > self.remainder.norm

    def room(self, kind: str) -> int:
        if kind == "row" and not math.isfinite(self.norm):  # a NaN in a row is also in each copy of it
            rows = (each.suspect.number for each in self.taken if each.suspect.kind == kind)
            return self.settings.max_sequences - self.census.distinct(rows)
        most = self.settings.max_culprits if kind == "token" else self.settings.max_sequences
        return most - sum(each.suspect.kind == kind for each in self.taken)

    def token(self, token: int) -> Suspect:
        return Suspect("token", ((token, token + 1),), token)

    def row(self, index: int) -> Suspect:
        return Suspect("row", without([self.census.rows[index].span], self.left_out), index)

    def probe(self, selection: Selection) -> Measure:
        if not selection:
            return Measure(norm=0, share=0, part=0, distance=self.remainder.norm, weight=0)
        if selection not in self._held:
            self._held[selection] = self.probe_blocked(selection, {})
        return self._held[selection]

    def probe_blocked(self, selection: Selection, inputs: Inputs) -> Measure:
        passes, measure = self._afford(len(self.census.touched(selection))), self._prober.probe(selection, inputs)
        level, label = ("input", "rows, blocked at their suspect inputs") if inputs else self.census.describe(selection)
        self._note(level, label, size(selection), passes, measure.norm, measure.share)
        return measure

    def rest_of(self, span: Span) -> Measure:
        """Probe those of these tokens that are not left out."""
        return self.probe(without([span], self.left_out))

    def inspect(self, micro_batch: int, selection: Selection = ()) -> dict[int, FirstBad] | None:
        passes, rows = self._afford(1), self._prober.inspect(micro_batch, selection)
        label = f"micro-batch {micro_batch}, layer by layer" + ("" if selection else ", with no token")
        self._note("micro-batch", label, size(selection), passes, 0.0 if rows is None else math.nan)
        self.first_bad |= rows or {}
        return rows

    def sweep(self, *, behind: bool) -> Ranking:
        ranking = self._prober.sweep(self.left_out if behind else self.cleared, self.allowed, behind=behind)
        what, norm = ("remainder", self.remainder.norm) if behind else ("spike", self.norm)
        self._note(
            "sweep", f"every token's share of the {what}", size(self.census.micro_batches), 0, norm, ranking.total
        )
        return ranking

    def confirm(self, suspect: Suspect, least: float = -math.inf) -> bool:
        """Probe it, and take it out if it is guilty.

        It must be over the limit or hold the `least` part of the remainder, not be cancelled and, if a token, be above
        tau. While the remainder is not finite, it must not be finite either.
        """
        measure = self.probe(suspect.selection)
        guilty = not math.isfinite(measure.norm)
        if math.isfinite(self.remainder.norm):
            above_tau = suspect.kind != "token" or measure.norm > self.tau * measure.weight
            guilty = (
                (measure.part >= least or measure.norm > self.limit) and above_tau and not self.is_cancelled(measure)
            )
        if guilty:
            self.take_out(suspect)
        return guilty

    def take_out(self, suspect: Suspect) -> None:
        """Blame it, for now. What is not finite cannot be subtracted, so it leaves the remainder unknown."""
        measure, remainder = self.probe(suspect.selection), Remainder(math.nan)
        if math.isfinite(self.remainder.norm):
            self._prober.take_out()
            remainder = Remainder(measure.distance, measure.distance_layers, "subtracted")
        self.taken.append(TakenOut(suspect, measure, remainder))
        self._subtracted.append(self.taken[-1])
        self._held.clear()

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
        """Compute the remainder anew, unless the parameters hold it. The search ends if it is not the expected one."""
        if None not in self._held:
            measure = self._replay()
            self.unaccounted += measure.distance if math.isfinite(self.remainder.norm) else math.nan
            differs = math.isfinite(self.remainder.norm) and not measure.distance <= _NEGLIGIBLE * measure.norm
            if differs and not self._within_noise(measure.distance, whole=True):
                raise Unfinished("not_reproducible")
            self.check_repeats()
            measure = self._held.get(None) or self._replay()  # measuring the noise overwrites it
            if self.taken:
                self.taken[-1] = replace(self.taken[-1], remainder=Remainder(measure.norm, measure.layers, "replayed"))
            self._subtracted = []
        return self._held[None]

    def check_repeats(self) -> None:
        """End the search if repeats of a pass differ too much to go by. Where they are close, that takes no pass."""
        if self.noise is None and self._prober.difference > MOST_NOISE / 2:
            self.noise = self._measure_noise()
        if self.noise is not None and self.noise > MOST_NOISE:
            raise NotTheRecordedPass

    def _replay(self) -> Measure:
        everything, measure = self.census.micro_batches, self._prober.replay(self.blamed)
        others = size(everything) - size(self.blamed)
        self._note("remainder", "everything but what is blamed", others, len(everything), measure.norm, measure.share)
        return self._held.setdefault(None, measure)

    def _within_noise(self, norm: float, *, whole: bool = False) -> bool:
        """Whether the error of what was subtracted, or of the `whole` gradient before that, could come near `norm`."""
        scale = math.hypot(*(each.measure.norm for each in self._subtracted), self.remainder.norm if whole else 0)
        if norm <= FAR * self._prober.rounding * scale:
            return True
        if self.noise is None and norm < scale:  # a replay that is further off than that is another pass altogether
            self.noise = self._measure_noise()
        return norm <= FAR * (self.noise or 0) * scale

    def _measure_noise(self) -> float:
        if finite := [each for each in self._subtracted if math.isfinite(each.measure.norm)]:
            selection = max(finite, key=lambda each: each.measure.norm).suspect.selection
        elif not (selection := without(self.census.micro_batches, self.left_out)):
            return 0.0
        first = self.census.micro_batches[self.census.touched(selection)[0]]
        selection = without(selection, without(self.census.micro_batches, (first,)))
        noise = self._prober.noise(selection)
        self._note("noise", "the same tokens twice: the relative error", size(selection), 2, noise)
        return noise

    def _afford(self, passes: int) -> int:
        if self.probes + passes > self.settings.bisect_budget_steps:
            raise Unfinished("budget")
        self.probes += passes
        return passes

    def _note(self, level: str, label: str, tokens: int, passes: int, norm: float, share: float = math.nan) -> None:
        self.path.append(PathStep(level, label, tokens, passes, norm, share if math.isfinite(share) else None))
        self._held.clear()

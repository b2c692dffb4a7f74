"""The books of one search: passes spent, sets measured, what is blamed, and what remains."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from gradloc._search.census import Census
from gradloc._search.probe import Inputs, Measure, Prober
from gradloc._search.selection import Selection, holds, select, select_tokens, size, without

# A subtracted remainder stands if its rounding error is under this fraction of the limit, or far under itself.
_TOLERATED_ERROR = 0.15
_ERROR_MARGIN = 8
# A remainder under this fraction of the reference is lost in its overlap with what is already blamed.
_REBASE_BELOW, _LOOK_AGAIN_BELOW = 0.4, 0.8
# The largest cosine that is expected between the gradients of unrelated tokens.
_OVERLAP = 0.3


class BudgetSpent(Exception):
    """The next probe would pass the budget."""


@dataclass(frozen=True, kw_only=True)
class Question:
    norm: float  # |G|
    limit: float  # the norm that a gradient may have
    tau: float
    budget: int
    max_culprits: int
    max_sequences: int
    guided: bool


@dataclass(frozen=True)
class Step:
    level: str
    label: str
    tokens: int
    passes: int
    norm: float
    share: float


class Ledger:
    def __init__(self, question: Question, census: Census, prober: Prober) -> None:
        self.question, self.census, self._prober = question, census, prober
        self.path: list[Step] = []
        self.culprits: dict[int, Measure] = {}  # by token
        self.sequences: dict[int, Measure] = {}  # by index in census.rows
        self.bad_layers: dict[int, str | None] = {}  # the same, for rows with a non-finite activation
        self.inputs: list[tuple[Inputs, Measure]] = []
        self.cleared: Selection = ()  # tokens that cancel each other: never blamed, never dropped
        self.gone: Selection = ()  # what was blamed at the last rebase, and so is not in the reference
        self.prior_refuted = False  # whether a probe has found the prior far too large
        self.reference = question.norm
        self.remainder = question.norm
        self.remainder_method: str | None = None
        self.remainder_layers: tuple[float, ...] = ()
        self._inherited_error = 0.0  # what a subtracted reference holds of earlier ones' rounding
        self._settled: Selection = ()
        self._last: Selection | None = None
        self._known: dict[Selection, Measure] = {}
        self._blocked: dict[Hashable, Measure] = {}

    @property
    def passes(self) -> int:
        return sum(step.passes for step in self.path)

    @property
    def blamed_rows(self) -> Selection:
        rows = [*self.sequences, *self.bad_layers, *(row for inputs, _ in self.inputs for row in inputs)]
        return without((self.census.rows[row].span for row in rows), self.cleared)

    @property
    def blamed(self) -> Selection:
        return select(self.blamed_rows + select_tokens(self.culprits))

    @property
    def fresh(self) -> Selection:
        """What is blamed, and still in the reference."""
        return without(self.blamed, self.gone)

    @property
    def error(self) -> float:
        """The rounding error of a subtracted remainder."""
        return math.hypot(self._inherited_error, self._prober.resolution * self.reference)

    @property
    def loose_culprits(self) -> dict[int, Measure]:
        """The culprits outside the blamed rows."""
        rows = self.blamed_rows
        return {token: measure for token, measure in self.culprits.items() if not holds(rows, token)}

    @property
    def share(self) -> float:
        """The share of all that is blamed; nan if the spike is not finite."""
        measures = [*self.loose_culprits.values(), *self.sequences.values(), *(measure for _, measure in self.inputs)]
        return sum(measure.share for measure in measures) if math.isfinite(self.question.norm) else math.nan

    @property
    def allowed(self) -> float:
        """About the largest remainder that leaves the spike explained."""
        return min(self.question.limit, self.question.norm * math.sqrt(0.5))

    @property
    def settled(self) -> bool:
        return self._settled == self.blamed

    @property
    def explained(self) -> bool:
        calm = math.isfinite(self.remainder) and self.remainder <= self.question.limit
        return bool(self.blamed) and self.settled and calm and not self.share < 0.5

    @property
    def room(self) -> int:
        return self.question.max_culprits - len(self.culprits)

    def guilty(self, measure: Measure) -> bool:
        """Whether a token is above tau, and really in the gradient rather than cancelled by another."""
        if not measure.norm > self.question.tau * measure.weight:
            return False
        relative = measure.norm / self.reference
        return measure.part > relative * (relative / 2 - _OVERLAP)

    def cost(self, selection: Selection) -> int:
        return 0 if selection in self._known else self._prober.cost(selection)

    def measure(self, selection: Selection) -> Measure:
        if not selection:
            return Measure(norm=0, share=0, part=0, distance=self.reference, weight=0)
        return self._known.get(selection) or self._probe(selection)

    def measure_token(self, token: int) -> Measure:
        return self.measure(select_tokens([token]))

    def measure_row(self, row: int) -> Measure:
        return self.measure(without([self.census.rows[row].span], self.cleared))

    def measure_blocked(self, selection: Selection, inputs: Inputs) -> Measure:
        """Only its norm means anything, and that does not depend on the reference."""
        key = selection, tuple(inputs.items())
        if key not in self._blocked:
            passes = self._afford(self._prober.cost(selection, inputs))
            measure = self._blocked[key] = self._prober.probe(selection, inputs)
            self._note("input", "the same rows, blocked at the suspect inputs", size(selection), passes, measure)
        return self._blocked[key]

    def inspect(self, micro_batch: int) -> dict[int, str | None] | None:
        passes = self._afford(1)
        rows = self._prober.inspect(micro_batch)
        norm = 0.0 if rows is None else math.nan
        self._last = None
        self.path.append(Step("micro-batch", f"micro-batch {micro_batch}, with no token", 0, passes, norm, math.nan))
        return rows

    def settle(self) -> None:
        """Measure the remainder of what is blamed now."""
        if not self.settled:
            self._measure_remainder()
            if not self.explained and self._overshadowed():
                self._rebase()

    def look_again(self) -> bool:
        """Rebase, if a search may have failed because overlap with what is blamed hid the next item's part."""
        return self.remainder < _LOOK_AGAIN_BELOW * self.reference and self._rebase()

    def try_without(self, tokens: list[int]) -> None:
        """Take culprits back if the spike stays explained. This has to be the last step of a search."""
        before = self.culprits, self._settled, self.remainder, self.remainder_layers, self.remainder_method
        self.culprits = {token: measure for token, measure in self.culprits.items() if token not in tokens}
        with suppress(BudgetSpent):
            self._measure_remainder()
        if not self.explained:
            self.culprits, self._settled, self.remainder, self.remainder_layers, self.remainder_method = before

    def _measure_remainder(self) -> None:
        blamed = self.blamed
        if blamed == self.gone:
            self.remainder = self.reference
        elif (measure := self._subtract()) is not None:
            self.remainder, self.remainder_layers = measure.distance, measure.distance_layers
            self.remainder_method = "subtracted"
        else:
            passes = self._afford(len(self.census.micro_batches))
            measure = self._prober.replay(blamed)
            others = size(self.census.micro_batches) - size(blamed)
            self._note("remainder", "everything but what is blamed", others, passes, measure)
            self.remainder, self.remainder_layers = measure.norm, measure.layers
            self.remainder_method = "replayed"
        self._settled = blamed

    def _subtract(self) -> Measure | None:
        """Probe what is blamed, unless rounding would hide which side of the limit the remainder is on."""
        if not math.isfinite(self.reference) or without(self.gone, self.blamed):
            return None
        measure, error, limit = self.measure(self.fresh), self.error, self.question.limit
        trusted = error <= _TOLERATED_ERROR * limit or measure.distance > limit + _ERROR_MARGIN * error
        return measure if trusted else None

    def _overshadowed(self) -> bool:
        if not math.isfinite(self.remainder):
            return False
        return self.remainder_method == "replayed" or self.remainder < _REBASE_BELOW * self.reference

    def _rebase(self) -> bool:
        """Make the settled remainder the reference. Returns whether that changes anything."""
        fresh = self.fresh
        if not fresh:
            return False
        if self.remainder_method == "subtracted" and self._last != fresh:
            self._probe(fresh)
        self._prober.rebase()
        self._inherited_error = self.error if self.remainder_method == "subtracted" else 0.0
        self.gone, self.reference, self._last = self.blamed, self.remainder, None
        self._known.clear()
        return True

    def _probe(self, selection: Selection) -> Measure:
        passes = self._afford(self._prober.cost(selection))
        measure = self._known[selection] = self._prober.probe(selection)
        self._note(*self.census.describe(selection), size(selection), passes, measure)
        self._last = selection
        return measure

    def _afford(self, passes: int) -> int:
        if self.passes + passes > self.question.budget:
            raise BudgetSpent
        return passes

    def _note(self, level: str, label: str, tokens: int, passes: int, measure: Measure) -> None:
        self._last = None
        self.path.append(Step(level, label, tokens, passes, measure.norm, measure.share))

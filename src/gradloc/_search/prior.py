"""Guesses from the census about what is not blamed yet. They order the search, and count only once probes agree."""

import math
from collections import defaultdict
from statistics import median_low

from gradloc._search.census import Candidate, Signal
from gradloc._search.ledger import Ledger
from gradloc._search.probe import Inputs
from gradloc._search.selection import holds, select, size

FAR = 4.0
"""A row stands far out when its norm is this many times the root mean square of the other rows'."""

SLACK = 3.0
"""The model turns equal priors into gradients that differ by up to about this factor."""

# An input is suspect when its row's signal, for each unit of prior, is this many times the usual.
_AMPLIFIED = 5.0
# A cotangent this many times the usual accounts for its row's signal without any fault in the model.
_HEAVY_LOAD = 10.0


def energy(candidates: list[Candidate]) -> float:
    return math.fsum(candidate.prior**2 for candidate in candidates)


def _effective_count(candidates: list[Candidate]) -> float:
    """How many equal tokens would be as spread out as these."""
    total = energy(candidates)
    return 1 / math.fsum((candidate.prior**2 / total) ** 2 for candidate in candidates)


class Prior:
    """A snapshot: make a new one after anything is blamed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._census = ledger, ledger.census
        taken, blamed_rows = select(ledger.blamed + ledger.cleared), ledger.blamed_rows
        self.candidates = [each for each in self._census.candidates if not holds(taken, each.token)]
        self._rows = {
            index: row.prior_sq
            for index, row in enumerate(self._census.rows)
            if row.span[0] < row.span[1] and not holds(blamed_rows, row.span[0])
        }
        self._small = math.fsum(self._rows.values())
        for candidate in self.candidates:
            if (index := self._census.row_of(candidate.token)) in self._rows:
                self._rows[index] += candidate.prior**2

    def rest(self, skipped: int = 0) -> float:
        """The root of the summed squared priors, without the largest few."""
        return math.sqrt(self._small + energy(self.candidates[skipped:]))

    def outstanding(self) -> list[Candidate]:
        """The most tokens of which the smallest still rivals all the other tokens together."""
        most = min(self._ledger.room, len(self.candidates))
        tail = self.rest(most) ** 2
        for count in range(most, 0, -1):
            square = self.candidates[count - 1].prior ** 2
            if square > 0 and square >= tail / 2:
                return self.candidates[:count]
            tail += square
        return []

    def scale(self) -> float:
        """The gradient norm for each unit of prior, if the prior accounts for the remainder."""
        return self._ledger.remainder / (self.rest() or math.inf)

    def suspect_tokens(self) -> list[Candidate]:
        """The largest tokens that may be above tau, if they can account for the remainder."""
        ledger, scale = self._ledger, self.scale()
        suspects = [
            each
            for each in self.candidates[: ledger.room]
            if SLACK * scale * abs(each.prior) > ledger.question.tau * each.weight
        ]
        if not energy(suspects):
            return []
        # Their priors may be too low, but the errors of many tokens average out.
        most = SLACK ** (1 / _effective_count(self.outstanding() or suspects)) * math.sqrt(energy(suspects))
        others = math.sqrt(self._small + energy([each for each in self.candidates if each not in suspects]))
        return suspects if ledger.remainder * others <= ledger.allowed * math.hypot(others, most) else []

    def crowded(self) -> bool:
        """Whether the largest tokens are many, and it is a close call whether they explain the remainder."""
        ledger = self._ledger
        many = _effective_count(self.candidates[: ledger.room]) > 2.5
        return many and self.scale() * self.rest(ledger.room) > 0.6 * ledger.allowed

    def even(self) -> bool:
        """Whether the largest priors are much like the others."""
        tokens = size(self._census.micro_batches)
        return not self.candidates or self.candidates[0].prior ** 2 * tokens < SLACK * self.rest() ** 2

    def twins(self) -> list[list[int]]:
        """Groups of outstanding tokens that follow the same text and pull against each other."""
        groups = defaultdict(list)
        for candidate in self.outstanding():
            groups[candidate.prefix].append(candidate)
        return [
            [each.token for each in group]
            for group in groups.values()
            if abs(sum(each.prior for each in group)) < max(abs(each.prior) for each in group)
        ]

    def row_shares(self) -> dict[int, float]:
        """Each live row's expected part of the remainder, largest first."""
        scores, signals = self._rows, self._signals()
        if len(signals) == len(scores) and any(signal.energy for signal in signals.values()):
            scores = {index: signal.energy for index, signal in signals.items()}
        total = math.fsum(scores.values()) or 1.0
        return {index: scores[index] / total for index in sorted(scores, key=scores.__getitem__, reverse=True)}

    def own_share(self, index: int) -> float:
        """A row's part by its tokens' priors, whatever its signal says."""
        return self._rows.get(index, 0.0) / (self.rest() ** 2 or 1.0)

    def suspect_rows(self) -> list[int]:
        shares = self.row_shares()
        rows, values = list(shares), list(shares.values())
        for count in range(min(self._ledger.question.max_sequences, len(rows)), 0, -1):
            others = values[count:]
            if not others and len(self._census.rows) < 2 * count:
                continue
            if values[count - 1] > FAR**2 * math.fsum(others) / max(len(others), 1):
                return rows[:count]
        return []

    def amplified(self, index: int) -> bool:
        """Whether a row's signal, for each unit of prior, is well above the usual, and no cotangent shows why."""
        gains = {each: signal.energy / self._rows[each] for each, signal in self._signals().items() if self._rows[each]}
        if index not in gains or gains[index] <= SLACK * median_low(gains.values()):
            return False
        rows = self._census.rows
        return rows[index].load < _HEAVY_LOAD * median_low(rows[each].load for each in gains)

    def suspect_inputs(self) -> list[Inputs]:
        """Sets of inputs at which the backward signal grows far beyond what the cotangents account for."""
        signals = {index: signal for index, signal in self._signals().items() if self._rows[index] > 0}
        if not signals:
            return []
        gain = median_low(signal.calm_energy / self._rows[index] for index, signal in signals.items())
        calm = median_low(signal.calm_energy for signal in signals.values())
        load = median_low(self._census.rows[index].load for index in signals)
        hot = {
            index: signal
            for index, signal in signals.items()
            if signal.energy > max(_AMPLIFIED**2 * gain * self._rows[index], calm)
            and self._census.rows[index].load < _HEAVY_LOAD * load
        }
        total = math.fsum(signal.energy for signal in signals.values())
        if math.fsum(signal.energy for signal in hot.values()) <= total / 2:
            return []
        top = max(hot.values(), key=lambda signal: signal.energy)
        matters = total * (self._ledger.allowed / self._ledger.remainder / 2) ** 2
        hot = {index: each for index, each in hot.items() if each.token_id == top.token_id or each.energy > matters}
        return [
            {index: signal.suspects[min(choice, len(signal.suspects) - 1)] for index, signal in hot.items()}
            for choice in range(max(len(signal.suspects) for signal in hot.values()))
        ]

    def _signals(self) -> dict[int, Signal]:
        """The signals of the rows in which no blamed or cleared token has left its own."""
        ledger = self._ledger
        marked = {self._census.row_of(token) for token in (*ledger.culprits, *(span[0] for span in ledger.cleared))}
        return {
            index: signal
            for index in self._rows
            if index not in marked and (signal := self._census.rows[index].signal) is not None
        }

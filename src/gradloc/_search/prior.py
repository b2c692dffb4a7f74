"""Guesses from the census about what is not blamed yet. They order the search and never decide it."""

import math
from collections import defaultdict
from statistics import median_low

from gradloc._search.census import Candidate, Signal
from gradloc._search.ledger import Ledger
from gradloc._search.probe import Inputs
from gradloc._search.selection import holds, select

FAR = 4.0
"""A row stands far out when its norm is this many times the root mean square of the other rows'."""

# The model turns equal priors into gradients that differ by up to about this factor.
_SLACK = 3.0
# An input is suspect when its row's signal, for each unit of prior, is this many times the usual.
_AMPLIFIED = 5.0
# A cotangent this many times the usual accounts for its row's signal without any fault in the model.
_HEAVY_LOAD = 10.0


def energy(candidates: list[Candidate]) -> float:
    return math.fsum(candidate.prior**2 for candidate in candidates)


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

    def suspect_tokens(self) -> list[Candidate]:
        """The outstanding tokens that matter, if they can account for the remainder."""
        ledger, outstanding = self._ledger, self.outstanding()
        if not outstanding:
            return []
        scale = ledger.remainder / self.rest()
        if scale * self.rest(ledger.room) > (1 + _SLACK) * ledger.question.limit:
            return []
        return [
            each
            for each in outstanding
            if _SLACK * scale * abs(each.prior) > max(ledger.allowed, ledger.question.tau * each.weight)
        ]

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

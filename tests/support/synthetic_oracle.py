"""The definition of each verdict, by brute force over every token and row of a synthetic batch."""

import math

import numpy as np

from support.synthetic import MOST_CULPRITS, MOST_SEQUENCES

_FAR = 4.0  # a blamed row's norm, in root mean squares of the other rows'


class Oracle:
    def __init__(self, batch):
        self._batch = batch
        self._shared = batch.shared[:, None] * batch.directions[batch.direction]
        self._whole = self._shared.sum(axis=0)
        self.norms = np.sqrt(batch.own**2 + (self._shared**2).sum(axis=1))
        self.norm = self.remainder([])

    def remainder(self, tokens):
        kept = np.ones(self._batch.size)
        kept[tokens] = 0
        return math.sqrt(self._batch.own**2 @ kept + ((kept @ self._shared) ** 2).sum())

    def share(self, tokens):
        return ((self._batch.own[tokens] ** 2).sum() + self._shared[tokens].sum(axis=0) @ self._whole) / self.norm**2

    def tokens_of(self, rows):
        return [token for row in rows for token in range(*self._batch.span(row))]

    def explains(self, tokens, strictness=1.0):
        return self.remainder(tokens) * strictness <= self._batch.limit and self.share(tokens) >= 0.5 * strictness

    def answer(self, strictness=1.0):
        """The verdict, with the tokens or rows to blame."""
        batch = self._batch
        twins = {token for pair in batch.twins for token in pair}
        largest = [int(token) for token in np.argsort(-self.norms)[: MOST_CULPRITS + len(twins)] if token not in twins]
        largest = [token for token in largest if self.norms[token] > batch.tau * strictness]
        for count in range(1, len(largest) + 1):
            if self.explains(largest[:count], strictness):
                return "tokens", set(largest[:count])

        own = np.add.reduceat(batch.own**2, batch.edges[:-1])
        norms = np.sqrt(own + (np.add.reduceat(self._shared, batch.edges[:-1]) ** 2).sum(axis=1))
        largest = np.argsort(-norms).tolist()
        for count in range(1, min(MOST_SEQUENCES, len(norms) // 2) + 1):
            tokens = self.tokens_of(largest[:count])
            if self.explains(tokens, strictness):
                typical = self.remainder(tokens) / math.sqrt(len(norms) - count)
                if norms[largest[count - 1]] >= _FAR * strictness * typical:
                    return "sequence", set(largest[:count])
                break
        return "diffuse", set()

    def clear_verdict(self, margin=1.25):
        """None if there is no spike, or if the verdict changes within this factor of the limits."""
        verdicts = {self.answer(strictness)[0] for strictness in (1 / margin, 1, margin)}
        return verdicts.pop() if len(verdicts) == 1 and self.norm > self._batch.limit else None

    def objection(self, finding, margin=1.25):
        """What is wrong with a finding, or None. Several minimal sets may explain a spike, and any of them will do."""
        if finding.verdict != (verdict := self.answer()[0]):
            return f"the verdict is {verdict}, not {finding.verdict}"
        items = [[token] for token in finding.culprits] + [self.tokens_of([row]) for row in finding.sequences]
        if verdict == "diffuse":
            return "it blames something" if items else None
        if not self.explains(sum(items, []), 0.98):
            return "what it blames does not explain the spike"
        if any(self.explains(sum(items[:at] + items[at + 1 :], []), margin) for at in range(len(items))):
            return "it blames more than it needs to"
        return "a culprit is under tau" if any(self.norms[list(finding.culprits)] < 0.98 * self._batch.tau) else None

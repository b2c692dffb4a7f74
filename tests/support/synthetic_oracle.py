"""The definition of each verdict, by brute force over every token and row of a synthetic batch."""

import math
from collections import Counter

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
        return self.remainder(tokens) * strictness <= min(self._batch.limit, self.norm / math.sqrt(2))

    def outweigh_the_rest(self, items, strictness=1.0):
        """Whether each of these sets of tokens is larger than all that is left without them."""
        smallest = min(math.sqrt(self._square(item)) for item in items)
        return smallest >= strictness * self.remainder(sum(items, []))

    def _square(self, tokens):
        return (self._batch.own[tokens] ** 2).sum() + (self._shared[tokens].sum(axis=0) ** 2).sum()

    def answer(self, strictness=1.0):
        """The verdict, and the remainder's. Explaining the spike comes first, and tokens before rows."""
        batch = self._batch
        twins = {token for pair in batch.twins for token in pair}
        largest = [int(token) for token in np.argsort(-self.norms)[: MOST_CULPRITS + len(twins)] if token not in twins]
        largest = [token for token in largest if self.norms[token] > batch.tau * strictness]
        tokens = [[[token] for token in largest[:count]] for count in range(1, len(largest) + 1)]

        own = np.add.reduceat(batch.own**2, batch.edges[:-1])
        norms = np.sqrt(own + (np.add.reduceat(self._shared, batch.edges[:-1]) ** 2).sum(axis=1))
        order, rows = np.argsort(-norms).tolist(), []
        for count in range(1, min(MOST_SEQUENCES, len(norms) // 2) + 1):
            typical = self.remainder(self.tokens_of(order[:count])) / math.sqrt(len(norms) - count)
            if norms[order[count - 1]] >= _FAR * strictness * typical:
                rows.append([self.tokens_of([row]) for row in order[:count]])

        def explain(items):  # the tail of an ordinary gradient explains nothing
            return self.explains(sum(items, []), strictness) and self.outweigh_the_rest(items, strictness / _FAR)

        def stand_out(items):
            return self.outweigh_the_rest(items, strictness)

        def few_in_each_row(items):
            counts = Counter(batch.row_of(token) for [token] in items)
            return all(count <= max(len(self.tokens_of([row])) // 4, 3) for row, count in counts.items())

        for verdict, sets, tests in [
            ("tokens", tokens, [explain, stand_out, few_in_each_row]),
            ("sequence", rows, [explain]),
            ("tokens", tokens, [explain]),
            ("tokens", tokens, [stand_out]),
            ("sequence", rows, [stand_out]),
        ]:
            if any(all(test(items) for test in tests) for items in sets):
                return verdict, "quiet" if explain in tests else "diffuse"
        return "diffuse", None

    def clear_verdict(self, margin=1.25):
        """None if there is no spike, or if the verdict changes within this factor of the limits."""
        verdicts = {self.answer(strictness) for strictness in (1 / margin, 1, margin)}
        return verdicts.pop()[0] if len(verdicts) == 1 and self.norm > self._batch.limit else None

    def objection(self, finding, margin=1.25):
        """What is wrong with a finding, or None. Several minimal sets may explain a spike, and any of them will do."""
        if (finding.verdict, finding.remainder_verdict) != (answer := self.answer()):
            return f"the answer is {answer}, not {finding.verdict}, {finding.remainder_verdict}"
        items = [[token] for token in finding.culprits] + [self.tokens_of([row]) for row in finding.sequences]
        if answer[0] == "diffuse":
            return "it blames something" if items else None
        if answer[1] == "diffuse":
            return None if self.outweigh_the_rest(items, 1 / margin) else "it blames part of the remainder"
        if not self.explains(sum(items, []), 0.98):
            return "what it blames does not explain the spike"
        if any(self.explains(sum(items[:at] + items[at + 1 :], []), margin) for at in range(len(items))):
            return "it blames more than it needs to"
        return "a culprit is under tau" if any(self.norms[list(finding.culprits)] < 0.98 * self._batch.tau) else None

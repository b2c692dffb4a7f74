"""A made-up batch of token gradients, with a census and a prober for the real search. It needs no model.

A token's gradient has a part of its own, orthogonal to everything else, and a part in a small space that all tokens
share. Sizes follow those of a pretrained model: most tokens are nearly certain, and a few carry most of the norm.
"""

import math
from dataclasses import dataclass

import numpy as np

from gradloc._search.census import Census, Ranked, Ranking, Row, Signal
from gradloc._search.probe import Measure
from gradloc._search.run import find
from gradloc._search.selection import select, without
from gradloc._search.state import Search
from gradloc._settings import Settings

MOST_CULPRITS, MOST_SEQUENCES = 16, 4
_OVERLAP, _SHARED, _AXES = 0.2, 8, 8  # unrelated tokens then have cosines of about 0.07
_DIRECTIONS = 64
_PRIOR_ERROR = 0.35  # the deviation of log(norm / prior)
_BF16_ERROR, _BF16_ROUNDING, _FP32_ROUNDING = 3e-3, 4e-3, 2e-6
_SWEEP_ERROR = 0.05  # of each share, in 16 bits


@dataclass(frozen=True)
class Layout:
    micro_batches: int
    ranks: int
    rows: int  # in one rank's micro-batch
    length: int  # of the longest row


class Batch:
    """Every aggregation weight is 1. Faults are sized in multiples of the limit, `headroom` times the healthy norm."""

    def __init__(self, layout, seed, *, headroom=3.0, bf16=False, signal=True):
        self.layout, self.bf16, self.signal = layout, bf16, signal
        self.random = random = np.random.default_rng(seed)
        count = layout.micro_batches * layout.ranks * layout.rows
        lengths = random.integers(math.ceil(layout.length * 0.75), layout.length + 1, count)
        self.edges = np.concatenate([[0], lengths.cumsum()])
        self.size = size = int(self.edges[-1])

        self.loads = random.uniform(0.5, 1.5, count)
        self.prior = np.repeat(self.loads, lengths) * random.random(size) ** 3
        self.jacobian = np.exp(_PRIOR_ERROR * random.standard_normal(size, dtype=np.float32))
        norms = self.prior * self.jacobian
        self.own, self.shared = norms * math.sqrt(1 - _OVERLAP), norms * math.sqrt(_OVERLAP)
        self.direction = random.integers(0, _DIRECTIONS, size, dtype=np.int8)
        # Directions come in opposite pairs, since sampled tokens' gradients have a mean of zero.
        half = random.standard_normal((_DIRECTIONS // 2, _SHARED))
        half /= np.linalg.norm(half, axis=1, keepdims=True)
        self.directions = np.zeros((_DIRECTIONS + _AXES, _SHARED + _AXES))
        self.directions[:_DIRECTIONS, :_SHARED] = np.concatenate([half, -half])
        self.directions[_DIRECTIONS:, _SHARED:] = np.eye(_AXES)
        self._axes = iter(range(_DIRECTIONS, _DIRECTIONS + _AXES))

        self.limit = headroom * math.sqrt(self.own @ self.own + square(self.shared_sum(0, size)))
        self.tau = self.limit / math.sqrt(size)
        self.planted = []
        self.twins = []
        self.bad_inputs = {}  # by row: a position, a direction, and what each token sends through it
        self.amplified = {}  # by row: a token that the prior does not show
        self.glitch = 0.0
        self.noise = _BF16_ERROR if bf16 else 0.0

    def shared_sum(self, start, stop):
        sums = np.bincount(self.direction[start:stop], self.shared[start:stop], len(self.directions))
        return sums @ self.directions

    def row_of(self, token):
        return int(np.searchsorted(self.edges, token, side="right")) - 1

    def span(self, row):
        return int(self.edges[row]), int(self.edges[row + 1])

    def any_row(self):
        return int(self.random.integers(len(self.loads)))

    def any_token(self):
        while (token := int(self.random.integers(self.size))) in self.planted:
            pass
        self.planted.append(token)
        return token

    def hide_token(self, multiple):
        """A culprit whose prior stays ordinary."""
        token = self.any_token()
        norm = multiple * self.limit
        self.own[token], self.shared[token] = norm * math.sqrt(1 - _OVERLAP), norm * math.sqrt(_OVERLAP)
        self.amplified[self.row_of(token)] = token
        return token

    def weigh_token(self, multiple):
        """A culprit with a large weight, which its prior shows up to the usual error."""
        amplified, token = dict(self.amplified), self.hide_token(multiple)
        self.amplified = amplified
        self.prior[token] = multiple * self.limit / self.jacobian[token]
        return token

    def weigh_row(self, multiple, row=None):
        row = self.any_row() if row is None else row
        start, stop = self.span(row)
        norm = math.sqrt(square(self.own[start:stop]) + square(self.shared_sum(start, stop)))
        self._scale(slice(start, stop), row, multiple * self.limit / norm)
        return row

    def weigh_everything(self, multiple, *, alike=False):
        if alike:
            self.direction[:] = next(self._axes)
        norm = math.sqrt(square(self.own) + square(self.shared_sum(0, self.size)))
        self._scale(slice(None), slice(None), multiple * self.limit / norm)

    def _scale(self, tokens, rows, factor):
        for values in (self.own, self.shared, self.prior):
            values[tokens] *= factor
        self.loads[rows] *= factor

    def cancel_pair(self, multiple):
        pair, axis = [self.weigh_token(multiple), self.weigh_token(multiple)], next(self._axes)
        self.own[pair], self.direction[pair] = 0, axis
        self.shared[pair] = multiple * self.limit, -multiple * self.limit
        self.prior[pair] = self.prior[pair[0]]
        self.twins.append(pair)
        return pair

    def break_input(self, multiple):
        """The tokens from one position on send a huge gradient through it, the first of them most."""
        row = self.any_row()
        start, stop = self.span(row)
        position = int(self.random.integers(stop - start))
        sent = np.zeros(stop - start)
        sent[position:] = 0.5 ** np.arange(stop - start - position)
        self.bad_inputs[row] = position, next(self._axes), sent * multiple * self.limit / sent.sum()
        return row, position


def square(vector):
    return float(vector @ vector)


class Prober:
    """Counts passes as the real one does, and keeps what it has probed."""

    def __init__(self, batch):
        self._batch, self._noise = batch, np.random.default_rng(0)
        self.difference = 0.0
        self.rounding = _BF16_ROUNDING if batch.bf16 else _FP32_ROUNDING
        self._row_own = np.add.reduceat(batch.own**2, batch.edges[:-1])
        self._row_shared = np.array([batch.shared_sum(*batch.span(row)) for row in range(len(batch.loads))])
        self._everything = ((0, batch.size),)
        self._gone, self._stray = (), batch.glitch**2  # what the remainder lacks, and what it holds of no token
        self._spike = self._reference = self._gradient(self._everything)
        self.norm = math.sqrt(self._square(self._spike) + self._stray)
        self._next = None
        self.passes, self.replays, self.sweeps, self.probed = 0, 0, 0, []
        self.census = self._take_census()

    def probe(self, selection, blocked=None):
        self.passes += len(self.census.touched(selection))
        self.probed.append(selection)
        measure, stray = self._measure(selection, blocked or {})
        self._next = select(self._gone + selection), stray
        return measure

    def take_out(self):
        self._gone, self._stray = self._next
        self._reference = self._gradient(without(self._everything, self._gone))

    def replay(self, removed):
        self.replays += 1
        measure = self._measure(without(self._everything, removed), {})[0]
        self._next = removed, 0.0
        self.take_out()
        return measure

    def noise(self, selection):
        return self._batch.noise

    def sweep(self, left_out, limit, *, behind):
        batch, self.sweeps = self._batch, self.sweeps + 1
        gradient, stray = (self._reference, self._stray) if behind else (self._spike, batch.glitch**2)
        shares = batch.own**2 + batch.shared * (batch.directions @ gradient[1])[batch.direction]
        for row, (_, axis, sent) in batch.bad_inputs.items():
            shares[slice(*batch.span(row))] += sent * (batch.directions[axis] @ gradient[1])
        for span in left_out:
            shares[slice(*span)] = 0
        shares *= 1 + _SWEEP_ERROR * batch.bf16 * self._noise.standard_normal(batch.size)
        return self._rank(shares / (self._square(gradient) + stray))

    def inspect(self, micro_batch, selection):
        raise AssertionError("this batch is finite")

    def _measure(self, selection, blocked):
        own, shared = self._gradient(selection, blocked)
        norm = math.sqrt(self._square((own, shared)))
        reference = self._square(self._reference) + self._stray
        error = self._batch.noise
        jitter = 1 + error * self._noise.standard_normal()
        stray = self._stray + (error * norm) ** 2
        others = self._gradient(without(self._everything, select(self._gone + selection)))
        measure = Measure(
            norm=norm * jitter,
            share=(own + shared @ self._spike[1]) / self.norm**2 * jitter,
            part=(own + shared @ self._reference[1]) / reference * jitter,
            distance=math.sqrt(self._square(others) + stray),
            weight=math.sqrt(sum(stop - start for start, stop in selection)),
        )
        return measure, stray

    @staticmethod
    def _square(gradient):
        return gradient[0] + square(gradient[1])

    def _gradient(self, selection, blocked=()):
        """The squared norm of the tokens' own parts, and the sum of their shared parts."""
        batch, own, shared = self._batch, 0.0, np.zeros(_SHARED + _AXES)
        for start, stop in selection:
            first, last = batch.row_of(start - 1) + 1, batch.row_of(stop)
            ends = [(start, stop)]
            if first < last:
                own, shared = own + self._row_own[first:last].sum(), shared + self._row_shared[first:last].sum(axis=0)
                ends = [(start, batch.edges[first]), (batch.edges[last], stop)]
            for end in ends:
                own, shared = own + square(batch.own[slice(*end)]), shared + batch.shared_sum(*end)
            for row, (position, axis, sent) in batch.bad_inputs.items():
                if row not in blocked or position not in blocked[row]:
                    offset = batch.edges[row]
                    shared += batch.directions[axis] * sent[max(start - offset, 0) : max(stop - offset, 0)].sum()
        return float(own), shared

    def _rank(self, shares):
        batch, layout = self._batch, self._batch.layout
        numbers = np.arange(len(batch.loads)).reshape(layout.micro_batches, layout.ranks, layout.rows)
        chosen = []
        for rank in range(layout.ranks):
            tokens = np.concatenate([np.arange(*batch.edges[[rows[0], rows[-1] + 1]]) for rows in numbers[:, rank]])
            most = min(3 * MOST_CULPRITS, len(tokens))
            chosen += tokens[np.argpartition(-abs(shares[tokens]), most - 1)[:most]].tolist()
        twins = dict(map(reversed, batch.twins))
        tokens = [
            Ranked(token, float(shares[token]), 1.0, -1 if token in twins else 1, twins.get(token, token))
            for token in sorted(chosen, key=shares.__getitem__, reverse=True)
        ]
        shares[chosen] = 0
        return Ranking(tokens=tokens, rows=np.add.reduceat(shares, batch.edges[:-1]).tolist())

    def _take_census(self):
        batch, layout = self._batch, self._batch.layout
        numbers = np.arange(len(batch.loads)).reshape(layout.micro_batches, layout.ranks, layout.rows)
        rows = [
            Row(
                micro_batch=micro_batch,
                rank=rank,
                row=micro_batch * layout.rows + row,
                span=batch.span(index),
                signal=self._signal(int(index)) if batch.signal else None,
            )
            for (micro_batch, rank, row), index in np.ndenumerate(numbers)
        ]
        spans = [(batch.span(each[0, 0])[0], batch.span(each[-1, -1])[1]) for each in numbers]
        return Census(rows=rows, micro_batches=spans, estimate=self._rank(batch.prior**2), bad_tokens=[])

    def _signal(self, row):
        batch = self._batch
        start, stop = batch.span(row)
        blur = math.exp(_PRIOR_ERROR * self._noise.standard_normal())
        energy = blur * self._row_own[row]
        peak = int(batch.own[start:stop].argmax())
        calm = energy - blur * batch.own[start + peak] ** 2
        if row in batch.bad_inputs:
            peak, _, sent = batch.bad_inputs[row]
            energy += blur * sent.sum() ** 2
        elif row not in batch.amplified and peak + start not in batch.planted:
            peak = int(self._noise.integers(stop - start))  # the signal ranks ordinary tokens poorly
        return Signal(energy=energy, calm_energy=calm, source_id=row, sources=(peak,), strong=(peak,), loss_token=peak)


def investigate(batch, **options):
    """Run the real search on a batch. Returns its finding and the prober."""
    search, prober = begin(batch, **options)
    return find(search), prober


def begin(batch, *, guided=True, budget=1000):
    prober = Prober(batch)
    settings = Settings(
        bisect_budget_steps=budget,
        max_culprits=MOST_CULPRITS,
        max_sequences=MOST_SEQUENCES,
        search="guided" if guided else "bisect",
    )
    return Search(prober.census, prober, settings, prober.norm, batch.limit, batch.tau), prober


def probe_passes(finding):
    return sum(step.passes for step in finding.path if step.level not in ("remainder", "noise"))

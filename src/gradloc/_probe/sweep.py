"""Every token's share of a gradient G, from forward passes alone.

Move the weights a step h along G, both ways, and score the batch at each. With c a token's cotangent,

    share = c * (output(W + h G/|G|) - output(W - h G/|G|)) / (2 h |G|)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradloc._backends.base import Backend, Replay
from gradloc._backends.shards import Shard, move_along
from gradloc._probe.collectives import Collectives, add
from gradloc._probe.spare_memory import SpareMemory
from gradloc._probe.tokens import TokenTable, finite, on_host
from gradloc._search.probe import TOTAL_TOLERANCE, NotTheRecordedPass

# A log-prob is a difference of logits, and inherits their rounding. A trained model's largest are about this size.
_LOGITS = 20.0
# In a large batch each token moves little, and the model bends first. This bounds the step, as a multiple of the one at
# which a lone token of ordinary slope would move as far as it should. `make bench PART=accuracy` measures the result.
_TOGETHER = 5.0
# The first step is a prediction. The second corrects it by a bent move, and the third by a sound one.
_ATTEMPTS = 3
# A total this close to 1 is not worth another attempt. It leaves the search half of its tolerance.
_SOUND = TOTAL_TOLERANCE / 2


def _best_move(noise: float) -> float:
    """How far a log-prob should move: a central difference errs by about noise / move + move^2 / 6, least here."""
    return math.pow(3 * noise, 1 / 3)


@dataclass(frozen=True)
class Swept:
    """What one sweep measured on this rank."""

    shares: list[dict[str, Tensor]]  # for each micro-batch of this rank, by term of the loss
    auxiliary: float  # this rank's share in outputs that belong to no token
    step_length: float
    passes: int


class Sweep:
    """One sweep, which measures the shares of the `kept` tokens."""

    def __init__(
        self,
        backend: Backend,
        ranks: Collectives,
        tables: Sequence[TokenTable],
        kept: Sequence[Tensor],
        spare: SpareMemory,
    ) -> None:
        self._backend, self._ranks, self._tables = backend, ranks, tables
        self._kept, self._spare = kept, spare
        self._cotangents = [
            {
                index: torch.where(mask, each, 0) if index in table.per_token else each
                for index, each in table.cotangents.items()
            }
            for table, mask in zip(tables, kept, strict=True)
        ]
        self.passes = 0

    def run(self, direction: Shard, norm: float, limit: float, loss_scale: float, computed_in: torch.dtype) -> Swept:
        """`norm` is that of `direction` without the loss scale, and `limit` the most that a sound gradient has.

        The weights are restored from a copy, since adding and subtracting is not exact.
        """
        move = _best_move(_LOGITS * torch.finfo(computed_in).eps)
        step, pull = self._first_step(norm, move)
        pairs = zip(self._backend.weights(), direction, strict=True)
        origin = self._spare.copy_of([None if along is None else piece for piece, along in pairs], self._ranks)
        try:
            for attempt in range(1, _ATTEMPTS + 1):
                sides = []
                for sign in (1, -1):
                    move_along(
                        self._backend.weights(), origin, direction, sign * step / (norm * loss_scale), computed_in
                    )
                    self._backend.weights_changed()
                    sides.append(self._score())
                shares, auxiliary = self._shares(sides[0], sides[1], 2 * step * norm)
                total, moved, noise = self._check(sides[0], sides[1], shares, auxiliary)
                if attempt == _ATTEMPTS:
                    break
                needed = max(move, _best_move(noise))
                if not math.isfinite(total):  # it overflowed, which tells nothing of the slope
                    step *= torch.finfo(computed_in).eps ** 0.5
                elif attempt == 1 and total < TOTAL_TOLERANCE and moved < move and norm > limit:
                    step *= norm / limit  # the forward pass lacks that slope; its own shows where the spike points
                elif abs(total - 1) > _SOUND and moved > needed:
                    if (shortest := self._shortest_step(origin, direction, norm * loss_scale, computed_in)) >= step:
                        break
                    step = max(step * move / moved / 2, shortest)  # it bent, and a bent move understates the slope
                elif noise * pull / (step * norm) > _SOUND and needed > 2 * move:
                    step, move = step * needed / move, needed  # noise beyond rounding would blur the total
                else:
                    break
        finally:
            for piece, before in zip(self._backend.weights(), origin, strict=True):
                if piece is not None and before is not None:
                    piece.copy_(before)
            self._backend.weights_changed()
        return Swept(shares, auxiliary, step, self.passes)

    def _first_step(self, norm: float, move: float) -> tuple[float, float]:
        """The step at which the heaviest tokens should move by `move`, and the norm of all cotangents.

        A token with the share s moves by `step * norm * s / c`. The squared estimates predict s.
        """
        sums = torch.zeros(3, dtype=torch.float64)
        for table, kept, cotangents in zip(self._tables, self._kept, self._cotangents, strict=True):
            pull = torch.where(kept, table.pull, 0)
            estimates = torch.where(kept, table.estimate, 0).square()
            # An output that is no log-prob moves on the scale of its own value.
            others = sum(
                float((each * table.output(index).abs().clamp(min=1)).square().sum())
                for index, each in cotangents.items()
                if index not in table.per_token
            )
            sums += torch.stack(
                [pull.square().sum() + others, estimates.sum(), finite(estimates.square() / pull).sum()]
            )
        squares, total, slope = add(self._ranks.exchange_by_data_rank(sums.tolist()))
        length = math.sqrt(squares)
        return move / norm * min(_TOGETHER * length, total**2 / slope if slope else math.inf) or move, length

    def _shortest_step(self, origin: Shard, direction: Shard, norm: float, computed_in: torch.dtype) -> float:
        """Below this, so few weights reach their next value that the total's error, sqrt(grain / 2h), is unsound."""
        grain = sum(self._ranks.exchange(self._backend.layout.grain(origin, direction, norm, computed_in)))
        return grain / (2 * _SOUND**2)

    def _score(self) -> list[dict[int, Tensor]]:
        results = self._backend.replay([Replay(table.recorded) for table in self._tables], self._ranks.agree)
        self.passes += len(results)
        if not all(self._ranks.exchange(all(result.same_inputs for result in results))):
            raise NotTheRecordedPass
        for table, result in zip(self._tables, results, strict=True):
            table.embedding_norms = on_host(table.by_input(result.embedding_norms))
        return [
            {index: on_host(output) for index, output in enumerate(result.outputs) if output is not None}
            for result in results
        ]

    def _shares(
        self, ahead: list[dict[int, Tensor]], behind: list[dict[int, Tensor]], unit: float
    ) -> tuple[list[dict[str, Tensor]], float]:
        by_table, auxiliary = [], 0.0
        for table, cotangents, first, second in zip(self._tables, self._cotangents, ahead, behind, strict=True):
            terms = {"policy": torch.zeros_like(table.weights)}
            for index, cotangent in cotangents.items():
                slopes = torch.where(cotangent != 0, first[index] - second[index], 0) / unit
                if index not in table.per_token:
                    auxiliary += float((cotangent * slopes).sum())
                elif index:
                    term = table.term_of(index)
                    terms[term] = terms.get(term, 0) + cotangent * slopes
                else:
                    terms["policy"] = torch.where(cotangent != 0, table.policy_cotangent() * slopes, 0)
                    if "ref_log_probs" in table.given:
                        terms["KL"] = cotangent * slopes - terms["policy"]
            by_table.append(terms)
        return by_table, auxiliary

    def _check(
        self,
        ahead: list[dict[int, Tensor]],
        behind: list[dict[int, Tensor]],
        shares: list[dict[str, Tensor]],
        auxiliary: float,
    ) -> tuple[float, float, float]:
        """The sum of all shares, how far the heaviest tokens moved, and the noise of a pass."""
        sums, middles = [auxiliary, 0.0, 0.0], [torch.zeros(0, dtype=torch.float64)]
        for table, kept, first, second, terms in zip(self._tables, self._kept, ahead, behind, shares, strict=True):
            share, moves = sum(terms.values(), torch.zeros(()))[kept], (first[0] - second[0]).abs()[kept] / 2
            sums = add([sums, [float(each.sum()) for each in (share, share.square() * moves, share.square())]])
            middles.append(((first[0] + second[0]) / 2 - table.log_probs)[kept].abs())
        # Between the two sides lies the recorded value. Bending moves a few tokens off it, and noise moves most.
        off = torch.cat(middles)
        parts = self._ranks.exchange_by_data_rank((sums, float(off.nanmedian()) if len(off) else 0.0))
        total, moved, weight = add([part[0] for part in parts])
        return total, moved / weight if weight else 0.0, max(part[1] for part in parts)

"""Every token's share of a gradient G, from forward passes alone.

Move the weights a step h along G, both ways, and score the batch at each. With c a token's cotangent,

    share = c * (output(W + h G/|G|) - output(W - h G/|G|)) / (2 h |G|)

Along the gradient D of a target, the same two passes give each token's first-order effect on that target:

    effect = -c * (output(W + h D/|D|) - output(W - h D/|D|)) * |D| / (2 h)
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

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
# An error above this is worth another step length, which differs by this factor.
_ROUGH, _OTHER_LENGTH = 0.1, 2.5

Outputs = list[dict[int, Tensor]]
"""For each micro-batch, by their index."""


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
    error: float  # of the tokens' values, as a part of their root mean square


@dataclass(frozen=True)
class _Attempt:
    swept: Swept
    total: float  # of all values
    moved: float  # how far the heaviest tokens did
    noise: float  # of a pass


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
        """`norm` is that of `direction` without the loss scale, and `limit` the most that a sound gradient has."""
        move = _best_move(_LOGITS * torch.finfo(computed_in).eps)
        step, pull = self._first_step(norm, move)
        with self._moving(direction, norm * loss_scale, computed_in) as (sides_at, shortest):

            def attempt(step: float) -> _Attempt:
                """The shares must add up to 1, which shows the bending that all tokens have in common."""
                made = self._attempt(sides_at(step), step, 2 * step * norm)
                return replace(made, swept=replace(made.swept, error=math.hypot(made.swept.error, made.total - 1)))

            last = attempt(step)
            for number in range(1, _ATTEMPTS):
                total, moved, needed = last.total, last.moved, max(move, _best_move(last.noise))
                if not math.isfinite(total):  # it overflowed, which tells nothing of the slope
                    step *= torch.finfo(computed_in).eps ** 0.5
                elif number == 1 and total < TOTAL_TOLERANCE and moved < move and norm > limit:
                    step *= norm / limit  # the forward pass lacks that slope; its own shows where the spike points
                elif abs(total - 1) > _SOUND and moved > needed:
                    if (least := shortest()) >= step:
                        break
                    step = max(step * move / moved / 2, least)  # it bent, and a bent move understates the slope
                elif last.noise * pull / (step * norm) > _SOUND and needed > 2 * move:
                    step, move = step * needed / move, needed  # noise beyond rounding would blur the total
                else:
                    # A model that rounds less than predicted bends first. Its sides then lie askew, and fall short.
                    askew = last.swept.error**2 - (total - 1) ** 2 > (_ROUGH / 2) ** 2
                    if askew and _ROUGH < 1 - total < 1 / 2 and (step := step / _OTHER_LENGTH) > shortest():
                        last = min(last, attempt(step), key=_error)
                    break
                last = attempt(step)
        return replace(last.swept, passes=self.passes)

    def toward(
        self, target: Shard, norms: tuple[float, float], stretch: float | None, scale: float, computed_in: torch.dtype
    ) -> tuple[Swept, float]:
        """The effects on a target, given its gradient. Nothing predicts the slopes along that, so lengths are tried.

        Args:
            norms: of the step's gradient and of the target's, without the loss `scale`.
            stretch: the step length over that of a sweep along the step's gradient; None to find the best. It is also
                what is returned beside the effects.
        """
        predicted = self._first_step(norms[0], _best_move(_LOGITS * torch.finfo(computed_in).eps))[0]
        with self._moving(target, norms[1] * scale, computed_in) as (sides_at, _):

            def attempt(step: float) -> _Attempt:
                return self._attempt(sides_at(step), step, -2 * step / norms[1])

            best, factor = attempt(predicted * (stretch or 1)), _OTHER_LENGTH
            for _ in range(1, _ATTEMPTS if stretch is None else 1):
                if _error(best) <= _ROUGH:
                    break
                other = attempt(best.swept.step_length * factor)
                best, factor = (other, factor) if _error(other) < _error(best) else (best, 1 / factor)
        return replace(best.swept, passes=self.passes), best.swept.step_length / predicted

    @contextmanager
    def _moving(
        self, direction: Shard, length: float, computed_in: torch.dtype
    ) -> Iterator[tuple[Callable[[float], list[Outputs]], Callable[[], float]]]:
        """Gives the outputs on both sides of a step, and the shortest sound step. `length` is that of `direction`.

        The weights are restored from a copy, since adding and subtracting is not exact.
        """
        backend = self._backend
        pairs = zip(backend.weights(), direction, strict=True)
        origin = self._spare.copy_of([None if along is None else piece for piece, along in pairs], self._ranks)

        def sides_at(step: float) -> list[Outputs]:
            sides = []
            for sign in (1, -1):
                move_along(backend.weights(), origin, direction, sign * step / length, computed_in)
                backend.weights_changed()
                sides.append(self._score())
            return sides

        try:
            yield sides_at, lambda: self._shortest_step(origin, direction, length, computed_in)
        finally:
            for piece, before in zip(backend.weights(), origin, strict=True):
                if piece is not None and before is not None:
                    piece.copy_(before)
            backend.weights_changed()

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

    def _score(self) -> Outputs:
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

    def _shares(self, ahead: Outputs, behind: Outputs, unit: float) -> tuple[list[dict[str, Tensor]], float]:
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

    def _attempt(self, sides: list[Outputs], step: float, unit: float) -> _Attempt:
        """Midway between the two sides lies the recorded value, unless noise or bending has moved them off it.

        Noise of the size s moves the middle by s sqrt(3/2), and half the difference by s sqrt(1/2). So the middles
        measure the error, at no further pass. For bending they give about its size too, as a test checks.
        """
        shares, auxiliary = self._shares(sides[0], sides[1], unit)
        sums, middles = [auxiliary, 0.0, 0.0, 0.0], [torch.zeros(0, dtype=torch.float64)]
        for table, kept, first, second, terms in zip(self._tables, self._kept, *sides, shares, strict=True):
            share, moves = sum(terms.values(), torch.zeros(()))[kept], (first[0] - second[0]).abs()[kept] / 2
            middles.append(((first[0] + second[0]) / 2 - table.log_probs)[kept].abs())
            errors = finite(table.cotangent[kept] * middles[-1] * 2 / unit).square() / 3
            sums = add([sums, [float(each.sum()) for each in (share, share.square() * moves, share.square(), errors)]])
        off = torch.cat(middles)  # bending moves a few tokens, and noise moves most
        parts = self._ranks.exchange_by_data_rank((sums, float(off.nanmedian()) if len(off) else 0.0))
        total, moved, weight, squares = add([part[0] for part in parts])
        swept = Swept(shares, auxiliary, step, self.passes, math.sqrt(squares / weight) if weight else 0.0)
        return _Attempt(swept, total, moved / weight if weight else 0.0, max(part[1] for part in parts))


def _error(attempt: _Attempt) -> float:
    return attempt.swept.error if math.isfinite(attempt.total + attempt.swept.error) else math.inf

"""Measures that show a mistake between the rollout and the loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._batch import MOST_MOVE, is_filler, unsampled
from gradloc._measure.measures import Metrics, Selection, Sums, TokenMeasure, health_measure, ratio
from gradloc._measure.pieces import LEAST_SLOPE, Tokens, finite, shared

# A log-prob below this counts as this, so that no single token decides a sum.
_LEAST = -15.0


class _Sides(NamedTuple):
    """What the trainer and the rollout engine thought of each token, on the same weights."""

    trainer: Tensor  # at least _LEAST, like the next
    rollout: Tensor  # NaN if the host gave none
    own_old: Tensor  # the old log-prob is given, and is no copy of the rollout's
    known: Tensor  # the live tokens for which `trainer` holds
    filler: Tensor
    unsampled: Tensor
    gap: Tensor
    compared: Tensor  # the known tokens that have a gap


@shared
def _sides(tokens: Tokens) -> _Sides:
    given = torch.full_like(tokens.weights, math.nan) if tokens.rollout is None else tokens.rollout
    rollout, vocabulary = given.clamp(min=_LEAST), tokens.conditions.vocabulary
    # Some set-ups copy the rollout's log-probs into the old ones. Then only a fresh pass shows what the trainer thinks.
    if tokens.old is None:
        own_old, raw = torch.zeros_like(tokens.live), tokens.log_probs
    else:
        own_old = tokens.old.clamp(min=_LEAST) != rollout
        raw = torch.where(own_old, tokens.old, tokens.log_probs)
    trainer, filler = raw.clamp(min=_LEAST), is_filler(raw, given)
    known = (tokens.live if tokens.conditions.fresh else tokens.live & own_old) & (trainer < math.inf)
    odd = unsampled(raw, given, vocabulary) if vocabulary else filler
    return _Sides(
        trainer, rollout, own_old, known, filler, odd, trainer - rollout, known & (rollout < math.inf) & ~filler
    )


@health_measure
class Unsampled(TokenMeasure):
    values = ("unsampled", "filler")

    def select(self, tokens: Tokens) -> Selection:
        sides = _sides(tokens)
        return Selection(sides.known, unsampled=sides.unsampled, filler=sides.filler)

    def metrics(self, sums: Sums) -> Metrics:
        return {"pipeline/unsampled_share": sums.mean("unsampled"), "pipeline/filler_share": sums.mean("filler")}


@health_measure
class Move(TokenMeasure):
    """From the old log-probs to this pass's. `Health` reports the optimizer step in which that was largest."""

    values = ("move",)

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.old is None:
            return None
        move = tokens.log_probs.clamp(min=_LEAST) - tokens.old.clamp(min=_LEAST)
        counted = tokens.live & _sides(tokens).own_old if tokens.conditions.fresh else tokens.live
        return Selection(counted & finite(move), move=move.clamp_(-MOST_MOVE, MOST_MOVE))


@health_measure
class Gap(TokenMeasure):
    values = ("gap", "size", "advantage")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None:
            return None
        sides = _sides(tokens)
        advantage = torch.zeros_like(sides.gap) if tokens.advantages is None else tokens.advantages
        return Selection(sides.compared, gap=sides.gap, size=sides.gap.abs(), advantage=advantage)

    def metrics(self, sums: Sums) -> Metrics:
        return {
            "pipeline/gap": sums.root_mean_square("gap"),
            "pipeline/gap_one_sided": ratio(sums.total("gap"), sums.total("size")),
            "pipeline/gap_with_advantage": sums.correlation("gap", "advantage"),
        }


@health_measure
class GapInOdds(TokenMeasure):
    """A temperature scales log-odds, of likely and unlikely tokens alike. Log-probs hide that for the likely ones."""

    values = ("gap", "level")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None:
            return None
        sides = _sides(tokens)
        unsure = sides.trainer.maximum(sides.rollout) < -LEAST_SLOPE
        # The clamp changes no token that counts. It spares a CPU its slow path for the logarithm of 0.
        ours, theirs = (each - each.clamp(max=-LEAST_SLOPE).expm1_().neg_().log_() for each in sides[:2])
        return Selection(sides.compared & unsure, gap=ours - theirs, level=ours + theirs)

    def metrics(self, sums: Sums) -> Metrics:
        return {"pipeline/gap_bend": sums.correlation("gap", "level")}


@health_measure
class GapWhenShifted(TokenMeasure):
    """The gap, and what it would be if the rollout's log-probs were one position late or early."""

    values = ("here", "late", "early")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None:
            return None
        sides = _sides(tokens)
        inner = torch.zeros_like(sides.compared)
        inner[:, 1:-1] = sides.compared[:, :-2] & sides.compared[:, 1:-1] & sides.compared[:, 2:]
        late, early = (sides.trainer.roll(shift, dims=1).sub_(sides.rollout) for shift in (1, -1))
        return Selection(inner, here=sides.gap, late=late, early=early)

    def metrics(self, sums: Sums) -> Metrics:
        share = ratio(min(sums.squares("late"), sums.squares("early")), sums.squares("here"))
        return {"pipeline/gap_when_shifted": None if share is None else math.sqrt(share)}

"""Measures that show a mistake between the rollout and the loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._batch import MOST_MOVE, is_filler, unsampled
from gradloc._measure.measures import Metrics, RowMeasure, Selection, Sums, TokenMeasure, health_measure, ratio
from gradloc._measure.pieces import LEAST_SLOPE, OPENING, Rows, Tokens, finite, shared

# A log-prob below this counts as this, so that no single token decides a sum.
_LEAST = -15.0
_APART = 0.15  # nats a token. Rounding to 16 bits gives a row about a fifth of that
_FEW_TOKENS = 2.0  # nats, where a token counts as at most 1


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


def _in_odds(sides: _Sides) -> tuple[Tensor, Tensor, Tensor]:
    """The compared tokens of which neither side is sure, and the difference and the sum of their log-odds."""
    unsure = sides.trainer.maximum(sides.rollout) < -LEAST_SLOPE
    # The clamp changes no token that counts. It spares a CPU its slow path for the logarithm of 0.
    ours, theirs = (each - each.clamp(max=-LEAST_SLOPE).expm1_().neg_().log_() for each in sides[:2])
    return sides.compared & unsure, ours - theirs, ours + theirs


def _standard_error(sums: Sums, name: str) -> float | None:
    deviation = sums.deviation(name)
    return None if deviation is None else deviation / math.sqrt(sums.count)


@health_measure
class Unsampled(TokenMeasure):
    values = ("unsampled", "filler", "log_prob")

    def select(self, tokens: Tokens) -> Selection:
        sides = _sides(tokens)
        return Selection(sides.known, unsampled=sides.unsampled, filler=sides.filler, log_prob=sides.trainer)

    def metrics(self, sums: Sums) -> Metrics:
        return {
            "pipeline/tokens": sums.count or None,
            "pipeline/unsampled_share": sums.mean("unsampled"),
            "pipeline/filler_share": sums.mean("filler"),
            "pipeline/surprise": ratio(-sums.total("log_prob"), sums.count),
            "pipeline/surprise_error": _standard_error(sums, "log_prob"),
        }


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
    """`excess` is the trainer's probability over the engine's, less 1."""

    values = ("gap", "size", "advantage", "excess")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None:
            return None
        sides = _sides(tokens)
        advantage = torch.zeros_like(sides.gap) if tokens.advantages is None else tokens.advantages
        gap = sides.gap
        return Selection(sides.compared, gap=gap, size=gap.abs(), advantage=advantage, excess=gap.expm1())

    def metrics(self, sums: Sums) -> Metrics:
        return {
            "pipeline/gap": sums.root_mean_square("gap"),
            "pipeline/gap_one_sided": ratio(sums.total("gap"), sums.total("size")),
            "pipeline/gap_with_advantage": sums.correlation("gap", "advantage"),
            "pipeline/missing_mass": ratio(-sums.total("excess"), sums.count),
            "pipeline/missing_mass_error": _standard_error(sums, "excess"),
        }


@health_measure
class GapInOdds(TokenMeasure):
    """A temperature scales log-odds, of likely and unlikely tokens alike. Log-probs hide that for the likely ones."""

    values = ("gap", "level")

    def select(self, tokens: Tokens) -> Selection | None:
        if tokens.rollout is None:
            return None
        unsure, gap, level = _in_odds(_sides(tokens))
        return Selection(unsure, gap=gap, level=level)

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


def rows_apart(gaps: Tensor, compared: Tensor) -> Tensor:
    """The rows on which trainer and engine disagree as a whole: beyond rounding, and on more than a token or two."""
    sizes = torch.where(compared, gaps.abs().clamp(max=1), 0).sum(dim=-1)
    return sizes > (_APART * compared.sum(dim=-1)).clamp(min=_FEW_TOKENS)


def _opening(rows: Rows) -> _Sides | None:
    tokens = rows.opening
    return None if tokens.rollout is None else _Sides(*(each[:, :OPENING] for each in _sides(tokens)))


@health_measure
class GapInOpening(RowMeasure):
    """Where the gap lies: in which rows, how much of it at the first token, and how much the loss does not correct."""

    values = ("gap", "apart", "apart_gap", "first", "first_gap", "uncorrected_gap", "flatness")

    def select(self, rows: Rows) -> Selection | None:
        if (sides := _opening(rows)) is None:
            return None
        gap, vocabulary = sides.gap, rows.opening.conditions.vocabulary
        apart, first = rows_apart(gap, sides.compared)[:, None].expand_as(gap), torch.zeros_like(gap)
        first[:, :1] = 1
        # Where the old log-probs are the rollout's, the policy ratio does the work of importance weights.
        uncorrected = torch.zeros_like(gap) if rows.has_importance_weights else gap * sides.own_old
        return Selection(
            sides.compared,
            **{"gap": gap, "apart": apart, "apart_gap": gap * apart, "first": first, "first_gap": gap * first},
            uncorrected_gap=uncorrected,
            flatness=sides.rollout / -math.log(vocabulary or math.inf),
        )

    def metrics(self, sums: Sums) -> Metrics:
        (apart, others), (first, later) = (_split(sums, name) for name in ("apart", "first"))
        return {
            "pipeline/rows_apart_share": sums.mean("apart"),
            "pipeline/gap_of_rows_apart": apart,
            "pipeline/gap_of_other_rows": others,
            "pipeline/gap_at_first_token": ratio(first, later) if first and later else None,
            "pipeline/uncorrected_share": ratio(sums.squares("uncorrected_gap"), sums.squares("gap")),
            "pipeline/engine_flatness": sums.mean("flatness") or None,
        }


def _split(sums: Sums, flag: str) -> tuple[float | None, float | None]:
    """The root mean square gap of the tokens that have a flag, and that of the others."""
    count, squares = sums.total(flag), sums.squares(f"{flag}_gap")
    inside, outside = ratio(squares, count), ratio(max(sums.squares("gap") - squares, 0), sums.count - count)
    return inside and math.sqrt(inside), outside and math.sqrt(outside)


@health_measure
class GapPattern(RowMeasure):
    """Whether the gap follows a token's being a repeat, and whether it has one sign for the likeliest tokens."""

    values = ("gap", "level", "repeated", "likely_gap", "likely_size")

    def select(self, rows: Rows) -> Selection | None:
        if (sides := _opening(rows)) is None:
            return None
        unsure, gap, level = _in_odds(sides)
        ids, order = rows.opening_ids.sort(dim=1, stable=True)
        repeated = torch.zeros_like(ids, dtype=torch.bool).scatter_(1, order[:, 1:], ids[:, 1:] == ids[:, :-1])
        repeated = repeated[:, -gap.shape[1] :]
        likely = gap * (sides.trainer.maximum(sides.rollout) > -math.log(2))
        return Selection(unsure, gap=gap, level=level, repeated=repeated, likely_gap=likely, likely_size=likely.abs())

    def metrics(self, sums: Sums) -> Metrics:
        return {
            "pipeline/gap_with_repeats": _beyond_level(sums, "repeated"),
            "pipeline/likely_one_sided": ratio(sums.total("likely_gap"), sums.total("likely_size")),
        }


def _beyond_level(sums: Sums, name: str) -> float | None:
    """The partial correlation of the gap with a value, given the level."""
    both, bend, other = (sums.correlation(*pair) for pair in (("gap", name), ("gap", "level"), (name, "level")))
    if both is None or bend is None or other is None:
        return None
    return ratio(both - bend * other, math.sqrt(max((1 - bend**2) * (1 - other**2), 0)))

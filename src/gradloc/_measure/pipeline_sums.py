"""Sums that show a mistake between the rollout and the loss, and the metrics that follow from them."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import MOST_MOVE, is_filler, unsampled
from gradloc._measure.flat import FlatTokens, correlation, total
from gradloc._measure.step_sums import LEAST_DOUBT

# A log-prob below this counts as this, so that no single token decides a sum.
_LEAST = -15.0

FIELDS = (
    *("scored", "unsampled", "filler"),
    *("moved", "move_squared"),
    *("compared", "gap", "gap_squared", "gap_size"),
    *("advantage", "advantage_squared", "gap_advantage"),
    *("doubted", "odds_gap", "odds_gap_squared", "odds", "odds_squared", "odds_product"),
    *("neighboured", "here_squared", "late_squared", "early_squared"),
)


def pipeline_sums(tokens: FlatTokens, vocabulary: int | None, *, fresh: bool) -> Tensor:
    """One float64 for each of FIELDS. A step is `fresh` if no update has been made since its rows were sampled."""
    now, old, rollout = (each.clamp(min=_LEAST) for each in (tokens.now, tokens.old, tokens.rollout))
    # Some set-ups copy the rollout's log-probs into the old ones. Then only a fresh pass shows what the trainer thinks.
    own_old = tokens.with_old & (old != rollout)
    trainer = torch.where(own_old, old, now)
    known = tokens.live & (own_old | fresh) & trainer.isfinite()
    raw = torch.where(own_old, tokens.old, tokens.now)
    filler = is_filler(raw, tokens.rollout)
    odd = unsampled(raw, tokens.rollout, vocabulary) if vocabulary else filler

    gap, advantage = trainer - rollout, tokens.advantages.nan_to_num(0, 0, 0)
    compared = known & gap.isfinite() & ~filler
    # A temperature scales log-odds, of likely and unlikely tokens alike. Log-probs hide that for the likely ones.
    ours, theirs = (each - (-each.expm1()).log() for each in (trainer, rollout))
    odds_gap, odds, move = ours - theirs, (ours + theirs) / 2, now - old
    sums = [
        total(known, odd, filler),
        total(tokens.live & move.isfinite() & (own_old | (not fresh)), move.clamp(-MOST_MOVE, MOST_MOVE).square()),
        total(compared, gap, gap.square(), gap.abs(), advantage, advantage.square(), gap * advantage),
        total(
            compared & (trainer.maximum(rollout) < -LEAST_DOUBT),
            *(odds_gap, odds_gap.square(), odds, odds.square(), odds_gap * odds),
        ),
        total(
            compared & compared.roll(1) & compared.roll(-1) & tokens.inside_rows(),
            *(gap.square(), (trainer.roll(1) - rollout).square(), (trainer.roll(-1) - rollout).square()),
        ),
    ]
    return torch.cat(sums)


def pipeline_metrics(sums: Mapping[str, float]) -> dict[str, float | None]:
    def ratio(top: float, bottom: float) -> float | None:
        return top / bottom if bottom else None

    def correlated(count: str, first: str, second: str, product: str) -> float | None:
        x, xx, y, yy = (sums[name + power] for name in (first, second) for power in ("", "_squared"))
        return correlation(sums[count], x, xx, y, yy, sums[product])

    shifted = min(sums["late_squared"], sums["early_squared"])
    return {
        "pipeline/gap": math.sqrt(sums["gap_squared"] / sums["compared"]) if sums["compared"] else None,
        "pipeline/gap_one_sided": ratio(sums["gap"], sums["gap_size"]),
        "pipeline/gap_bend": correlated("doubted", "odds_gap", "odds", "odds_product"),
        "pipeline/gap_with_advantage": correlated("compared", "gap", "advantage", "gap_advantage"),
        "pipeline/gap_when_shifted": math.sqrt(shifted / sums["here_squared"]) if sums["here_squared"] else None,
        "pipeline/unsampled_share": ratio(sums["unsampled"], sums["scored"]),
        "pipeline/filler_share": ratio(sums["filler"], sums["scored"]),
    }


def signal_sums(passes: Sequence[RecordedPass], device: torch.device) -> Tensor:
    """The squared backward signal at the embedding, and its part at masked positions. Each peer adds what it saw."""
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    for each in passes:
        if each.signal is None or each.fed_ids is None:
            continue
        squares, mask, width = each.signal.double().square(), each.batch.attention_mask, each.fed_ids.shape[1]
        at_padding = squares.new_zeros(())
        # Rows that were packed or moved to the left have no padding where the mask has.
        if mask is not None and mask[:, :width].shape == each.fed_ids.shape == squares.shape:
            in_place = (on_device(each.batch.input_ids, squares.device)[:, :width] == each.fed_ids).all()
            at_padding = torch.where(in_place & (on_device(mask, squares.device)[:, :width] == 0), squares, 0).sum()
        sums += torch.stack([squares.sum(), at_padding]).nan_to_num(0, 0).to(device)
    return sums


def rank_metrics(by_rank: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """From each data rank's squared signal, that at padding, and squared estimates."""
    signal, at_padding = (sum(rank[index] for rank in by_rank) for index in range(2))
    gains = {rank: math.sqrt(own / estimate) for rank, (own, _, estimate) in enumerate(by_rank) if own > 0 < estimate}
    loudest = max(gains, key=gains.__getitem__) if len(gains) > 1 else None
    return {
        "pipeline/padding_signal": at_padding / signal if signal else None,
        "pipeline/loudest_rank": loudest,
        "pipeline/loudest_rank_gain": None if loudest is None else gains.pop(loudest) / median(gains.values()),
    }

"""Sums of the backward signal at the embedding, by data rank, and the metrics that follow from them."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._measure.measures import Metrics, ratio
from gradloc._measure.pieces import Rows, tiles


class RankSums(NamedTuple):
    """One data rank's. Each of its peers adds the signal that it saw."""

    signal_sq: float
    padding_signal_sq: float  # the part at masked positions
    estimate_sq: float  # what its tokens' cotangents and probabilities predict for its squared gradient


def signal_sums(recorded: RecordedPass, positions: int) -> Tensor | None:
    """The sums of the signal's square, and of that at padding, in pieces of so many positions."""
    signal, fed, batch = recorded.signal, recorded.fed_ids, recorded.batch
    if signal is None or fed is None:
        return None
    device, mask = signal.device, batch.attention_mask
    if mask is not None and not mask[:, : fed.shape[1]].shape == fed.shape == signal.shape:
        mask = None
    sums, in_place = torch.zeros(2, dtype=torch.float64, device=device), torch.ones((), dtype=torch.bool, device=device)
    for tile in tiles(signal.shape, positions):
        squares, at_padding = signal[tile].double().square(), sums.new_zeros(())
        if mask is not None:
            # Rows that were packed or moved to the left have no padding where the mask has.
            in_place &= (on_device(batch.input_ids[tile], device) == fed[tile]).all()
            at_padding = torch.where(on_device(mask[tile], device).bool(), 0, squares).sum()
        sums += torch.stack([squares.sum(), at_padding])
    sums[1] *= in_place
    return sums.nan_to_num_(0, 0)


def estimate_squares(rows: Rows) -> Tensor | float:
    """Masked tokens count too, since a gradient that reaches them is part of the signal."""
    estimates = ((tokens.cotangent_size * tokens.slope)[:, tokens.own] for tokens in rows.pieces())
    return sum((each.square().nan_to_num_(0, 0).sum() for each in estimates), 0.0)


def rank_metrics(ranks: Sequence[RankSums]) -> Metrics:
    gains = {
        rank: math.sqrt(own.signal_sq / own.estimate_sq)
        for rank, own in enumerate(ranks)
        if own.signal_sq > 0 < own.estimate_sq
    }
    loudest = max(gains, key=gains.__getitem__) if len(gains) > 1 else None
    at_padding, signal = sum(own.padding_signal_sq for own in ranks), sum(own.signal_sq for own in ranks)
    return {
        "pipeline/padding_signal": ratio(at_padding, signal),
        "pipeline/loudest_rank": loudest,
        "pipeline/loudest_rank_gain": None if loudest is None else gains.pop(loudest) / median(gains.values()),
    }

"""This rank's tokens in the search's numbering, and the census that the ranks build from them."""

import zlib
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gradloc._engine import signals
from gradloc._engine.ranks import Ranks
from gradloc._engine.recording import Recording
from gradloc._search.census import Candidate, Census, Row
from gradloc._search.selection import Selection


class Tokens:
    """One micro-batch on this rank. Tensors are float64 on the CPU, in the units of the averaged, unscaled gradient."""

    def __init__(self, recording: Recording, ranks: Ranks, loss_scale: float) -> None:
        self.recording = recording
        self.ids = recording.batch.input_ids.cpu()
        self.weights = on_host(recording.batch.weights) / ranks.data_size
        self.log_probs = on_host(recording.log_probs)
        self.places = signals.fed_places(recording, ranks.peer)
        self.start = 0
        """The number of the first live token, once the census has counted the other ranks'."""

        self.cotangent = torch.zeros_like(self.weights)
        """That of the log-prob."""
        self.other_cotangent = torch.zeros_like(self.weights)
        """The size of the others', such as the entropy's."""
        other_prior = torch.zeros_like(self.weights)
        for index, (output, cotangent) in enumerate(zip(recording.outputs, recording.cotangents, strict=True)):
            if output is not None and cotangent is not None and cotangent.shape == self.weights.shape:
                scaled = on_host(cotangent) / (ranks.data_size * loss_scale)
                if index == 0:
                    self.cotangent = scaled
                else:
                    self.other_cotangent += scaled.abs()
                    other_prior += scaled.abs() * on_host(output).abs().clamp(max=1)
        self.pull = self.cotangent.abs() + self.other_cotangent
        self.live = self.pull != 0
        self.prior = finite(self.cotangent.abs() * -self.log_probs.clamp(max=0).expm1() + other_prior)
        self._numbers = self.live.flatten().cumsum(0).view_as(self.live) - 1

    @property
    def prompt_width(self) -> int:
        return self.ids.shape[1] - self.live.shape[1]

    @property
    def attended(self) -> Tensor:
        mask = self.recording.batch.attention_mask
        return torch.ones_like(self.ids).bool() if mask is None else mask.cpu().bool()

    def mask(self, selection: Selection) -> Tensor:
        """Which of these tokens are selected."""
        edges = torch.tensor([edge - self.start for span in selection for edge in span], dtype=torch.long)
        return self.live & (torch.searchsorted(edges, self._numbers, right=True) % 2 == 1)

    def number(self, row: int, position: int) -> int:
        return self.start + int(self._numbers[row, position])

    def signal(self) -> Tensor:
        """In the layout of `input_ids`; zeros if it is not known."""
        recording = self.recording
        if self.places is None or recording.signal is None:
            return torch.zeros(self.ids.shape, device=recording.device)
        return signals.by_input(recording.signal.float(), self.places, recording).to(recording.device)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64)


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def take_census(local: Sequence[Tokens], ranks: Ranks, loss_scale: float, most: int) -> Census:
    """Exchange a summary of each row and each rank's `most` largest tokens, and number all tokens."""
    counts = ranks.exchange_by_data_rank([int(tokens.live.sum()) for tokens in local])
    if len({len(each) for each in counts}) > 1:
        raise ValueError("the ranks recorded different numbers of micro-batches")
    starts = [0, *accumulate(count for by_rank in zip(*counts, strict=True) for count in by_rank)]
    for index, tokens in enumerate(local):
        tokens.start = starts[index * ranks.data_size + ranks.data_rank]

    input_signals = torch.cat([tokens.signal().flatten() for tokens in local])
    ranks.add_over_peers(input_signals)
    by_micro_batch = on_host(input_signals).split([tokens.ids.numel() for tokens in local])

    priors = torch.cat([tokens.prior.flatten() for tokens in local])
    top = priors.topk(min(most, len(priors)))
    chosen = torch.zeros_like(priors, dtype=torch.bool).index_fill_(0, top.indices[top.values > 0], True)
    rows, candidates, bad = [], [], []
    for index, mask in enumerate(chosen.split([tokens.prior.numel() for tokens in local])):
        tokens = local[index]
        mask = mask.view_as(tokens.live)
        candidates += [_candidate(tokens, row, position) for row, position in mask.nonzero().tolist()]
        bad += [tokens.number(*place) for place in (~tokens.pull.isfinite()).nonzero()[:most].tolist()]
        signal = by_micro_batch[index].view_as(tokens.ids)
        rows += _rows(tokens, index, ranks.data_rank, mask, signal)

    parts = ranks.exchange_by_data_rank((rows, candidates, bad[:most]))
    own = [tokens.recording.accumulated for tokens in local]
    by_rank = ranks.exchange([0.0 if each is None else float(each) for each in own])
    totals = [0.0, *(sum(each) / loss_scale**2 for each in zip(*by_rank, strict=True))]
    return Census(
        rows=sorted((row for part in parts for row in part[0]), key=lambda row: (row.micro_batch, row.rank)),
        candidates=sorted((each for part in parts for each in part[1]), key=lambda each: -abs(each.prior)),
        bad_tokens=[token for part in parts for token in part[2]],
        growth=[after - before for before, after in zip(totals, totals[1:], strict=False)],
    )


def _candidate(tokens: Tokens, row: int, position: int) -> Candidate:
    stop = tokens.prompt_width + position + 1
    text = tokens.ids[row, :stop][tokens.attended[row, :stop]]
    prior = float(tokens.prior[row, position].copysign(tokens.cotangent[row, position]))
    return Candidate(tokens.number(row, position), prior, float(tokens.weights[row, position]), _digest(text))


def _digest(ids: Tensor) -> int:
    return zlib.crc32(repr(ids.tolist()).encode())


def _rows(tokens: Tokens, micro_batch: int, rank: int, candidates: Tensor, signal: Tensor) -> list[Row]:
    stops = (tokens.start + tokens.live.sum(dim=1).cumsum(0)).tolist()
    known = bool((signal != 0).any())
    return [
        Row(
            micro_batch=micro_batch,
            rank=rank,
            row=int(name),
            span=(stops[row - 1] if row else tokens.start, stops[row]),
            prior_sq=float(tokens.prior[row].masked_fill(candidates[row], 0).square().sum()),
            load=float(finite(tokens.pull[row] / tokens.weights[row]).max()),
            signal=signals.summarize(signal[row], tokens.ids[row], tokens.live[row]) if known else None,
            bad_tokens=int((~tokens.pull[row].isfinite()).sum()),
            bad_output=not bool(tokens.log_probs[row].isfinite().all()),
        )
        for row, name in enumerate(tokens.recording.rows)
    ]

"""Number all ranks' tokens, and tell every rank what the search needs to know of them."""

import zlib
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._batch import MOST_UNSAMPLED, unsampled
from gradloc._measure.pipeline_sums import rows_apart
from gradloc._probe import signals
from gradloc._probe.collectives import Collectives
from gradloc._probe.tokens import TokenTable, on_host
from gradloc._search.census import Census, Ranked, Ranking, Row


def take_census(
    tables: Sequence[TokenTable], backend: Backend, ranks: Collectives, most: int, *, of_rows: bool = True
) -> Census:
    """Exchange each rank's `most` largest tokens, never all tokens. The summaries `of_rows` take most of the time."""
    topology = backend.topology
    counts = ranks.exchange_by_data_rank([int(table.live.sum()) for table in tables])
    if len({len(each) for each in counts}) > 1:
        raise ValueError("the ranks recorded different numbers of micro-batches")
    starts = [0, *accumulate(count for by_rank in zip(*counts, strict=True) for count in by_rank)]
    signal = torch.cat([table.by_input(table.recorded.signal).flatten() for table in tables])
    backend.by_position(signal, ranks.agree)

    rows, bad = [], []
    for index, (table, own) in enumerate(zip(tables, _like(on_host(signal), [t.ids for t in tables]), strict=True)):
        table.start, table.signal = starts[index * topology.data_size + topology.data_rank], own
        rows += _rows(table, index, topology.data_rank, backend.vocabulary) if of_rows else []
        bad += [table.number(*place) for place in (~table.pull.isfinite()).nonzero()[:most].tolist()]
    bad_weights = any(not bool(table.weights.isfinite().all()) for table in tables)
    parts = ranks.exchange_by_data_rank((rows, bad[:most], bad_weights))
    edges = starts[:: topology.data_size]
    return Census(
        rows=sorted((row for part in parts for row in part[0]), key=lambda row: (row.micro_batch, row.rank)),
        micro_batches=list(zip(edges, edges[1:], strict=False)),
        estimate=rank_tokens(tables, [table.estimate.square() for table in tables], ranks, most),
        bad_tokens=[token for part in parts for token in part[1]],
        bad_weights=any(part[2] for part in parts),
    )


def rank_tokens(
    tables: Sequence[TokenTable], shares: Sequence[Tensor], ranks: Collectives, most: int, auxiliary: float = 0.0
) -> Ranking:
    """Gather each rank's `most` largest shares, and the sum of the others in each row."""
    sizes = torch.cat([each.flatten() for each in shares]).abs()
    top = sizes.topk(min(most, len(sizes)))
    chosen = torch.zeros_like(sizes, dtype=torch.bool).index_fill_(0, top.indices[top.values > 0], True)
    tokens, rests = [], []
    for table, own, mask in zip(tables, shares, _like(chosen, shares), strict=True):
        tokens += [_ranked(table, row, at, float(own[row, at])) for row, at in mask.nonzero().tolist()]
        rests.append(own.masked_fill(mask, 0).sum(dim=1).tolist())
    parts = ranks.exchange_by_data_rank((tokens, rests, auxiliary))
    return Ranking(
        tokens=sorted((each for part in parts for each in part[0]), key=lambda each: -each.share),
        rows=[rest for index in range(len(tables)) for part in parts for rest in part[1][index]],
        auxiliary=sum(part[2] for part in parts),
    )


def _like(flat: Tensor, shapes: Sequence[Tensor]) -> list[Tensor]:
    return [part.view_as(like) for part, like in zip(flat.split([t.numel() for t in shapes]), shapes, strict=True)]


def _ranked(table: TokenTable, row: int, position: int, share: float) -> Ranked:
    stop = table.prompt_width + position + 1
    sign = -1 if table.cotangent[row, position] < 0 else 1
    return Ranked(
        table.number(row, position), share, float(table.weights[row, position]), sign, _hash(table, row, stop)
    )


def _hash(table: TokenTable, row: int, stop: int | None = None) -> int:
    return zlib.crc32(repr(table.ids[row, :stop][table.attended[row, :stop]].tolist()).encode())


def _foreign(table: TokenTable, vocabulary: int | None) -> list[bool]:
    """The rows that the engine saw otherwise than the trainer, or with many tokens that it cannot have sampled."""
    counted, given = table.weights > 0, table.given
    found = torch.zeros(len(counted), dtype=torch.bool)
    if table.mismatch is not None:
        found |= rows_apart(table.mismatch, counted & ~table.mismatch.isnan())
    if vocabulary:
        odd = unsampled(given.get("old_log_probs", table.log_probs), given.get("rollout_log_probs"), vocabulary)
        found |= (odd & counted).sum(dim=1) > (2 * MOST_UNSAMPLED * counted.sum(dim=1)).clamp(min=1)
    return found.tolist()


def _rows(table: TokenTable, micro_batch: int, rank: int, vocabulary: int | None) -> list[Row]:
    foreign = _foreign(table, vocabulary)
    stops = (table.start + table.live.sum(dim=1).cumsum(0)).tolist()
    return [
        Row(
            micro_batch=micro_batch,
            rank=rank,
            row=int(name),
            span=(stops[row - 1] if row else table.start, stops[row]),
            signal=signals.summarize(table.signal[row], table.ids[row], table.live[row], table.estimate[row]),
            bad_tokens=int((~table.pull[row].isfinite()).sum()),
            bad_output=not bool(table.log_probs[row].isfinite().all()),
            prompt=_hash(table, row, table.prompt_width),
            text=_hash(table, row),
            foreign=foreign[row],
        )
        for row, name in enumerate(table.recorded.rows)
    ]

"""A sweep's shares, summed along facets."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from gradloc._probe.collectives import Collectives
from gradloc._probe.routing import TokenRoutes
from gradloc._probe.sweep import Swept
from gradloc._probe.tokens import TokenTable, finite
from gradloc._record import OTHERS, LabelShare, Profile, TokenShare

_MOST_TOKENS = _MOST_LABELS = 16
_POSITIONS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_PROBABILITIES = (0.001, 0.01, 0.1, 0.5, 0.9)
_RATIOS = (0.1, 0.5, 0.8, 1.25, 2, 10)
_LAYERS = (1, 2, 4, 8, 16)

Sums = dict[Hashable, tuple[float, int]]
"""For each label, the share and the number of live tokens."""


def build_profile(
    swept: Swept, tables: Sequence[TokenTable], routes: Sequence[TokenRoutes], ranks: Collectives, *, behind: bool
) -> Profile:
    """The labels of the facet `token` are still ids, since only rank 0 has the tokenizer."""
    rank = ranks.topology.data_rank
    shares = [finite(sum(terms.values(), torch.zeros(()))) for terms in swept.shares]
    facets: dict[str, Sums] = defaultdict(dict)
    tokens: list[TokenShare] = []
    for index, (table, share, terms) in enumerate(zip(tables, shares, swept.shares, strict=True)):
        tokens += _largest(table, share, rank)
        for facet, codes, name in labels_of(table, routes[index] if routes else None, rank):
            kinds, places = codes.expand_as(share)[table.live].unique(return_inverse=True)
            sums = torch.zeros(len(kinds), dtype=torch.float64).index_add_(0, places, share[table.live])
            for code, total, count in zip(kinds.tolist(), sums.tolist(), places.bincount().tolist(), strict=True):
                _add(facets[facet], name(code), total, count)
        for term, part in terms.items():
            _add(facets["term"], term, float(finite(part).sum()), int(table.live.sum()))
    if swept.auxiliary:
        _add(facets["term"], "auxiliary", swept.auxiliary, 0)

    # A facet can have a label for each word of the vocabulary. So the ranks first agree on those that matter.
    tokens = sorted(tokens, key=lambda each: -each.share)[:_MOST_TOKENS]
    own = sum(float(each.sum()) for each in shares), sum(int(table.live.sum()) for table in tables), swept.auxiliary
    first = ranks.exchange_by_data_rank(({facet: _top(sums) for facet, sums in facets.items()}, tokens, own))
    chosen = {facet: _top(sums) for facet, sums in _merged([part[0] for part in first]).items()}
    exact = {
        facet: {name: each for name, each in sums.items() if name in chosen[facet]} for facet, sums in facets.items()
    }
    in_tokens, live, auxiliary = (sum(part[2][index] for part in first) for index in range(3))
    return Profile(
        of="remainder" if behind else "gradient",
        total=in_tokens + auxiliary,
        error=swept.error,
        step_length=swept.step_length,
        tokens=sorted((each for part in first for each in part[1]), key=lambda each: -each.share)[:_MOST_TOKENS],
        facets={
            facet: _listed(sums, in_tokens, int(live), complete=facet == "term")
            for facet, sums in _merged(ranks.exchange_by_data_rank(exact)).items()
        },
    )


def _largest(table: TokenTable, share: Tensor, rank: int) -> Iterator[TokenShare]:
    top = share.masked_fill(~table.live, -torch.inf).flatten().topk(min(_MOST_TOKENS, int(table.live.sum())))
    for value, index in zip(top.values.tolist(), top.indices.tolist(), strict=True):
        row, position = divmod(index, share.shape[1])
        token_id = int(table.ids[row, table.prompt_width + position])
        yield TokenShare(
            rank=rank, row=int(table.recorded.rows[row]), position=position, token_id=token_id, share=value
        )


def labels_of(
    table: TokenTable, routes: TokenRoutes | None, rank: int
) -> Iterator[tuple[str, Tensor, Callable[[int], Hashable]]]:
    """Each facet that the host has the evidence for: a code for each token or row, and the label of a code."""
    batch, given, (rows, width) = table.recorded.batch, table.given, table.live.shape
    by_row = torch.arange(rows)[:, None]
    yield "rank", torch.tensor(rank), str
    if (samples := batch.samples) is not None:
        if any("data_source" in sample for sample in samples):
            yield "data_source", by_row, lambda row: str(samples[row].get("data_source"))
        if key := next((key for key in ("id", "index", "uid") if all(key in each for each in samples)), None):
            yield "sample", by_row, lambda row: str(samples[row][key])
    yield "token", table.ids[:, table.prompt_width :], int
    yield _bands("position", torch.arange(width), _POSITIONS, whole=True)
    yield _bands("probability", table.log_probs.exp(), _PROBABILITIES)
    if table.mismatch is not None:
        yield _bands("rollout_ratio", table.mismatch.exp(), _RATIOS)
    if "old_log_probs" in given:
        yield _bands("policy_ratio", (table.log_probs - given["old_log_probs"]).exp(), _RATIOS)
    if "advantages" in given:
        yield "advantage_sign", finite(given["advantages"]).sign().long(), ("zero", "positive", "negative").__getitem__
    if batch.attention_mask is not None:
        yield "truncated", table.attended[:, -1:].long(), ("false", "true").__getitem__
    if routes is not None and bool(routes.known.any()):
        _, bands, name = _bands("routing", routes.differs.sum(dim=-1), _LAYERS, whole=True)
        named = {-1: "not known", 0: "the same", 1: "different in 1 layer"}
        yield (
            "routing",
            bands.masked_fill(routes.known == 0, -1),
            lambda at: named.get(at) or f"different in {name(at)} layers",
        )


def _bands(
    facet: str, values: Tensor, edges: Sequence[float], *, whole: bool = False
) -> tuple[str, Tensor, Callable[[int], Hashable]]:
    def name(band: int) -> str:
        if band == len(edges):
            return f"{edges[-1]:g} or more"
        if not band:
            return "0" if whole else f"under {edges[0]:g}"
        return f"{edges[band - 1]:g} to {edges[band] - whole:g}"

    return facet, torch.bucketize(values.double(), torch.tensor(edges, dtype=torch.float64), right=True), name


def _add(sums: Sums, label: Hashable, share: float, count: int) -> None:
    before = sums.get(label, (0.0, 0))
    sums[label] = before[0] + share, before[1] + count


def _top(sums: Sums) -> Sums:
    return dict(sorted(sums.items(), key=lambda pair: -abs(pair[1][0]))[:_MOST_LABELS])


def _merged(by_rank: Sequence[dict[str, Sums]]) -> dict[str, Sums]:
    facets: dict[str, Sums] = defaultdict(dict)
    for part in by_rank:
        for facet, sums in part.items():
            for label, each in sums.items():
                _add(facets[facet], label, *each)
    return facets


def _listed(sums: Sums, total: float, live: int, *, complete: bool) -> list[LabelShare]:
    ordered = sorted(sums.items(), key=lambda pair: -pair[1][0])
    listed = [LabelShare(str(label), share, count / live if live else 0.0) for label, (share, count) in ordered]
    if not complete and (others := live - sum(count for _, count in sums.values())):
        listed.append(LabelShare(OTHERS, total - sum(share for share, _ in sums.values()), others / live))
    return listed

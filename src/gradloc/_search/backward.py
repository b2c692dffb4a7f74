"""A spike that replays, but that the forward passes do not account for: the backward pass makes it.

A sweep's shares are then far too small. The spike still points along its sources' gradients, so theirs are the largest.
"""

from collections import defaultdict
from statistics import median_high

from gradloc._search.bisection import bisect, heaviest_rank
from gradloc._search.census import FAR, Census, Ranking
from gradloc._search.selection import holds
from gradloc._search.state import Search

# Fewer probes than it takes to bisect for one token in the smallest of batches.
_MOST_MISSES = 4


def loud_rank(census: Census) -> int | None:
    """The rank whose recorded backward pass amplified every heavy token of a micro-batch, and so made the spike.

    It takes no replay, in which a fault that comes and goes may not show. To rule out the data, the rows must have
    several prompts and be the policy's own, and no other rank may have such a micro-batch.
    """
    passes = defaultdict(list)
    for row in census.rows:
        if row.signal and row.signal.least_gain:
            passes[row.rank, row.micro_batch].append((row, row.signal))
    others = {
        rank: [signal.least_gain for key, rows in passes.items() if key[0] != rank for _, signal in rows]
        for rank in {rank for rank, _ in passes}
    }
    usual = {rank: median_high(gains) for rank, gains in others.items() if len(gains) > 1}
    energy: dict[int, float] = defaultdict(float)
    for (rank, _), rows in passes.items():
        own = [(row, signal) for row, signal in rows if not row.foreign]
        several = len({row.prompt for row, _ in own}) > 1 and rank in usual
        if several and min(signal.least_gain for _, signal in rows) > FAR * usual[rank]:
            energy[rank] += sum(signal.energy for _, signal in own)
    total = sum(row.signal.energy for row in census.rows if row.signal)
    return next(iter(energy)) if len(energy) == 1 and sum(energy.values()) > total / 2 else None


def search_backward_pass(search: Search, ranking: Ranking, *, first: bool) -> bool:
    """Blame a rank or some tokens. Returns whether another sweep could show more. Only the `first` looks at ranks."""
    search.replay()
    census, before, misses = search.census, search.remainder.norm, 0
    rank = census.rank_of(ranking.tokens[0].token) if first and ranking.tokens else None
    if rank is not None and _is_in_every_row(search, ranking, rank):
        return False
    for each in ranking.tokens:
        if search.explained or not search.room("token") or misses == _MOST_MISSES:
            break
        least = 1 / (2 * search.room("token"))  # the smallest part of which that many make half
        if not holds(search.left_out, each.token) and not search.confirm(search.token(each.token), least):
            if search.is_far_below(before):
                break
            misses += 1
    if search.settle() or search.is_far_below(before):
        return True
    if first and len({row.rank for row in census.rows}) > 1 and (heaviest := heaviest_rank(search)) != rank:
        _is_in_every_row(search, ranking, heaviest)
    if search.faulty_rank is None:
        bisect(search)
    return False


def _is_in_every_row(search: Search, ranking: Ranking, rank: int) -> bool:
    """Whether even this rank's calmest rows make enough of their cotangents to account for the spike.

    If the other ranks' rows do not, the rank is faulty.
    """
    rows, estimates, shares = search.census.rows, search.census.row_estimates, search.census.by_row(ranking)
    calm = sorted(search.whole_rows, key=lambda index: abs(shares[index]) / estimates[index] ** 0.5)
    own, others = ([index for index in calm if (rows[index].rank == rank) == mine] for mine in (True, False))
    if others:  # to blame a device, it takes the policy's own rows, of different prompts
        own = [index for index in own if not rows[index].foreign]
        own[1:] = [
            index for index in own[1:] if rows[index].prompt is None or rows[index].prompt != rows[own[0]].prompt
        ]

    def gain(index: int) -> float:
        return search.probe((rows[index].span,)).norm / estimates[index] ** 0.5

    enough = search.remainder.norm / sum(estimates[index] for index in calm) ** 0.5 / 2 if calm else 0
    if len(own) < 2 or (own_gain := gain(own[0])) < enough:
        return False
    if not others:
        return gain(own[1]) >= enough
    if (usual := gain(others[0])) < own_gain / FAR and usual < gain(own[1]) / FAR:
        search.faulty_rank = rank
    return search.faulty_rank is not None or usual >= enough

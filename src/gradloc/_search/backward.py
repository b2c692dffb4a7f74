"""A spike that replays, but that the forward passes do not account for: the backward pass makes it.

A sweep's shares are then far too small. The spike still points along its sources' gradients, so theirs are the largest.
"""

from gradloc._search.bisection import bisect, heaviest_rank
from gradloc._search.census import FAR, Ranking
from gradloc._search.selection import holds
from gradloc._search.state import Search

# Fewer probes than it takes to bisect for one token in the smallest of batches.
_MOST_MISSES = 4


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

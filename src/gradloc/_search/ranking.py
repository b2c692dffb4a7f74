"""Follow a ranking, estimated or measured: choose the next suspect, confirm it by a probe, and take it out."""

from collections import defaultdict
from statistics import fmean

from gradloc._search.census import FAR, TOKENS_IN_A_ROW, Ranked, Ranking
from gradloc._search.selection import holds, size, without
from gradloc._search.state import Search, Suspect

# An estimate may be too low by this factor and still get its probe: about one deviation of its error.
_BENEFIT_OF_DOUBT = 2.0


def follow(search: Search, ranking: Ranking, *, measured: bool) -> None:
    """Take out suspects until the spike is explained, none is left, or a probe contradicts the ranking."""
    ordinary: set[int] = set()
    while not search.explained and (found := _next_suspect(search, ranking, ordinary, measured)):
        suspect, expected = found
        if not search.confirm(suspect, expected / FAR):
            if suspect.kind != "token" or not search.probe(suspect.selection).part >= expected / FAR:
                return
            ordinary.add(suspect.number)  # large only by its aggregation weight, which is its row's doing


def _next_suspect(search: Search, ranking: Ranking, ordinary: set[int], measured: bool) -> tuple[Suspect, float] | None:
    """The largest of a few suspects that are worth blaming together, with its expected part of the remainder.

    They are worth it if the smallest outweighs all that would be left. Measured shares also count if they explain the
    spike and the smallest is not far below what is left. A heavy tail alone meets neither.
    """
    candidates, total = _candidates(search, ranking, ordinary)
    need = total * (search.allowed / search.remainder.norm) ** 2
    rooms = {kind: search.room(kind) for kind in ("token", "row")}
    for count, (suspect, share) in enumerate(candidates, start=1):
        rooms[suspect.kind] -= 1
        if rooms[suspect.kind] < 0:
            break
        left = total - sum(share for _, share in candidates[:count])
        if share * (1 if measured else _BENEFIT_OF_DOUBT) >= left or (measured and left <= min(need, FAR**2 * share)):
            return candidates[0][0], candidates[0][1] / total
    return None


def _candidates(search: Search, ranking: Ranking, ordinary: set[int]) -> tuple[list[tuple[Suspect, float]], float]:
    """Each row as one suspect or as its largest tokens, largest first, and the sum of all shares that are not out."""
    census, left_out, remainder = search.census, search.left_out, search.remainder.norm
    wholes = {index: rest for index, rest in enumerate(ranking.rows) if without([census.rows[index].span], left_out)}
    listed = [
        each for each in ranking.tokens if not holds(left_out, each.token) and census.row_of(each.token) in wholes
    ]
    by_row: dict[int, list[Ranked]] = defaultdict(list)
    for each in listed:
        by_row[census.row_of(each.token)].append(each)
        wholes[census.row_of(each.token)] += each.share
    large = [each for each in listed[: search.room("token")] if each.share > 0]
    # Overlap with a large culprit gives small shares either sign, and can make their sum negative.
    in_large = sum(each.share for each in large)
    if not (total := in_large + abs(sum(wholes.values()) + ranking.auxiliary - in_large)) > 0:
        return [], 0.0
    above_tau = {
        each.token
        for each in large
        if each.token not in ordinary and remainder * (FAR * each.share / total) ** 0.5 > search.tau * each.weight
    }
    need = total * (search.allowed / remainder) ** 2
    few = min(search.room("row"), len(census.rows) // 2, max(len(wholes) // 2, 1))
    others = sorted(wholes.values(), key=abs, reverse=True)[few:] or [0]
    typical, scatter = abs(fmean(others)), fmean(map(abs, others))

    candidates = []
    for index, whole in wholes.items():
        tokens = [each for each in by_row[index] if each.token in above_tau]
        # A row is the suspect if it stands far out even without its peaks.
        peaks = _peaks(
            by_row[index], whole, min(len(tokens), max(size([census.rows[index].span]) // 4, TOKENS_IN_A_ROW))
        )
        if few and whole - peaks > (max(FAR**2 * scatter, need) if peaks else FAR**2 * typical):
            candidates.append((search.row(index), whole))
        else:
            candidates += [(search.token(each.token), each.share) for each in tokens]
    return sorted(candidates, key=lambda pair: -pair[1]), total


def _peaks(tokens: list[Ranked], whole: float, most: int) -> float:
    """The summed shares of up to `most` tokens that each outweigh the rest of their row, and lie far above its next."""
    shares = [*(each.share for each in tokens), 0.0]
    sums = (
        sum(shares[:count])
        for count in range(most, 0, -1)
        if shares[count - 1] >= max(whole - sum(shares[:count]), FAR * shares[count])
    )
    return next(sums, 0.0)

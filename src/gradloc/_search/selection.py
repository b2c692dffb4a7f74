"""Sets of tokens, as ranges.

Tokens with a non-zero cotangent are numbered by micro-batch, rank, row and position. Each of those levels is then a
range of numbers, and a set's size in memory does not depend on how many tokens it holds.
"""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

Span = tuple[int, int]
"""The tokens from the first number up to, and without, the second."""

Selection = tuple[Span, ...]
"""Sorted spans that are not empty and do not touch."""


def select(spans: Iterable[Span]) -> Selection:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if start >= stop:
            continue
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return tuple(merged)


def select_tokens(tokens: Iterable[int]) -> Selection:
    return select((token, token + 1) for token in tokens)


def without(spans: Iterable[Span], removed: Selection) -> Selection:
    kept = []
    for start, stop in spans:
        index = bisect_right(removed, start, key=itemgetter(1))
        while index < len(removed) and removed[index][0] < stop:
            kept.append((start, removed[index][0]))
            start, index = removed[index][1], index + 1
        kept.append((start, stop))
    return select(kept)


def holds(selection: Selection, token: int) -> bool:
    index = bisect_right(selection, token, key=itemgetter(1))
    return index < len(selection) and selection[index][0] <= token


def size(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)

"""Sets of tokens, as ranges.

Tokens with a non-zero cotangent are numbered by micro-batch, rank, row and position. Each of those levels is then a
range of numbers, and a set's size in memory does not depend on how many tokens it holds.
"""

from collections.abc import Iterable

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
        for gap_start, gap_stop in removed:
            if gap_start < stop and gap_stop > start:
                kept.append((start, gap_start))
                start = gap_stop
        kept.append((start, stop))
    return select(kept)


def holds(spans: Iterable[Span], token: int) -> bool:
    return any(start <= token < stop for start, stop in spans)


def size(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)

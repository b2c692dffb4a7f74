"""The two rules that most checks of a size come down to."""

from collections.abc import Iterator
from typing import Any


def is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def divides(part: int, part_name: str, whole: int, whole_name: str) -> Iterator[str]:
    if whole % part:
        yield f"{whole_name} ({whole}) must be a multiple of {part_name} ({part}): change one of them"

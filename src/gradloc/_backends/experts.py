"""Which stretches of a parameter belong to which expert."""

import math
import re
from collections.abc import Sequence

from gradloc._backends.layers import plain_name

Span = tuple[int, int, int]
"""An expert's number, and the start and stop of its elements in a flattened piece."""

_EXPERTS = re.compile(r"(?:^|\.)(?:local_)?experts\.(?:(\d+)\.)?")


def expert_spans(
    name: str, shape: Sequence[int], *, first_expert: int = 0, held: range | None = None, offset: int = 0
) -> tuple[Span, ...]:
    """An expert is a numbered module, or an entry of a stack of matrices.

    Args:
        shape: the parameter's, on this rank.
        first_expert: the global number of the first expert that this rank has.
        held: the elements of the flattened parameter that the piece holds, if not all.
        offset: where they begin in the piece.
    """
    found, size = _EXPERTS.search(plain_name(name)), math.prod(shape)
    if found is None or not size or (found[1] is None and len(shape) != 3):
        return ()
    held = range(size) if held is None else held
    each, first = (size // shape[0], first_expert) if found[1] is None else (size, first_expert + int(found[1]))
    spans = ((start // each, max(start, held.start), min(start + each, held.stop)) for start in range(0, size, each))
    shift = offset - held.start
    return tuple((first + index, start + shift, stop + shift) for index, start, stop in spans if start < stop)

"""How large the run's advantages can be, as far as its batches show how they are normalized."""

import math
from collections import deque
from typing import Any

from gradloc._measure.health import AdvantageBounds
from gradloc._measure.step_sums import StepSums

# One batch can look normalized by chance, but not this many in a row.
_CONFIRMING = 8
# Advantages may have been rounded to 16 bits, and the next batch may have twice the tokens.
_ROUNDING, _GROWTH = 1.02, 2.0


class Estimator:
    """What the latest batches agree on."""

    def __init__(self) -> None:
        self._rooms = {name: deque([math.inf] * _CONFIRMING, maxlen=_CONFIRMING) for name in AdvantageBounds._fields}

    def learn(self, room: AdvantageBounds) -> None:
        for name, size in room._asdict().items():
            if size is not None:
                self._rooms[name].append(size)

    def excess(self, sums: StepSums, group_size: int, accepted: float) -> float | None:
        """A step's advantages over the most that they can be; None if that is not known.

        Args:
            group_size: the configured one, or 0. A resumed run may have larger groups than it has had.
            accepted: the largest `StepSums.advantage_length` of the steps that passed. Some groups may be reweighted.
        """
        group, batch = map(max, self._rooms.values())
        if group < math.inf:
            return sums.advantage_length / max(math.sqrt(max(group, group_size)), accepted) / _ROUNDING
        return math.sqrt(sums.advantage_2 / max(batch, sums.tokens) / _GROWTH) if batch < math.inf else None

    def state_dict(self) -> dict[str, Any]:
        return {name: list(sizes) for name, sizes in self._rooms.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, sizes in self._rooms.items():
            sizes.extend(map(float, state.get(name, ())))

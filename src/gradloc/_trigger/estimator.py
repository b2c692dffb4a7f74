"""How large the run's advantages can be, as far as its batches show how they are normalized."""

import math
from collections import deque
from typing import Any

from gradloc._measure.health import AdvantageBounds
from gradloc._measure.step_sums import StepSums
from gradloc._trigger.judgement import DOUBLED
from gradloc._trigger.step import Step

# One batch can look normalized by chance, but not this many in a row.
_CONFIRMING = 8
# Advantages may have been rounded to 16 bits.
_ROUNDING = 1.02


class Estimator:
    """What the latest batches agree on."""

    def __init__(self) -> None:
        self._bounds = {name: deque[float](maxlen=_CONFIRMING) for name in AdvantageBounds._fields}

    def learn(self, bounds: AdvantageBounds) -> None:
        for name, size in bounds._asdict().items():
            if size is not None:
                self._bounds[name].append(size)

    def excess(self, step: Step, sums: StepSums, group_size: int, accepted: float) -> float | None:
        """A step's advantages over the most that they can be; None if that is not known.

        Args:
            group_size: the configured one, or 0. A resumed run may have larger groups than it has had.
            accepted: the largest `Step.advantage_length` of the steps that passed. Some groups may be reweighted.
        """
        group, batch = (max(sizes) if len(sizes) == _CONFIRMING else math.inf for sizes in self._bounds.values())
        if group < math.inf:
            return step.advantage_length / max(math.sqrt(max(group, group_size)), accepted) / _ROUNDING
        if batch < math.inf:  # the next batch may have twice the tokens
            return math.sqrt(sums.advantage_2 / max(batch, sums.tokens) / DOUBLED)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {name: list(sizes) for name, sizes in self._bounds.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, sizes in self._bounds.items():
            sizes.extend(map(float, state[name]))

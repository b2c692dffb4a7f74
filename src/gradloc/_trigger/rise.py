"""How far the gradient norm has climbed over a run, in steps too small for any one to be a spike."""

import math
from collections.abc import Sequence
from typing import Any

from gradloc._trigger.outlier import known_median
from gradloc._trigger.step import Step

# Enough steps that a few steep ones do not move the median.
_RECENT_STEPS = 16


class Rise:
    """The lowest level and the lowest norm that the run has had."""

    def __init__(self) -> None:
        self._lowest_level = self._lowest_norm = math.inf

    def note(self, history: Sequence[Step]) -> None:
        level, norm = _present(history)
        self._lowest_level = min(self._lowest_level, level or math.inf)
        self._lowest_norm = min(self._lowest_norm, norm or math.inf)

    def of(self, history: Sequence[Step]) -> float | None:
        """The rise of the norm itself, or of its level if that is less.

        As a policy grows sure, ever less of a gradient is expected. Its level then rises, which is no climb.
        """
        level, norm = _present(history)
        if self._lowest_level == math.inf or not level:
            return None
        return min(level / self._lowest_level, norm / min(self._lowest_norm, norm))

    def state_dict(self) -> dict[str, Any]:
        return {"lowest_level": self._lowest_level, "lowest_norm": self._lowest_norm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lowest_level, self._lowest_norm = float(state["lowest_level"]), float(state["lowest_norm"])


def _present(history: Sequence[Step]) -> tuple[float, float]:
    """The level leaves large advantages out of what is expected, so that growing ones show as a climb."""
    known = [each for each in history if each.plain_level and each.unevenness]
    recent = ([each for each in known if each.epoch == 0] or known)[-_RECENT_STEPS:]
    return known_median(each.plain_level / each.unevenness for each in recent), known_median(e.norm for e in recent)

"""What the measures remember from one global step to the next. It is bounded, and starts afresh with the process."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from gradloc._measure.measures import Metrics
from gradloc._runlog.metrics import MOST_PARTS_IN_A_RUN

_MOST_PROMPTS = 1 << 14  # a few megabytes. In a larger data set, the first to be seen stand for all


class Memory:
    """Every rank holds the same."""

    def __init__(self) -> None:
        self._rewards: dict[float, tuple[float, int]] = {}  # by prompt: their sum, and how many
        self._names: defaultdict[str, set[str]] = defaultdict(set)

    def on_same_prompts(self, rewards: Mapping[float, float]) -> Metrics:
        """Compare each prompt's mean reward with those that it had before."""
        changes = []
        for prompt, reward in rewards.items():
            total, visits = self._rewards.get(prompt, (0.0, 0))
            if visits:
                changes.append(reward - total / visits)
            if visits or len(self._rewards) < _MOST_PROMPTS:
                self._rewards[prompt] = total + reward, visits + 1
        return {"health/reward_change_on_same_prompts": fmean(changes) if changes else None}

    def has_room_for(self, kind: str, name: str) -> bool:
        """Whether a reward part or a data source gets metrics. Some data sets name a new source in every row."""
        if len(names := self._names[kind]) < MOST_PARTS_IN_A_RUN:
            names.add(name)
        return name in names

"""What the test for a run's cause is given, and what it returns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from gradloc._diagnose.advice import Host
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.history import History
from gradloc._diagnose.reward import RewardTrend
from gradloc._record import Profile

Finding = tuple[Cause, int] | None
"""The cause, and the first global step that shows it."""


@dataclass(frozen=True)
class Run:
    """All that a test may look at."""

    step: int
    history: History
    reward: RewardTrend
    host: Host
    profile: Profile | None  # the latest
    held: Collection[str]  # the tests that held at the step before

    @property
    def fell(self) -> bool:
        return self.reward.fall is not None

    def twice(self, name: str, test: Callable[[float], bool]) -> tuple[float, int] | None:
        """The last value and the step since which values pass the test. One odd batch is no mistake in the set-up."""
        values = self.history.streak(name, test)
        return (values[-1], self.history.began(name, test)) if len(values) >= 2 else None

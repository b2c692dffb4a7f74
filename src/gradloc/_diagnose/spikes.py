"""What a run's spikes say of the whole run: a cause that recurs, or one that cannot be confined to a step."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from gradloc._diagnose.run import Evidence, Run, restored
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.trend import SHORTEST
from gradloc._record import HealthLine, SpikeCause

LASTING = ("padding", "one_rank")
"""A single spike with one of these causes speaks for the whole run."""


class Spikes:
    """For each cause, the latest spike, and how many there were in close succession."""

    def __init__(self) -> None:
        self.by_cause: dict[str, Evidence] = {}

    def take_in(self, run: Run, line: HealthLine | None) -> None:
        if line is not None:
            for found in line.spike_causes:
                self._add(run.step, found)
            # A spike that was not searched is taken to be like the last one that was.
            for _ in range(sum(each.spike for each in line.steps) - len(line.spike_causes)):
                if last := self.latest():
                    self._add(run.step, SpikeCause(last.cause, last.explanation, last.advice))
        if self.by_cause and not run.fell:
            self.by_cause = {name: each for name, each in self.by_cause.items() if run.step - each.until <= PATIENCE}

    def _add(self, step: int, found: SpikeCause) -> None:
        earlier = self.by_cause.pop(found.cause, None)
        since, count = (earlier.since, earlier.count + 1) if earlier and step - earlier.until <= PATIENCE else (step, 1)
        self.by_cause[found.cause] = Evidence(found.cause, found.explanation, found.advice, since, step, count=count)

    def latest(self) -> Evidence | None:
        return next(reversed(self.by_cause.values()), None)

    def of_the_run(self, run: Run) -> list[Evidence]:
        """Those that recur, and those right before a fall. The most frequent comes first."""
        fall = run.symptoms.get("reward_fall")
        found = (
            each
            for each in self.by_cause.values()
            if each.cause in LASTING
            or each.count >= SHORTEST
            or (fall and fall.since - SHORTEST <= each.until <= fall.since and each.cause != "unknown")
        )
        return sorted(found, key=lambda each: -each.count)

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(each) for name, each in self.by_cause.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.by_cause = restored(state)


def as_told(spike: Evidence) -> Evidence:
    head = f"The spike at step {spike.until}"
    if spike.count > 1:
        head = f"There have been {spike.count} spikes since step {spike.since}. The last that was searched"
    return replace(spike, explanation=f"{head}: {spike.explanation}")

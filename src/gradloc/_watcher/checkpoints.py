"""The checkpoints that a run has saved, so that a warning can name the last good one."""

import os
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc._record import Conclusion

_MOST = 256  # so that the saved state does not grow with the run


class Checkpoints:
    """The step of each, by the folder that holds GradLoc's state."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._steps: dict[str, int] = {}
        self._resumed_at = -1

    def note(self, folder: str | os.PathLike[str], step: int, *, loaded: bool = False) -> None:
        self._steps[os.path.abspath(folder)] = step
        self._steps = dict(sorted(self._steps.items(), key=lambda each: each[1])[-_MOST:])
        self._resumed_at = step if loaded else self._resumed_at

    def way_back(self, conclusion: Conclusion) -> str:
        """For a run in trouble: which is the last good one, and how long it will be there. It may be empty."""
        if conclusion.last_good_step is None or not self._steps:
            return ""
        there = [(step, folder) for folder, step in self._steps.items() if os.path.isdir(folder)]
        good = [each for each in there if each[0] <= conclusion.last_good_step]
        if not good:
            deleted = min(self._steps.values()) <= conclusion.last_good_step
            return f"GradLoc knows of no checkpoint from before the trouble{' that is still there' * deleted}."
        step, folder = good[-1]
        said = f"The last good checkpoint is {self._host.checkpoint_around(folder)}."
        if rotation := self._host.rotation():
            steps = [each for each, _ in there[len(good) - 1 :]]
            said += f" {rotation.threat(steps, before_resume=step <= self._resumed_at)}"
        return said.rstrip()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._steps)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = dict(state)

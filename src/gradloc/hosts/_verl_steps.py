"""The number of the global step, on a worker of verl's."""

import os
import re
from pathlib import Path

from gradloc._log import Log
from gradloc._watcher.monitor import Monitor


class StepNumbers:
    """verl's trainers send the step with each batch. A recipe with its own loop does not, so its updates are counted.

    The count is the true step once a checkpoint's folder, `global_step_N`, has anchored it.
    """

    def __init__(self, monitor: Monitor, rank: int) -> None:
        self._monitor, self._log, self._anchored = monitor, Log(rank), False

    def note_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Call it before GradLoc's state is saved, and after it is loaded."""
        for part in Path(folder).parts[-2:]:
            if found := re.fullmatch(r"global_step_(\d+)", part):
                self._monitor.state.global_step, self._anchored = int(found[1]), True

    def next(self, sent: int | None) -> int:
        counted = sent is None and not self._anchored
        if counted and not self._monitor.step_is_counted:
            self._log.say(
                "this training loop sends no step number, so records count its updates. They take the true step "
                "from the next checkpoint that is saved or loaded."
            )
        self._monitor.step_is_counted = counted
        return self._monitor.state.global_step + 1 if sent is None else int(sent)

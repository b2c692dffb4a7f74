"""Watch a run through the metrics that its trainer logs, where its gradient is out of reach."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc._log import Log
from gradloc._record import STOPPED_METRIC, Conclusion
from gradloc._runlog.metrics import Columns
from gradloc._storage import DumpFolder, read_state, write_state
from gradloc._watcher.journal import Journal
from gradloc._watcher.state import RunState


class LogWatcher:
    """It keeps the same health log and state as `Monitor`, so a run can be resumed under either. It has no collective.

    Attributes:
        said, conclusion: as in `Monitor`.
    """

    def __init__(self, host: Host, rank: int) -> None:
        self._host, self._rank, self._log, self._columns = host, rank, Log(rank), Columns()
        folder = DumpFolder(host.settings.bisect_dump_dir, host.settings.max_disk_mb, self._log.say)
        self._journal = Journal(host, folder, self._log, writes=rank == 0)
        self._logged: dict[str, float | None] = {}
        self._step = 0
        self.state = RunState(host, layer_names=())
        self.said: list[str] = []
        self.conclusion: Conclusion | None = None

    def note(self, global_step: int, logged: Mapping[str, Any], *, stopped: bool) -> None:
        """Keep those of the trainer's metrics that the diagnosis knows. A step may be logged in several parts."""
        with self._log.surviving("could not read the trainer's metrics"):
            known = {name: value for name, value in logged.items() if self._columns.values({name: value})}
            self._step, self._logged = global_step, self._logged | {name: float(each) for name, each in known.items()}
        if stopped:
            self._logged[STOPPED_METRIC] = 1.0

    @property
    def wants_stop(self) -> bool:
        return self._rank == 0 and self.state.diagnosis.worth_stopping

    def conclude(self, host_metrics: Mapping[str, float]) -> None:
        """Judge the step that was noted, and write its line."""
        logged, self._logged, self.said = self._logged, {}, []
        if logged or host_metrics:
            self.state.global_step = self._step
            line = replace(self._journal.new_line(self.state), metrics=logged, log_only=True)
            self._journal.close(line, self.state, host_metrics)
            self.conclusion = line.conclusion or self.conclusion
            self.said = [warning.message for warning in line.warnings]

    def follow_rate(self) -> None:
        """Call it before each optimizer step."""
        with self._log.surviving("could not read the learning rate"):
            if news := self._host.rate.before_step(use_configured=self._host.settings.use_configured_lr):
                self._log.say(news)

    def save(self, folder: str | os.PathLike[str]) -> None:
        if self._rank == 0:
            with self._log.surviving("could not save its state"):
                self.state.checkpoints.note(folder, self.state.global_step)
                write_state(folder, self.state.state_dict())

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Only rank 0 speaks and writes, so only it needs the state."""
        self._host.rate.note_resume()
        if self._rank == 0:
            with self._log.surviving(f"could not read its state in {folder}, and starts afresh"):
                state = RunState(self._host, layer_names=())
                if (stored := read_state(folder)) is not None:
                    state.load_state_dict(stored)
                    state.checkpoints.note(folder, state.global_step, loaded=True)
                self.state = state

"""Write one optimizer step's record, profile or effects. Only rank 0 does, and no failure gets out."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradloc._backends.base import Backend
from gradloc._diagnose.advice import Host
from gradloc._diagnose.cause import Cause
from gradloc._log import Log
from gradloc._probe.saving import UNSAVED
from gradloc._record import Blame, Blamed, Effects, OfOneStep, Profile, Record, RecordWithTexts, Remedy
from gradloc._storage import DumpFolder
from gradloc._trigger.judgement import Limits
from gradloc._watcher.investigation import Investigation
from gradloc._watcher.records import RecordBuilder, defined
from gradloc._watcher.state import RunState


@dataclass(kw_only=True)
class StepFiles:
    """A step has one record: each that is written replaces the one before."""

    backend: Backend
    host: Host
    log: Log
    folder: DumpFolder
    state: RunState
    step: OfOneStep
    path: Path | None = None
    _started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        """Since the step was measured."""
        return time.monotonic() - self._started

    def write_record(
        self, case: Investigation, limits: Limits, remedy: Remedy, cause_if_unknown: Cause | None = None
    ) -> RecordWithTexts | None:
        record = None
        if self.backend.topology.rank == 0:
            replacing, self.path = self.path, None
            with self.log.surviving("could not describe a spike"):
                builder = self._builder()
                record = builder.build(case, self.step, self.state.healthy_layers())
                record.norm_threshold, record.threshold = defined(limits.norm), defined(limits.tau)
                record.remedy, record.seconds = remedy, self.seconds
                if cause_if_unknown is not None and record.cause == "unknown":
                    holders: list[Record | Blamed] = [record, *record.blamed]
                    for holder in holders:
                        builder.give_cause(holder, cause_if_unknown)
                else:
                    builder.defer_to_run(record, self.state.diagnosis.standing_cause())
                with self.log.surviving(f"could not write to {self.folder.path}"):
                    self.path = self.folder.write(record, replacing)
                if self.path is not None and case.saved is not None:
                    with self.log.surviving(UNSAVED):
                        self.folder.write_rows(self.path, builder.rows_file(case.saved, record))
        return record

    def write_profile(self, profile: Profile | None) -> Profile | None:
        """Returns it with its tokens' text, on the rank that writes."""
        if profile is not None and self.backend.topology.rank == 0:
            with self.log.surviving(f"could not write to {self.folder.path}"):
                profile = self._builder().decoded(profile)
                self.folder.write(replace(self.step, seconds=self.seconds, profile=profile))
        return profile

    def write_blame(self, target: str, effects: Effects) -> None:
        if self.backend.topology.rank == 0:
            with self.log.surviving(f"could not write to {self.folder.path}"):
                step, effects = replace(self.step, seconds=self.seconds), self._builder().decoded_effects(effects)
                self.folder.write(Blame(**vars(step), target=target, effects=effects))

    def _builder(self) -> RecordBuilder:
        return RecordBuilder(self.host, self.backend.layout.layers, self.log)

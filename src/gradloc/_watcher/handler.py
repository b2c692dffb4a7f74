"""What follows the measurement of a step: for a spike, whether to search it, the remedy, and its record."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gradloc._backends.base import Backend
from gradloc._detect.trigger import Limits
from gradloc._diagnose.advice import Host
from gradloc._log import Log
from gradloc._probe.collectives import Collectives
from gradloc._record import OfOneStep, RecordWithTexts, Remedy
from gradloc._storage import DumpFolder
from gradloc._watcher.batch_log import BatchLog
from gradloc._watcher.investigation import Investigation, Investigator, unsearched
from gradloc._watcher.records import RecordBuilder, defined, summary
from gradloc._watcher.state import RunState

_ACTIONS = {"report": "none", "drop": "skipped", "skip": "skipped", "stop": "stopped"}


@dataclass(frozen=True, kw_only=True)
class Handled:
    action: str
    applied_norm: float | None  # of the gradient that is left in place
    record: Path | None = None


class StepHandler:
    """All that may follow the measurement of one optimizer step: a search, a remedy, LayerClip or a profile."""

    def __init__(
        self,
        backend: Backend,
        host: Host,
        log: Log,
        folder: DumpFolder,
        state: RunState,
        batch: BatchLog,
        step: OfOneStep,
        investigator: Investigator,
    ) -> None:
        self._backend, self._host, self._log, self._folder = backend, host, log, folder
        self._state, self._batch, self._step, self._investigator = state, batch, step, investigator
        self._ranks, self._settings = Collectives(backend), host.settings
        self._writes = backend.topology.rank == 0
        self._started = time.monotonic()

    def spike(self, layers: tuple[float, ...], limits: Limits) -> Handled:
        settings, budget = self._settings, self._state.time_budget
        worth_it = settings.on_spike == "drop" or not self._folder.full
        searched = self._ranks.exchange(settings.on_spike == "stop" or budget.allows(worth_it=worth_it))[0]
        case, path = unsearched(layers, "backed_off"), None
        if searched:
            # A probe that runs out of memory can end the run, and the spike would leave no trace.
            _, path = self._write(unsearched(layers, "interrupted"), limits, Remedy(settings.on_spike), None)
            case = self._investigator.search(limits.norm, limits.tau)

        action = "dropped" if case.dropped else _ACTIONS[settings.on_spike]
        remedy = Remedy(settings.on_spike, action, case.remedy_passes, None, [])
        if action in ("none", "dropped"):
            remedy.grad_norm, remedy.clipped_layers = self.clip_layers(
                case.dropped.layers if case.dropped else case.layers
            )
        else:
            self._backend.clear_gradient()
        record, path = self._write(case, limits, remedy, path)
        if record is not None:
            self._log.say(summary(record) + (f" Record: {path}" if path else ""))
        path = self._ranks.exchange(path)[0]

        self._state.spikes += 1
        self._batch.counts.update(
            probes=case.probes,
            replay_passes=case.replay_passes + case.remedy_passes,
            sweep_passes=case.sweep_passes,
            culprits=len(case.finding.culprits),
            backed_off=int(not searched),
        )
        if searched:
            budget.charge(self._seconds())
            self._batch.search_seconds += self._seconds()
        return Handled(action=action, applied_norm=remedy.grad_norm, record=path)

    def profile(self) -> None:
        """Take the profile of an ordinary step, and write it."""
        profile, passes = self._investigator.profile()
        self._batch.profile = profile
        self._batch.counts["sweep_passes"] += passes
        if profile is not None and self._writes:
            with self._log.surviving(f"could not write to {self._folder.path}"):
                self._folder.write(
                    replace(self._step, seconds=self._seconds(), profile=self._builder().decoded(profile))
                )

    def clip_layers(self, norms: tuple[float, ...]) -> tuple[float, list[str]]:
        """Apply LayerClip if it is on. Returns the norm that results, and the layers that it scaled."""
        layout, factors = self._backend.layout, dict[str, float]()
        layers = dict(zip(layout.layers, norms, strict=True))
        if self._settings.layer_clip:
            with self._log.surviving("LayerClip failed"):
                if wanted := self._state.layer_clip.factors(layers):
                    layout.scale(self._backend.gradient(), wanted)
                factors = wanted
        self._batch.counts["clipped_layers"] += len(factors)
        return math.hypot(*(norm * factors.get(name, 1) for name, norm in layers.items())), list(factors)

    def _write(
        self, case: Investigation, limits: Limits, remedy: Remedy, replacing: Path | None
    ) -> tuple[RecordWithTexts | None, Path | None]:
        record = path = None
        if self._writes:
            with self._log.surviving("could not describe a spike"):
                record = self._builder().build(case, self._step, self._state.healthy_layers())
                record.norm_threshold, record.threshold = defined(limits.norm), defined(limits.tau)
                record.remedy, record.seconds = remedy, self._seconds()
                with self._log.surviving(f"could not write to {self._folder.path}"):
                    path = self._folder.write(record, replacing)
        return record, path

    def _builder(self) -> RecordBuilder:
        return RecordBuilder(self._host, self._backend.layout.layers, self._log)

    def _seconds(self) -> float:
        return time.monotonic() - self._started

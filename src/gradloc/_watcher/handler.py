"""What follows the measurement of a step: for a spike, whether to search it, the remedy, and its record."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gradloc._backends.base import Backend
from gradloc._diagnose.advice import Host
from gradloc._diagnose.whole_causes import ordinary
from gradloc._diagnose.wording import number
from gradloc._log import Log
from gradloc._probe.collectives import Collectives
from gradloc._probe.saving import UNSAVED
from gradloc._record import Advice, Alert, Blamed, OfOneStep, Record, RecordWithTexts, Remedy, SpikeCause
from gradloc._storage import DumpFolder
from gradloc._trigger.trigger import MOST_WITHHELD, Judgement, Limits, settled
from gradloc._watcher.batch_log import BatchLog
from gradloc._watcher.investigation import Investigation, Investigator, unsearched
from gradloc._watcher.measurement import Measurement
from gradloc._watcher.records import RecordBuilder, defined, summary
from gradloc._watcher.state import RunState

UNJUDGED = "could not hold a step against the earlier ones"
_ACTIONS = {"report": "none", "drop": "skipped", "skip": "skipped", "stop": "stopped"}


@dataclass(frozen=True, kw_only=True)
class Handled:
    action: str = "none"
    applied_norm: float | None = None  # of the gradient that is left in place
    spike: bool = False
    cause: str | None = None
    record: Path | None = None


@dataclass(kw_only=True)
class StepHandler:
    """All that may follow the measurement of one optimizer step: a search, a remedy, LayerClip or a profile."""

    backend: Backend
    host: Host
    log: Log
    folder: DumpFolder
    state: RunState
    batch: BatchLog
    step: OfOneStep
    measured: Measurement
    investigator: Investigator

    def __post_init__(self) -> None:
        self._ranks, self._settings = Collectives(self.backend), self.host.settings
        self._writes, self._started = self.backend.topology.rank == 0, time.monotonic()

    def handle(self, judgement: Judgement) -> Handled:
        measured, every, budget = self.measured, self._settings.profile_every, self._settings.bisect_budget_steps
        case, path = unsearched(measured.layers, "ordinary"), None
        withholding = self.state.withholding
        # A sweep may save a healthy update, so it ignores the time budget; but not for a fault that keeps coming.
        if judgement.kind == "doubtful" and budget and (not withholding.last_doubt_was_spike or self._worth_a_search()):
            path = self._leave_a_trace(judgement.limits)
            case = self.investigator.examine(judgement.limits.norm)
            judgement = settled(judgement, measured.norm, case.evidence)
            withholding.last_doubt_was_spike = judgement.kind == "spike"
        if judgement.kind in ("spike", "doubtful") or (judgement.kind == "audit" and budget):
            return self._search(judgement, case, path)
        if case.sweeps:
            self.batch.counts["sweep_passes"] += case.sweep_passes
            self._charge(counts=False)
        withholding.note(finite=math.isfinite(measured.norm))
        if not math.isfinite(measured.norm):
            return Handled()
        self._learn_from_step()
        asked = every and self.step.global_step % every == 0
        if (asked or measured.wants_profile) and self.batch.profile is None and measured.norm > 0:
            self._profile(charged=not asked)
        remedy = self._remedy("none", measured.layers)
        if judgement.kind != "ordinary":
            return Handled(applied_norm=remedy.grad_norm)
        self._write(case, judgement.limits, remedy, path, excused=True)
        return Handled(applied_norm=remedy.grad_norm, cause="ordinary")

    def _leave_a_trace(self, limits: Limits, path: Path | None = None) -> Path | None:
        """An extra pass that runs out of memory can end the run, and the step would have no record."""
        case = unsearched(self.measured.layers, "interrupted")
        return self._write(case, limits, Remedy(self._settings.on_spike), path)[1]

    def _search(self, judgement: Judgement, so_far: Investigation, path: Path | None) -> Handled:
        settings, state, limits = self._settings, self.state, judgement.limits
        case = replace(so_far, finding=replace(so_far.finding, reason="backed_off"))
        if searched := self._worth_a_search():
            path = self._leave_a_trace(limits, path)
            case = self.investigator.search(limits.norm, limits.tau)
        case = replace(case, evidence=replace(case.evidence, advantage_excess=judgement.advantage_excess))

        finite, culprit = math.isfinite(case.norm), case.finding.verdict in ("tokens", "sequence", "input")
        overdue = finite and not culprit and state.trigger.learns and state.withholding.must_apply
        # An audited step is no spike by the run's own standard. It is withheld only for what explains its norm.
        usual = judgement.kind == "audit" and not case.finding.explained
        spared = overdue or usual
        action = "dropped" if case.dropped else "none" if spared else _ACTIONS[settings.on_spike]
        remedy = self._remedy(action, case.dropped.layers if case.dropped else case.layers, case.remedy_passes)
        record, path = self._write(case, limits, remedy, path, excused=usual)
        told = None
        if record is not None:
            told = (
                SpikeCause(record.cause or "unknown", record.explanation or "", record.advice or Advice()),
                summary(record),
            )
        path, told = self._ranks.exchange((path, told))[0]
        cause = told[0].cause if told else "unknown"

        if usual:
            self._learn_from_step()
        elif finite:
            with self.log.surviving(UNJUDGED):
                self._learn_from_spike(case, culprit=culprit, searched=searched, action=action, overdue=overdue)
        state.withholding.note(finite=finite, withheld=action == "skipped", searched=searched, culprit=culprit)
        self._count(case, searched=searched, usual=usual)
        if spike := cause != "ordinary":
            state.spikes += 1
            state.diagnosis.note_spike(self.step.global_step, told[0] if told and searched else None)
            if told:
                self.batch.said.append(told[1])
                self.log.say(told[1] + (f" Record: {path}" if path else ""))
        return Handled(action=action, applied_norm=remedy.grad_norm, spike=spike, cause=cause, record=path)

    def _worth_a_search(self) -> bool:
        on_spike, withholding = self._settings.on_spike, self.state.withholding
        forced = on_spike == "stop" or withholding.must_search(
            saves=on_spike == "drop", learns=self.state.trigger.learns
        )
        worth_it = on_spike == "drop" or not self.folder.full
        return self._ranks.exchange(forced or self.state.time_budget.allows(worth_it=worth_it))[0]

    def _learn_from_step(self) -> None:
        with self.log.surviving(UNJUDGED):
            self.state.trigger.learn(self.measured.norm, self.measured.sums, self.step.epoch)
        self.state.note_healthy(self.measured.layers)

    def _learn_from_spike(
        self, case: Investigation, *, culprit: bool, searched: bool, action: str, overdue: bool
    ) -> None:
        """What has no culprit, in a spike or in its remainder, may be the run's new level."""
        trigger, finding, sums, epoch = self.state.trigger, case.finding, self.measured.sums, self.step.epoch
        if culprit:
            sums = sums.without_culprits()
        if finding.explained:
            trigger.learn(finding.remainder.norm, sums, epoch)
        elif searched or action == "skipped" or not self.state.withholding.last_had_culprit:
            # A spike that was not searched is taken to be like the last one that was.
            jump = trigger.learn_unexplained(finding.remainder.norm, sums, epoch, conclusive=searched, at_once=overdue)
            if jump is not None:
                size = f"{number(jump)}-fold" if math.isfinite(jump) else "far above the clip limit"
                message = (
                    f"The level of the gradient norm has moved, {size}: {MOST_WITHHELD} recent steps were spikes with "
                    "no culprit. GradLoc now takes this level as the run's own, and such steps are applied. If nothing "
                    "should have changed here, read their records, and resume from before them."
                )
                self.batch.alerts.append(Alert("level_moved", message))

    def _count(self, case: Investigation, *, searched: bool, usual: bool) -> None:
        self.batch.counts.update(
            probes=case.probes,
            replay_passes=case.replay_passes + case.remedy_passes,
            sweep_passes=case.sweep_passes,
            culprits=0 if usual else len(case.finding.culprits),
            backed_off=int(not searched),
        )
        if case.evidence.profile is not None:
            self.state.diagnosis.note_profile(case.evidence.profile)
        if searched:
            self._charge(counts=not usual)

    def _charge(self, *, counts: bool) -> None:
        self.state.time_budget.charge(self._seconds(), counts=counts)
        self.batch.search_seconds += self._seconds()

    def _profile(self, *, charged: bool) -> None:
        """Take the profile of an ordinary step, and write it."""
        case = self.investigator.examine()
        profile = case.evidence.profile
        self.batch.counts["sweep_passes"] += case.sweep_passes
        if charged:
            self.state.time_budget.charge(self._seconds())
        if profile is not None and self._writes:
            with self.log.surviving(f"could not write to {self.folder.path}"):
                profile = self._builder().decoded(profile)
                self.folder.write(replace(self.step, seconds=self._seconds(), profile=profile))
        self.batch.profile = self._ranks.exchange(profile)[0]  # rank 0's has the text
        self.state.diagnosis.note_profile(self.batch.profile)

    def _remedy(self, action: str, norms: tuple[float, ...], passes: int = 0) -> Remedy:
        """Withhold the gradient, or apply LayerClip to it if that is on."""
        if action not in ("none", "dropped"):
            self.backend.clear_gradient()
            return Remedy(self._settings.on_spike, action, passes, None, [])
        layout, factors = self.backend.layout, dict[str, float]()
        layers = dict(zip(layout.layers, norms, strict=True))
        if self._settings.layer_clip:
            with self.log.surviving("LayerClip failed"):
                if wanted := self.state.layer_clip.factors(layers):
                    layout.scale(self.backend.gradient(), wanted)
                factors = wanted
        self.batch.counts["clipped_layers"] += len(factors)
        norm = math.hypot(*(norm * factors.get(name, 1) for name, norm in layers.items()))
        return Remedy(self._settings.on_spike, action, passes, norm, list(factors))

    def _write(
        self,
        case: Investigation,
        limits: Limits,
        remedy: Remedy,
        replacing: Path | None = None,
        *,
        excused: bool = False,
    ) -> tuple[RecordWithTexts | None, Path | None]:
        """For a step that is no spike by the run's own standard, `excused` makes an unknown cause `ordinary`."""
        record = path = None
        if self._writes:
            with self.log.surviving("could not describe a spike"):
                builder = self._builder()
                record = builder.build(case, self.step, self.state.healthy_layers())
                record.norm_threshold, record.threshold = defined(limits.norm), defined(limits.tau)
                record.remedy, record.seconds = remedy, self._seconds()
                if excused and record.cause == "unknown":
                    audited = case.finding.reason != "ordinary"
                    holders: list[Record | Blamed] = [record, *record.blamed]
                    for holder in holders:
                        builder.give_cause(holder, ordinary(case.norm, limits.norm, audited=audited))
                else:
                    builder.defer_to_run(record, self.state.diagnosis.standing_cause())
                with self.log.surviving(f"could not write to {self.folder.path}"):
                    path = self.folder.write(record, replacing)
                if path is not None and case.saved is not None:
                    with self.log.surviving(UNSAVED):
                        self.folder.write_rows(path, builder.rows_file(case.saved, record))
        return record, path

    def _builder(self) -> RecordBuilder:
        return RecordBuilder(self.host, self.backend.layout.layers, self.log)

    def _seconds(self) -> float:
        return time.monotonic() - self._started

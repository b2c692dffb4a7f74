"""Act on the judgement of one step: which extra passes it gets, and what becomes of its gradient."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gradloc._backends.base import Backend
from gradloc._diagnose.advice import Host
from gradloc._diagnose.blame import summary_of
from gradloc._diagnose.whole_causes import ordinary
from gradloc._log import Log
from gradloc._probe.collectives import Collectives
from gradloc._record import Advice, OfOneStep, RecordWithTexts, Remedy, SpikeCause
from gradloc._storage import DumpFolder
from gradloc._trigger.judgement import Judgement, Limits, Verdict, settle, settle_unswept
from gradloc._watcher.batch_log import BatchLog
from gradloc._watcher.investigation import Investigation, Investigator, unsearched
from gradloc._watcher.level import has_culprit, is_explained, learn_from_spike
from gradloc._watcher.measurement import Measurement
from gradloc._watcher.records import summary
from gradloc._watcher.state import RunState
from gradloc._watcher.step_files import StepFiles
from gradloc._watcher.targets import Targets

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
    """All that may follow the measurement of one optimizer step: a search, a remedy, LayerClip, a profile, a blame."""

    backend: Backend
    host: Host
    log: Log
    folder: DumpFolder
    state: RunState
    batch: BatchLog
    step: OfOneStep
    measured: Measurement
    investigator: Investigator
    targets: Targets

    def __post_init__(self) -> None:
        self._ranks, self._settings = Collectives(self.backend), self.host.settings
        self._files = StepFiles(
            backend=self.backend, host=self.host, log=self.log, folder=self.folder, state=self.state, step=self.step
        )

    def handle(self, judgement: Judgement) -> Handled:
        if self.measured.wishes.stop:
            self.backend.clear_gradient()
            return Handled(action="stopped")
        case = unsearched(self.measured.layers, "ordinary")
        if judgement.verdict in (Verdict.DOUBTFUL, Verdict.AUDIT):
            judgement, case = self._sweep(judgement, case)
        if judgement.verdict in (Verdict.SPIKE, Verdict.SUSPECT):
            return self._handle_spike(judgement, case)
        return self._apply(judgement, case)

    def _sweep(self, judgement: Judgement, case: Investigation) -> tuple[Judgement, Investigation]:
        """A sweep may save a healthy update, so it ignores the time budget, unless the last one found a spike."""
        withholding = self.state.withholding
        if not self._settings.bisect_budget_steps:
            return settle_unswept(judgement, self.measured.norm), case
        if not judgement.audited and withholding.last_sweep_found_spike and not self._worth_a_search():
            return replace(judgement, verdict=Verdict.SPIKE), case
        self._leave_a_trace(judgement.limits)
        case = self.investigator.examine(judgement.limits.norm)
        judgement = settle(judgement, self.measured.norm, case.evidence)
        withholding.last_sweep_found_spike = judgement.verdict is Verdict.SPIKE
        return judgement, case

    def _apply(self, judgement: Judgement, case: Investigation) -> Handled:
        measured, every = self.measured, self._settings.profile_every
        if case.sweeps:
            self.batch.counts["sweep_passes"] += case.sweep_passes
            self._charge(counts=False)
        self.state.withholding.note(finite=math.isfinite(measured.norm))
        if not math.isfinite(measured.norm):
            return Handled()
        self._learn_from_step()
        asked = every and self.step.global_step % every == 0
        swept = case.evidence.profile is not None
        if (asked or (measured.wishes.profile and not swept)) and self.batch.profile is None and measured.norm > 0:
            self._profile(charged=not asked)
        if not self.batch.blamed and measured.norm > 0:
            self._blame()
        remedy = self._remedy("none", measured.layers)
        if judgement.verdict is Verdict.QUIET:
            return Handled(applied_norm=remedy.grad_norm)
        record = self._write_ordinary(judgement, case, remedy)
        if swept and self.batch.profile is None:  # Only rank 0 has its tokens' text.
            profile = self._ranks.exchange(record.profile if record else None)[0]
            self.state.diagnosis.note_profile(profile, charged=False)
        return Handled(applied_norm=remedy.grad_norm, cause="ordinary")

    def _handle_spike(self, judgement: Judgement, so_far: Investigation) -> Handled:
        state, searched = self.state, judgement.audited or self._worth_a_search()
        case = replace(so_far, finding=replace(so_far.finding, reason="backed_off"))
        if searched:
            case = self._search(judgement.limits)
        case = replace(case, evidence=replace(case.evidence, advantage_excess=judgement.advantage_excess))

        cleared = judgement.verdict is Verdict.SUSPECT and not is_explained(case, judgement.limits.norm)
        action = "dropped" if case.dropped else "none" if cleared else _ACTIONS[self._settings.on_spike]
        if action == "none" and self.measured.must_be_withheld:
            action = "skipped"
        remedy = self._remedy(action, case.dropped.layers if case.dropped else case.layers, case.remedy_passes)
        if cleared:
            record = self._write_ordinary(judgement, case, remedy)
        else:
            record = self._files.write_record(case, judgement.limits, remedy)
        cause, path = self._announce(record, searched=searched)

        finite, withheld = math.isfinite(case.norm), action == "skipped"
        if cleared:
            self._learn_from_step()
        elif finite:
            with self.log.surviving(UNJUDGED):
                sums = self.measured.sums
                alert = learn_from_spike(state, judgement, case, sums, self.step, searched=searched, withheld=withheld)
                self.batch.alerts += [alert] if alert else []
        state.withholding.note(finite=finite, withheld=withheld, searched=searched, culprit=has_culprit(case))
        self._count(case, searched=searched, cleared=cleared)
        spike = cause != "ordinary"
        return Handled(action=action, applied_norm=remedy.grad_norm, spike=spike, cause=cause, record=path)

    def _search(self, limits: Limits) -> Investigation:
        """Where the level may have moved, the result has a sweep even if the search needed none."""
        self._leave_a_trace(limits)
        case = self.investigator.search(limits.norm, limits.tau)
        if self._must_check_level and not case.finding.explained and case.evidence.profile is None:
            swept = self.investigator.examine(limits.norm)
            case = replace(
                case,
                evidence=replace(case.evidence, profile=swept.evidence.profile),
                sweeps=case.sweeps + swept.sweeps,
                sweep_passes=case.sweep_passes + swept.sweep_passes,
            )
        return case

    @property
    def _must_check_level(self) -> bool:
        return self.state.withholding.must_check_level and math.isfinite(self.measured.norm)

    def _worth_a_search(self) -> bool:
        """Rank 0 decides, since the time budget rests on its clock."""
        on_spike = self._settings.on_spike
        saves_updates = on_spike == "drop" and self.state.withholding.loses_curable_steps
        forced = on_spike == "stop" or saves_updates or self._must_check_level
        worth_it = on_spike == "drop" or not self.folder.full
        return self._ranks.exchange(forced or self.state.time_budget.allows(worth_it=worth_it))[0]

    def _leave_a_trace(self, limits: Limits) -> None:
        """If the run ends in an extra pass, the step still has a record."""
        case = unsearched(self.measured.layers, "interrupted")
        self._files.write_record(case, limits, Remedy(self._settings.on_spike))

    def _write_ordinary(self, judgement: Judgement, case: Investigation, remedy: Remedy) -> RecordWithTexts | None:
        cause = ordinary(case.norm, judgement.limits.norm, audited=judgement.audited)
        return self._files.write_record(case, judgement.limits, remedy, cause)

    def _announce(self, record: RecordWithTexts | None, *, searched: bool) -> tuple[str, Path | None]:
        """Tell every rank what rank 0 has recorded, and the user and the diagnosis if it is a spike."""
        told = None
        if record is not None:
            cause = SpikeCause(record.cause or "unknown", record.explanation or "", record.advice or Advice())
            told = cause, summary(record)
        path, told = self._ranks.exchange((self._files.path, told))[0]
        name = told[0].cause if told else "unknown"
        if name != "ordinary":
            self.state.spikes += 1
            self.state.diagnosis.note_spike(self.step.global_step, told[0] if told and searched else None)
            if told:
                self.batch.said.append(told[1])
                self.log.say(told[1] + (f" Record: {path}" if path else ""))
        return name, path

    def _learn_from_step(self) -> None:
        with self.log.surviving(UNJUDGED):
            self.state.trigger.learn(self.measured.norm, self.measured.sums, self.step.epoch)
        if self.measured.norm:
            self.state.withholding.note_level(unexplained=False)
        self.state.note_healthy(self.measured.layers)

    def _count(self, case: Investigation, *, searched: bool, cleared: bool) -> None:
        self.batch.counts.update(
            probes=case.probes,
            replay_passes=case.replay_passes + case.remedy_passes,
            sweep_passes=case.sweep_passes,
            culprits=0 if cleared else len(case.finding.culprits),
            backed_off=int(not searched),
        )
        if case.evidence.profile is not None:
            self.state.diagnosis.note_sweep(case.evidence.profile)
        if searched:
            self._charge(counts=not cleared)

    def _charge(self, *, counts: bool) -> None:
        self.state.time_budget.charge(self._files.seconds, counts=counts)
        self.batch.search_seconds += self._files.seconds

    def _profile(self, *, charged: bool) -> None:
        """Take the profile of a step that is no spike."""
        case = self.investigator.examine()
        self.batch.counts["sweep_passes"] += case.sweep_passes
        if charged:
            self.state.time_budget.charge(self._files.seconds, counts=False)
        self.batch.profile = self._ranks.exchange(self._files.write_profile(case.evidence.profile))[0]
        self.state.diagnosis.note_profile(self.batch.profile, charged=charged)

    def _blame(self) -> None:
        """One optimizer step stands for its global step."""
        self.batch.blamed, diagnosis = True, self.state.diagnosis
        due = self.targets.due(self.step.global_step, entropy_rises=self.measured.wishes.blame)
        for name, (target, charged) in due.items():
            began, summary = time.monotonic(), None
            if found := self.investigator.blame(name, target, self.targets.stretch(name)):
                effects, stretch, passes = found
                self.targets.note(name, stretch)
                self.batch.counts["sweep_passes"] += passes
                self._files.write_blame(name, effects)
                summary = summary_of(name, effects.facets)
            if charged:
                self.state.time_budget.charge(time.monotonic() - began, counts=False)
            diagnosis.note_blame(summary, charged=charged)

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

"""Watch one backend's training, step by step."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import MicroBatch
from gradloc._diagnose.advice import Host
from gradloc._log import Log
from gradloc._measure.health import Health
from gradloc._measure.memory import Memory
from gradloc._measure.pieces import Conditions
from gradloc._probe.collectives import Collectives, RankFailed
from gradloc._probe.targets import Target
from gradloc._record import (
    FORMAT_VERSION,
    STATE_CODES,
    STATE_METRIC,
    Alert,
    Conclusion,
    HealthLine,
    OfOneStep,
    OptimizerStep,
)
from gradloc._settings import detects_spikes, is_active
from gradloc._storage import DumpFolder, now, read_state, write_state
from gradloc._trigger.judgement import Judgement, Verdict
from gradloc._version import __version__
from gradloc._watcher.batch_log import BatchLog
from gradloc._watcher.handler import UNJUDGED, StepHandler
from gradloc._watcher.investigation import Investigator
from gradloc._watcher.journal import Journal
from gradloc._watcher.keeper import Keeper
from gradloc._watcher.measurement import Measurement, Meter, Scaler, StepContext, Unmeasured, Wishes, routine_overflow
from gradloc._watcher.norm_check import NormCheck
from gradloc._watcher.outcome import Outcome
from gradloc._watcher.recorder import Recorder
from gradloc._watcher.records import defined
from gradloc._watcher.state import RunState
from gradloc._watcher.step_size_pass import measure_update
from gradloc._watcher.targets import Targets

T = TypeVar("T")
_UNMEASURED = Outcome(grad_norm=math.nan, measured=False)


class Monitor:
    """`Watcher` for any backend and host. The methods that both have are documented there."""

    def __init__(self, backend: Backend, host: Host) -> None:
        self._backend, self._host, self._settings = backend, host, host.settings
        self._active, self._detects = is_active(host.settings), detects_spikes(host.settings)
        self._ranks, self._log = Collectives(backend), Log(backend.topology.rank)
        self._folder = DumpFolder(host.settings.bisect_dump_dir, host.settings.max_disk_mb, self._log.say)
        self.state = RunState(host, backend.layout.layers)
        self._targets = Targets(host.settings)
        self.step_is_counted = False
        """Set by a host that does not know the true global step."""
        self.said: list[str] = []
        """After `finish_batch`, that global step's sentences: each spike's, and its warnings."""
        self.conclusion: Conclusion | None = None
        """How the run stood at the end of the last global step."""
        self.overflowed = False
        """After `finish_step`: the gradient is not finite, and was left for the loss scaler to skip."""
        self._norm_check, self._meter = NormCheck(self._log), Meter(backend, self._log)
        self._open_batch: BatchLog | None = None
        self._memory = Memory()
        self._unconcluded: tuple[HealthLine, BatchLog, Mapping[str, float]] | None = None
        self._journal = Journal(host, self._folder, self._log, writes=backend.topology.rank == 0)
        self._keeper = Keeper(backend, host, self._folder, self._log)
        self._recorder = Recorder(backend, self._meter.reducer)
        self.guard = backend.guard
        """A host describes its micro-batches under this, and runs the forward pass unrecorded if that fails."""
        self._trained: list[RecordedPass] = []  # kept for the optional pass after the update
        self._steps_in_epoch = Counter[int]()  # under this global step, even if a loop closes it several times
        self._steps_finished = 0
        self._scaler: Scaler | None = None  # the latest step's, if it is enabled

    @property
    def _batch(self) -> BatchLog:
        """It opens with its first step, since a host may name its sequence-parallel peers only then."""
        if self._open_batch is None:
            self._open_batch = BatchLog(Health(self._backend.topology.data_size, self._memory))
        return self._open_batch

    @property
    def records(self) -> bool:
        """Whether `record` would keep a pass that ran now."""
        return self._active and torch.is_grad_enabled()

    @property
    def awaits_a_pass(self) -> bool:
        """Whether nothing has been given to `record` since the last step."""
        return self._active and not self._recorder.passes and self.guard.error is None

    def add_target(self, name: str, target: Target) -> None:
        if not self._settings.blame_every:
            self._log.say(f"the target {name} will not be measured, since blame_every is not set.")
        self._targets.add(name, target)

    def record(self, forward: Callable[[], T], batch: MicroBatch, *, may_be_fresh: bool = True) -> T:
        """`forward` runs exactly once, and only its own errors get out.

        Args:
            may_be_fresh: False if the host knows that an earlier global step has trained on this batch of rollouts.
        """
        if not self.records:
            return forward()
        self._prepare()
        fresh = may_be_fresh and not (self._open_batch and self._open_batch.applied)
        return self._recorder.record(forward, batch, lambda: self._context(fresh=fresh))

    def record_all(self, run: Callable[[], tuple[T, Sequence[RecordedPass]]]) -> T:
        """For a backend whose schedule runs all passes of a step at once. Their cotangents are whole only after it."""
        self._prepare()
        result, recorded = run()
        self._recorder.passes = list(recorded)
        return result

    def finish_step(
        self,
        global_step: int,
        *,
        epoch: int = 0,
        scaler: Scaler | None = None,
        grad_clip: float | None = None,
        first_of_batch: bool = True,
    ) -> Outcome:
        """A host that spreads one batch of rollouts over several global steps says which is the `first_of_batch`."""
        if not self._active:
            return _UNMEASURED
        state = self.state
        if global_step != state.global_step:
            self._trained = []
            self._close_batch({})
            self._steps_in_epoch.clear()
        state.global_step = global_step
        with self._log.surviving("could not read the learning rate"):
            self._follow_rate()
        recorded, self._trained = self._recorder.take(epoch), []

        self._scaler = scaler = scaler if scaler is not None and scaler.is_enabled() else None
        batch = self._batch
        fresh, mini_batch = epoch == 0 and first_of_batch and not batch.applied, self._steps_in_epoch[epoch]
        measured = self._measure(recorded, fresh=fresh, held_out=epoch == 0 and not fresh)
        self._steps_in_epoch[epoch] += 1
        self._steps_finished += 1
        if isinstance(measured, Unmeasured):
            return self._finish_unmeasured(measured, epoch, mini_batch)
        if self._settings.step_size_pass and not batch.steps and not batch.unmeasured:
            self._trained = recorded
        norm = measured.norm
        judgement = Judgement(Verdict.QUIET)
        if self._detects:
            judgement = Judgement(Verdict.QUIET if math.isfinite(norm) else Verdict.SPIKE)
            with self._log.surviving(UNJUDGED):  # every rank has the same numbers, and so the same answer
                judgement = state.trigger.judge(norm, measured.sums, epoch, grad_clip, self._host.group_size)
            if scaler is not None and not math.isfinite(norm) and self._is_routine(recorded, measured.loss_scale):
                judgement = Judgement(Verdict.QUIET, judgement.limits)
        handled = self._handler(recorded, measured, epoch, mini_batch, fresh=fresh).handle(judgement)

        action, limits = handled.action, judgement.limits
        if action == "none" and measured.must_be_withheld:
            action = self._withhold()
        applied = action == "none" and 0 < norm < math.inf
        self._meter.checks.take(measured.checks, applied=applied, rate=self._host.rate.now)
        self.overflowed = action == "none" and not math.isfinite(norm)
        self._norm_check.expect(handled.applied_norm)
        step = OptimizerStep(epoch, mini_batch, norm, defined(limits.norm), handled.spike, action, handled.cause)
        batch.add(step, limits.tau if limits.learnt else math.inf)
        if measured.health is not None:
            met_clip = grad_clip is not None and math.isfinite(norm) and action == "none"
            batch.health.update(measured.health, fresh=fresh, clipped=norm > (grad_clip or 0) if met_clip else None)
        apply = action in ("none", "dropped")
        if scaler is not None and not apply and not math.isfinite(norm):
            # The scaler will not see this overflow. At the same scale, every later step might overflow too.
            scaler.update(measured.loss_scale * scaler.get_backoff_factor())
        return Outcome(
            grad_norm=norm, spike=handled.spike, apply=apply, stop=action == "stopped", record=handled.record
        )

    def check_norm(self, norm: Tensor | float) -> None:
        with self._log.surviving("could not read the host's gradient norm"):
            self._norm_check.take(norm)

    def finish_batch(
        self, host_metrics: Mapping[str, float] | None = None, *, concludes: bool = True
    ) -> dict[str, float]:
        """A host that logs a step before it validates it passes `concludes=False`, and calls `conclude` after both."""
        trained, self._trained, self.said = self._trained, [], []
        if trained and self._batch.applied:
            measure_update(self._backend, trained, self._batch.health, self._log)
        return self._close_batch(host_metrics or {}, concludes=concludes)

    def conclude(self, host_metrics: Mapping[str, float]) -> None:
        """Judge the global step that `finish_batch` has closed, and write its line. These metrics have come since."""
        if self._unconcluded is not None:
            (line, batch, earlier), self._unconcluded = self._unconcluded, None
            self._journal.close(line, self.state, {**earlier, **host_metrics})
            self._keeper.close(line, self.state.diagnosis.onsets)
            self.conclusion = line.conclusion or self.conclusion
            self.said = [*batch.said, *(warning.message for warning in line.warnings)]

    def save(self, folder: str | os.PathLike[str]) -> None:
        with self._log.surviving("could not save its state"):
            self.state.checkpoints.note(folder, self.state.global_step)
            if self._backend.topology.rank == 0:
                write_state(folder, self.state.state_dict())

    def load(self, folder: str | os.PathLike[str]) -> None:
        self._host.rate.note_resume()
        self._meter.checks.forget()
        self._steps_in_epoch.clear()
        try:
            with self._ranks.together():
                state = RunState(self._host, self._backend.layout.layers)
                stored = next(filter(None, self._ranks.exchange(read_state(folder))), None)
                if stored is not None:
                    state.load_state_dict(stored)
                    state.checkpoints.note(folder, state.global_step, loaded=True)
            self.state = state
        except RankFailed as failure:
            self._log.once_for_all(f"could not read its state in {folder}, and starts afresh", failure)

    def _follow_rate(self) -> None:
        asked = self._settings.use_configured_lr
        news = self._host.rate.before_step(use_configured=asked)
        if news and asked:
            self._log.say(news)
        elif news:
            setting = self._host.spell(self._host.own_key("use_configured_lr"), True)
            self._batch.alerts.append(Alert("restored_rate", f"{news} To use it, resume with GradLoc's {setting}"))

    def _prepare(self) -> None:
        self.state.time_budget.start()
        if not self._recorder.passes:
            with self.guard:
                self._meter.prepare()

    def _context(self, *, fresh: bool) -> StepContext:
        topology = self._backend.topology
        conditions = Conditions(
            fresh=fresh,
            usual_advantage=self.state.trigger.usual_advantage,
            data_size=topology.data_size,
            vocabulary=self._backend.vocabulary,
        )
        return StepContext(topology=topology, conditions=conditions, scaler=self._scaler, number=self._steps_finished)

    def _finish_unmeasured(self, step: Unmeasured, epoch: int, mini_batch: int) -> Outcome:
        self._meter.checks.take(None, applied=False, rate=None)
        self.overflowed = not step.finite and self._scaler is not None
        if step.finite or self.overflowed:
            self._batch.unmeasured += 1
            return _UNMEASURED
        self._batch.add(OptimizerStep(epoch, mini_batch, math.nan, None, False, self._withhold(), None), math.inf)
        return replace(_UNMEASURED, apply=False)

    def _withhold(self) -> str:
        """For a gradient that is not finite: applying it could only destroy the weights. Returns the step's action."""
        self._backend.clear_gradient()
        self._log.say(f"The gradient of step {self.state.global_step} is not finite, so it was not applied.")
        return "skipped"

    def _measure(self, passes: list[RecordedPass], *, fresh: bool, held_out: bool) -> Measurement | Unmeasured:
        state, batch, host_norm = self.state, self._batch, self._norm_check.host_norm
        may_profile = self._detects and self._settings.bisect_budget_steps > 0
        diagnosis, in_budget = state.diagnosis, may_profile and state.time_budget.allows(worth_it=True)
        stop = self._settings.on_failure == "stop" and diagnosis.worth_stopping
        context = self._context(fresh=fresh)
        rows = self._keeper.begin(passes, state.global_step, state.attempt)
        measured = self._meter.measure(
            passes,
            context,
            held_out=held_out,
            host_norm=host_norm,
            wishes=Wishes(in_budget and diagnosis.wants_profile, in_budget and diagnosis.wants_blame, stop),
            along=rows,
            accumulated=self._recorder.accumulated,
        )
        if isinstance(measured, Unmeasured):
            return measured
        self._keeper.arrive(measured.along)
        sums = measured.sums
        self._norm_check.settle(measured.host_norm)
        if measured.norm == 0 and sums.estimate_2 > 0 and all(each is None for each in self._backend.gradient()):
            self._norm_check.warn_of_no_gradient()
        batch.extra["pipeline/precision_bits"] = float(torch.finfo(passes[0].computed_in).bits)
        if measured.update is not None:
            kl = self._meter.update_size.estimated_kl(measured.update, math.sqrt(sums.cotangent_sq), sums.tokens)
            batch.extra["update/estimated_kl"] = batch.extra.get("update/estimated_kl") or kl
        return measured

    def _handler(
        self, recorded: list[RecordedPass], measured: Measurement, epoch: int, mini_batch: int, *, fresh: bool
    ) -> StepHandler:
        backend, log = self._backend, self._log
        step = OfOneStep(
            format_version=FORMAT_VERSION,
            gradloc_version=__version__,
            host=self._host.name,
            run=self.state.run,
            attempt=self.state.attempt,
            time=now(),
            global_step=self.state.global_step,
            step_is_counted=self.step_is_counted,
            epoch=epoch,
            mini_batch=mini_batch,
            grad_norm=measured.norm,
        )
        return StepHandler(
            backend=backend,
            host=self._host,
            log=log,
            folder=self._folder,
            state=self.state,
            batch=self._batch,
            step=step,
            measured=measured,
            targets=self._targets,
            investigator=Investigator(
                backend, self._settings, log, recorded, measured.layers, measured.loss_scale, fresh=fresh
            ),
        )

    def _is_routine(self, recorded: list[RecordedPass], loss_scale: float) -> bool:
        """Whether an overflow is the loss scaler's to cure, as all ranks see it."""
        routine = False
        with self._log.surviving("could not judge an overflow"):
            routine = not self.state.withholding.overflows_persist(loss_scale) and routine_overflow(
                recorded, loss_scale
            )
        return all(self._ranks.exchange(routine))

    def _close_batch(self, host_metrics: Mapping[str, float], *, concludes: bool = True) -> dict[str, float]:
        batch, self._open_batch = self._open_batch, None
        self._recorder.end_batch()
        checked = self._meter.checks.close()
        if batch is None or not batch.steps:
            return {}
        if self.step_is_counted:  # its first step may be that of a resumed run
            checked.pop("loss/reference_gap", None)
        batch.extra |= checked
        with self._log.surviving("could not judge the run's health"):
            batch.measured = batch.health.metrics(host_metrics)
            self.state.trigger.estimator.learn(batch.health.advantage_bounds(len({step.epoch for step in batch.steps})))
        line = self._journal.line_for(batch, self.state)
        self._unconcluded = line, batch, host_metrics
        if concludes:
            self.conclude({})
        known = {STATE_METRIC: STATE_CODES[self.conclusion.state]} if self.conclusion else {}
        return known | {name: value for name, value in line.metrics.items() if value is not None}

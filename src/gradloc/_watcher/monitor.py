"""Watch one backend's training, step by step."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from gradloc._backends.base import Backend, Replay
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import MicroBatch
from gradloc._detect.trigger import Limits
from gradloc._diagnose.advice import Host
from gradloc._log import Log
from gradloc._probe.collectives import Collectives, RankFailed
from gradloc._record import FORMAT_VERSION, Alert, HealthLine, OfOneStep, OptimizerStep
from gradloc._settings import detects_spikes, is_active
from gradloc._storage import DumpFolder, now, read_state, write_state
from gradloc._version import __version__
from gradloc._watcher.batch_log import BatchLog
from gradloc._watcher.handler import Handled, StepHandler
from gradloc._watcher.investigation import Investigator
from gradloc._watcher.measurement import Measurement, measure_step, routine_overflow
from gradloc._watcher.norm_check import NormCheck
from gradloc._watcher.records import defined
from gradloc._watcher.state import RunState

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What `Watcher.finish_step` found. It is the same on every rank.

    Attributes:
        grad_norm: the gradient's norm before any remedy.
        spike: whether that is a spike.
        apply: whether to clip and step. If not, the gradients are None.
        stop: whether to save a checkpoint and end the run.
        record: the spike's record on the node of rank 0, if one was written.
    """

    grad_norm: float
    spike: bool = False
    apply: bool = True
    stop: bool = False
    record: Path | None = None


class Monitor:
    """`Watcher` for any backend and host. The methods that both have are documented there."""

    def __init__(self, backend: Backend, host: Host) -> None:
        self._backend, self._host, self._settings = backend, host, host.settings
        self._active, self._detects = is_active(host.settings), detects_spikes(host.settings)
        self._ranks, self._log = Collectives(backend), Log(backend.topology.rank)
        self._folder = DumpFolder(host.settings.bisect_dump_dir, host.settings.max_disk_mb)
        self.state = RunState(host.settings, backend.layout.layers)
        self.step_is_counted = False
        """Set by a host that does not know the true global step."""
        self._norm_check, self._batch = NormCheck(self._log), BatchLog()
        self._recorded: list[RecordedPass] = []
        self._trained: list[RecordedPass] = []  # kept for the optional pass after the update
        self._rows_in_epoch: dict[int, int] = {}

    def record(self, forward: Callable[[], T], batch: MicroBatch) -> T:
        if not self._active or not torch.is_grad_enabled():
            return forward()
        self.state.time_budget.start()
        latest = next((each for each in reversed(self._recorded) if each.had_backward), None)
        if latest is not None and latest.was_discarded():
            self._recorded = []
        result, recorded = self._backend.record(forward, batch)
        self._recorded.append(recorded)
        return result

    def finish_step(
        self,
        global_step: int,
        *,
        epoch: int = 0,
        scaler: "torch.amp.GradScaler | None" = None,
        grad_clip: float | None = None,
    ) -> Outcome:
        if not self._active:
            return Outcome(grad_norm=math.nan)
        if not self._recorded:
            raise RuntimeError("finish_step found no micro-batch. Run each forward pass through Watcher.record.")
        state = self.state
        if global_step != state.global_step:
            self._trained = []
            self._close_batch({})
        state.global_step = global_step
        recorded = self._take_recorded(epoch)
        self._trained = recorded if self._settings.step_size_pass and not self._batch.steps else []

        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        measured = self._measure(recorded, scaler, held_out=epoch == 0 and self._batch.applied > 0)
        if measured is None:
            return Outcome(grad_norm=math.nan)
        norm, mini_batch = measured.norm, sum(step.epoch == epoch for step in self._batch.steps)
        handler = self._handler(recorded, measured, epoch, mini_batch)
        limits = state.trigger.limits(measured.mass) if self._detects else Limits()
        spike = self._detects and limits.passed_by(norm)
        if spike and scaler is not None and not math.isfinite(norm):
            spike = not self._all_agree(lambda: routine_overflow(recorded, measured.loss_scale))
        handled = Handled(action="none", applied_norm=None)
        if spike:
            handled = handler.spike(measured.layers, limits)
        elif math.isfinite(norm):
            state.trigger.learn(norm, measured.mass)
            state.note_healthy(measured.layers)
            every = self._settings.profile_every
            if every and global_step % every == 0 and self._batch.profile is None and norm > 0:
                handler.profile()
            handled = Handled(action="none", applied_norm=handler.clip_layers(measured.layers)[0])

        action = handled.action
        self._norm_check.expect(handled.applied_norm)
        self._batch.add(OptimizerStep(epoch, mini_batch, norm, defined(limits.norm), spike, action), limits.tau)
        if measured.health is not None:
            with self._log.surviving("could not compute the early warnings"):
                state.health.update(measured.health, grad_norm=norm, grad_clip=grad_clip, spike=spike, action=action)
        apply = action in ("none", "dropped")
        if scaler is not None and not apply and not math.isfinite(norm):
            # The scaler will not see this overflow. At the same scale, every later step might overflow too.
            scaler.update(measured.loss_scale * scaler.get_backoff_factor())
        return Outcome(grad_norm=norm, spike=spike, apply=apply, stop=action == "stopped", record=handled.record)

    def check_norm(self, norm: Tensor | float) -> None:
        with self._log.surviving("could not read the host's gradient norm"):
            self._norm_check.take(norm)

    def finish_batch(self, host_metrics: Mapping[str, float] | None = None) -> dict[str, float]:
        trained, self._trained = self._trained, []
        if trained and self._batch.applied:
            self._measure_update(trained)
        return self._close_batch(host_metrics or {})

    def save(self, folder: str | os.PathLike[str]) -> None:
        if self._backend.topology.rank == 0:
            with self._log.surviving("could not save its state"):
                write_state(folder, self.state.state_dict())

    def load(self, folder: str | os.PathLike[str]) -> None:
        try:
            with self._ranks.together():
                state = RunState(self._settings, self._backend.layout.layers)
                stored = next(filter(None, self._ranks.exchange(read_state(folder))), None)
                if stored is not None:
                    state.load_state_dict(stored)
            self.state = state
        except RankFailed as failure:
            self._log.once_for_all(f"could not read its state in {folder}, and starts afresh", failure)

    def _take_recorded(self, epoch: int) -> list[RecordedPass]:
        """This step's passes, without those that never had a backward pass. Rows are counted within an epoch."""
        recorded, self._recorded = [each for each in self._recorded if each.had_backward] or self._recorded, []
        for each in recorded:
            first = self._rows_in_epoch.get(epoch, 0)
            self._rows_in_epoch[epoch] = first + len(each.rows)
            if each.batch.rows is None:
                each.rows = range(first, self._rows_in_epoch[epoch])
        return recorded

    def _measure(
        self, recorded: list[RecordedPass], scaler: "torch.amp.GradScaler | None", *, held_out: bool
    ) -> Measurement | None:
        seen = [(each.batch, each.log_probs) for each in recorded]
        measured = measure_step(
            self._backend,
            recorded,
            self._log,
            scaler=scaler,
            host_norm=self._norm_check.host_norm,
            advantage_level=self.state.trigger.advantage_level,
            health_sums=lambda: self.state.health.sums(seen, held_out=held_out),
        )
        if measured is not None:
            self._norm_check.settle(measured.host_norm)
            if (
                measured.norm == 0
                and measured.mass.active_tokens >= 1
                and all(each is None for each in self._backend.gradient())
            ):
                self._norm_check.warn_of_no_gradient()
        return measured

    def _handler(self, recorded: list[RecordedPass], measured: Measurement, epoch: int, mini_batch: int) -> StepHandler:
        step = OfOneStep(
            format_version=FORMAT_VERSION,
            gradloc_version=__version__,
            host=self._host.name,
            time=now(),
            global_step=self.state.global_step,
            step_is_counted=self.step_is_counted,
            epoch=epoch,
            mini_batch=mini_batch,
            grad_norm=measured.norm,
        )
        backend, log = self._backend, self._log
        investigator = Investigator(backend, self._settings, log, recorded, measured.layers, measured.loss_scale)
        return StepHandler(backend, self._host, log, self._folder, self.state, self._batch, step, investigator)

    def _all_agree(self, question: Callable[[], bool]) -> bool:
        answer = False
        with self._log.surviving("could not judge a spike"):
            answer = question()
        return all(self._ranks.exchange(answer))

    def _measure_update(self, recorded: list[RecordedPass]) -> None:
        """The optional forward pass: how far the update has moved the rows that it trained on."""
        health, backend, ranks = self.state.health, self._backend, self._ranks
        try:
            with ranks.together(), backend.undisturbed(recorded[0]):
                results = backend.replay([Replay(each) for each in recorded], ranks.agree)
                after = [result.outputs[0] for result in results]
                seen = [(a.batch, a.log_probs, b) for a, b in zip(recorded, after, strict=True) if b is not None]
                sums = health.in_sample_sums(seen) * backend.topology.speaks
                ranks.agree()
                health.update_in_sample(ranks.add_up(sums))
        except RankFailed as failure:
            self._log.once_for_all("the step-size pass failed", failure)

    def _close_batch(self, host_metrics: Mapping[str, float]) -> dict[str, float]:
        batch, self._batch, self._rows_in_epoch = self._batch, BatchLog(), {}
        if not batch.steps:
            return {}
        step, metrics = self.state.global_step, batch.metrics() | {"gradloc/spikes_total": float(self.state.spikes)}
        warnings: list[Alert] = []
        with self._log.surviving("could not compute the early warnings"):
            health, found = self.state.health.finish(host_metrics)
            metrics, warnings = metrics | health, [Alert(**each) for each in found]
        for warning in warnings:
            self._log.say(f"step {step}: {warning.message}")
        if self._backend.topology.rank == 0:
            line = HealthLine(
                format_version=FORMAT_VERSION,
                time=now(),
                global_step=step,
                metrics=metrics,
                warnings=warnings,
                steps=batch.steps,
            )
            with self._log.surviving(f"could not write to {self._folder.path}"):
                self._folder.append_health(line)
        return {name: value for name, value in metrics.items() if value is not None}

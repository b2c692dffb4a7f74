"""The object that a training loop talks to."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from gradloc._batch import MicroBatch
from gradloc._diagnosis.record import RecordBuilder, defined, summary
from gradloc._engine.gradients import Gradients
from gradloc._engine.layers import input_embedding
from gradloc._engine.prober import leaving_no_trace
from gradloc._engine.ranks import RankFailed, Ranks
from gradloc._engine.reading import Reading, routine_overflow, take_reading
from gradloc._engine.recording import Recording
from gradloc._investigation import Investigation, investigate, unsearched
from gradloc._log import Log
from gradloc._memory import Memory
from gradloc._settings import Settings
from gradloc._storage import DumpFolder, read_state, write_state
from gradloc._tally import Tally
from gradloc._trigger import Limits

T = TypeVar("T")
_ACTIONS = {"report": "none", "drop": "skipped", "skip": "skipped", "stop": "stopped"}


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


class Watcher:
    """Watches one model's gradient. Every rank builds one, and makes the same calls on it.

    Args:
        model: as it is trained, with its FSDP or DDP wrapper. All ranks of the default process group train it.
        tokenizer: anything with `decode(ids)`, for the text in records.
        sequence_group: this rank's sequence-parallel group, whose members hold the same rows.
        host: the name that records give for the training framework.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        *,
        tokenizer: Any = None,
        sequence_group: "dist.ProcessGroup | None" = None,
        host: str = "custom",
    ) -> None:
        self._model, self._settings = model, settings
        self._active = settings._detects or settings.layer_clip
        self._ranks = Ranks(sequence_group)
        self._log = Log(self._ranks.rank)
        self._gradients = Gradients(model, self._ranks.size)
        self._embedding = input_embedding(model)
        self._memory = Memory(settings, self._gradients.layers)
        self._folder = DumpFolder(settings.bisect_dump_dir, settings.max_disk_mb)
        self._builder = RecordBuilder(host, self._gradients.layers, self._log)
        self._builder.tokenizer = tokenizer
        self._recordings: list[Recording] = []
        self._trained: list[Recording] = []  # kept for the optional pass after the update
        self._tally = Tally()
        self._rows_seen = 0

    def record(self, forward: Callable[[], T], batch: MicroBatch) -> T:
        """Run one micro-batch's forward pass and return its result. Call backward on the loss before the next.

        Args:
            forward: runs the model, and returns the response tokens' log-probs (rows, width), or a tuple that begins
                with them and holds every other output that the loss uses. A probe calls it again, so it must stay
                bound to this micro-batch, as `functools.partial` does and a loop's lambda does not.
        """
        if not self._active or not torch.is_grad_enabled():
            return forward()
        self._memory.backoff.start()
        if self._recordings and self._settings._detects:
            with self._log.surviving("could not measure the gradient"):
                last = self._recordings[-1]
                last.accumulated = self._gradients.squares(last.device).sum()
        recording = Recording(forward, batch, self._rows_seen)
        result: T = recording.run(self._embedding)
        self._recordings.append(recording)
        self._rows_seen += len(batch.input_ids)
        return result

    def finish_step(
        self,
        global_step: int,
        *,
        epoch: int = 0,
        scaler: "torch.amp.GradScaler | None" = None,
        grad_clip: float | None = None,
    ) -> Outcome:
        """Check the gradient, and search it if it is a spike. Call it after the last backward pass, before clipping.

        Args:
            global_step: the number of the batch of rollouts. Several optimizer steps may share one.
            epoch: how many times this batch has been trained on before.
            scaler: in float16 training, the scaler whose factor the gradient still carries.
            grad_clip: the norm at which the loop clips, for the early warnings.
        """
        if not self._active:
            return Outcome(grad_norm=math.nan)
        if not self._recordings:
            raise RuntimeError("finish_step found no micro-batch. Run each forward pass through Watcher.record.")
        if global_step != self._memory.global_step:
            self._trained = []
            self._close_batch({})
        self._memory.global_step = global_step
        recordings, self._recordings = self._recordings, []
        self._trained = recordings if self._settings.step_size_pass and not self._tally.steps else []

        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        seen = [(each.batch, each.log_probs) for each in recordings]
        held_out = epoch == 0 and self._tally.applied > 0
        reading = take_reading(
            self._gradients,
            recordings,
            self._ranks,
            self._log,
            scaler=scaler,
            advantage_level=self._memory.trigger.advantage_level,
            health_sums=lambda: self._memory.health.sums(seen, held_out=held_out),
        )
        if reading is None:
            return Outcome(grad_norm=math.nan)

        mini_batch = sum(step["epoch"] == epoch for step in self._tally.steps)
        limits = self._memory.trigger.limits(reading.mass) if self._settings._detects else Limits()
        spike = self._settings._detects and limits.passed_by(reading.norm)
        if spike and scaler is not None and not math.isfinite(reading.norm):
            spike = not self._agreed(lambda: routine_overflow(recordings, reading.loss_scale))
        action, record = "none", None
        if spike:
            step = {"global_step": global_step, "epoch": epoch, "mini_batch": mini_batch}
            action, record = self._handle_spike(step, recordings, reading, limits)
        elif math.isfinite(reading.norm):
            self._memory.trigger.learn(reading.norm, reading.mass)
            self._memory.note_healthy(reading.layers)
            self._clip_layers(reading.layers)

        self._tally.add(
            epoch=epoch, mini_batch=mini_batch, norm=reading.norm, limits=limits, spike=spike, action=action
        )
        if reading.health is not None:
            with self._log.surviving("could not compute the early warnings"):
                self._memory.health.update(
                    reading.health, grad_norm=reading.norm, grad_clip=grad_clip, spike=spike, action=action
                )
        apply = action in ("none", "dropped")
        if scaler is not None and not apply and not math.isfinite(reading.norm):
            # The scaler will not see this overflow. At the same scale, every later step might overflow too.
            scaler.update(reading.loss_scale * scaler.get_backoff_factor())
        return Outcome(grad_norm=reading.norm, spike=spike, apply=apply, stop=action == "stopped", record=record)

    def finish_batch(self, host_metrics: Mapping[str, float] | None = None) -> dict[str, float]:
        """Close a global step after its last optimizer step: write the health log, and return the metrics to log.

        Args:
            host_metrics: `entropy` and `truncated_share`, if the loop has them. They must be the same on every rank.
        """
        trained, self._trained = self._trained, []
        if trained and self._tally.applied:
            self._measure_update(trained)
        self._rows_seen = 0
        return self._close_batch(host_metrics or {})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write what GradLoc has learnt into a checkpoint's folder."""
        if self._ranks.rank == 0:
            with self._log.surviving("could not save its state"):
                write_state(folder, self._memory.state_dict())

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Resume from a checkpoint's folder. It is enough that one rank finds the state there."""
        try:
            with self._ranks.together():
                memory = Memory(self._settings, self._gradients.layers)
                state = next(filter(None, self._ranks.exchange(read_state(folder))), None)
                if state is not None:
                    memory.load_state_dict(state)
            self._memory = memory
        except RankFailed as failure:
            self._log.once_for_all(f"could not read its state in {folder}, and starts afresh", failure)

    def _agreed(self, question: Callable[[], bool], *, decider: int | None = None) -> bool:
        """Whether all ranks say yes, or the one that decides."""
        answer = False
        with self._log.surviving("could not judge a spike"):
            answer = question()
        answers = self._ranks.exchange(answer)
        return all(answers) if decider is None else answers[decider]

    def _handle_spike(
        self, step: dict[str, int], recordings: list[Recording], reading: Reading, limits: Limits
    ) -> tuple[str, Path | None]:
        settings, backoff, started = self._settings, self._memory.backoff, time.monotonic()
        worth_it = settings.on_spike == "drop" or not self._folder.full
        searched = self._agreed(lambda: settings.on_spike == "stop" or backoff.allows(worth_it=worth_it), decider=0)
        case = unsearched(reading, "backed_off")
        if searched:
            case = investigate(
                self._model,
                self._gradients,
                self._ranks,
                self._log,
                settings=settings,
                recordings=recordings,
                reading=reading,
                limits=limits,
            )

        action = "dropped" if case.dropped else _ACTIONS[settings.on_spike]
        applied: dict[str, Any] = {"grad_norm": None, "clipped_layers": []}
        if action in ("none", "dropped"):
            applied = self._clip_layers(case.dropped.layers if case.dropped else case.layers)
        else:
            self._gradients.clear()
        remedy = {"on_spike": settings.on_spike, "action": action, "passes": case.remedy_passes, **applied}
        limit = {"norm_threshold": defined(limits.norm), "threshold": defined(limits.tau)}
        header = {**step, **limit, "search": settings.search, "seconds": time.monotonic() - started, "remedy": remedy}
        path = self._ranks.exchange(self._report(case, header) if self._ranks.rank == 0 else None)[0]

        self._memory.spikes += 1
        self._tally.counts.update(probes=case.probes, culprits=len(case.finding.culprits), backed_off=int(not searched))
        if searched:
            seconds = time.monotonic() - started
            backoff.charge(seconds)
            self._tally.search_seconds += seconds
        return action, path

    def _report(self, case: Investigation, header: dict[str, Any]) -> Path | None:
        path = None
        with self._log.surviving("could not describe a spike"):
            record = self._builder.build(case, header, self._memory.healthy_layers())
            with self._log.surviving(f"could not write to {self._folder.path}"):
                path = self._folder.write_record(record)
            self._log.say(summary(record) + (f" Record: {path}" if path else ""))
        return path

    def _clip_layers(self, norms: tuple[float, ...]) -> dict[str, Any]:
        """Apply LayerClip if it is on, and return the record's fields for the gradient that results."""
        layers = dict(zip(self._gradients.layers, norms, strict=True))
        factors: dict[str, float] = {}
        if self._settings.layer_clip:
            with self._log.surviving("LayerClip failed"):
                factors = self._memory.layer_clip.factors(layers)
                self._gradients.scale(factors)
        self._tally.counts["clipped_layers"] += len(factors)
        return {
            "grad_norm": math.hypot(*(norm * factors.get(name, 1) for name, norm in layers.items())),
            "clipped_layers": list(factors),
        }

    def _measure_update(self, recordings: list[Recording]) -> None:
        """The optional forward pass: how far the update has moved the rows that it trained on."""
        health = self._memory.health
        try:
            with self._ranks.together(), leaving_no_trace(self._model, recordings[0].device):
                self._model.eval()  # activation offload expects a backward pass after each forward pass in training
                with self._ranks.model_pass(self._model):
                    seen = [(each.batch, each.log_probs, each.log_probs_now()) for each in recordings]
                self._gradients.reshard()
                sums = health.in_sample_sums(seen) * (self._ranks.peer == 0)
                self._ranks.agree()
                totals = self._ranks.add_up(sums)
                health.update_in_sample(totals)
        except RankFailed as failure:
            self._log.once_for_all("the step-size pass failed", failure)

    def _close_batch(self, host_metrics: Mapping[str, float]) -> dict[str, float]:
        tally, self._tally = self._tally, Tally()
        if not tally.steps:
            return {}
        metrics = tally.metrics() | {"gradloc/spikes_total": float(self._memory.spikes)}
        warnings: list[dict[str, str]] = []
        with self._log.surviving("could not compute the early warnings"):
            health, warnings = self._memory.health.finish(host_metrics)
            metrics |= health
        for warning in warnings:
            self._log.say(f"step {self._memory.global_step}: {warning['message']}")
        if self._ranks.rank == 0:
            line = {
                "global_step": self._memory.global_step,
                "metrics": metrics,
                "warnings": warnings,
                "steps": tally.steps,
            }
            with self._log.surviving(f"could not write to {self._folder.path}"):
                self._folder.append_health(line)
        return {name: value for name, value in metrics.items() if value is not None}

"""End a global step: write its line of the health log, and say how the run stands."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import sentence
from gradloc._diagnose.judgement import ALARMS
from gradloc._log import Log, logger
from gradloc._record import FORMAT_VERSION, STATE_CODES, STATE_METRIC, HealthLine, Setup
from gradloc._storage import DumpFolder, now
from gradloc._text import printable
from gradloc._watcher.batch_log import BatchLog
from gradloc._watcher.records import defined
from gradloc._watcher.state import RunState


class Journal:
    """Every rank draws the same conclusion, and one `writes` it down."""

    def __init__(self, host: Host, folder: DumpFolder, log: Log, *, writes: bool) -> None:
        self._host, self._folder, self._log, self._writes = host, folder, log, writes
        self._last_state = "too_early"
        self._written_setup: Setup | None = None

    def line_for(self, batch: BatchLog, state: RunState) -> HealthLine:
        batch.extra |= {"spikes_total": float(state.spikes), "norm_rise": state.trigger.rise()}
        batch.extra |= {"update/warm_up": self._host.rate.warm_up, "update/peak_rate": self._host.rate.peak}
        return replace(self.new_line(state), metrics=batch.metrics(), warnings=batch.alerts, steps=batch.steps)

    def new_line(self, state: RunState) -> HealthLine:
        return HealthLine(
            format_version=FORMAT_VERSION,
            run=state.run,
            attempt=state.attempt,
            resumed_from=state.resumed_from,
            time=now(),
            global_step=state.global_step,
        )

    def close(self, line: HealthLine, state: RunState, host_metrics: Mapping[str, float]) -> None:
        """Complete the line with the conclusion, give its warnings, and write it."""
        with self._log.surviving("could not judge the run's health"):
            self._complete(line, state, host_metrics)
            self._conclude(line, state)
        for warning in line.warnings:
            self._log.say(f"step {line.global_step}: {warning.message}")
        if self._writes:
            for event in line.events:
                logger.info("GradLoc: %s", printable(event.text))
        with self._log.surviving(f"could not write to {self._folder.path}"):
            if self._writes:
                self._folder.append_health(line)
            self._written_setup = line.setup or self._written_setup

    def _complete(self, line: HealthLine, state: RunState, host_metrics: Mapping[str, float]) -> None:
        """The line holds all that the diagnosis uses, so that reading the log gives the same conclusion."""
        state.diagnosis.add_notes(line)
        if (setup := self._host.setup()) != self._written_setup:
            line.setup = setup
        if (validation := host_metrics.get("validation")) is not None:
            line.metrics["gradloc/health/validation"] = defined(float(validation))

    def _conclude(self, line: HealthLine, state: RunState) -> None:
        diagnosis = state.diagnosis
        conclusion = line.conclusion = diagnosis.observe(line)
        line.events = diagnosis.run.turning_points.found
        if not line.log_only:
            measured = line.metrics["gradloc/discrepancy/std"] is not None
            line.metrics["gradloc/discrepancy/growth"] = defined(diagnosis.discrepancy_growth) if measured else None
        line.metrics[STATE_METRIC] = STATE_CODES[conclusion.state]
        if alert := diagnosis.alert(conclusion):
            way_back = state.checkpoints.way_back(conclusion) if conclusion.state in ALARMS else ""
            line.warnings.append(replace(alert, message=f"{alert.message} {way_back}".rstrip()))
        elif conclusion.state != self._last_state and self._writes:
            # Good news is no warning, but one that ends a warning must be seen where that was.
            level = logging.WARNING if self._last_state in ALARMS else logging.INFO
            logger.log(level, "GradLoc: step %d: %s", line.global_step, printable(sentence(conclusion)))
        self._last_state = conclusion.state

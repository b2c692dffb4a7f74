"""Keep what the model wrote: a few responses every so often, and more where a symptom or a cause begins."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradloc._backends.base import Backend
from gradloc._backends.recorded import RecordedPass
from gradloc._diagnose.advice import Host
from gradloc._log import Log
from gradloc._record import FORMAT_VERSION, HealthLine, KeptStep
from gradloc._storage import DumpFolder
from gradloc._watcher.decoding import Decoder
from gradloc._watcher.samples import Sample

_EVERY = 10  # global steps
# An onset is found some steps after it. For one that lies further back, the regular steps are about as near as the
# estimate of the onset is exact.
_REMEMBERED = 2 * _EVERY
_AROUND = 2  # the steps kept before an onset, from it on, and after it was found
_FAILED = "could not keep a step's responses"


@dataclass
class _Step:
    """The sample of one global step."""

    number: int
    sample: Sample
    written: bool = False


class Keeper:
    """It samples the first optimizer step of each global step, on rank 0 alone. No failure gets out."""

    def __init__(self, backend: Backend, host: Host, folder: DumpFolder, log: Log) -> None:
        self._backend, self._host, self._folder, self._log = backend, host, folder, log
        self._remembered: deque[_Step] = deque(maxlen=_REMEMBERED)
        self._underway: _Step | None = None
        self._attempt: str | None = None
        self._last_written: int | None = None
        self._more = 0

    def begin(self, passes: Sequence[RecordedPass], step: int, attempt: str) -> Tensor | None:
        """What has to be read from the device, and then given to `arrive`."""
        if attempt != self._attempt:  # What is remembered may be of steps that the resume has abandoned.
            self._attempt, self._last_written = attempt, None
            self._remembered.clear()
        self._underway = None
        if self._backend.topology.rank or not passes or (self._remembered and self._remembered[-1].number == step):
            return None
        with self._log.surviving(_FAILED):
            self._underway = _Step(step, Sample(passes, step, self._backend.device))
        return self._underway.sample.vector if self._underway else None

    def arrive(self, values: Sequence[float]) -> None:
        step, self._underway = self._underway, None
        if step is not None and values:
            step.sample.arrive(values)
            self._remembered.append(step)

    def close(self, line: HealthLine, onsets: Sequence[int]) -> None:
        """At the end of a global step, with the onsets that it has shown."""
        steps = list(self._remembered)
        chosen = steps[-1:] if onsets or self._more else []
        self._more = _AROUND if onsets else max(self._more - 1, 0)
        for onset in onsets:
            if (first := sum(each.number < onset for each in steps)) or (steps and steps[0].number == onset):
                chosen += steps[max(first - _AROUND, 0) : first + _AROUND]
        for step in chosen:
            self._write(step, line, near_onset=True)
        if steps and (self._last_written is None or steps[-1].number // _EVERY != self._last_written // _EVERY):
            self._write(steps[-1], line, near_onset=False)
            self._last_written = steps[-1].number

    def _write(self, step: _Step, line: HealthLine, *, near_onset: bool) -> None:
        if step.written:
            return
        step.written = True
        with self._log.surviving(_FAILED):
            kept = KeptStep(
                format_version=FORMAT_VERSION,
                run=line.run,
                attempt=line.attempt,
                global_step=step.number,
                near_onset=near_onset,
                responses=step.sample.responses(
                    Decoder(self._host.tokenizer, self._log), self._backend.topology.data_rank
                ),
            )
            with self._log.surviving(f"could not write to {self._folder.path}"):
                self._folder.write_responses(kept)

"""What GradLoc learns over a run, and keeps in its checkpoints."""

import uuid
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._trigger.layer_clip import LayerClip
from gradloc._trigger.time_budget import TimeBudget
from gradloc._trigger.trigger import Trigger
from gradloc._trigger.withholding import Withholding
from gradloc._watcher.checkpoints import Checkpoints

_HEALTHY_STEPS = 9


class RunState:
    """The same on every rank, but for the time budget's clocks and a new run's identity, which rank 0 writes."""

    def __init__(self, host: Host, layer_names: Sequence[str]) -> None:
        settings = host.settings
        self.trigger = Trigger(settings.grad_norm_threshold, settings.auto_warmup_steps)
        self.time_budget = TimeBudget(settings)
        self.withholding = Withholding()
        self.diagnosis = RunDiagnosis(host)
        self.layer_clip = LayerClip(settings)
        self.checkpoints = Checkpoints(host)
        self.run: str | None = uuid.uuid4().hex[:12]
        self.attempt = uuid.uuid4().hex[:12]  # tells apart two runs that were resumed from one checkpoint
        self.resumed_from: str | None = None
        self.global_step = 0
        self.spikes = 0
        self._names = list(layer_names)
        self._layer_norms: deque[Sequence[float]] = deque(maxlen=_HEALTHY_STEPS)

    def note_healthy(self, layers: Sequence[float]) -> None:
        if any(layers):
            self._layer_norms.append(layers)

    def healthy_layers(self) -> list[float] | None:
        """Each layer's median norm over the last quiet steps."""
        return [median(norms) for norms in zip(*self._layer_norms, strict=True)] or None

    def state_dict(self) -> dict[str, Any]:
        return {
            "run": self.run,
            "attempt": self.attempt,
            "global_step": self.global_step,
            "spikes": self.spikes,
            "layers": {"names": self._names, "profiles": list(self._layer_norms)},
            **{key: part.state_dict() for key, part in self._parts().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run, self.global_step, self.spikes = state["run"], int(state["global_step"]), int(state["spikes"])
        self.resumed_from = state["attempt"]
        if state["layers"]["names"] == self._names:
            self._layer_norms.extend([float(norm) for norm in norms] for norms in state["layers"]["profiles"])
        for key, part in self._parts().items():
            part.load_state_dict(state[key])

    def _parts(self) -> dict[str, Any]:
        return {
            "trigger": self.trigger,
            "backoff": self.time_budget,
            "health": self.diagnosis,
            "withholding": self.withholding,
            "layer_clip": self.layer_clip,
            "checkpoints": self.checkpoints,
        }

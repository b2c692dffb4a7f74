"""What GradLoc learns over a run, and keeps in its checkpoints."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any

from gradloc._backoff import Backoff
from gradloc._health import Health
from gradloc._layer_clip import LayerClip
from gradloc._settings import Settings
from gradloc._trigger import Trigger

_PROFILE_STEPS = 9
_PARTS = ("trigger", "backoff", "health", "layer_clip")


class Memory:
    def __init__(self, settings: Settings, layer_names: Sequence[str]) -> None:
        self.trigger = Trigger(settings.grad_norm_threshold, settings.auto_warmup_steps)
        self.backoff = Backoff(settings)
        self.health = Health()
        self.layer_clip = LayerClip(settings)
        self.global_step = 0
        self.spikes = 0
        self._names = list(layer_names)
        self._profiles: deque[Sequence[float]] = deque(maxlen=_PROFILE_STEPS)

    def note_healthy(self, layers: Sequence[float]) -> None:
        if any(layers):
            self._profiles.append(layers)

    def healthy_layers(self) -> list[float] | None:
        """Each layer's median norm over the last quiet steps."""
        return [median(norms) for norms in zip(*self._profiles, strict=True)] or None

    def state_dict(self) -> dict[str, Any]:
        return {
            "global_step": self.global_step,
            "spikes": self.spikes,
            "layers": {"names": self._names, "profiles": list(self._profiles)},
            **{name: getattr(self, name).state_dict() for name in _PARTS},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.global_step, self.spikes = int(state["global_step"]), int(state["spikes"])
        if state["layers"]["names"] == self._names:
            self._profiles.extend([float(norm) for norm in profile] for profile in state["layers"]["profiles"])
        for name in _PARTS:
            getattr(self, name).load_state_dict(state[name])

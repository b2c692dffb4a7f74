"""LayerClip's arithmetic: hold each layer's gradient norm to a multiple of its own running scale."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from gradloc._settings import Settings

_EPS = 1e-12
# A change of scale is lasting when the median of this many steps has left the running scale by this factor.
_LASTING_STEPS = 20
_LASTING_FACTOR = 2.0


@dataclass
class _Layer:
    scale: float | None = None  # None during the warm-up
    steps: int = 0  # how many norms the scale stands for
    recent: list[float] = field(default_factory=list)


class LayerClip:
    """Turn per-layer gradient norms into the factors `min(1, alpha * R / (norm + eps))`.

    Each layer warms up on its own first non-zero norms, and R starts at their median, so that neither a spike during
    the warm-up nor a layer that starts at zero (LoRA) sets a wrong scale.
    """

    def __init__(self, settings: Settings) -> None:
        self._alpha = settings.layer_clip_alpha
        self._decay = settings.layer_clip_decay
        self._warmup = settings.layer_clip_warmup_steps
        self._published = settings.layer_clip_published
        self._layers: dict[str, _Layer] = {}

    def factors(self, norms: Mapping[str, float]) -> dict[str, float]:
        """Take in one applied step's norms, and return the factors that are below 1.

        No factor can mend a non-finite gradient, so such a step gets none and teaches nothing.
        """
        if not all(math.isfinite(norm) for norm in norms.values()):
            return {}
        factors = {
            name: self._factor(self._layers.setdefault(name, _Layer()), norm)
            for name, norm in norms.items()
            if norm > 0
        }
        return {name: factor for name, factor in factors.items() if factor < 1}

    def state_dict(self) -> dict[str, Any]:
        return {"layers": {name: asdict(layer) for name, layer in self._layers.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._layers = {
            name: _Layer(layer["scale"], layer["steps"], list(layer["recent"]))
            for name, layer in state["layers"].items()
        }

    def _factor(self, layer: _Layer, norm: float) -> float:
        layer.steps += 1
        layer.recent.append(norm)
        if layer.scale is None:
            if layer.steps >= self._warmup:
                layer.scale = median(layer.recent)
            return 1.0

        rate = 1 / layer.steps if self._decay is None else 1 - self._decay
        limit = self._alpha * layer.scale
        layer.scale += rate * ((norm if self._published else min(norm, limit)) - layer.scale)
        if self._published:
            limit = self._alpha * layer.scale

        # A cumulative average barely moves late in a run, and one that is fed clipped norms climbs slowly. Both start
        # again at a lasting change. The published exponential average follows by itself, and is left as published.
        del layer.recent[:-_LASTING_STEPS]
        if len(layer.recent) == _LASTING_STEPS and not (self._published and self._decay is not None):
            typical = median(layer.recent)
            if max(typical / layer.scale, layer.scale / typical) > min(self._alpha, _LASTING_FACTOR):
                layer.scale, layer.steps = typical, _LASTING_STEPS
        return limit / (norm + _EPS) if norm > limit else 1.0

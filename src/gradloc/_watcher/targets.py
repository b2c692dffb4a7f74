"""A run's targets, and which of them a step is blamed for."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradloc._backends.base import Objective
from gradloc._diagnose.blame import ENTROPY
from gradloc._probe.targets import BUILT_IN, GivenTarget, Target
from gradloc._settings import Settings

_CALIBRATE_EVERY = 16  # measurements of a target. In between, its sweep keeps the step length that was best


def number_target(objective: Callable[[], Tensor]) -> GivenTarget:
    def as_number(value: object) -> Tensor:
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise TypeError("the objective must return one number with its graph: no item, detach or no_grad")
        return value.reshape(())

    return GivenTarget(lambda *_: [Objective(objective, as_number, torch.ones(()))], reaches=objective)


class Targets:
    """The same on every rank."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._given: dict[str, Target] = {}
        self._stretches: dict[str, tuple[float, int]] = {}

    def add(self, name: str, target: Target) -> None:
        self._given[name] = target

    def due(self, global_step: int, *, entropy_rises: bool) -> dict[str, tuple[Target, bool]]:
        """Each with whether it is charged to the time budget. With no target given, the built-in ones are asked for."""
        every = self._settings.blame_every
        asked = (self._given or dict(BUILT_IN)) if every and global_step % every == 0 else {}
        unasked = {ENTROPY: (BUILT_IN[ENTROPY], True)} if entropy_rises and ENTROPY not in self._given else {}
        return {**unasked, **{name: (each, False) for name, each in asked.items()}}

    def stretch(self, name: str) -> float | None:
        """The target's step length over the predicted one; None if it is time to look for the best again."""
        stretch, uses = self._stretches.get(name, (None, 0))
        return stretch if uses % _CALIBRATE_EVERY else None

    def note(self, name: str, stretch: float) -> None:
        self._stretches[name] = stretch, self._stretches.get(name, (0, 0))[1] + 1

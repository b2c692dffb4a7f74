"""The learning rate in force. After a resume it is the checkpoint's, whatever the run was configured with."""

import math
from typing import Any

from gradloc._diagnose.wording import number

# Where a parameter group keeps the peak of its schedule: under Megatron, under torch's schedulers, and with neither.
_PEAK_KEYS = ("max_lr", "initial_lr", "lr")
_SCHEDULE_KEYS = ("max_lr", "min_lr", "initial_lr")


class LearningRate:
    """Follows an optimizer's rate. Build it before a checkpoint is loaded, while the configured rate is still there.

    Attributes:
        scheduler: torch's schedulers keep their own copy of the peaks, which a checkpoint overwrites too.
        warm_up: while a schedule raises the rate, the part of its peak that it has reached; else 1.
        now: the highest of the groups' rates at the latest optimizer step; None without an optimizer.
    """

    def __init__(self, optimizer: Any = None, scheduler: Any = None) -> None:
        self._optimizer, self.scheduler = optimizer, scheduler
        self._schedules = [{key: group[key] for key in _SCHEDULE_KEYS if key in group} for group in self._groups]
        self._configured = [_peak(group) for group in self._groups]
        self._in_force = self._configured
        self._resumed, self._last_rate = False, math.inf
        self.warm_up: float | None = None
        self.now: float | None = None

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return getattr(self._optimizer, "param_groups", [])

    @property
    def peak(self) -> float | None:
        """Of the schedule in force, for the group with the highest rate."""
        return max(self._in_force, default=None)

    @property
    def peaks(self) -> tuple[list[float], list[float]]:
        """Each parameter group's, as configured and as in force."""
        return list(self._configured), list(self._in_force)

    @peaks.setter
    def peaks(self, peaks: tuple[list[float], list[float]]) -> None:
        self._configured, self._in_force = peaks

    @property
    def over_configured(self) -> float:
        """How many times the configured rate is in force."""
        configured = max(self._configured, default=0)
        return max(self._in_force) / configured if configured else 1.0

    def ignores(self, setting: float) -> bool:
        """Whether the optimizer was built with other rates than this one, as one is that the user has made."""
        return bool(self._configured) and not any(math.isclose(setting, each) for each in self._configured)

    def note_resume(self) -> None:
        self._resumed = True

    def before_step(self, *, use_configured: bool) -> str | None:
        """Call it before each optimizer step. After a resume that brought another rate back, it returns a sentence."""
        resumed, self._resumed = self._resumed, False
        news = self._after_resume(use_configured) if resumed else None
        rate = max((float(group["lr"]) for group in self._groups), default=0)
        if rate != self._last_rate and (peak := self.peak):
            self.warm_up = rate / peak if self._last_rate < rate < peak else 1.0
        self._last_rate, self.now = rate, rate if self._groups else None
        return news

    def _after_resume(self, use_configured: bool) -> str | None:
        of_groups = [_peak(group) for group in self._groups]
        self._in_force = [float(each) for each in getattr(self.scheduler, "base_lrs", of_groups)]
        restored = self._in_force if self._in_force != self._configured else of_groups
        pairs = [pair for pair in zip(restored, self._configured, strict=True) if not math.isclose(*pair)]
        if not pairs:
            return None
        old, new = map(number, max(pairs))
        if use_configured:
            self._configure()
            return f"The checkpoint had a learning rate of {old}. The configured {new} is now in force, as you asked."
        lasts = "" if self._in_force != self._configured else " for this step"
        return f"The checkpoint has brought back a learning rate of {old}{lasts}. The configured {new} is not in force."

    def _configure(self) -> None:
        """Give each schedule its configured peak, and keep the place that it has reached."""
        for group, schedule, peak in zip(self._groups, self._schedules, self._configured, strict=True):
            group["lr"] = group["lr"] * (peak / _peak(group)) if _peak(group) else peak
            group.update(schedule)
        if hasattr(self.scheduler, "base_lrs"):
            self.scheduler.base_lrs[:] = self._configured
            self.scheduler.get_last_lr()[:] = [group["lr"] for group in self._groups]  # what the hosts log
        self._in_force = self._configured


def _peak(group: dict[str, Any]) -> float:
    return next(float(group[key]) for key in _PEAK_KEYS if group.get(key) is not None)

"""GradLoc's settings, with the same names on every host."""

import difflib
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, get_args

from gradloc._names import CauseName, SymptomName

MOST_OVERFLOWS = 8
"""Float16 overflows in a row that pass for routine. Each halves the loss scale, from the usual 65,536 to 256."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to watch for and what to do about it. docs/settings.md describes each field.

    Raises:
        ValueError: naming every bad value at once.
    """

    grad_norm_threshold: float | str | None = None
    bisect_budget_steps: int = 128
    bisect_dump_dir: str | os.PathLike[str] = "bisect_dump"
    spike_detection: bool | None = None
    search: str = "guided"
    on_spike: str = "report"
    on_failure: str = "report"
    max_culprits: int = 16
    max_sequences: int = 4
    auto_warmup_steps: int = 16
    always_search: int = 8
    max_time_share: float = 0.1
    max_disk_mb: float = 1024
    profile_every: int | None = 0
    blame_every: int | None = 0
    blame_wanted: str | os.PathLike[str] | None = None
    blame_unwanted: str | os.PathLike[str] | None = None
    step_size_pass: bool = False
    layer_clip: bool = False
    layer_clip_alpha: float = 2.0
    layer_clip_decay: float | None = 0.95
    layer_clip_warmup_steps: int = 10
    layer_clip_published: bool = False
    use_configured_lr: bool = False
    expected_lag: int | None = None
    ignore: Sequence[str] | str | None = ()

    def __post_init__(self) -> None:
        problems = [
            f"{name}={getattr(self, name)!r}: set it to {wanted}"
            for name, (valid, wanted) in _RULES.items()
            if not valid(getattr(self, name))
        ]
        if _are_names(self.ignore):
            object.__setattr__(self, "ignore", _names(self.ignore))
            problems += _unknown_names(_names(self.ignore))
        if self.on_spike in ("drop", "skip", "stop") and self.spike_detection is None and not detects_spikes(self):
            problems.append(f"on_spike={self.on_spike} needs spike detection: set grad_norm_threshold=auto or a number")
        if (self.blame_wanted or self.blame_unwanted) and not self.blame_every:
            problems.append("blame_wanted and blame_unwanted need blame_every: set it to a number of steps, such as 10")
        if problems:
            raise ValueError("GradLoc cannot start with these settings:\n  " + "\n  ".join(problems))


def detects_spikes(settings: Settings) -> bool:
    return settings.grad_norm_threshold is not None if settings.spike_detection is None else settings.spike_detection


def is_active(settings: Settings) -> bool:
    """Whether the settings ask GradLoc for anything."""
    asked = settings.layer_clip, settings.use_configured_lr, settings.profile_every, settings.blame_every
    return detects_spikes(settings) or settings.on_failure == "stop" or any(asked)


def settings_from(values: Mapping[str, Any]) -> Settings:
    """Build settings from a host's configuration, with a clear error for a misspelt key."""
    known = [field.name for field in fields(Settings)]
    for key in values:
        if key not in known:
            raise ValueError(f"GradLoc has no setting {key!r}. {_cure(key, known, 'settings')}")
    return Settings(**values)


def ignored(settings: Settings) -> tuple[str, ...]:
    return settings.ignore if isinstance(settings.ignore, tuple) else _names(settings.ignore)


def _are_names(value: Any) -> bool:
    return value is None or (isinstance(value, Sequence | Set) and all(isinstance(each, str) for each in value))


def _names(value: Collection[str] | None) -> tuple[str, ...]:
    """Hydra's lists are not JSON's, and a shell leaves several names as one text with commas."""
    given = value.split(",") if isinstance(value, str) else value or ()
    return tuple(sorted({name.strip() for name in given} - {""}))


def _unknown_names(names: Sequence[str]) -> list[str]:
    known = sorted({*get_args(CauseName), *get_args(SymptomName)} - {"unknown", "ordinary"})
    return [
        f"ignore: {name!r} is no cause or symptom. {_cure(name, known, 'names')}" for name in names if name not in known
    ]


def _cure(name: str, known: Sequence[str], what: str) -> str:
    near = difflib.get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {near[0]}?" if near else f"The {what} are {', '.join(known)}."


def _number(value: Any, above: float = 0, most: float = math.inf) -> bool:
    real = isinstance(value, int | float) and not isinstance(value, bool)
    return real and math.isfinite(value) and above < value <= most


_Rule = tuple[Callable[[Any], bool], str]
_FLAG: _Rule = (lambda value: isinstance(value, bool), "True or False")
_FILE: _Rule = (
    lambda value: value is None or (isinstance(value, str | os.PathLike) and value != ""),
    "a path, or null",
)


def _count(least: int) -> _Rule:
    return lambda value: isinstance(value, int) and _number(value, least - 1), f"a whole number, {least} or more"


def _choice(*options: str) -> _Rule:
    return lambda value: value in options, "one of " + ", ".join(options)


_RULES: dict[str, _Rule] = {
    "grad_norm_threshold": (lambda value: value in (None, "auto") or _number(value), "a positive number, auto or null"),
    "bisect_budget_steps": _count(0),
    "bisect_dump_dir": (
        lambda value: isinstance(value, str | os.PathLike) and value != "" and "://" not in str(value),
        "the path of a local folder",
    ),
    "spike_detection": (lambda value: value is None or isinstance(value, bool), "True, False or null"),
    "search": _choice("guided", "bisect"),
    "on_spike": _choice("report", "drop", "skip", "stop"),
    "on_failure": _choice("report", "stop"),
    "max_culprits": _count(1),
    "max_sequences": _count(0),
    "auto_warmup_steps": _count(3),
    "always_search": _count(0),
    "max_time_share": (lambda value: _number(value, most=1), "a number above 0 and at most 1"),
    "max_disk_mb": (_number, "a positive number"),
    "profile_every": (
        lambda value: value is None or _count(0)[0](value),
        "a whole number of global steps, or 0 for no profiles of ordinary steps",
    ),
    "blame_every": (
        lambda value: value is None or _count(0)[0](value),
        "a whole number of global steps, or 0 for none",
    ),
    "blame_wanted": _FILE,
    "blame_unwanted": _FILE,
    "step_size_pass": _FLAG,
    "layer_clip": _FLAG,
    "layer_clip_alpha": (lambda value: _number(value, above=1), "a number above 1"),
    "layer_clip_decay": (
        lambda value: value is None or (_number(value) and value < 1),
        "a number between 0 and 1, or null for the cumulative average",
    ),
    "layer_clip_warmup_steps": _count(1),
    "layer_clip_published": _FLAG,
    "use_configured_lr": _FLAG,
    "expected_lag": (lambda value: value is None or _count(0)[0](value), "a whole number of batches, or null"),
    "ignore": (_are_names, "the name of a cause or a symptom, or a list of such names"),
}

"""A measure is a change that advice can ask for. Each host words it as a function of the configuration in force.

A measure does what its name says and no more, and never loosens a bound that the run has already.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]
"""The host's values in force, by key. A key is absent where its value is not known."""


@dataclass(frozen=True)
class Obstacle:
    """Why no setting brings a measure about in this run. The sentence stands alone, in place of the advice for it."""

    text: str


Plan = dict[str, Any] | Obstacle
"""The keys to set, with their values. There are none if the measure is in force already."""
Measure = Callable[[Config], Plan]

WEIGHT_CAP = 5.0
"""The largest importance weight that `truncate_token_weights` leaves."""
RATIO_CAP = 3.0
"""The largest policy ratio that `close_clip` leaves."""
USUAL_UPPER_CLIP = 0.28
"""What `close_clip` makes of an upper clip range that is wide open. It is DAPO's, the widest in common use."""
ROW_BAND = (0.995, 1.005)
"""Trainer and rollout agree on a row while the geometric mean of their ratio stays within this."""

_UNKNOWN = object()


def not_yet(config: Config, wanted: Config) -> dict[str, Any]:
    """Those of the wanted values that are not in force."""
    return {key: value for key, value in wanted.items() if config.get(key, _UNKNOWN) != value}


def at_most(config: Config, key: str, bound: float) -> dict[str, Any]:
    """Lower an upper bound, where None stands for no bound."""
    value = config.get(key)
    return {key: bound} if value is None or value > bound else {}

"""Bring what an earlier release stored into today's form. No other module knows an earlier form."""

from typing import Any

STATE_VERSION = 3


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    for upgrade in (_state_from_1, _state_from_2)[state["format_version"] - 1 :]:
        state = upgrade(state)
    return state | {"format_version": STATE_VERSION}


def _state_from_1(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"withholding": {"unblamed": 0, "unsearched": 0, "overflows": 0}}


def _state_from_2(state: dict[str, Any]) -> dict[str, Any]:
    """The run's lines in the health log carry no identity, so the resumed run goes on without one."""
    return state | {"run": None, "attempt": None}

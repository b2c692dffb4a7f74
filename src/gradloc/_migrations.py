"""Bring what an earlier release stored into today's form. No other module knows an earlier form."""

import math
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
    return state | {"run": None, "attempt": None} | _trigger_from_2(state["trigger"], state["withholding"])


def _trigger_from_2(trigger: dict[str, Any], withholding: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had only `history` and `advantages`, and early forms of version 2 lack the last two keys."""
    per_token = [{"token_norm": math.exp(level)} for level, _ in trigger["history"]]
    lowest = trigger.get("lowest")
    return {
        "trigger": {
            "steps": per_token + [_step_from_2(*each) for each in trigger.get("steps", ())],
            "advantages": [each for each in trigger["advantages"] if each >= 0.1],  # version 1 kept noise too
            "audited": trigger.get("audited") is not None,
            "sources": {},
            "rise": {
                "lowest_level": math.inf if lowest is None else math.exp(lowest),
                "lowest_norm": trigger.get("lowest_norm", math.inf),
            },
            "advantage_bounds": trigger.get("rooms", {"group": [], "batch": []}),
        },
        "withholding": {
            "unexplained": [each is not None for each in trigger.get("unexplained", [])[-9:]],  # as many as are kept
            "at_new_level": 0,
            "unsearched": withholding["unsearched"],
            "overflows": withholding["overflows"],
        },
    }


def _step_from_2(*values: float) -> dict[str, float]:
    """Its levels were logs, and counted no advantage as more than 1. Early forms lack the last two values."""
    level, plain, epoch, row_length, norm, advantage, multiplier, _, last_layers, length = (*values, 0.0, 0.0)[:10]
    return {
        "norm": norm,
        "epoch": epoch,
        "row_length": row_length,
        "level": math.exp(level) / max(advantage, 1),
        "plain_level": math.exp(plain),
        "last_layers": last_layers,
        "multiplier": multiplier,
        "unevenness": math.exp(plain - level),
        "advantage_length": length,
    }

"""Bring what an earlier release stored into today's form. No other module knows an earlier form."""

import math
from statistics import median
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
    state = state | {"health": _health_from_2(state)}
    return (
        state
        | {"run": None, "attempt": None, "checkpoints": {}}
        | _trigger_from_2(state["trigger"], state["withholding"])
    )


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


def _health_from_2(state: dict[str, Any]) -> dict[str, Any]:
    """Its series become rows for today's diagnosis to go through. Version 1 had only `history`.

    A series was kept without its steps, as its first ten values and its latest fifty.
    """
    health, last = state["health"], state["global_step"]
    latest, first = dict(health["history"]["latest"]), dict(health["history"]["first"])
    totals, reward = health.get("totals", {}), health.get("reward")
    norms = [step[4] for step in state["trigger"].get("steps", ())][-16:]  # those that the last rise was taken from
    if norms and latest.get("norm_rise"):  # version 2 kept the norm only as a multiple of its lowest
        lowest = median(norms) / latest["norm_rise"][-1]
        for series in (latest, first):
            series["grad_norm"] = [lowest * rise for rise in series.get("norm_rise", ())]
    rows: dict[int, dict[str, float]] = {}
    start = totals.get("first_step", 1)
    for name, values in latest.items():
        steps = range(last + 1 - len(values), last + 1)
        early = dict(zip(range(start, steps.start), first.get(name, ()) if len(values) == 50 else (), strict=False))
        late = dict(zip(steps, values, strict=True))
        if name == "health/reward" and reward:
            early, late = _before_a_fall(reward, early), dict(zip(reward["steps"], reward["rewards"], strict=True))
        for step, value in (early | late).items():
            rows.setdefault(step, {})[f"gradloc/{name}"] = value
    return {
        "rows": sorted(rows.items()),
        "evidence": health.get("symptoms", {}),
        "spikes": health.get("spikes", {}),
        "totals": {name: totals[name] for name in ("updates", "spikes", "nonfinite") if name in totals},
        "said": health.get("said", [None, None, 0, 16]),
        **{"stalled": None, "said_flat": False},
    }


def _before_a_fall(reward: dict[str, Any], early: dict[int, float]) -> dict[int, float]:
    """The first rewards. For a fall that began before the latest ones, also ten steps at the level that it left."""
    early = {step: value for step, value in early.items() if step < min(reward["steps"], default=0)}
    if reward["fall"] and (since := int(reward["fall"][0])) <= reward["steps"][0] + 2:
        early = {step: value for step, value in early.items() if step < since}
        early |= dict.fromkeys(range(max(since - 10, 1), min(since, reward["steps"][0])), reward["fall"][1])
        early |= dict.fromkeys(range(since, min(since + 3, reward["steps"][0])), reward["rewards"][0])
    return early

"""Made-up logs with the kinds of noise that real runs have, and their diagnosis."""

import math
import random

from gradloc._diagnose.afresh import diagnose
from gradloc._runlog.log import Row, RunLog
from gradloc.hosts._known import host_for

ALARMS = ("at_risk", "failed")


def diagnosed(steps, every=1, **log):
    """`steps` holds each row's values."""
    rows = [Row(number * every, values) for number, values in enumerate(steps, 1)]
    return diagnose(RunLog(rows=rows, **log), host_for)


def alarms(found):
    return [turn.step for turn in found.history if turn.state in ALARMS]


def names(found):
    return [symptom.name for symptom in found.symptoms]


def batch(draw, accuracy, prompts=16, group=8):
    """Rewards of 0 or 1. Prompts differ in how hard they are, so that many are always or never solved."""
    chances = [draw.betavariate(accuracy, 1 - accuracy) if 0 < accuracy < 1 else accuracy for _ in range(prompts)]
    right = [sum(draw.random() < chance for _ in range(group)) for chance in chances]
    mean = sum(right) / prompts / group
    equal = sum(each in (0, group) for each in right) / prompts
    return {"reward": mean, "reward_std": math.sqrt(mean * (1 - mean)), "equal_reward_share": equal}


def batches(accuracies, seed=0, **size):
    draw = random.Random(seed)
    return [batch(draw, each, **size) for each in accuracies]


def around(levels, noise=0.02, seed=0, name="reward"):
    draw = random.Random(seed)
    return [{name: draw.gauss(level, noise)} for level in levels]


def times(levels, name, noise=0.1, seed=0):
    """A series whose noise is a factor."""
    draw = random.Random(f"{name} {seed}")
    return [{name: level * draw.lognormvariate(0, noise)} for level in levels]


def ramp(first, last, count):
    return [first + (last - first) * (step + 1) / count for step in range(count)]


def together(*series):
    return [{name: value for each in step for name, value in each.items()} for step in zip(*series, strict=True)]


def _two_levels(draw, count):
    """One prompt a step. Without a signal only the KL term has a gradient."""
    for _ in range(count):
        yield {
            "reward": batch(draw, 0.3, prompts=1)["reward"],
            "grad_norm": draw.lognormvariate(0, 0.4) * draw.choice([1, 0.01]),
            "entropy": draw.lognormvariate(-1, 0.6),
            "length": min(draw.lognormvariate(5.5, 0.6), 512),
        }


def _each(step):
    return lambda draw, count: [step(draw) for _ in range(count)]


NOISES = {
    "one prompt": _each(lambda draw: batch(draw, 0.5, prompts=1)),
    "two prompts": _each(lambda draw: batch(draw, 0.3, prompts=2, group=4)),
    "5% solved": _each(lambda draw: batch(draw, 0.05, prompts=2)),
    "5% solved, 4 prompts": _each(lambda draw: batch(draw, 0.05, prompts=4, group=4)),
    "95% solved": _each(lambda draw: batch(draw, 0.95, prompts=2)),
    "one response": _each(lambda draw: {"reward": float(draw.random() < 0.05)}),
    "a large batch": _each(lambda draw: {"reward": draw.gauss(0.5, 0.01)}),
    "Cauchy": _each(lambda draw: {"reward": draw.gauss(0, 1) / draw.gauss(0, 1)}),
    "rare large rewards": _each(lambda draw: {"reward": draw.paretovariate(1.5)}),
    "rare large penalties": _each(lambda draw: {"reward": -draw.paretovariate(1.5)}),
    "a norm with two levels": _two_levels,
}
"""Runs in which nothing changes: each makes a number of steps from a random generator."""

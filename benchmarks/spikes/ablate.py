"""Judge recorded traces with the real trigger, whole and with one rule taken out."""

import contextlib
import math
from collections import Counter
from unittest import mock

from gradloc._measure.health import AdvantageBounds
from gradloc._settings import Settings
from gradloc._trigger.judgement import Verdict, settle, settle_unswept
from gradloc._trigger.outlier import COMPARED_STEPS, Baseline
from gradloc._trigger.trigger import Trigger

from .plant import KINDS, SIZES, as_recorded, planted

WHOLE, _NO_SWEEP = "nothing", "the sweep"
_PATCHES = {
    WHOLE: {},
    _NO_SWEEP: {},
    "repeats of a token counting as one": {"judgement._REPEATED_TOKENS": 0},
    "the allowance for few tokens": {"outlier._STEEP_TOKEN": 0},
    "the last layers": {"outlier._LAST_LAYERS_MARGIN": math.inf},
    "the bound on advantages": {"estimator.Estimator.excess": lambda *_: None},
    "the sources' scales": {"sources.Sources.has_outlier": lambda *_: False},
    "comparing by epoch and row length": {
        "trigger.baseline_for": lambda _, steps, warmup: Baseline(list(steps)[-COMPARED_STEPS:], len(steps) >= warmup)
    },
}


def tally(trace, *, ablations):
    """Counts by (what is taken out, what is counted)."""
    counts, steps = Counter(), []
    for without in _PATCHES if ablations else [WHOLE]:
        trigger = Trigger("auto", Settings().auto_warmup_steps)
        with contextlib.ExitStack() as stack:
            for name, value in _PATCHES[without].items():
                stack.enter_context(mock.patch(f"gradloc._trigger.{name}", value))
            for index, step in enumerate(trace):
                if without == WHOLE:  # none of these rules changes the usual advantage
                    usual = trigger.usual_advantage
                    steps.append((as_recorded(step, usual), list(planted(step, usual))))
                healthy, spikes = steps[index]
                for kind, size, seen in spikes:
                    counts[without, (kind, size)] += 1
                    counts[without, (kind, size, _verdict(trigger, step, seen, without))] += 1
                counts[without, "steps"] += 1
                counts[without, _verdict(trigger, step, healthy, without)] += 1
                trigger.learn(healthy.norm, healthy.sums, step["epoch"])
                if "room" in step:
                    trigger.estimator.learn(AdvantageBounds(*step["room"]))
    return counts


def table(counts):
    columns = ["Taken out", "Healthy steps withheld", "Cleared by a sweep", "Sweep not in the trace"]
    lines = [[*columns, *(f"10x: {kind}" for kind in KINDS), *(f"{size}x: all" for size in SIZES)]]
    lines.append(["---"] * len(lines[0]))
    for name in (each for each in _PATCHES if counts[each, "steps"]):
        cells = [[(kind, SIZES[0])] for kind in KINDS] + [[(kind, size) for kind in KINDS] for size in SIZES]
        totals = [[sum(counts[name, key + end] for key in keys) for end in ((Verdict.SPIKE,), ())] for keys in cells]
        caught = [f"{spikes:,} of {trials:,}" for spikes, trials in totals]
        others = (str(counts[name, each]) for each in (Verdict.ORDINARY, Verdict.DOUBTFUL))
        lines.append([name, f"{counts[name, Verdict.SPIKE]} of {counts[name, 'steps']:,}", *others, *caught])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _verdict(trigger, step, seen, without):
    judgement = trigger.judge(seen.norm, seen.sums, step["epoch"], None, step["group_size"])
    if judgement.verdict is not Verdict.DOUBTFUL:
        return judgement.verdict
    if without == _NO_SWEEP:
        return settle_unswept(judgement, seen.norm).verdict
    return settle(judgement, seen.norm, seen.sweep).verdict if seen.sweep else Verdict.DOUBTFUL

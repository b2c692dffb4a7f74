"""Join the lines that a loop wrote for several updates under one step number. They are one step, and no rollback.

Such a line goes on counting mini-batches where the last one ended. Earlier releases began again at 0, as a resumed run
does, so there the running count of spikes decides, or else how often the log's other step numbers come.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import median_low, mode

from gradloc._record import COUNTS, HealthLine, OfOneStep, OptimizerStep

_TOTAL = "gradloc/spikes_total"
_SUMMED = {f"gradloc/{name}" for name in (*COUNTS, "search_seconds")}
_LATEST = {_TOTAL, "gradloc/threshold"}

Renumbered = dict[tuple[int, int, int], list[OptimizerStep]]
"""By the global step, epoch and mini-batch that they were written with: optimizer steps, as they are numbered now."""


def join(lines: Iterable[HealthLine]) -> tuple[list[HealthLine], Renumbered]:
    """One line for each attempt at a step, in the order of writing."""
    repeats = [list(same) for _, same in groupby(lines, key=lambda line: line.global_step)]
    usual = _usual_length([len(each) for each in repeats])
    joined: list[HealthLine] = []
    renumbered: Renumbered = defaultdict(list)
    for first, *others in repeats:
        attempts = [[first]]
        for line in others:
            if _continues(attempts[-1], line, usual):
                attempts[-1].append(line)
            else:
                attempts.append([line])
        joined += [parts[0] if len(parts) == 1 else _as_one(parts, renumbered) for parts in attempts]
    return joined, dict(renumbered)


def renumber(stored: Sequence[OfOneStep], renumbered: Renumbered) -> None:
    """Give records or profiles, sorted by time, the mini-batch of the joined step that has their norm."""
    taken: set[int] = set()
    for each in reversed(stored):
        alike = [step for step in renumbered.get(each.update, ()) if _same_norm(step.grad_norm, each.grad_norm)]
        if alike:
            step = next((step for step in reversed(alike) if id(step) not in taken), alike[0])
            taken.add(id(step))
            each.mini_batch = step.mini_batch


def _usual_length(lengths: list[int]) -> int:
    """How many lines a step has, if the log repeats its step numbers from the start and as a rule."""
    return mode(lengths) if len(lengths) > 1 and lengths[0] > 1 and median_low(lengths) > 1 else 1


def _continues(parts: list[HealthLine], line: HealthLine, usual: int) -> bool:
    earlier = [step for part in parts for step in part.steps]
    begun = {(0, 0)} | {(step.epoch, step.mini_batch) for step in earlier}
    if line.steps and (line.steps[0].epoch, line.steps[0].mini_batch) not in begun:
        return True
    before, after = parts[-1].metrics.get(_TOTAL), line.metrics.get(_TOTAL)
    if before is not None and after is not None and any(step.spike for step in earlier):
        return after == before + sum(step.spike for step in line.steps)  # a checkpoint from before would lack them
    return len(parts) < usual


def _as_one(parts: list[HealthLine], renumbered: Renumbered) -> HealthLine:
    steps, in_epoch = [], Counter[int]()
    for step in (step for part in parts for step in part.steps):
        steps.append(replace(step, mini_batch=in_epoch[step.epoch]))
        in_epoch[step.epoch] += 1
        renumbered[parts[0].global_step, step.epoch, step.mini_batch].append(steps[-1])
    names = dict.fromkeys(name for part in parts for name in part.metrics)
    metrics = {name: _combined(name, [part.metrics.get(name) for part in parts]) for name in names}
    return replace(parts[-1], metrics=metrics, steps=steps, warnings=[each for part in parts for each in part.warnings])


def _combined(name: str, values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return known[-1] if name in _LATEST else sum(known) / (1 if name in _SUMMED else len(known))


def _same_norm(logged: float | None, stored: float) -> bool:
    if logged is None:
        return False
    return math.isclose(logged, stored, rel_tol=1e-4) or not (math.isfinite(logged) or math.isfinite(stored))

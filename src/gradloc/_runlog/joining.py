"""Join the lines that a loop wrote for several updates under one step number. They are one step, and no rollback.

Such a line goes on counting mini-batches where the last one ended. Earlier releases began again at 0, as a resumed run
does, so there the running count of spikes decides, or else how often the log's other step numbers come.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median_low, mode

from gradloc._record import COUNTS, HealthLine, OfOneStep, OptimizerStep

_TOTAL = "gradloc/spikes_total"
_SUMMED = {f"gradloc/{name}" for name in (*COUNTS, "search_seconds")}
_LATEST = {_TOTAL, "gradloc/threshold"}


def usual_length(lengths: Sequence[int]) -> int:
    """How many lines a step has, if the log repeats its step numbers from the start and as a rule."""
    return mode(lengths) if len(lengths) > 1 and lengths[0] > 1 and median_low(lengths) > 1 else 1


def tries(lines: Iterable[HealthLine], usual: int) -> Iterator[int]:
    """For successive lines with one step number: how many of them each try at that step wrote."""
    length, begun, spiked, last = 0, {(0, 0)}, False, None
    for line in lines:
        if last is not None and not _continues(last, line, begun, spiked=spiked, short=length < usual):
            yield length
            length, begun, spiked = 0, {(0, 0)}, False
        begun |= {(step.epoch, step.mini_batch) for step in line.steps}
        length, spiked, last = length + 1, spiked or any(step.spike for step in line.steps), line
    yield length


def as_one(parts: list[HealthLine]) -> HealthLine:
    if len(parts) == 1:
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part.metrics)
    return replace(
        parts[-1],
        metrics={name: _combined(name, [part.metrics.get(name) for part in parts]) for name in names},
        steps=[now for _, now in _numbered(parts)],
        warnings=[each for part in parts for each in part.warnings],
        spike_causes=[each for part in parts for each in part.spike_causes],
        setup=next((part.setup for part in reversed(parts) if part.setup), None),
        profile=next((part.profile for part in reversed(parts) if part.profile), None),
    )


def renumber(stored: Sequence[OfOneStep], joined: Iterable[list[HealthLine]]) -> None:
    """Give records or profiles, sorted by time, the mini-batch of the joined step that has their norm."""
    renumbered = defaultdict(list)
    for parts in joined:
        for written, now in _numbered(parts):
            renumbered[parts[0].global_step, written.epoch, written.mini_batch].append(now)
    taken: set[int] = set()
    for each in reversed(stored):
        alike = [step for step in renumbered.get(each.update, ()) if _same_norm(step.grad_norm, each.grad_norm)]
        if alike:
            step = next((step for step in reversed(alike) if id(step) not in taken), alike[0])
            taken.add(id(step))
            each.mini_batch = step.mini_batch


def _continues(last: HealthLine, line: HealthLine, begun: set[tuple[int, int]], *, spiked: bool, short: bool) -> bool:
    if last.attempt != line.attempt:
        return False
    if line.steps and (line.steps[0].epoch, line.steps[0].mini_batch) not in begun:
        return True
    before, after = last.metrics.get(_TOTAL), line.metrics.get(_TOTAL)
    if before is not None and after is not None and spiked:
        return after == before + sum(step.spike for step in line.steps)  # a checkpoint from before would lack them
    return short


def _numbered(parts: list[HealthLine]) -> Iterator[tuple[OptimizerStep, OptimizerStep]]:
    """Each optimizer step as it was written, and with its number in the joined line."""
    in_epoch = Counter[int]()
    for step in (step for part in parts for step in part.steps):
        yield step, replace(step, mini_batch=in_epoch[step.epoch])
        in_epoch[step.epoch] += 1


def _combined(name: str, values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return known[-1] if name in _LATEST else sum(known) / (1 if name in _SUMMED else len(known))


def _same_norm(logged: float | None, stored: float) -> bool:
    if logged is None:
        return False
    return math.isclose(logged, stored, rel_tol=1e-4) or not (math.isfinite(logged) or math.isfinite(stored))

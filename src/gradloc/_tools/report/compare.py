"""Find at which step, and in what, two runs first part."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from gradloc._record import HealthLine
from gradloc._tools.report import glossary, words
from gradloc._tools.report.load import Run

# The other metrics tell of GradLoc's own work, or are quotients of noisy numbers.
_OF_TRAINING = tuple(
    f"gradloc/{name}"
    for name in ("health/", "grad_norm", "discrepancy/std", "update/policy_shift", "pipeline/pass_gap")
)
_ROUNDING, _NEGLIGIBLE = 1e-4, 1e-5  # Smaller differences, relative and absolute, are those of arithmetic.
# Two curves have parted once one stays on the same side of the other for this many steps, by more than this part of
# the larger, and by more than this many of the changes that they made from step to step until then.
_STAYS, _GAP, _CHANGES = 5, 0.25, 3
_HISTORY = 20
_MOST_NAMED = 3


@dataclass(frozen=True)
class Parting:
    """`step` is None if the runs do not part."""

    step: int | None
    sentences: list[str]


@dataclass(frozen=True)
class _Difference:
    step: int
    metric: str
    values: tuple[float, float]

    @property
    def size(self) -> float:
        a, b = self.values
        return abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a - b) else math.inf

    def __str__(self) -> str:
        name = glossary.metric(self.metric)[0]
        a, b = map(words.number, self.values)
        a, b = (f"{value:.6g}" for value in self.values) if a == b else (a, b)
        return f"{name[0].lower()}{name[1:]} ({a} against {b})"


def parting(first: Run, second: Run) -> Parting:
    """Runs with one seed agree exactly until they part. Others never do, and part when their gap outgrows noise."""
    theirs = {line.global_step: line for line in second.health}
    pairs = [(line, theirs[line.global_step]) for line in first.health if line.global_step in theirs]
    logged = [{name for line in run.health for name in line.metrics} for run in (first, second)]
    metrics = sorted(name for name in logged[0] & logged[1] if name.startswith(_OF_TRAINING))
    if not pairs or not metrics:
        return Parting(None, ["The health logs have no step and metric in common, so the runs cannot be compared."])
    shared = words.steps(pairs[0][0].global_step, pairs[-1][0].global_step)
    exact = next(filter(None, (list(_differences(*pair, metrics)) for pair in pairs)), None)
    if exact is None:
        return Parting(None, [f"The runs do not part: they log the same numbers in {shared}, which is all they share."])

    clear = sorted(filter(None, (_beyond_noise(pairs, name) for name in metrics)), key=lambda d: (d.step, -d.size))
    later = [f"{each} at step {each.step}" for each in clear[:_MOST_NAMED]]
    if exact[0].step > pairs[0][0].global_step:
        exact.sort(key=lambda each: -each.size)
        said = f"The runs first part at step {exact[0].step}, in {_listed(exact)}."
        after = f"The gap outgrows the noise in {', then in '.join(later)}." if later else "The gap stays within noise."
        return Parting(exact[0].step, [said, f"Until then they log the same numbers. {after}"])
    seeds = "Their numbers are never exactly the same, so a gap counts only once it outgrows the noise."
    if not clear:
        return Parting(None, [f"The runs do not part in {shared}, which is all they share.", seeds])
    said = f"The runs first part at step {clear[0].step}, in {clear[0]}."
    return Parting(clear[0].step, [said, *([f"Next come {' and '.join(later[1:])}."] if later[1:] else []), seeds])


def _listed(differences: Sequence[_Difference]) -> str:
    more = len(differences) - _MOST_NAMED
    return ", ".join(map(str, differences[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")


def _differences(a: HealthLine, b: HealthLine, metrics: Sequence[str]) -> Iterator[_Difference]:
    for name in metrics:
        x, y = a.metrics.get(name), b.metrics.get(name)
        if x is None or y is None or (math.isnan(x) and math.isnan(y)):
            continue
        if not math.isclose(x, y, rel_tol=_ROUNDING, abs_tol=_NEGLIGIBLE):
            yield _Difference(a.global_step, name, (x, y))


def _beyond_noise(pairs: Sequence[tuple[HealthLine, HealthLine]], metric: str) -> _Difference | None:
    steps, xs, ys = list[int](), list[float](), list[float]()
    broken = None
    for a, b in pairs:
        x, y = a.metrics.get(metric), b.metrics.get(metric)
        if x is None or y is None:
            continue
        if math.isfinite(x) != math.isfinite(y):
            broken = _Difference(a.global_step, metric, (x, y))
            break
        if math.isfinite(x):
            steps.append(a.global_step)
            xs.append(x)
            ys.append(y)
    streak, side = 0, False
    for end, (x, y) in enumerate(zip(xs, ys, strict=True), start=1):
        wide = abs(x - y) > max(_GAP * max(abs(x), abs(y)), _NEGLIGIBLE)
        streak, side = (streak + 1 if side == (x > y) else 1) if wide else 0, x > y
        if streak >= _STAYS:
            start = end - _STAYS
            gap = min(abs(xs[index] - ys[index]) for index in range(start, end))
            if gap > _CHANGES * max(_change(xs, start), _change(ys, start)):
                return _Difference(steps[start], metric, (xs[start], ys[start]))
    return broken


def _change(values: list[float], start: int) -> float:
    """A curve's usual change in one step, before `start`. Too early for that, the median ignores the jump itself."""
    if start >= _HISTORY // 2:
        return fmean(abs(b - a) for a, b in pairwise(values[max(start - _HISTORY, 0) : start]))
    return median(abs(b - a) for a, b in pairwise(values[:_HISTORY]))

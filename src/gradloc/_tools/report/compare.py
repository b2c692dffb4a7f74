"""Find at which step, and in what, two runs first part."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median

from gradloc._tools.report import glossary, words
from gradloc._tools.report.run import Run

# The other metrics tell of GradLoc's own work, or are quotients of noisy numbers.
_OF_TRAINING = {
    *("reward", "reward_std", "validation", "entropy", "entropy_coefficient", "length", "truncated_share", "kl"),
    *("equal_reward_share", "advantage_size", "nonfinite_old_log_probs", "grad_norm", "ratio_std", "policy_shift"),
    *("pass_gap", "gap", "gap_kl", "probability_gap", "importance_weight", "update_kl", "estimated_kl", "clip_share"),
}
_OF_HEALTH = ("gradloc/health/", "reward_part/", "source_reward/")
_ROUNDING, _NEGLIGIBLE = 1e-4, 1e-5  # Smaller differences, relative and absolute, are those of arithmetic.
# Two curves have parted once one stays on the same side of the other for this many steps, by more than this part of
# the larger, and by more than this many of the changes that they made from step to step until then.
_STAYS, _GAP, _CHANGES = 5, 0.25, 3
_FOR_LONG = 15  # So many steps on one side are no chance, however noisy the curves are
_HISTORY = 20
_MOST_NAMED = 3


@dataclass(frozen=True)
class Parting:
    """`step` is None if the runs do not part."""

    step: int | None
    sentences: list[str]


@dataclass(frozen=True)
class _Pair:
    """One metric of both runs, at the steps at which both have it."""

    metric: str
    steps: "array[int]"
    first: "array[float]"
    second: "array[float]"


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
        return f"{name if name[:2].isupper() else name[0].lower() + name[1:]} ({a} against {b})"


def parting(first: Run, second: Run) -> Parting:
    """Runs with one seed agree exactly until they part. Others never do, and part when their gap outgrows noise."""
    pairs = _pairs(first, second)
    if not pairs:
        return Parting(None, ["The logs have no step and metric in common, so the runs cannot be compared."])
    start = min(pair.steps[0] for pair in pairs)
    shared = words.steps(start, max(pair.steps[-1] for pair in pairs))
    differing = list(filter(None, map(_first_difference, pairs)))
    earliest = min((each.step for each in differing), default=None)
    exact = [each for each in differing if each.step == earliest]
    if not exact:
        return Parting(None, [f"The runs do not part: they log the same numbers in {shared}, which is all they share."])

    clear = sorted(filter(None, map(_beyond_noise, pairs)), key=lambda d: (d.step, -d.size))
    later = [f"{each} at step {each.step}" for each in clear[:_MOST_NAMED]]
    if exact[0].step > start:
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


def _pairs(first: Run, second: Run) -> list[_Pair]:
    """One for each metric of training that both runs have at some step."""
    found: dict[str, _Pair] = {}
    theirs = iter(second.log.rows)
    other = next(theirs, None)
    for row in first.log.rows:
        while other is not None and other.step < row.step:
            other = next(theirs, None)
        if other is None or other.step != row.step:
            continue
        a, b = glossary.series(row), glossary.series(other)
        for name in (name for name in a if name in b and (name in _OF_TRAINING or name.startswith(_OF_HEALTH))):
            pair = found.get(name) or found.setdefault(name, _Pair(name, array("q"), array("d"), array("d")))
            pair.steps.append(row.step)
            pair.first.append(a[name])
            pair.second.append(b[name])
    return [found[name] for name in sorted(found)]


def _first_difference(pair: _Pair) -> _Difference | None:
    for step, x, y in zip(pair.steps, pair.first, pair.second, strict=True):
        if not (math.isnan(x) and math.isnan(y)) and not math.isclose(x, y, rel_tol=_ROUNDING, abs_tol=_NEGLIGIBLE):
            return _Difference(step, pair.metric, (x, y))
    return None


def _beyond_noise(pair: _Pair) -> _Difference | None:
    steps, xs, ys = list[int](), list[float](), list[float]()
    broken, metric = None, pair.metric
    for step, x, y in zip(pair.steps, pair.first, pair.second, strict=True):
        if math.isfinite(x) != math.isfinite(y):
            broken = _Difference(step, metric, (x, y))
            break
        if math.isfinite(x):
            steps.append(step)
            xs.append(x)
            ys.append(y)
    streak, side = 0, False
    for end, (x, y) in enumerate(zip(xs, ys, strict=True), start=1):
        wide = abs(x - y) > max(_GAP * max(abs(x), abs(y)), _NEGLIGIBLE)
        streak, side = (streak + 1 if side == (x > y) else 1) if wide else 0, x > y
        if streak >= _STAYS:
            start = end - _STAYS
            gap = min(abs(xs[index] - ys[index]) for index in range(start, end))
            if streak >= _FOR_LONG or gap > _CHANGES * max(_change(xs, start), _change(ys, start)):
                start = _began(xs[:end], ys[:end])
                return _Difference(steps[start], metric, (xs[start], ys[start]))
    return broken


def _began(xs: list[float], ys: list[float]) -> int:
    """Where the gap at their end began. Noise can hide it for long, so this looks back from where it became sure.

    It is the start of the stretch that most exceeds half of that gap, as a part of the larger value.
    """
    gaps = [(x - y) / max(abs(x), abs(y), _NEGLIGIBLE) for x, y in zip(xs, ys, strict=True)]
    level = median(gaps[-_STAYS:])
    sums = list(accumulate(gap / level - 1 / 2 for gap in reversed(gaps)))
    return len(gaps) - 1 - sums.index(max(sums))


def _change(values: list[float], start: int) -> float:
    """A curve's usual change in one step, before `start`. Too early for that, the median ignores the jump itself."""
    if start >= _HISTORY // 2:
        return fmean(abs(b - a) for a, b in pairwise(values[max(start - _HISTORY, 0) : start]))
    return median(abs(b - a) for a, b in pairwise(values[:_HISTORY]))

"""When a gradient norm is a spike. docs/threshold.md gives the rules, and docs/study.md their record."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from statistics import median
from typing import Any

from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._detect.step_sums import StepSums

_KEPT, _COMPARED, _FEWEST_ALIKE = 128, 32, 4
# The learnt limit is this many robust deviations above the median, on a log scale, but within these multiples of it.
# The upper one leaves room under a tenfold spike. Before a step has enough like it, only the last one is safe.
_DEVIATIONS, _LEAST_MARGIN, _MOST_MARGIN, _UNFAMILIAR_MARGIN = 5.0, 3.0, 5.0, 10.0
# A gradient that rests on n tokens varies by up to 1 + this / sqrt(n) beyond that of a large batch. Once the backward
# signal has accounted for its steepest tokens, 1 + this / n is left.
_FEW_TOKENS = 6.0
# Steep tokens give the norm a tail like a power law's. If the largest of n steps was m times the usual, then one in
# about n^2 is m^2 times that. Ordinary steps join the history, so without a bound the tail could lift itself for ever.
_LONGEST_TAIL = 10 * _MOST_MARGIN
# Half of all healthy steps lie above the usual norm. Whatever else has grown, one that is not twice that passes.
_LEAST_RISE = 2.0
# Multiples of the clip limit: a spike even with nothing to compare it to; worth a look at once; and if it lasts.
_ABSURD, _FAR_ABOVE_CLIP, _ABOVE_CLIP = 1000.0, 100.0, 10.0

MOST_WITHHELD = 5
"""Under `auto`, the most finite steps in a row that are withheld without a culprit."""


@dataclass(frozen=True)
class Limits:
    """Infinite while there is nothing to judge by."""

    tau: float = math.inf
    norm: float = math.inf
    learnt: bool = True  # False during the warm-up


@dataclass(frozen=True)
class Judgement:
    """`kind` is quiet, ordinary, spike, or one of two that a search has to settle.

    An audit is no spike by the run's own standard, but far above the clip limit. A doubtful step is ordinary if a few
    tokens hold its excess, and a spike if the whole gradient has grown.
    """

    kind: str
    limits: Limits


@dataclass(frozen=True)
class _Seen:
    """One step of the history. The levels are logs of its norm over its two scales."""

    level: float
    level_if_equal: float
    epoch: int
    length: float  # of its mean row
    norm: float
    advantage: float
    multiplier: float
    bulk: float  # this and the next as in `StepSums`
    top: float = 0.0


class Trigger:
    """A pinned tau, or a limit learnt from the recent steps that are like this one.

    A spike that the aggregation weights cause would raise its own limit. So there is a second level that ignores how
    the weights are spread, and the lower of the two limits counts.
    """

    def __init__(self, threshold: float | str | None, warmup_steps: int) -> None:
        self._pinned = None if threshold is None or isinstance(threshold, str) else float(threshold)
        self._warmup_steps = warmup_steps
        self._history: deque[_Seen] = deque(maxlen=max(_KEPT, warmup_steps))
        self._advantages: deque[float] = deque(maxlen=_COMPARED)
        self._inherited: list[list[float]] = []  # the levels of a version 1 state, which had another scale
        self._unexplained: deque[_Seen | None] = deque(maxlen=2 * MOST_WITHHELD)  # None for any other step
        self._audited: float | None = None
        self._lowest: float | None = None

    @property
    def learns(self) -> bool:
        return self._pinned is None

    @property
    def usual_advantage(self) -> float:
        """The size of the larger advantages in recent steps. It is 1 until there were real ones, and never more."""
        return min(median(self._advantages), 1.0) if self._advantages else 1.0

    def judge(self, norm: float, sums: StepSums, epoch: int, clip: float | None) -> Judgement:
        if self._pinned is not None:
            limits = Limits(self._pinned, self._pinned * math.sqrt(sums.weight_sq) if sums.tokens else math.inf)
            return Judgement("quiet" if math.isfinite(norm) and norm <= limits.norm else "spike", limits)
        seen = self._see(norm, sums, epoch)
        warm, clip = len(self._history) >= self._warmup_steps, (clip or math.inf) * max(sums.weight, 1)
        limit, most_ordinary, most_doubtful = self._limit(seen, sums, warm)
        if not warm and self._lowest is None:
            limit, most_doubtful = min(limit, _ABSURD * clip), min(most_doubtful, _ABSURD * clip)
        # Tau counts the tokens that have an advantage, but no fewer than a sixteenth of all.
        unit = math.sqrt(max(sums.active_weight_sq, sums.weight_sq / 16)) / self._unusual_spread(seen)
        limits = Limits(limit / unit if 0 < unit < math.inf else math.inf, limit, warm)
        if not math.isfinite(norm):
            return Judgement("spike", limits)
        if norm > limit:
            kind = "spike" if norm > most_doubtful else "doubtful" if norm > most_ordinary else "ordinary"
            return Judgement(kind, limits)
        if self._needs_audit(norm, clip, warm):
            self._audited = norm
            return Judgement("audit", Limits(_ABOVE_CLIP * clip / (unit or 1), _ABOVE_CLIP * clip, False))
        return Judgement("quiet", limits)

    def learn(self, norm: float, sums: StepSums, epoch: int) -> None:
        """Take in a step that was no spike, or what a spike's culprits left of it."""
        if (seen := self._see(norm, sums, epoch)) is None:
            return
        self._unexplained.append(None)
        self._add(seen)
        if sums.large_advantage >= NEGLIGIBLE_ADVANTAGE:
            self._advantages.append(sums.large_advantage)

    def learn_unexplained(
        self, norm: float, sums: StepSums, epoch: int, *, conclusive: bool = True, at_once: bool = False
    ) -> float | None:
        """Take in a spike that has no culprit. If half of the recent steps were such, theirs is the run's new level.

        Args:
            conclusive: whether it was searched. The level never moves on a spike that was not.
            at_once: move the level whatever the recent steps were.

        Returns:
            The factor by which the level has then moved; infinite if there was none before.
        """
        if not self.learns or (seen := self._see(norm, sums, epoch)) is None:
            return None
        self._unexplained.append(seen)
        spikes = [each for each in self._unexplained if each is not None]
        if not (at_once or (conclusive and len(spikes) >= MOST_WITHHELD)):
            return None
        jump = math.inf
        if self._history:  # moving it as a whole keeps the differences between epochs and lengths
            jump = median(
                each.level_if_equal - median(old.level_if_equal for old in self._alike(each)[0]) for each in spikes
            )
            now, before = _tops(spikes), _tops(self._alike(seen)[0])
            moved = [
                replace(
                    old,
                    level=old.level + jump,
                    level_if_equal=old.level_if_equal + jump,
                    norm=old.norm * math.exp(jump),
                    top=old.top * math.exp(median(now) - median(before)) if now and before else 0.0,
                )
                for old in self._history
            ]
            self._history = deque(moved, maxlen=self._history.maxlen)
        for each in spikes:
            self._add(each)
        if self._lowest is None:
            self._lowest = self._level()
        self._unexplained.clear()
        self._audited = norm
        return math.exp(jump)

    def rise(self) -> float | None:
        """The present level over the lowest that the run has had."""
        return None if self._lowest is None else math.exp(self._level() - self._lowest)

    def _level(self) -> float:
        recent = [each for each in self._history if each.epoch == 0][-16:] or list(self._history)[-16:]
        return median(each.level for each in recent)

    def _add(self, seen: _Seen) -> None:
        self._history.append(seen)
        if len(self._history) >= self._warmup_steps:
            self._lowest = self._level() if self._lowest is None else min(self._lowest, self._level())

    def _see(self, norm: float, sums: StepSums, epoch: int) -> _Seen | None:
        """None for a step that says nothing about others: it has no gradient, or its advantages are rounding noise."""
        if not sums.tokens or not 0 < min(sums.scales) < math.inf:
            return None
        small = sums.large_advantage < NEGLIGIBLE_ADVANTAGE * self.usual_advantage
        if small and (self._advantages or sums.one_signed or not sums.advantage_2):
            return None
        logs = [math.log(norm / scale) if 0 < norm < math.inf else math.nan for scale in sums.scales]
        seen = _Seen(logs[0], logs[1], min(epoch, 3), sums.tokens / sums.rows, norm, *sums.factors, sums.bulk, sums.top)
        if self._inherited and sums.active_weight_sq:
            old_scale = math.sqrt(sums.active_weight_sq)
            change, inherited, self._inherited = math.log(old_scale / sums.scales[0]), self._inherited, []
            for level, if_equal in inherited:
                like = replace(seen, advantage=1.0, multiplier=1.0, bulk=0.0, top=0.0, norm=math.exp(level) * old_scale)
                self._add(replace(like, level=level + change, level_if_equal=if_equal + change))
        return seen if all(map(math.isfinite, astuple(seen))) else None

    def _alike(self, seen: _Seen) -> tuple[list[_Seen], bool]:
        """The latest steps of the same epoch whose rows are about as long; and whether there were enough of those."""
        same_epoch = [each for each in self._history if each.epoch == seen.epoch]
        alike = [each for each in same_epoch if 0.5 <= each.length / seen.length <= 2]
        for steps in (alike, same_epoch):
            if len(steps) >= min(_FEWEST_ALIKE, self._warmup_steps):
                return steps[-_COMPARED:], steps is alike
        return list(self._history)[-_COMPARED:], False

    def _limit(self, seen: _Seen | None, sums: StepSums, warm: bool) -> tuple[float, float, float]:
        """The limit, and the norms up to which this step would still be ordinary, and doubtful."""
        if not self._history:
            return math.inf, 0.0, 0.0
        if seen is None:  # whatever its scale, it may be as large as a usual step is
            margin = _MOST_MARGIN if warm else _UNFAMILIAR_MARGIN
            return margin * median(each.norm for each in self._history), 0.0, 0.0
        steps, familiar = self._alike(seen)
        levels = [[each.level for each in steps], [each.level_if_equal for each in steps]]
        usual = [math.exp(median(logs)) * scale for logs, scale in zip(levels, sums.scales, strict=True)]
        margins = [_margin(logs) if warm and familiar else _UNFAMILIAR_MARGIN for logs in levels]
        limit = min(norm * margin for norm, margin in zip(usual, margins, strict=True))
        # Steep tokens make the norm vary, and hide a rise. They change neither the last layers nor the loads.
        usual_factors, least = self._has_usual_factors(seen), _LEAST_RISE * min(usual)
        grown = max(_excess(seen.top, _tops(steps)), 0 if usual_factors else sums.load / _MOST_MARGIN)
        if warm and familiar and grown > 1:
            return max(seen.norm / grown, least) if least < seen.norm <= limit else limit, 0.0, 0.0
        if not usual_factors:
            return limit, 0.0, 0.0
        widest, count = max(*margins, _MOST_MARGIN), sums.effective_tokens
        shown = most = min(usual) * (1 + _FEW_TOKENS / math.sqrt(count))
        if seen.bulk and (bulks := [math.exp(each.level) / each.bulk for each in steps if each.bulk]):
            shown = min(most, median(bulks) * seen.bulk * sums.scales[0] * (1 + _FEW_TOKENS / count))
        centre = median(levels[0])
        largest = max((each.level for each in self._history if each.epoch == seen.epoch), default=centre)
        tail = math.exp(min(2 * (largest - centre), math.log(_LONGEST_TAIL)))
        return limit, widest * shown, max(widest * most, tail * min(usual))

    def _has_usual_factors(self, seen: _Seen) -> bool:
        """Whether its advantages, its ratios and the spread of its weights are what this run's ordinary steps have."""

        def factors(step: _Seen) -> tuple[float, float, float]:
            return step.advantage, step.multiplier, math.exp(step.level_if_equal - step.level)

        # Even if none has been seen yet, a group's only right answer is usual, and so is a ratio up to the dual clip.
        floors = _MOST_MARGIN * self.usual_advantage, _MOST_MARGIN, 0
        columns = zip(*map(factors, self._history), strict=True)
        return all(
            own <= max(floor, 2 * median(earlier), 1.5 * sorted(earlier)[len(earlier) * 49 // 50])
            for own, floor, earlier in zip(factors(seen), floors, columns, strict=True)
        )

    def _unusual_spread(self, seen: _Seen | None) -> float:
        """How much more uneven than usual its weights are. That must not lower tau, or ordinary tokens are above it."""
        if seen is None or not self._history:
            return 1.0
        usual = median(each.level_if_equal - each.level for each in self._alike(seen)[0])
        return max(math.exp(seen.level_if_equal - seen.level - usual), 1.0)

    def _needs_audit(self, norm: float, clip: float, warm: bool) -> bool:
        if self._audited is not None and (warm or norm / self._audited > 1 / _FAR_ABOVE_CLIP):
            return False
        recent = [each.norm for each in self._history][-8:]
        lasting = len(recent) == 8 and min(median(recent), norm) > _ABOVE_CLIP * clip
        return lasting or (not warm and norm > _FAR_ABOVE_CLIP * clip)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": [astuple(each) for each in self._history],
            "unexplained": [each and astuple(each) for each in self._unexplained],
            "advantages": list(self._advantages),
            "history": self._inherited,
            "audited": self._audited,
            "lowest": self._lowest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history.extend(_Seen(*each) for each in state.get("steps", ()))
        self._unexplained.extend(each and _Seen(*each) for each in state.get("unexplained", ()))
        self._advantages.extend(each for each in map(float, state["advantages"]) if each >= NEGLIGIBLE_ADVANTAGE)
        self._inherited = [[float(level), float(if_equal)] for level, if_equal in state["history"]]
        self._audited, self._lowest = state.get("audited"), state.get("lowest")


def _margin(logs: list[float]) -> float:
    return min(max(_spread(logs), _LEAST_MARGIN), _MOST_MARGIN)


def _tops(steps: Iterable[_Seen]) -> list[float]:
    """The logs of those that are known."""
    return [math.log(each.top) for each in steps if each.top]


def _excess(own: float, logs: list[float]) -> float:
    """A value over the most that earlier ones allow. The more they vary, the more they allow."""
    return own / math.exp(median(logs)) / max(_spread(logs), _MOST_MARGIN) if len(logs) >= _FEWEST_ALIKE else 0.0


def _spread(logs: list[float]) -> float:
    centre = median(logs)
    deviation = 1.4826 * median(abs(value - centre) for value in logs)  # that of a normal distribution
    return math.exp(min(_DEVIATIONS * deviation, 10))

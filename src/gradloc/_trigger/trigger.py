"""When a gradient norm is a spike. docs/threshold.md gives the rules, and docs/study.md their record."""

import math
from collections import deque
from dataclasses import astuple, dataclass, replace
from statistics import median
from typing import Any

from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._diagnose.evidence import Evidence
from gradloc._measure.step_sums import StepSums
from gradloc._trigger.bounds import (
    FEWEST_ALIKE,
    LEAST_MARGIN,
    MOST_MARGIN,
    UNFAMILIAR_MARGIN,
    Bounds,
    Past,
    Seen,
    bounds_of,
    tops,
)
from gradloc._trigger.estimator import Estimator

_KEPT, _COMPARED = 128, 32
# Repeats of a token count as one, and this many such are a few.
_FEW_KINDS = 3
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
    """`kind` is quiet, ordinary, spike, or one of two that extra passes have to settle.

    An audit is no spike by the run's own standard, but far above the clip limit. A doubtful step is ordinary if its
    gradient is the true slope of a model with sound inputs, and is no larger than `spread_limit` without its few
    largest tokens.
    """

    kind: str
    limits: Limits
    spread_limit: float = math.inf
    advantage_excess: float = 0.0  # over the most that the estimator can give, if that is known


def settled(judgement: Judgement, norm: float, evidence: Evidence) -> Judgement:
    """A doubtful step, after its sweep. If that failed, nothing has cleared the step."""
    if (profile := evidence.profile) is None or evidence.faulty_input:
        return replace(judgement, kind="spike")
    kinds = profile.facets.get("token", [])[:_FEW_KINDS]
    few = max(sum(each.share for each in profile.tokens), sum(each.share for each in kinds))
    # What the backward pass alone has grown by the least margin has a total of a third. A bent sweep loses less.
    ordinary = profile.total >= 1 / 2 and norm**2 * (1 - few / profile.total) <= judgement.spread_limit**2
    return replace(judgement, kind="ordinary" if ordinary else "spike")


class Trigger:
    """A pinned tau, or a limit learnt from the recent steps that are like this one.

    A spike that the aggregation weights cause would raise its own limit. So there is a second level that ignores how
    the weights are spread, and the lower of the two limits counts.
    """

    def __init__(self, threshold: float | str | None, warmup_steps: int, *, may_sweep: bool) -> None:
        # A doubt that a sweep settles costs no update, so less is enough to raise it.
        self._top_margin = LEAST_MARGIN if may_sweep else MOST_MARGIN
        self._pinned = None if threshold is None or isinstance(threshold, str) else float(threshold)
        self._warmup_steps = warmup_steps
        self._history: deque[Seen] = deque(maxlen=max(_KEPT, warmup_steps))
        self._advantages: deque[float] = deque(maxlen=_COMPARED)
        self._inherited: list[list[float]] = []  # the levels of a version 1 state, which had another scale
        self._unexplained: deque[Seen | None] = deque(maxlen=2 * MOST_WITHHELD)  # None for any other step
        self._audited: float | None = None
        self._lowest: float | None = None
        self._lowest_norm = math.inf
        self.estimator = Estimator()

    @property
    def learns(self) -> bool:
        return self._pinned is None

    @property
    def usual_advantage(self) -> float:
        """The size of the larger advantages in recent steps. It is 1 until there were real ones, and never more."""
        return min(median(self._advantages), 1.0) if self._advantages else 1.0

    def judge(self, norm: float, sums: StepSums, epoch: int, clip: float | None, group_size: int) -> Judgement:
        if self._pinned is not None:
            limits = Limits(self._pinned, self._pinned * math.sqrt(sums.weight_sq) if sums.tokens else math.inf)
            return Judgement("quiet" if math.isfinite(norm) and norm <= limits.norm else "spike", limits)
        seen = self._see(norm, sums, epoch)
        warm, clip = len(self._history) >= self._warmup_steps, (clip or math.inf) * max(sums.weight, 1)
        accepted = max((each.advantage_length for each in self._history), default=0)
        excess = self.estimator.excess(sums, group_size, accepted)
        bounds = self._bounds(seen, sums, warm, excess)
        if not warm and self._lowest is None:
            bounds = Bounds(*(min(each, _ABSURD * clip) for each in bounds))
        limit = bounds.limit
        # Tau counts the tokens that have an advantage, but no fewer than a sixteenth of all.
        unit = math.sqrt(max(sums.active_weight_sq, sums.weight_sq / 16)) / self._unusual_spread(seen)
        limits = Limits(limit / unit if 0 < unit < math.inf else math.inf, limit, warm)
        if not math.isfinite(norm):
            return Judgement("spike", limits)
        if norm > limit:
            kind = "spike" if norm > bounds.doubtful else "doubtful" if norm > bounds.ordinary else "ordinary"
            return Judgement(kind, limits, bounds.spread, excess or 0)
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
            now, before = tops(spikes), tops(self._alike(seen)[0])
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
        self._note_lowest()
        self._unexplained.clear()
        self._audited = norm
        return math.exp(jump)

    def rise(self) -> float | None:
        """How far the norm has climbed from the run's lowest: by itself, or against what is expected, if that is less.

        As a policy grows sure, it is expected to have ever less of a gradient. That is no climb.
        """
        if self._lowest is None:
            return None
        level, norm = self._present()
        return min(math.exp(level - self._lowest), norm / min(self._lowest_norm, norm))

    def _present(self) -> tuple[float, float]:
        recent = [each for each in self._history if each.epoch == 0][-16:] or list(self._history)[-16:]
        return median(each.level for each in recent), median(each.norm for each in recent)

    def _note_lowest(self) -> None:
        level, norm = self._present()
        self._lowest = level if self._lowest is None else min(self._lowest, level)
        self._lowest_norm = min(self._lowest_norm, norm)

    def _add(self, seen: Seen) -> None:
        self._history.append(seen)
        if len(self._history) >= self._warmup_steps:
            self._note_lowest()

    def _see(self, norm: float, sums: StepSums, epoch: int) -> Seen | None:
        """None for a step that says nothing about others: it has no gradient, or its advantages are rounding noise."""
        if not sums.tokens or not 0 < min(sums.scales) < math.inf:
            return None
        small = sums.large_advantage < NEGLIGIBLE_ADVANTAGE * self.usual_advantage
        if small and (self._advantages or sums.one_signed or not sums.advantage_2):
            return None
        logs = [math.log(norm / scale) if 0 < norm < math.inf else math.nan for scale in sums.scales]
        shape = *sums.factors, sums.bulk, sums.top, sums.advantage_length
        seen = Seen(logs[0], logs[1], min(epoch, 3), sums.tokens / sums.rows, norm, *shape)
        if self._inherited and sums.active_weight_sq:
            old_scale = math.sqrt(sums.active_weight_sq)
            change, inherited, self._inherited = math.log(old_scale / sums.scales[0]), self._inherited, []
            for level, if_equal in inherited:
                like = replace(seen, advantage=1.0, multiplier=1.0, bulk=0.0, top=0.0, norm=math.exp(level) * old_scale)
                self._add(replace(like, level=level + change, level_if_equal=if_equal + change))
        return seen if all(map(math.isfinite, astuple(seen))) else None

    def _alike(self, seen: Seen) -> tuple[list[Seen], bool]:
        """The latest steps of the same epoch whose rows are about as long; and whether there were enough of those."""
        same_epoch = [each for each in self._history if each.epoch == seen.epoch]
        alike = [each for each in same_epoch if 0.5 <= each.length / seen.length <= 2]
        for steps in (alike, same_epoch):
            if len(steps) >= min(FEWEST_ALIKE, self._warmup_steps):
                return steps[-_COMPARED:], steps is alike
        return list(self._history)[-_COMPARED:], False

    def _bounds(self, seen: Seen | None, sums: StepSums, warm: bool, advantage_excess: float | None) -> Bounds:
        if not self._history:
            return Bounds(math.inf)
        if seen is None:  # whatever its scale, it may be as large as a usual step is
            return Bounds((MOST_MARGIN if warm else UNFAMILIAR_MARGIN) * median(each.norm for each in self._history))
        alike, enough = self._alike(seen)
        past = Past(
            history=self._history,
            alike=alike,
            familiar=warm and enough,
            usual_advantage=self.usual_advantage,
            advantage_excess=advantage_excess,
            top_margin=self._top_margin,
        )
        return bounds_of(seen, sums, past)

    def _unusual_spread(self, seen: Seen | None) -> float:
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
            "lowest_norm": self._lowest_norm,
            "rooms": self.estimator.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history.extend(Seen(*each) for each in state.get("steps", ()))
        self._unexplained.extend(each and Seen(*each) for each in state.get("unexplained", ()))
        self._advantages.extend(each for each in map(float, state["advantages"]) if each >= NEGLIGIBLE_ADVANTAGE)
        self._inherited = [[float(level), float(if_equal)] for level, if_equal in state["history"]]
        self._audited, self._lowest = state.get("audited"), state.get("lowest")
        self._lowest_norm = float(state.get("lowest_norm", math.inf))
        self.estimator.load_state_dict(state.get("rooms", {}))

"""A symptom that is a change of level: when it begins, how far it goes, and when it is over."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gradloc._diagnose.onset import onset
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.series import KEPT, PATIENCE, Curve
from gradloc._diagnose.trend import Trend, Window

UP, DOWN = 1, -1
_LEFT = 1 / 3  # a change is over once no more than this part of it is left, for this part of the time that it took
_RARE = "validation"  # the metric that a whole run may have only a few values of

Size = Callable[[Run, float, float], bool]
"""A test on the levels before and after."""


def never(run: Run, before: float, after: float) -> bool:
    return False


def always(run: Run, before: float, after: float) -> bool:
    return True


@dataclass(frozen=True)
class Shift:
    """Watches the first of its metrics that the log has. Any change must pass the test of `Trend`.

    Attributes:
        factor: the least one that is listed. Without it, the metric is followed by differences.
        listed: whether a change is large enough to be a symptom.
        matters: whether it is large enough to be an alarm.
    """

    metrics: tuple[str, ...]
    sign: int
    factor: float | None = None
    listed: Size = always
    matters: Size = never

    def __call__(self, run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
        if episode is not None:
            curve = run.curves[episode.metric]
            if curve.row == run.row:
                return self._follow(run, curve, episode)
            # A score that is taken rarely has no pace by which it could be late.
            return episode if run[episode.metric].values or episode.metric == _RARE else None
        for metric in self.metrics:
            if (curve := run.curves[metric]).row:
                return self._find(run, metric, curve, quiet_since) if curve.row == run.row else None
        return None

    def _find(self, run: Run, metric: str, curve: Curve, quiet_since: float) -> Episode | None:
        for earlier, now in self._changes(run, metric, curve.trend):
            if now.start <= quiet_since:  # it holds an episode that is over
                continue
            before, after = curve.plain(earlier.mean), curve.plain(now.mean)
            if self.listed(run, before, after):
                origin = int(max(2 * earlier.start - earlier.end - 1, quiet_since + 1))  # a short peak may be luck
                episode = Episode(metric, now.start, run.step, before, after, False, origin, self._surely(curve, now))
                return self._dated(run, curve, replace(episode, matters=self._matters(run, curve, episode)))
        return None

    def _changes(self, run: Run, metric: str, trend: Trend) -> Iterator[tuple[Window, Window]]:
        """The earlier and the present window of each change that the last value shows."""
        least = math.log(self.factor) if self.factor else 0.0
        for now in trend.fresh:
            if earlier := trend.left_behind(now, self.sign, least):
                yield earlier, now
        if metric == _RARE and self.sign == DOWN and (drop := trend.dropped(run.first_step, run.step)):
            yield drop

    def _follow(self, run: Run, curve: Curve, episode: Episode) -> Episode | None:
        before, after = _levels(curve, episode)
        back = True
        for now in curve.trend.fresh:
            if now.start < episode.since:
                break
            # A long window may be near the old level only through its first half, from before the worst.
            later_half_is_back, back = back, (now.mean - before) / (after - before) <= _LEFT
            if back:
                lasts = now.end - now.start >= _LEFT * (now.start - episode.since) or now.size >= KEPT
                if lasts and later_half_is_back and self.sign * (after - now.mean) > curve.trend.margin(now):
                    return None
            elif self.sign * now.mean > episode.surest < (surest := self._surely(curve, now)):
                episode.after, episode.surest = curve.plain(now.mean), surest
        # A mild change may have begun long before the one that it has now grown into.
        if not episode.matters and self._matters(run, curve, episode):
            return self._dated(run, curve, replace(episode, matters=True, seen=run.step))
        if abs((episode.after or 0) - (episode.before or 0)) <= 2 * episode.dated:
            return episode
        # A longer slope shows better where it began. But no later turn for the worse takes an alarm's onset back.
        dated = self._dated(run, curve, episode)
        return replace(episode, dated=dated.dated) if episode.matters and dated.since > episode.since else dated

    def _surely(self, curve: Curve, window: Window) -> float:
        return self.sign * window.mean - curve.trend.margin(window)

    def _matters(self, run: Run, curve: Curve, episode: Episode) -> bool:
        """The level after was picked for being far out, so half of its margin is taken off.

        Where a series runs away in bursts, every margin is wide. The median of its last values does not mind them.
        """
        after, before = (_levels(curve, episode)[1] + self.sign * episode.surest) / 2, episode.before or 0
        levels = curve.plain(after), run[episode.metric].level(PATIENCE)
        return any(self.matters(run, before, level) for level in levels)

    def _dated(self, run: Run, curve: Curve, episode: Episode) -> Episode:
        points, levels = curve.points(run.series[episode.metric], episode.origin), _levels(curve, episode)
        if self.sign == UP:  # by its logarithm, a series that starts near 0 would grow most in its first steps
            plain = [(step, curve.plain(level), count) for step, level, count in points]
            since = onset(plain, episode.before or 0, episode.after or 0)
        else:
            since = onset(points, *levels)
        # An alarm quotes the level just before its onset, since the one that it left may be far back, or lucky.
        last = [(level, count) for step, level, count in points if step < since][-PATIENCE:] or [(levels[0], 1)]
        before = sum(level * count for level, count in last) / sum(count for _, count in last)
        if episode.matters and (before - levels[0]) / (levels[1] - levels[0]) < 1 - _LEFT:
            episode = replace(episode, before=curve.plain(before))
        return replace(episode, since=since, dated=abs((episode.after or 0) - (episode.before or 0)))


def _levels(curve: Curve, episode: Episode) -> tuple[float, float]:
    before, after = episode.before or 0, episode.after or 0
    return (math.log(before), math.log(after)) if curve.by_factor else (before, after)

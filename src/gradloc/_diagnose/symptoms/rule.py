"""How a symptom is declared, and the sizes and sentences that several of them share."""

from collections.abc import Callable
from dataclasses import dataclass

from gradloc._diagnose.advice import Host, Option
from gradloc._diagnose.cause import lower_rate
from gradloc._diagnose.intake import NONFINITE, NORM
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.selection import pushers
from gradloc._diagnose.series import KEPT, PATIENCE
from gradloc._diagnose.shift import Shift
from gradloc._diagnose.wording import number
from gradloc._names import SymptomName
from gradloc._runlog.metrics import words_for

TENFOLD = 10.0
"""A change by this factor is beyond what learning does to the norm, in real runs and in the study."""
AGREES = 0.02
"""A gap under this many nats is nothing. It is about what rounding to bfloat16 gives in real runs."""
AGREES_IN_16_BITS = 0.15
"""Passes that batch their rows in another way differ by up to about 0.1 nats there, and mixtures of experts by most."""
CLEAR = 3.0  # a factor that is worth telling. Healthy runs reach it too
NAT = 1.0  # for each token: of entropy, it makes e times as many tokens likely; of KL, the policy is another model
MOST = 0.5  # of the responses, or of the steps
_GENTLER = 3  # without evidence of how much too high a learning rate is, the advice tries this much less

Watch = Callable[[Run, Episode | None, float], Episode | None]
"""From the episode so far, and the step at which the one before it ended: the episode as of this row, if any."""


@dataclass(frozen=True)
class SymptomRule:
    """One symptom.

    Attributes:
        needs: it is checked if the log has one of these metrics.
        words: its sentence, or a function that gives it.
        options: what to try or measure when no cause is known, best first.
        fails: the run has failed while it matters.
        company: it matters also when it comes together with one of these.
    """

    name: SymptomName
    needs: tuple[str, ...]
    watch: Watch
    words: str | Callable[[Run, Episode], str]
    options: Callable[[Host], tuple[Option, ...]]
    fails: bool = False
    company: tuple[SymptomName, ...] = ()

    def tell(self, run: Run, episode: Episode) -> str:
        return self._change(run, episode) + pushers(run, self.name)

    def _change(self, run: Run, episode: Episode) -> str:
        if callable(self.words):
            return self.words(run, episode)
        before, after = episode.before or 0, episode.after or 0
        return self.words.format(
            since=episode.since,
            what=words_for(logged_name(episode.metric)),
            before=number(before),
            after=number(after),
            factor=number(float(f"{after / before:.2g}")) if before else "",
        )


def logged_name(metric: str) -> str:
    """The metric of the log whose curve shows a series."""
    return "grad_norm" if metric in (NORM, NONFINITE) else metric


def in_words(text: str) -> Callable[[Host], tuple[Option, ...]]:
    return lambda host: (Option(text),)


def with_lower_rate(before: str, after: str) -> Callable[[Host], tuple[Option, ...]]:
    return lambda host: (lower_rate(host, _GENTLER, f"{before} try a third of the learning rate. {after}".strip()),)


FELL, ROSE = (f"From step {{since}} the {{what}} {verb} from {{before}} to {{after}}." for verb in ("fell", "rose"))
GREW = "From step {since} the {what} grew {factor}-fold, from {before} to {after}."


def or_from_the_start(shift: Shift, high: float, *, matters: bool) -> Watch:
    """A series that has been `high` all along has left no level, and yet is a symptom until it has halved."""
    [metric] = shift.metrics

    def watch(run: Run, episode: Episode | None, quiet_since: float) -> Episode | None:
        series = run[metric]
        if episode is not None and episode.before is None:
            return episode if series.level(PATIENCE) > high / 2 else None
        if (episode := shift(run, episode, quiet_since)) is None and series.last > high:
            level, since = series.level(2 * PATIENCE), series.began(lambda value: value > high / 2)
            if level > high and run.curves[metric].trend.count <= KEPT:
                return Episode(metric, int(max(since, quiet_since + 1)), run.step, None, level, matters)
        return episode

    return watch

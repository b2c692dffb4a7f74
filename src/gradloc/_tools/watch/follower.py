"""Read a run again and again, and find what its owner should hear of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gradloc._diagnose.judgement import ALARMS
from gradloc._runlog.errors import Unusable
from gradloc._tools.report import overview, words
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.run import Run
from gradloc._tools.watch.pace import Pace


@dataclass(frozen=True)
class Message:
    """A later one with the same `subject` outdates it. Its lines hold text from the log, and are not yet safe."""

    subject: str
    title: str
    lines: list[str]
    is_alarm: bool
    is_news: bool = True  # False for what is only printed


@dataclass(frozen=True)
class _Seen:
    end: tuple[int, int]  # the last step, and how many there are
    standing: tuple[str, str | None] | None = None  # None until the run is judged


class Follower:
    """Call `look` from time to time. Times are in seconds, on any one clock.

    Attributes:
        run: the one that grew last; None until a step has been read.
        obstacle: why the last look read no step, if it read none.
    """

    def __init__(self, path: Path, read: Callable[[], list[Run]], every: float, now: float) -> None:
        self._path, self._read = path.expanduser().absolute(), read
        self.pace = Pace(every, now)
        self.run: Run | None = None
        self.obstacle: str | None = None
        self.silent = False
        self._seen: dict[str, _Seen] = {}

    def look(self, now: float) -> list[Message]:
        messages, first = [], not self._seen
        try:
            runs = self._read()
            self.obstacle = None if runs[0].steps else words.summary(runs[0])
            for run in (run for run in reversed(runs) if run.steps):
                if first and run is not runs[0]:  # An earlier run of the folder is news only if it goes on.
                    self._seen[run.name] = _Seen(_end(run))
                else:
                    messages += self._take(run, now)
        except (Unusable, OSError) as error:  # A file is being replaced, or its file system is away for a moment.
            self.obstacle = str(error)
        over = self.run is not None and self.run.diagnosis.over
        if not (self.silent or over) and self.pace.is_silent(now):
            self.silent = True
            messages.append(self._silence(now))
        return messages

    def _take(self, run: Run, now: float) -> list[Message]:
        seen = self._seen.get(run.name)
        if seen and seen.end == _end(run):
            return []
        found = run.diagnosis
        resumed = seen and any(each.kind == "resume" and each.step > seen.end[0] for each in found.events)
        if seen is None or resumed or run.steps[-1] < seen.end[0]:
            self.pace.begin(run, now)
        else:
            self.pace.note_step(now)
        standing, before = (found.conclusion.state, found.conclusion.cause), seen.standing if seen else None
        self.run, self.silent, self._seen[run.name] = run, False, _Seen(_end(run), standing)
        if standing == before:
            return []
        # Nobody wants to be woken because a run has begun well.
        begins = before is None or before[0] == "too_early" and standing[0] == "healthy"
        return [self._conclusion(run, is_news=standing[0] in ALARMS or not (begins or standing[0] == "too_early"))]

    def _conclusion(self, run: Run, *, is_news: bool) -> Message:
        conclusion, back = run.diagnosis.conclusion, way_back(run)
        title = words.state(conclusion) + (f" ({conclusion.cause})" if conclusion.cause else "")
        lines = [f"{self._place(run)}, at step {run.steps[-1]:,}.", conclusion.explanation]
        if conclusion.advice.text:
            lines += [f"What to do: {conclusion.advice.text}", " ".join(words.paste(conclusion.advice))]
        if conclusion.cause:
            where = filter(None, (overview.last_good_step(conclusion), back.advice.text))
            lines += [" ".join(where), " ".join(words.paste(back.advice)), back.threat]
        return Message(f"run {run.name}", title, list(filter(None, lines)), conclusion.state in ALARMS, is_news)

    def _silence(self, now: float) -> Message:
        waited, usual, run = duration(self.pace.waited(now)), self.pace.usual, self.run
        if run is None:
            lines = [f"No step has been read in {self._path} for {waited}."]
        else:
            pace = f"It usually grows every {duration(usual)}." if usual else "How long a step takes is not known."
            lines = [f"{self._place(run)} has had no new step for {waited}, since step {run.steps[-1]:,}. {pace}"]
        lines += [self.obstacle] if self.obstacle else []
        lines.append("What to do: check whether the job still runs. It may hang, or it may have died or finished.")
        return Message("silence", "The log has gone silent", lines, is_alarm=True)

    def _place(self, run: Run) -> str:
        return f"{self._path}, run {run.name}" if run.shares_path else str(self._path)


def duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 2 * 3600 else (60, "min") if seconds >= 2 * 60 else (1, "s")
    return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"


def _end(run: Run) -> tuple[int, int]:
    return run.steps[-1], len(run.steps)

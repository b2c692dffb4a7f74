"""What a watch shows: one screen that is kept up to date, or plain lines where there is no terminal."""

import time
from collections import deque
from collections.abc import Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gradloc._text import printable
from gradloc._tools.report import glossary, words
from gradloc._tools.report.run import Run
from gradloc._tools.report.terminal import plain
from gradloc._tools.report.terminal_conclusion import print_conclusion
from gradloc._tools.report.terminal_run import curve_table
from gradloc._tools.watch.follower import Follower, Message, duration


class Lines:
    """A line whenever the log has grown, each message in full, and each trouble of the watch's own as it begins."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._troubles: list[str] = []

    def show(self, follower: Follower, messages: Sequence[Message], down: list[str], now: float) -> None:
        troubles = _troubles(follower, down)
        said = [each for each in troubles if each not in self._troubles]
        if follower.run is not None and follower.run is not self._run:
            said.append(_latest(follower.run))
        self._run, self._troubles = follower.run, troubles
        for line in [*said, *(f"{each.title}. {' '.join(each.lines)}" for each in messages)]:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), printable(line), flush=True)


class Screen:
    """The curves come before the story, since a low window cuts the end off."""

    def __init__(self, live: Live) -> None:
        self._live = live

    def show(self, follower: Follower, messages: Sequence[Message], down: list[str], now: float) -> None:
        parts = [plain(each, "yellow") for each in _troubles(follower, down)]
        if (run := follower.run) is not None:
            console, waited = self._live.console, duration(follower.pace.waited(now))
            status = "The log has gone silent. " * follower.silent + f"No new step for {waited}. Ctrl-C ends the watch."
            parts.append(plain(_latest(run), "bold"))
            parts.append(plain(status, "bold red" if follower.silent else "dim"))
            drawing = Console(width=console.width, force_terminal=True, color_system="standard")
            with drawing.capture() as drawn:
                drawing.print(curve_table(console, run), "")
                print_conclusion(drawing, run)
            parts.append(Text.from_ansi(drawn.get()))
        self._live.update(Group(*parts), refresh=True)


def _troubles(follower: Follower, down: list[str]) -> list[str]:
    return [f"Waiting for the log: {follower.obstacle}"] * bool(follower.obstacle) + down


def _latest(run: Run) -> str:
    [row], found = deque(run.log.rows, maxlen=1), run.diagnosis
    known = (key for key in ("validation", *glossary.MAIN_METRICS) if key in row.values)
    values = ", ".join(f"{glossary.metric(key)[0].lower()} {words.number(row.values[key])}" for key in known)
    state = found.conclusion.state.replace("_", " ")
    return f"Step {row.step:,}: {state}{values and '; '}{values}.{' The run is over.' * found.over}"

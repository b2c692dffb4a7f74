"""`gradloc watch`: its arguments and its loop."""

import argparse
import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

from rich.console import Console
from rich.live import Live

from gradloc._tools.report import command
from gradloc._tools.watch.follower import Follower
from gradloc._tools.watch.notifier import Notifier
from gradloc._tools.watch.view import Lines, Screen

_ADDRESS = re.compile(r"\S*://\S*")
_VARIABLE = "GRADLOC_NOTIFY"
_DESCRIPTION = (
    "Follow a run until Ctrl-C, and show its conclusion and its curves. It waits for a log that is not there yet, and "
    "writes no file."
)


@command.reporting_errors
def main(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    notifier = Notifier(arguments.notify or os.environ.get(_VARIABLE, "").split())
    read = partial(command.read_runs, arguments.path, arguments)
    follower, console = Follower(arguments.path, read, arguments.every, time.monotonic()), Console()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        on_screen = console.is_terminal and not console.is_dumb_terminal
        view = Screen(stack.enter_context(Live(console=console, auto_refresh=False))) if on_screen else Lines()
        while True:
            now, spent = time.monotonic(), time.process_time()
            messages = follower.look(now)
            notifier.send(messages)
            view.show(follower, messages, notifier.down, now)
            time.sleep(max(arguments.every, time.process_time() - spent))  # a long log takes at most half a core
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = command.parser_for("watch", _DESCRIPTION)
    parser.epilog = f"The exit status is {command.BAD_INPUT} for a wrong argument, and 0 after Ctrl-C."
    parser.add_argument(
        "--every", type=float, default=30, metavar="SECONDS", help="how often to read the log (default: %(default)s)"
    )
    notify = (
        "send a message to this address of Apprise's when the conclusion changes, or the log goes silent. It may be "
        f"given several times. Other users can read a command line, so on a shared machine put it in {_VARIABLE}"
    )
    parser.add_argument("--notify", action="append", default=[], metavar="URL", help=notify)
    refuse = parser.error

    def without_addresses(message: str) -> NoReturn:
        refuse(_ADDRESS.sub("URL", message))

    parser.error = without_addresses  # type: ignore[method-assign]
    arguments = parser.parse_args(argv)
    if re.match(r"[\w+.-]+:/", str(arguments.path)):  # A path has lost the second slash.
        refuse("PATH is an address. Give the run's folder or log there, and the address after --notify")
    if not 0 < arguments.every < math.inf:
        refuse("--every needs a number of seconds above 0")
    return arguments

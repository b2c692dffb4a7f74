"""Warnings that reach the console, and are given once however often and on however many ranks their cause recurs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gradloc._text import printable

_configured = logging.getLogger("gradloc")
# Nothing logs here. If this logger is disabled too, dictConfig has disabled them all, and no user has muted GradLoc.
_bystander = _configured.getChild("bystander")


class _Logger(logging.Logger):
    """Logs as the logger `gradloc`, and obeys what is set on that. The root logger cannot silence its warnings.

    Importing a rollout engine can set the root logger and its handlers to ERROR, at a time that GradLoc does not
    choose. So the handlers are looked at for each record, and no configuration is changed.
    """

    def isEnabledFor(self, level: int) -> bool:
        if level <= self.manager.disable or (_configured.disabled and not _bystander.disabled):
            return False
        return level >= (_configured.level or min(self.root.level, logging.WARNING))

    def handle(self, record: logging.LogRecord) -> None:
        if not _configured.filter(record):
            return
        handlers = [*_configured.handlers, *(self.root.handlers if _configured.propagate else ())]
        took = [handler for handler in handlers if record.levelno >= handler.level and handler.handle(record)]
        for_console = not _configured.handlers and record.levelno >= (_configured.level or logging.WARNING)
        if for_console and not any(map(_writes_to_console, took)):
            logging.StreamHandler(sys.stderr).handle(record)

    def __reduce__(self) -> str:
        """Ray pickles the globals of an actor's methods."""
        return "logger"


def _writes_to_console(handler: logging.Handler) -> bool:
    rich_console = getattr(handler, "console", None)
    stream = getattr(handler, "stream", None) or getattr(rich_console, "file", None)
    with suppress(AttributeError, OSError, ValueError):  # It has no stream, or one without a file, or a closed one.
        return stream is not None and (stream in (sys.stdout, sys.stderr) or stream.fileno() in (1, 2))
    return False


logger: logging.Logger = _Logger(_configured.name)


class Log:
    """One rank's access to the logger `gradloc`. Text is made safe to print."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._given: set[str] = set()

    def say(self, message: str) -> None:
        """For what every rank knows."""
        if self._rank == 0:
            logger.warning("GradLoc: %s", printable(message))

    def once(self, trouble: str, error: object) -> None:
        if trouble not in self._given:
            self._given.add(trouble)
            logger.warning("GradLoc: %s (%s). Training goes on.", trouble, printable(str(error)))

    def once_for_all(self, trouble: str, error: object) -> None:
        if self._rank == 0:
            self.once(trouble, error)

    @contextmanager
    def surviving(self, trouble: str) -> Iterator[None]:
        """Turn an error into a warning. The block must hold no collective."""
        try:
            yield
        except Exception as error:
            logger.debug("GradLoc: %s", trouble, exc_info=True)
            self.once(trouble, f"{type(error).__name__}: {error}")

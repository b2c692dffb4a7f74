"""Warnings that are given once, however often and on however many ranks their cause recurs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from gradloc._text import printable

logger = logging.getLogger("gradloc")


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

"""How a rule for a run's cause is declared. The rules themselves are in `rules/`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from gradloc._diagnose.cause import Cause
from gradloc._diagnose.run import Run

Found = tuple[Cause, int] | None
"""The cause, and the first step that shows it."""


class Kind(IntEnum):
    """How strong a rule's evidence is. Of several causes, the strongest is the run's."""

    INVARIANT = 1
    """Something that must hold at any model size does not. No other trouble has that effect."""
    MECHANISM = 2
    """It fits one mechanism, but a collapse can have the same effect. So it explains no trouble that came before it."""
    CIRCUMSTANTIAL = 3
    """The same, for evidence that the mechanisms before it would also give."""
    OUTLOOK = 4
    """It says why the run will not go well. It is not the reason for a spike."""


@dataclass(frozen=True)
class Rule:
    """The test runs in each row that has a new value of one of the metrics that it `needs`.

    What it found stands until it has found nothing ten times, or until all those metrics have stopped.

    Attributes:
        own: it runs only in rows that GradLoc itself measured, although trainers log those metrics too.
    """

    name: str
    kind: Kind
    needs: tuple[str, ...]
    test: Callable[[Run], Found]
    own: bool = False


def rule(kind: Kind, *needs: str, own: bool = False) -> Callable[[Callable[[Run], Found]], Rule]:
    """Declares a function of a module in `rules/` as a rule, under the function's name."""
    return lambda test: Rule(test.__name__, kind, needs, test, own)

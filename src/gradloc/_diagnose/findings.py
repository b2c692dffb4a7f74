"""What the diagnosis reports beside the conclusion, as `explain --json` gives it."""

from dataclasses import dataclass

from gradloc._names import SymptomName
from gradloc._record import Advice, State


@dataclass(frozen=True)
class Symptom:
    """A measured change: the series `metric` went from `before` to `after`, from a step on."""

    name: SymptomName
    since_step: int
    until_step: int | None  # None while it lasts
    before: float | None
    after: float | None
    text: str
    metric: str
    ignored: bool = False  # the setting `ignore` accepts it, or the cause whose evidence it is


@dataclass(frozen=True)
class CauseFound:
    """A cause for which the log has evidence at its end. The run's own cause is one of them."""

    name: str
    since_step: int
    text: str
    advice: Advice
    ignored: bool


@dataclass(frozen=True)
class Turn:
    """A change of the conclusion, as it was given at that step."""

    step: int
    state: State
    cause: str | None


@dataclass(frozen=True)
class NotChecked:
    """A symptom or a cause for which the log lacks the evidence, and what would supply it."""

    name: str
    needs: str

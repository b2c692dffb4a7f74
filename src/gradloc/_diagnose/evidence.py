"""The facts about a spike that its causes are tested on."""

from dataclasses import dataclass, field
from typing import Any

from gradloc._record import Blamed, Expert, Profile, RowText
from gradloc._search.probe import Measure

DEAD_EMBEDDING = 1 / 3
"""An embedding under this part of the usual norm is a fault."""


@dataclass(frozen=True)
class NotFinite:
    """The first thing on the way from the loss's inputs to its gradient that is NaN or infinite."""

    source: str
    """A field of `MicroBatch`, the log-probs, a ratio, a further term, or the loss itself."""
    padding: bool
    """Whether it is so only at masked positions."""


@dataclass(frozen=True, kw_only=True)
class Observed:
    """One blamed thing."""

    entry: Blamed  # its place in the record, with no cause yet
    measure: Measure | None
    values: dict[str, float]  # the factors of its gradient that are known, and `pull`, the root of summed cotangent^2
    facts: dict[str, Any]  # they become the entry's `evidence`
    not_finite: NotFinite | None = None
    context: tuple[list[int], list[int]] | None = None  # the ids before and after it


@dataclass(frozen=True)
class Evidence:
    """All that is known of one spike beyond the search's finding."""

    observed: list[Observed] = field(default_factory=list)
    texts: list[tuple[RowText, list[int]]] = field(default_factory=list)  # not decoded yet; each with its prompt's ids
    typical: dict[str, float] = field(default_factory=dict)  # medians over the rows that are not blamed
    absent: list[str] = field(default_factory=list)  # what the host did not supply
    not_finite: NotFinite | None = None
    half_precision: bool = False  # whether the model computes in float16
    entropy_term: bool = False  # whether the loss has an entropy bonus
    padding_signal: float = 0.0  # the part of the squared backward signal that lies at masked input positions
    faulty_input: bool = False  # whether that signal peaks at padding or a dead embedding; known after `examine`
    advantage_excess: float = 0.0  # the step's advantages over the most that the estimator can give, if that is known
    policy_kl: float = 0.0  # between the old log-probs and the present ones, if there was an update in between
    profile: Profile | None = None
    expert: Expert | None = None

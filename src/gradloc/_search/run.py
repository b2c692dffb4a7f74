"""One search, from a spike to a verdict."""

import math
from dataclasses import dataclass, field

from gradloc._search.bisection import NotReproducible
from gradloc._search.census import Census
from gradloc._search.ledger import BudgetSpent, Ledger, Question, Step
from gradloc._search.nonfinite import Inconclusive, clear_nonfinite
from gradloc._search.probe import Inputs, Measure, Prober
from gradloc._search.rows import blame_inputs, blame_rows, rows_stand_out
from gradloc._search.selection import Selection
from gradloc._search.tokens import acquit_needless, blame_a_few, clear_twins


@dataclass(frozen=True, kw_only=True)
class Finding:
    verdict: str
    reason: str | None = None
    complete: bool = True
    explained: bool = False  # whether the remainder was measured, and is under the limit
    path: list[Step] = field(default_factory=list)
    culprits: dict[int, Measure] = field(default_factory=dict)
    sequences: dict[int, Measure] = field(default_factory=dict)
    bad_layers: dict[int, str | None] = field(default_factory=dict)
    inputs: list[tuple[Inputs, Measure]] = field(default_factory=list)
    blamed: Selection = ()
    share: float = 0.0
    remainder: float | None = None
    remainder_method: str | None = None
    remainder_layers: tuple[float, ...] = ()

    @property
    def passes(self) -> int:
        return sum(step.passes for step in self.path)


def search(question: Question, census: Census, prober: Prober) -> Finding:
    ledger = Ledger(question, census, prober)
    try:
        found = _find(ledger)
    except NotReproducible:
        return _nobody(ledger, "unattributed", "not_reproducible")
    except Inconclusive:
        return _nobody(ledger, "unattributed", "inconclusive")
    except BudgetSpent:
        # Rows are only guilty once they are known to stand out, which takes the remainder.
        if math.isfinite(question.norm):
            ledger.sequences.clear()
        if (ledger.blamed or ledger.bad_layers) and not ledger.share < 0.5:
            return _blame(ledger, complete=False)
        return _nobody(ledger, "unattributed", "budget")
    return _blame(ledger, complete=True) if found else _nobody(ledger, "diffuse", None)


def _find(ledger: Ledger) -> bool:
    if not math.isfinite(ledger.question.norm) and not clear_nonfinite(ledger):
        return 0 < len(ledger.bad_layers) <= ledger.question.max_sequences
    if not ledger.explained:
        clear_twins(ledger)
    while not ledger.explained and (blame_inputs(ledger) or blame_a_few(ledger)):
        pass
    if ledger.explained:
        acquit_needless(ledger)
        return True
    proven = dict(ledger.sequences)
    blame_rows(ledger)
    if ledger.explained and rows_stand_out(ledger):
        return True
    # What is not finite is guilty whatever else the gradient holds.
    if math.isfinite(ledger.question.norm):
        return False
    ledger.sequences = proven
    ledger.culprits = {token: each for token, each in ledger.culprits.items() if not math.isfinite(each.norm)}
    return bool(ledger.blamed)


def _blame(ledger: Ledger, *, complete: bool) -> Finding:
    measured = ledger.settled and not ledger.bad_layers
    return Finding(
        verdict="input" if ledger.inputs else "sequence" if ledger.sequences or ledger.bad_layers else "tokens",
        complete=complete,
        explained=measured and ledger.explained,
        path=ledger.path,
        culprits=ledger.loose_culprits,
        sequences=ledger.sequences,
        bad_layers=ledger.bad_layers,
        inputs=ledger.inputs,
        blamed=ledger.blamed,
        share=ledger.share,
        remainder=ledger.remainder if measured else None,
        remainder_method=ledger.remainder_method if measured else None,
        remainder_layers=ledger.remainder_layers if measured else (),
    )


def _nobody(ledger: Ledger, verdict: str, reason: str | None) -> Finding:
    norm = ledger.question.norm
    return Finding(verdict=verdict, reason=reason, complete=reason != "budget", path=ledger.path, remainder=norm)

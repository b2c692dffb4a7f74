"""One spike, from the search to the gradient that is left in place. Only `PassFailed` gets out of here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from gradloc._diagnosis.evidence import Evidence, gather_evidence
from gradloc._engine.gradients import Gradients
from gradloc._engine.parking import choose_place
from gradloc._engine.prober import ModelProber, leaving_no_trace
from gradloc._engine.ranks import RankFailed, Ranks
from gradloc._engine.reading import Reading
from gradloc._engine.recording import Recording
from gradloc._engine.tokens import Tokens, take_census
from gradloc._log import Log
from gradloc._search.ledger import Question
from gradloc._search.probe import Measure
from gradloc._search.run import Finding, search
from gradloc._settings import Settings
from gradloc._trigger import Limits


@dataclass(frozen=True)
class Investigation:
    finding: Finding
    layers: tuple[float, ...]  # the spike's norm in each
    probes: int = 0
    evidence: Evidence = field(default_factory=Evidence)
    dropped: Measure | None = None  # the gradient without what is blamed, if that is what the parameters now hold
    remedy_passes: int = 0

    @property
    def norm(self) -> float:
        return math.sqrt(sum(layer * layer for layer in self.layers))


def unsearched(reading: Reading, reason: str, probes: int = 0) -> Investigation:
    finding = Finding(verdict="unattributed", reason=reason, complete=False, remainder=reading.norm)
    return Investigation(finding, reading.layers, probes)


def investigate(
    model: nn.Module,
    gradients: Gradients,
    ranks: Ranks,
    log: Log,
    *,
    settings: Settings,
    recordings: Sequence[Recording],
    reading: Reading,
    limits: Limits,
) -> Investigation:
    prober = None
    try:
        with ranks.together(), leaving_no_trace(model, recordings[0].device):
            places = ranks.exchange(choose_place(gradients))
            if None in places:
                log.once_for_all("there is no memory for a search", f"rank {places.index(None)}: lower the micro-batch")
                result = unsearched(reading, "no_memory")
            else:
                local = [Tokens(recording, ranks, reading.loss_scale) for recording in recordings]
                census = take_census(local, ranks, reading.loss_scale, most=3 * settings.max_culprits)
                prober = ModelProber(model, gradients, ranks, local, census, reading.loss_scale, reading.layers)
                if places[ranks.rank] == "host":
                    prober.keep_off_device()
                finding = search(_question(settings, prober.norm, limits), census, prober)
                evidence = gather_evidence(finding, census, local, ranks)
                result = Investigation(finding, prober.layers, prober.passes, evidence)
                if settings.on_spike == "drop" and finding.explained:
                    result = _drop(result, prober, limits)
    except RankFailed as failure:
        log.once_for_all("a search failed, and its spike is recorded as unattributed", failure)
        result = unsearched(reading, "error", prober.passes if prober else 0)
    if prober is not None and result.dropped is None:
        prober.restore()
    return result


def _question(settings: Settings, norm: float, limits: Limits) -> Question:
    return Question(
        norm=norm,
        limit=limits.norm,
        tau=limits.tau,
        budget=settings.bisect_budget_steps,
        max_culprits=settings.max_culprits,
        max_sequences=settings.max_sequences,
        guided=settings.search == "guided",
    )


def _drop(investigation: Investigation, prober: ModelProber, limits: Limits) -> Investigation:
    """Replay without what is blamed, unless the search just has. A subtracted gradient is too noisy to train on."""
    replayed = prober.replay(investigation.finding.blamed)
    return replace(
        investigation,
        dropped=None if limits.passed_by(replayed.norm) else replayed,
        remedy_passes=prober.passes - investigation.probes,
    )

"""The extra passes for one step: a spike's search, a profile, or a blame. Only `PassFailed` gets out of here,
and what a signal's handler raises.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from gradloc._backends.base import Backend
from gradloc._backends.recorded import RecordedPass
from gradloc._diagnose.evidence import Evidence
from gradloc._log import Log
from gradloc._probe.census import take_census
from gradloc._probe.collectives import Collectives, RankFailed
from gradloc._probe.effects import build_effects
from gradloc._probe.evidence import gather_evidence, peaks_at_faulty_input
from gradloc._probe.held_signals import holding_signals
from gradloc._probe.prober import ModelProber
from gradloc._probe.profile import build_profile
from gradloc._probe.routing import Routing
from gradloc._probe.saving import gather_rows
from gradloc._probe.spare_memory import SpareMemory
from gradloc._probe.sweep import Swept
from gradloc._probe.targets import Target
from gradloc._probe.tokens import TokenTable
from gradloc._record import Effects, Profile
from gradloc._saved import SavedRows
from gradloc._search.census import Census
from gradloc._search.probe import Measure, Unfinished
from gradloc._search.run import Finding, find, withdrawn
from gradloc._search.state import Remainder, Search
from gradloc._settings import Settings

# A replay this close to the spike less its culprits, as a fraction of its norm, differs by rounding alone.
_NOTHING_LOST = 1e-3
_NO_EVIDENCE = 0.7  # A sweep with this error is half noise.
_TROUBLES = {
    "no_memory": "there is no memory for a search",
    "interrupted": "a search was given up",
    "error": "a search failed, and its spike is recorded as unattributed",
}


@dataclass(frozen=True, kw_only=True)
class Investigation:
    """What became of one spike."""

    finding: Finding
    layers: tuple[float, ...]  # the spike's norm in each
    evidence: Evidence = field(default_factory=Evidence)
    saved: SavedRows | None = None  # what a replay on one device needs
    probes: int = 0
    replay_passes: int = 0
    sweeps: int = 0
    sweep_passes: int = 0
    noise: float | None = None
    dropped: Measure | None = None  # the gradient without what is blamed, if that is what the parameters now hold
    remedy_passes: int = 0
    bypass: str | None = None  # how a part of the gradient went around the record, if that is why it was not mended
    error: str | None = None  # what ended the search, if it failed
    out_of_memory: bool = False  # whether that error was a lack of memory

    @property
    def norm(self) -> float:
        return math.hypot(*self.layers)


def unsearched(layers: tuple[float, ...], reason: str) -> Investigation:
    finding = Finding(verdict="unattributed", reason=reason, remainder=Remainder(math.hypot(*layers)))
    return Investigation(finding=finding, layers=layers)


class Investigator:
    """Runs extra passes on one step's recorded micro-batches, and leaves no trace of them but a remedy's."""

    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        log: Log,
        recorded: Sequence[RecordedPass],
        layers: tuple[float, ...],
        loss_scale: float,
        *,
        fresh: bool,
    ) -> None:
        self._backend, self._settings, self._log, self._ranks = backend, settings, log, Collectives(backend)
        self._recorded, self._layers, self._loss_scale = recorded, layers, loss_scale
        self._fresh = fresh
        self._prober: ModelProber | None = None
        self._swept: Swept | None = None

    @holding_signals()
    def search(self, limit: float, tau: float) -> Investigation:
        settings, search = self._settings, None
        try:
            with self._probing() as (prober, census, tables, routing):
                search = Search(census, prober, settings, prober.norm, limit, tau)
                result = Investigation(finding=find(search), layers=prober.layers, replay_passes=search.replay_passes)
                if settings.on_spike == "drop":  # first, since its replay may show that nothing can be blamed
                    result = self._drop(result, search)
                finding, profile = result.finding, self._profile(prober, tables, routing)
                evidence = gather_evidence(finding, census, tables, self._ranks, self._backend.vocabulary)
                evidence = routing.add_to(evidence)
                prober.sweep_passes += routing.passes  # they are forward passes too
                result = replace(
                    result,
                    evidence=replace(evidence, profile=profile, policy_kl=0 if self._fresh else evidence.policy_kl),
                    saved=gather_rows(evidence, finding, tables, self._ranks, self._loss_scale, self._log),
                )
        except RankFailed as failure:
            self._log.once_for_all(_TROUBLES.get(failure.reason, _TROUBLES["error"]), failure)
            result = unsearched(self._layers, failure.reason)
            result = replace(result, error=str(failure), out_of_memory=failure.out_of_memory)
        except (KeyboardInterrupt, SystemExit):  # the loop may yet save a checkpoint, or go on
            self._close(restore=True)
            raise
        self._close(restore=result.dropped is None)
        if self._prober is None or search is None:
            return result
        result = replace(result, sweeps=len(self._prober.sweeps), sweep_passes=self._prober.sweep_passes)
        return replace(result, probes=search.probes, noise=search.noise)

    @holding_signals()
    def examine(self, limit: float = math.inf) -> Investigation:
        """One sweep of a step that is not known to be a spike. A search that follows builds on it."""
        case = replace(unsearched(self._layers, "ordinary"), sweeps=1)
        try:
            with self._probing() as (prober, _, tables, routing):
                prober.sweep((), limit, behind=False)
                profile, faulty = self._profile(prober, tables, routing), peaks_at_faulty_input(tables, self._ranks)
            case, self._swept = (
                replace(case, evidence=Evidence(profile=profile, faulty_input=faulty)),
                prober.sweeps[0][0],
            )
        except RankFailed as failure:
            self._log.once_for_all("a profile failed", failure)
        except (KeyboardInterrupt, SystemExit):
            self._close(restore=True)
            raise
        self._close(restore=True)
        return replace(case, sweep_passes=self._prober.sweep_passes if self._prober else 0)

    @holding_signals()
    def blame(self, name: str, target: Target, stretch: float | None) -> tuple[Effects, float, int] | None:
        """One backward pass for a target, and one sweep. Returns the effects, the stretch, and the sweep's passes."""
        found = None
        try:
            with self._probing(target) as (prober, _, tables, routing):
                swept, stretch = prober.toward(target, stretch)
                effects = build_effects(swept, tables, routing.tokens, self._ranks)
                if not (effects.sweep_error < _NO_EVIDENCE and math.isfinite(effects.total.effect)):
                    raise ValueError("repeats of a pass differ by about as much as the sweep moves them")
            found = effects, stretch, swept.passes
        except RankFailed as failure:
            self._log.once_for_all(f"could not measure the effects on the target {name}", failure)
        except (KeyboardInterrupt, SystemExit):
            self._close(restore=True)
            raise
        self._close(restore=True)
        return found

    @contextmanager
    def _probing(self, target: Target | None = None) -> Iterator[tuple[ModelProber, Census, list[TokenTable], Routing]]:
        backend, ranks, recorded = self._backend, self._ranks, self._recorded
        self._prober = None  # an earlier sweep of this step has put its gradient back already
        with ranks.together():
            spare = SpareMemory(backend, recorded)
            if not all(allowed := ranks.exchange(spare.allows_probes)):
                raise RankFailed(f"rank {allowed.index(False)}: lower the micro-batch", "no_memory")
        with ranks.together(), backend.undisturbed(*recorded, also=target and target.reaches), torch.no_grad():
            backend.complete(recorded, ranks.agree)
            tables = [TokenTable(each, backend.topology, self._loss_scale) for each in recorded]
            most = 3 * self._settings.max_culprits  # room for twins, and for the tokens just behind the culprits
            census = take_census(tables, backend, ranks, most, of_rows=target is None)
            routing = Routing(backend, ranks, tables, self._layers)
            self._prober = ModelProber(
                backend,
                ranks,
                tables,
                census,
                loss_scale=self._loss_scale,
                layers=self._layers,
                spare=spare,
                most_tokens=most,
                swept=self._swept,
            )
            self._prober.make_room()
            yield self._prober, census, tables, routing

    def _drop(self, case: Investigation, search: Search) -> Investigation:
        """Replay without what is blamed, unless the search just has. A subtracted gradient is too noisy to train on."""
        dropped, finding = None, case.finding
        try:
            if finding.explained and (replayed := search.replay()).norm <= search.limit:
                dropped = replayed
        except Unfinished as end:
            finding = replace(finding, reason=end.reason, remainder_verdict="unattributed")
            finding = withdrawn(search) if end.reason == "not_replayable" else finding
        bypass = min(filter(None, self._ranks.exchange(self._backend.bypass())), default=None)
        # A bypass may carry nothing. Only the numbers can show that, and they cover only the model's own weights.
        if bypass and dropped and not (bypass.of_model and search.unaccounted <= _NOTHING_LOST * dropped.norm):
            dropped, finding = None, replace(finding, reason="not_reproducible", remainder_verdict="unattributed")
        way = bypass.way if bypass and finding.reason == "not_reproducible" else None
        passes = search.replay_passes - case.replay_passes
        return replace(case, finding=finding, dropped=dropped, remedy_passes=passes, bypass=way)

    def _close(self, *, restore: bool) -> None:
        if self._prober is not None:
            self._prober.close(restore=restore)

    def _profile(self, prober: ModelProber, tables: Sequence[TokenTable], routing: Routing) -> Profile | None:
        """From the first sweep. Shades come from it too, unless it left the largest tokens out."""
        if not prober.sweeps:
            return None
        swept, behind = prober.sweeps[0]
        if not behind:
            for table, terms in zip(tables, swept.shares, strict=True):
                table.shares = sum(terms.values(), torch.zeros(()))
        return build_profile(swept, tables, routing.tokens, self._ranks, behind=behind)

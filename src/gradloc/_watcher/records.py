"""Turn an investigation into a spike's record, and a record into its line in the log."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradloc._diagnose.advice import Host, Option, advise
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.evidence import Evidence, Observed
from gradloc._diagnose.routing import naming
from gradloc._diagnose.spike_causes import Case, cause_of, exploding_layers, factors_of
from gradloc._diagnose.whole_causes import cause_of_whole
from gradloc._diagnose.wording import where_it_lies
from gradloc._log import Log
from gradloc._record import (
    Blamed,
    Context,
    Culprit,
    Effects,
    Input,
    Layers,
    Missing,
    OfOneStep,
    Profile,
    Record,
    RecordWithTexts,
    SpikeCause,
    Token,
)
from gradloc._saved import SavedRows, record_name
from gradloc._watcher.decoding import Decoder
from gradloc._watcher.investigation import Investigation

_UNDIAGNOSED = Cause("unknown", "The diagnosis failed; the log has the error.", (Option("Please report that error."),))
_SYMPTOMS = ("unknown", "token_mismatch", "sequence_mismatch", "layer_explosion")
# Importance weights and reference log-probs are not missed: a loss without them has no such factor.
_MISSED = ("advantages", "old_log_probs", "rollout_log_probs", "rollout_routes")


def defined(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class RecordBuilder:
    """Adds the causes, the advice and the text. It runs on rank 0 alone."""

    def __init__(self, host: Host, layer_names: Sequence[str], log: Log) -> None:
        self._host, self._names, self._log = host, list(layer_names), log
        self._decoder = Decoder(host.tokenizer, log)

    def build(self, case: Investigation, step: OfOneStep, history: Sequence[float] | None) -> RecordWithTexts:
        """`history` is the healthy norm of each layer. The limits and the remedy are left to the caller."""
        finding, remainder = case.finding, case.finding.remainder
        evidence = replace(case.evidence, profile=self.decoded(case.evidence.profile))
        calm = remainder.layers if finding.explained and any(remainder.layers) else None
        healthy = history or calm
        entries = [self._entry(each, evidence, healthy) for each in evidence.observed]
        record = RecordWithTexts(
            **vars(replace(step, grad_norm=case.norm, profile=evidence.profile)),
            verdict=finding.verdict,
            reason=finding.reason,
            complete=finding.reason in (None, "not_reproducible", "inconclusive"),
            search=self._host.settings.search,
            probes=case.probes,
            replay_passes=case.replay_passes,
            sweeps=case.sweeps,
            sweep_passes=case.sweep_passes,
            replay_noise=case.noise,
            remainder_norm=remainder.norm if remainder.method or not entries else None,
            remainder_method=remainder.method,
            remainder_verdict=finding.remainder_verdict,
            unexplained_share=defined(1 - finding.share) if math.isfinite(case.norm) or not entries else None,
            culprits=[each for each in entries if isinstance(each, Culprit)],
            sequences=[each for each in entries if not isinstance(each, Token)],
            inputs=[each for each in entries if isinstance(each, Input)],
            path=finding.path,
            layers=Layers(self._names, list(case.layers), list(healthy or ()) or None, _source(history, calm)),
            expert=evidence.expert,
            missing=[Missing(name, self._supplies(name)) for name in evidence.absent if name in _MISSED],
        )
        for text, prompt in evidence.texts:
            pieces = self._decoder.pieces
            record.texts.append(replace(text, prompt="".join(pieces(prompt)), tokens=pieces(text.token_ids)))
        if record.blamed:
            first = record.blamed[0]
            record.cause, record.advice = first.cause, first.advice
            record.explanation = f"{first.explanation} {self._second_statement(case, evidence)}".strip()
        else:
            told = replace(finding, reason="no_memory") if case.out_of_memory else finding
            self.give_cause(record, cause_of_whole(told, evidence, case.norm, self._host))
        if case.error is not None and finding.reason in ("error", "not_replayable"):
            record.explanation = f"{record.explanation} It ended with this, on {case.error.splitlines()[0]}."
        record.explanation = f"{record.explanation} {naming(evidence.expert)}".strip()
        return record

    def give_cause(self, holder: Record | Blamed, cause: Cause) -> None:
        holder.cause, holder.explanation = cause.name, cause.explanation
        holder.advice = advise(cause.options, self._host)

    def defer_to_run(self, record: Record, standing: SpikeCause | None) -> None:
        """Where a spike's own evidence shows only a symptom, what is wrong with the whole run is its cause."""
        if standing is None or record.verdict == "unattributed":
            return
        holders: list[Record | Blamed] = [record, *record.blamed]
        for holder in holders:
            if holder.cause in _SYMPTOMS and not (record.inputs and standing.cause != "padding"):
                holder.cause, holder.advice = standing.cause, standing.advice
                holder.explanation = f"{holder.explanation} The whole run shows why: {standing.explanation}"

    def rows_file(self, saved: SavedRows, record: Record) -> bytes:
        """The file that goes beside the record. Only the host knows the temperature."""
        temperature = self._host.number("temperature")
        conditions = replace(
            saved.conditions,
            temperature=None if temperature is None else float(temperature),
            record=record_name(record.update, record.time),
        )
        return replace(saved, conditions=conditions).encode()

    def decoded(self, profile: Profile | None) -> Profile | None:
        if profile is None:
            return None

        def text(token_id: int) -> str:
            return self._decoder.pieces([token_id])[0]

        labels = profile.facets.get("token", [])
        named = [replace(each, label=text(int(each.label))) if each.label.isdigit() else each for each in labels]
        tokens = [replace(each, token_text=text(each.token_id)) for each in profile.tokens]
        return replace(profile, tokens=tokens, facets=profile.facets | {"token": named})

    def decoded_effects(self, effects: Effects) -> Effects:
        decoder, tokens = self._decoder, effects.facets.get("token", [])
        named = [replace(each, label=decoder.pieces([int(each.label)])[0]) for each in tokens if each.label.isdigit()]
        for worst in filter(None, (each.worst for each in effects.samples)):
            worst.prompt, worst.response = decoder.kept(worst.prompt), decoder.kept(worst.response)
        return replace(effects, facets=effects.facets | {"token": named})

    def _second_statement(self, case: Investigation, evidence: Evidence) -> str:
        """What the remainder is, unless it is under the limit."""
        finding = case.finding
        if finding.remainder_verdict == "diffuse":
            lies = where_it_lies(evidence.profile) if evidence.profile and evidence.profile.of == "remainder" else ""
            return f"The remainder, {finding.remainder.norm:.3g}, is over the limit too, and diffuse. {lies}"
        if case.bypass:
            return (
                f"The step could not be mended: {case.bypass}, and a replay would lose that part. To have such steps "
                "mended, return every term of the loss from the recorded function."
            )
        if finding.reason in ("not_reproducible", "not_replayable"):
            return f"As for the remainder: {cause_of_whole(finding, evidence, 0, self._host).explanation}"
        return ""

    def _supplies(self, evidence: str) -> str | None:
        overrides = self._host.overrides(evidence)
        return " ".join(overrides) if overrides and isinstance(overrides, list) else None

    def _entry(self, observed: Observed, evidence: Evidence, healthy: Sequence[float] | None) -> Blamed:
        measure, entry = observed.measure, observed.entry
        layers = measure.layers if measure else ()
        cause, factors = _UNDIAGNOSED, dict[str, Any]()
        with self._log.surviving("a diagnosis failed, and its cause is recorded as unknown"):
            factors = factors_of(observed, evidence.typical)
            cause = cause_of(
                Case(observed, evidence, exploding_layers(self._names, layers, healthy), self._host, factors)
            )
        entry = replace(entry, factors=dict(factors), evidence=observed.facts, layers=list(layers))
        entry.share = defined(measure.share) if measure else None
        self.give_cause(entry, cause)
        if isinstance(entry, Token) and observed.context is not None and entry.token_id is not None:
            before, entry.token_text, after = self._decoder.around(
                observed.context[0], entry.token_id, observed.context[1]
            )
            entry.context = Context(before, after)
        if isinstance(entry, Culprit) and measure:
            # Padding has no weight, and is only ever blamed for a norm that is not finite.
            entry.token_grad_norm = measure.norm / (measure.weight or 1)
        return entry


def _source(history: Sequence[float] | None, calm: Sequence[float] | None) -> str | None:
    return "history" if history else "remainder" if calm else None


def summary(record: Record) -> str:
    """One line: when, who, how much, why, and what was done."""
    limit = "" if record.norm_threshold is None else f" (limit {record.norm_threshold:.3g})"
    step = f"step {record.global_step}, epoch {record.epoch}, mini-batch {record.mini_batch}"
    line = f"spike at {step}: norm {record.grad_norm:.3g}{limit}."
    if entries := record.blamed:
        entry, what = entries[0], "The row"
        if isinstance(entry, Token) and entry.context is not None:
            text = f"{entry.context.before[-40:]}[[{entry.token_text}]]{entry.context.after[:20]}"
            what = f'The {"input" if isinstance(entry, Input) else "token"} at position {entry.position}, "{text}",'
        sample = entry.sample or {}
        index, source = sample.get("id", sample.get("index")), sample.get("data_source")
        named = "" if index is None else f"sample {index}{f' of {source}' if source else ''}, "
        where = f"{named}rank {entry.rank}, row {entry.row}"
        share = "is not finite" if entry.share is None else f"holds {entry.share:.0%} of it"
        line += f" {what} ({where}) {share}{f', with {len(entries) - 1} more' * (len(entries) > 1)}."
    else:
        line += f" Verdict: {record.verdict}."
    action = record.remedy.action if record.remedy else "none"
    return f"{line} {record.cause}: {record.explanation}{f' Action: {action}.' * (action != 'none')}"

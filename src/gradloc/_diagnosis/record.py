"""Assemble a spike's record, and its line in the log."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gradloc._diagnosis.advice import advice_for, missing_evidence
from gradloc._diagnosis.causes import Cause, cause_of, cause_of_spike, exploding_layers
from gradloc._diagnosis.decoding import Decoder
from gradloc._diagnosis.evidence import Blamed
from gradloc._investigation import Investigation
from gradloc._log import Log
from gradloc._storage import RECORD_VERSION, now
from gradloc._version import __version__

_LISTS = ("inputs", "sequences", "culprits")  # in the order in which they decide the verdict
_UNDIAGNOSED = Cause("unknown", "The diagnosis failed; the log has the error.", "error")


def defined(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class RecordBuilder:
    def __init__(self, host: str, layer_names: Sequence[str], log: Log) -> None:
        self.tokenizer: Any = None
        self._host, self._names, self._log = host, layer_names, log

    def build(self, case: Investigation, header: dict[str, Any], history: Sequence[float] | None) -> dict[str, Any]:
        """`header` holds the fields that the watcher knows; `history` is the healthy norm of each layer."""
        finding, evidence, decoder = case.finding, case.evidence, Decoder(self.tokenizer, self._log)
        calm = finding.remainder_layers if finding.explained and any(finding.remainder_layers) else None
        healthy = history or calm
        lists: dict[str, list[dict[str, Any]]] = {name: [] for name in _LISTS}
        for blamed in evidence.blamed:
            lists[blamed.kind].append(self._entry(blamed, evidence.typical, healthy, decoder))
        first = next((entry for name in _LISTS for entry in lists[name]), None)
        if first is None:
            layers = exploding_layers(self._names, case.layers, healthy)
            first = self._words(cause_of_spike(finding, evidence, case.norm, layers))
        return {
            "format_version": RECORD_VERSION,
            "gradloc_version": __version__,
            "host": self._host,
            "time": now(),
            **header,
            "grad_norm": case.norm,
            "verdict": finding.verdict,
            "reason": finding.reason,
            "complete": finding.complete,
            "probes": case.probes,
            "remainder_norm": finding.remainder,
            "remainder_method": finding.remainder_method,
            "unexplained_share": defined(1 - finding.share),
            **{name: first[name] for name in ("cause", "explanation", "advice")},
            **lists,
            "path": [asdict(step) | {"share": defined(step.share)} for step in finding.path],
            "layers": {
                "names": self._names,
                "spike": case.layers,
                "healthy": healthy,
                "healthy_source": "history" if history else "remainder" if calm else None,
            },
            "texts": [
                {
                    "rank": text.rank,
                    "row": text.row,
                    "prompt": "".join(decoder.pieces(text.prompt)),
                    "tokens": decoder.pieces(text.response),
                    "token_ids": text.response,
                    "shades": text.shades,
                }
                for text in evidence.texts
            ],
            "missing": missing_evidence(evidence.absent, self._host),
        }

    def _entry(
        self, blamed: Blamed, typical: dict[str, float], healthy: Sequence[float] | None, decoder: Decoder
    ) -> dict[str, Any]:
        measure, entry = blamed.measure, dict(blamed.place)
        layers = measure.layers if measure else ()
        cause = _UNDIAGNOSED
        with self._log.surviving("a diagnosis failed, and its cause is recorded as unknown"):
            cause = cause_of(blamed, typical, exploding_layers(self._names, layers, healthy))
        if blamed.context is not None:
            before, text, after = decoder.around(blamed.context[0], entry["token_id"], blamed.context[1])
            entry |= {"token_text": text, "context": {"before": before, "after": after}}
        if blamed.kind == "culprits" and measure:
            # Padding has no weight, and is only ever blamed for a norm that is not finite.
            entry["token_grad_norm"] = measure.norm / (measure.weight or 1)
        share = defined(measure.share) if measure else None
        return entry | {
            "share": share,
            **self._words(cause),
            "factors": cause.factors,
            "evidence": blamed.facts,
            "layers": layers,
        }

    def _words(self, cause: Cause) -> dict[str, Any]:
        return {"cause": cause.name, "explanation": cause.explanation, "advice": advice_for(cause.advice, self._host)}


def summary(record: dict[str, Any]) -> str:
    """One line: when, who, how much, why, and what was done."""
    limit = "" if record["norm_threshold"] is None else f" (limit {record['norm_threshold']:.3g})"
    step = f"step {record['global_step']}, mini-batch {record['mini_batch']}"
    line = f"spike at {step}: norm {record['grad_norm']:.3g}{limit}."
    entries = [(name, entry) for name in _LISTS for entry in record[name]]
    if entries:
        name, entry = entries[0]
        what = "The row"
        if "context" in entry:
            text = f"{entry['context']['before'][-40:]}[[{entry['token_text']}]]{entry['context']['after'][:20]}"
            what = f'The {"input" if name == "inputs" else "token"} at position {entry["position"]}, "{text}",'
        index = (entry["sample"] or {}).get("index")
        where = f"{'' if index is None else f'sample {index}, '}rank {entry['rank']}, row {entry['row']}"
        share = "is not finite" if entry["share"] is None else f"holds {entry['share']:.0%} of it"
        line += f" {what} ({where}) {share}{f', with {len(entries) - 1} more' * (len(entries) > 1)}."
    else:
        line += f" Verdict: {record['verdict']}."
    action = record["remedy"]["action"]
    return f"{line} {record['cause']}: {record['explanation']}{f' Action: {action}.' * (action != 'none')}"

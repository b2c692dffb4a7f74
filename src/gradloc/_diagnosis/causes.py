"""Name a cause: the factor of a gradient that is furthest above the batch's typical value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradloc._diagnosis.evidence import Blamed, Evidence
from gradloc._search.run import Finding

_FACTORS = ("advantage", "policy_ratio", "importance_weight", "aggregation_weight", "kl_or_entropy", "jacobian")
# A factor is a cause only from this multiple of the typical value up; so is a layer, against the calmest layers.
_LARGE = 3.0
# Trainer and rollout disagree on a token beyond this ratio, and on a row beyond this geometric mean.
_TOKEN_MISMATCH, _ROW_MISMATCH = 2.0, 1.005

Factors = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Cause:
    name: str
    explanation: str
    advice: str  # a key of the advice table
    factors: Factors = field(default_factory=dict)


def _number(value: float) -> str:
    """Three significant digits, written out where that is still easy to read."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def exploding_layers(names: Sequence[str], layers: Sequence[float], healthy: Sequence[float] | None) -> list[str]:
    """The layers that have grown far more than the calmest, largest first."""
    if not healthy or not layers:
        return []
    growth = {name: now / usual for name, now, usual in zip(names, layers, healthy, strict=True) if usual > 0 < now}
    calm = sorted(growth.values())[len(growth) // 4] if growth else 0
    return sorted((name for name in growth if growth[name] > _LARGE * calm), key=lambda name: -growth[name])


def cause_of(blamed: Blamed, typical: dict[str, float], layers: list[str]) -> Cause:
    """`layers` are those that explode in its gradient."""
    if blamed.measure is None or not math.isfinite(blamed.measure.norm):
        return _nonfinite(blamed)
    factors = _factors(blamed, blamed.measure.norm, typical)
    name, explanation, advice = _explain(blamed, factors, typical, layers)
    return Cause(name, explanation, advice or name, factors)


def _factors(blamed: Blamed, norm: float, typical: dict[str, float]) -> Factors:
    values = dict(blamed.values)
    if values.get("pull"):
        values["jacobian"] = norm / values["pull"]
    # Without other rows to compare with, a factor that is 1 by design is held against 1. The KL and entropy terms add
    # to the advantage's, so they are held against that.
    usual = {"advantage": 1.0, "policy_ratio": 1.0, "importance_weight": 1.0, **typical}
    usual["kl_or_entropy"] = max(usual["advantage"], usual.get("kl_or_entropy", 0))
    return {
        name: {"value": values[name], "typical": usual[name], "ratio": values[name] / usual[name]}
        for name in _FACTORS
        if name in values and name in usual
    }


def _explain(blamed: Blamed, factors: Factors, typical: dict[str, float], layers: list[str]) -> tuple[str, str, str]:
    where = f" The gradient explodes in {', '.join(layers[:4])}{' and more' * (len(layers) > 4)}." if layers else ""
    if blamed.kind == "inputs":
        return "layer_explosion", f"Its rows turn ordinary once no backward signal passes this input.{where}", "input"

    top = max(factors, key=lambda name: factors[name]["ratio"], default=None)
    if top is None or not factors[top]["ratio"] >= _LARGE:
        return "unknown", "No known factor of its gradient is far above the batch's typical value.", ""
    size = f"{_number(factors[top]['value'])}, or {_number(factors[top]['ratio'])} times the batch's typical value"
    if top == "advantage":
        return "advantage_outlier", f"Its advantage is {size}.", ""
    if top == "aggregation_weight":
        count = blamed.facts["tokens_in_row"]
        return "aggregation_weight", f"Each of this response's {count} tokens has the weight {size}.", ""
    if top == "kl_or_entropy":
        if blamed.values["entropy"] > blamed.values[top] / 2:
            return "kl_term", f"The entropy term gives it a coefficient of {size}.", "entropy"
        if blamed.values.get("reference_gap", 0) > min(1, _LARGE * typical.get("reference_gap", 0)):
            return "kl_term", f"The KL term gives it a coefficient of {size}.", ""
        return "unknown", f"A term of the loss that GradLoc cannot see gives it a coefficient of {size}.", ""
    if top == "policy_ratio" and not blamed.facts.get("old_log_probs_are_rollout"):
        return "ratio_explosion", f"Its policy ratio is {size}, and no clip caught it.", ""

    effect = {"jacobian": "The model's gradient for it", "policy_ratio": "Its policy ratio"}.get(
        top, "Its importance weight"
    )
    if mismatch := _mismatch(blamed, typical, weighted=top != "jacobian"):
        return mismatch[0], f"{mismatch[1]} {effect} is {size}.", ""
    if top == "jacobian" and layers:
        return "layer_explosion", f"Its weights are ordinary, but the model's gradient for it is {size}.{where}", ""
    gap = "" if "rollout_ratio" in blamed.facts else " Without rollout log-probs, a mismatch cannot be checked."
    return "unknown", f"{effect} is {size}.{gap}", ""


def _mismatch(blamed: Blamed, typical: dict[str, float], *, weighted: bool) -> tuple[str, str] | None:
    facts = blamed.facts
    if not (0 < facts.get("rollout_ratio", 0) < math.inf and 0 < facts["row_rollout_ratio"] < math.inf):
        return None
    token, row, length = math.log(facts["rollout_ratio"]), math.log(facts["row_rollout_ratio"]), facts["tokens_in_row"]
    # In a blamed row, one token is the reason only if it makes up most of the row's disagreement.
    if abs(token) > math.log(_TOKEN_MISMATCH) and (blamed.kind == "culprits" or abs(token) > abs(row) * length / 2):
        which = "this token" if blamed.kind == "culprits" else "one token of this row"
        return (
            "token_mismatch",
            f"The trainer finds {which} {_number(facts['rollout_ratio'])} times as likely as the rollout did.",
        )
    # A weight built on the row's disagreement is proof enough. Otherwise it has to exceed the batch's noise.
    noise = max(math.log(_ROW_MISMATCH), 4 * typical.get("mismatch", 0) / math.sqrt(length))
    if abs(row) > (math.log(_LARGE) / length if weighted else noise):
        mean = f"{facts['row_rollout_ratio']:.4g} in the geometric mean over the row's {length} tokens"
        return "sequence_mismatch", f"Trainer probability over rollout probability is {mean}."
    return None


def _nonfinite(blamed: Blamed) -> Cause:
    if "first_bad_layer" in blamed.facts:
        layer = blamed.facts["first_bad_layer"]
        where = f"from {layer} on" if layer else "after the last block or in the backward pass"
        return Cause("nonfinite", f"This row's activations are not finite {where}.", "activation")
    padding = " The position is padding, but a mask does not stop a NaN." if blamed.place.get("padding") else ""
    if names := blamed.facts.get("not_finite"):
        return Cause("nonfinite", f"Its value in {names} is not finite.{padding}", "nonfinite")
    return Cause("nonfinite", f"Its gradient overflows, though the values behind it are finite.{padding}", "nonfinite")


_REASONS = {
    "not_reproducible": "The same micro-batches, run again, do not give the spike.",
    "inconclusive": "The gradient is not finite whatever is probed, and no row shows why.",
    "budget": "The budget ran out before half of the spike was explained.",
    "backed_off": "It was not searched, to keep searches within their limits of time and disk.",
    "no_memory": "There was no memory for a search.",
    "error": "The search failed; the log has the error.",
}


def cause_of_spike(finding: Finding, evidence: Evidence, norm: float, layers: list[str]) -> Cause:
    """For a spike for which nothing is blamed."""
    if finding.reason is not None:
        name = "not_reproducible" if finding.reason == "not_reproducible" else "unknown"
        return Cause(name, _REASONS[finding.reason], finding.reason)
    if not math.isfinite(norm):
        tensors = f" Not finite: {', '.join(evidence.nonfinite)}." if evidence.nonfinite else ""
        return Cause("nonfinite", f"Too many rows are not finite to blame any.{tensors}", "nonfinite")
    if layers:
        return Cause(
            "layer_explosion",
            f"No few tokens or rows explain it; it lies in {', '.join(layers[:4])}.",
            "layer_explosion",
        )
    return Cause("unknown", "The whole batch's gradient is large: no few tokens or rows explain it.", "diffuse")

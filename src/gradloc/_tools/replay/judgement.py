"""From a replay's numbers to a conclusion: data, weights, numerics, or unknown."""

import math
from collections.abc import Sequence

from torch import Tensor

from gradloc._batch import PER_TOKEN_EVIDENCE
from gradloc._record import Input
from gradloc._saved import Conditions
from gradloc._tools.replay.result import Match, Measured
from gradloc._tools.replay.targets import Target
from gradloc._tools.report.words import number

Judged = tuple[str, str]
"""A conclusion and its explanation."""

_ALIKE = 2.0  # norms within this factor are the same spike: rounding in 16 bits moves a sound one by a few percent
_LARGE = 3.0  # a multiple of the usual that counts as a reason, as it does for a spike's cause
_OTHER_LOG_PROB = 1.0  # nats
# Other weights miss log-probs by about as much as those vary. A few updates move them by far less.
_OTHER_WEIGHTS, _LEAST_GAP = 0.25, 0.05
_GIVEN = ("weights", *PER_TOKEN_EVIDENCE, "policy_ratio", "reference_ratio")
_RATIOS = ("importance_weight", "policy_ratio")


def match_weights(recorded: Tensor, variants: Sequence[Tensor]) -> Match:
    """All are log-probs of the same tokens. Rounding is as large as the variants' distance from the first."""
    if not variants:
        return Match("unchecked")
    finite = [each for each in variants if bool(each.isfinite().all())]
    gap = min((float((each - recorded).abs().mean()) for each in finite), default=math.inf)
    noise = max((float((each - finite[0]).abs().mean()) for each in finite), default=0.0)
    if gap <= _LARGE * noise + 1e-4:
        return Match("same", gap, noise)
    spread = float((recorded - recorded.mean()).abs().mean())
    return Match("near" if gap <= max(_OTHER_WEIGHTS * spread, _LEAST_GAP) else "different", gap, noise)


def judge(target: Target, variants: Sequence[Measured], conditions: Conditions, match: Match) -> Judged:
    """The first variant is the reference."""
    if source := target.bad_in_loss:
        return _bad_in_loss(source, conditions)
    if match.state == "different":
        return "unknown", "The model does not give the recorded log-probs, so its gradient says nothing of the spike."
    if not variants:
        return "unknown", "No variant could run on it. The warnings say why."
    reference, alike = variants[0], [each for each in variants if _reproduces(each, target)]
    if reference.precision != "float32":
        return "unknown", "Float32 did not run, so nothing shows what rounding does. Try --device cpu."
    if not alike:
        return "unknown", _not_reproduced(target, reference, match)
    calm = [each for each in variants if each.precision == "float32" and _is_calm(each, target)]
    if exact := next((each for each in calm if not _ALIKE * each.grad_norm >= alike[0].grad_norm), None):
        return "numerics", (
            f"Its gradient norm is {number(alike[0].grad_norm)} in {_name(alike[0])}, as in training, and only "
            f"{number(exact.grad_norm)} in {_name(exact)}. The same weights and data give no such spike there, so "
            f"change the {'attention kernel' if alike[0].precision == 'float32' else 'precision'}."
        )
    if not math.isfinite(target.recorded_norm):
        return "weights", (
            "Its gradient is not finite even in float32, and with an ordinary loss. Look for values that are not "
            "finite, huge or zero in the layer that the record names, and in the embeddings of this row's tokens."
        )
    if not math.isfinite(reference.grad_norm):
        return "unknown", f"The spike was finite, but {_name(reference)} is not, so there is no reference."
    if min(abs(each.log_prob - target.recorded_log_prob) for each in variants) > _OTHER_LOG_PROB:
        return "unknown", (
            f"Its log-prob was {target.recorded_log_prob:.2f} in training, and is {reference.log_prob:.2f} here. "
            "Either updates since this checkpoint have moved it, or training computed it in another way."
        )
    return _rounded_ratio(target, variants) or _data_or_weights(target, reference, conditions)


def _bad_in_loss(source: str, conditions: Conditions) -> Judged:
    if source in _GIVEN:
        what = "aggregation weight" if source == "weights" else source
        return "data", f"The model's output is finite, but the loss gets a value that is not, in its {what}."
    if source == "loss_scale" and conditions.loss_scale > 1:
        return "numerics", f"The loss's derivative overflows at a loss scale of {number(conditions.loss_scale)}."
    return "unknown", "The value that is not finite arose inside the loss, which a replay does not run."


def _reproduces(variant: Measured, target: Target) -> bool:
    if not math.isfinite(target.recorded_norm):
        return not math.isfinite(variant.grad_norm)
    return not _is_calm(variant, target) and variant.grad_norm <= _ALIKE * target.recorded_norm


def _is_calm(variant: Measured, target: Target) -> bool:
    if not math.isfinite(target.recorded_norm):
        return math.isfinite(variant.grad_norm)
    return _ALIKE * variant.grad_norm < target.recorded_norm * len(target.parts) / target.rows_blamed


def _not_reproduced(target: Target, reference: Measured, match: Match) -> str:
    figures = (
        f"No variant gives the recorded gradient norm, {number(target.recorded_norm)}; float32 gives "
        f"{number(reference.grad_norm)}."
    )
    if not _is_calm(reference, target):
        return f"{figures} If training updated only an adapter, give the adapter's folder, not a merged model."
    if match.state != "same":
        return f"{figures} The spike may need its exact weights, which on_spike=stop saves."
    return (
        f"{figures} So it came from something that this replay lacks: the last updates, a fused kernel, packing, "
        "sharding, expert routing, a hook on the model, or the hardware."
    )


def _rounded_ratio(target: Target, variants: Sequence[Measured]) -> Judged | None:
    """A replay keeps the recorded cotangents. But a ratio in them is itself made of log-probs, which rounding moves."""
    factors = _factors(target)
    ratio = math.prod(factors.get(name, 1) for name in _RATIOS)
    low, high = (pick(variants, key=lambda each: each.log_prob) for pick in (min, max))
    if ratio < max([_LARGE, *factors.values()]) or not 2 * (high.log_prob - low.log_prob) >= math.log(ratio):
        return None
    return "numerics", (
        f"The loss weighs it by a probability ratio that is {number(ratio)} times the usual. Rounding alone moves its "
        f"log-prob from {low.log_prob:.2f} in {_name(low)} to {high.log_prob:.2f} in {_name(high)}, which is enough to "
        "cause such a ratio."
    )


def _data_or_weights(target: Target, reference: Measured, conditions: Conditions) -> Judged:
    """A token's gradient is what the loss asks of it, |cotangent| (1 - p), times the model's gain."""
    again = "It comes back in float32."
    if isinstance(target.entry, Input):
        if (target.entry.evidence or {}).get("masked"):
            return "data", f"{again} The gradient flows through a position that is padding. Check the masks."
        return "weights", f"{again} The model amplifies the gradient at this input. Look at its embedding's norm."
    asked = (
        target.values("cotangents").abs() * -target.values("log_probs").clamp(max=0).expm1()
        + target.values("entropy_cotangents").abs()
    )
    if not conditions.usual_estimate or not bool(asked.any()):
        return "unknown", f"{again} But there are no ordinary tokens to compare it with."
    loss = float(asked.square().mean().sqrt()) / conditions.usual_estimate
    gain = least_gain = 1.0
    figures = f"The loss pulls on it {number(loss)} times as hard as on an ordinary token"
    if conditions.usual_gain:
        gain = reference.grad_norm / float(asked.norm()) / conditions.usual_gain
        least_gain = reference.grad_norm / float(asked.sum()) / conditions.usual_gain  # if all tokens pull one way
        figures += f", and the model amplifies that {number(gain)} times as much as usual"
    if loss >= _LARGE and loss >= gain:
        return "data", f"{again} {figures}.{_largest_factor(target)}"
    if least_gain >= _LARGE and gain > loss:
        return "weights", f"{again} {figures}. The record's layers show where."
    aligned = " A row's tokens can do that just by pulling the same way, as repeated text does." * (gain >= _LARGE)
    return "unknown", f"{again} {figures}.{aligned or ' Neither stands out.'}"


def _largest_factor(target: Target) -> str:
    factors = _factors(target)
    name = max(factors, key=factors.__getitem__, default=None)
    if name is None or factors[name] < _LARGE:
        return ""
    words = "KL or entropy term" if name == "kl_or_entropy" else name.replace("_", " ")
    engine = " That rests on the rollout engine's log-probs, which a replay takes as given."
    return f" The largest factor is its {words}.{engine * (name == 'importance_weight')}"


def _factors(target: Target) -> dict[str, float]:
    """The loss's factors, as multiples of the batch's typical ones."""
    factors = (target.entry.factors or {}).items()
    return {name: each.ratio for name, each in factors if name != "jacobian" and each and each.ratio}


def _name(variant: Measured) -> str:
    return f"{variant.precision} with {variant.attention} attention"

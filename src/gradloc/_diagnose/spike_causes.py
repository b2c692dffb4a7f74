"""The causes of what a spike blames. Each is a test on evidence, a sentence and advice. The first that holds wins."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradloc._diagnose.advice import Host, Option
from gradloc._diagnose.cause import CAP_WEIGHTS, DROP, LAYER_CLIP, Cause, lower_rate
from gradloc._diagnose.evidence import DEAD_EMBEDDING, Evidence, Observed
from gradloc._diagnose.measures import ROW_BAND, WEIGHT_CAP
from gradloc._diagnose.nonfinite import nonfinite_cause
from gradloc._diagnose.routing import behind_disagreement
from gradloc._diagnose.shared_causes import (
    entropy_bonus,
    kl_term,
    lower_auxiliary_loss,
    padding,
    step_size,
    too_far,
    unsampled_tokens,
)
from gradloc._diagnose.wording import number
from gradloc._record import Culprit, Factor, Input

_FACTORS = ("advantage", "policy_ratio", "importance_weight", "aggregation_weight", "kl_or_entropy", "jacobian")
# A factor is a cause only from this multiple of the typical value up; so is a layer, against the calmest layers.
_LARGE = 3.0
# Trainer and rollout disagree on a token beyond this ratio, and on a row beyond this geometric mean.
_TOKEN_MISMATCH, _ROW_MISMATCH = 2.0, ROW_BAND[1]
# Normalized within a group of n, an advantage stays under the root of n. Groups of over 64 are rare.
_LARGEST_NORMALIZED = 8.0
_CHANGED_AFTERWARDS = "Something changes advantages after they are normalized. Find it, and bound them."
_CLOSE_CLIP = Option("Tighten the clip on large policy ratios.", "close_clip")


@dataclass(frozen=True)
class Case:
    """One blamed thing, with what it is judged against."""

    observed: Observed
    evidence: Evidence
    layers: list[str]  # those that explode in its gradient
    host: Host
    factors: dict[str, Factor] = field(default_factory=dict)

    @property
    def top(self) -> str | None:
        """The factor that is furthest above the batch's typical value, if it is far above."""
        name = max(self.factors, key=lambda name: self.factors[name].ratio or 0, default=None)
        return name if name and (self.factors[name].ratio or 0) >= _LARGE else None

    @property
    def size(self) -> str:
        factor = self.factors[self.top or ""]
        return f"{number(factor.value or 0)}, or {number(factor.ratio or 0)} times the batch's typical value"

    @property
    def effect(self) -> str:
        names = {"jacobian": "The model's gradient for it", "policy_ratio": "Its policy ratio"}
        return f"{names.get(self.top or '', 'Its importance weight')} is {self.size}."

    @property
    def where(self) -> str:
        layers = self.layers
        return f" The gradient explodes in {', '.join(layers[:4])}{' and more' * (len(layers) > 4)}." if layers else ""


def exploding_layers(names: Sequence[str], layers: Sequence[float], healthy: Sequence[float] | None) -> list[str]:
    """The layers that have grown far more than the calmest, largest first."""
    if not healthy or not layers:
        return []
    growth = {name: now / usual for name, now, usual in zip(names, layers, healthy, strict=True) if usual > 0 < now}
    calm = sorted(growth.values())[len(growth) // 4] if growth else 0
    return sorted((name for name in growth if growth[name] > _LARGE * calm), key=lambda name: -growth[name])


def factors_of(observed: Observed, typical: dict[str, float]) -> dict[str, Factor]:
    if observed.measure is None or not math.isfinite(observed.measure.norm):
        return {}
    values = dict(observed.values)
    if values.get("pull"):
        values["jacobian"] = observed.measure.norm / values["pull"]
    # Without other rows to compare with, a factor that is 1 by design is held against 1. The KL and entropy terms add
    # to the advantage's, so they are held against that.
    usual = {"advantage": 1.0, "policy_ratio": 1.0, "importance_weight": 1.0, **typical}
    usual["kl_or_entropy"] = max(usual["advantage"], usual.get("kl_or_entropy", 0))
    known = (name for name in _FACTORS if name in values and name in usual)
    return {name: Factor(values[name], usual[name], values[name] / usual[name]) for name in known}


def cause_of(case: Case) -> Cause:
    return behind_disagreement(next(cause for test in _TESTS if (cause := test(case))), case.observed)


def _nonfinite(case: Case) -> Cause | None:
    measure, facts = case.observed.measure, case.observed.facts
    if measure is not None and math.isfinite(measure.norm):
        return None
    first_bad = (facts["first_bad_layer"], facts["first_bad_pass"]) if "first_bad_pass" in facts else None
    return nonfinite_cause(case.observed.not_finite, first_bad, case.evidence, droppable=measure is not None)


def _input(case: Case) -> Cause | None:
    if not isinstance(case.observed.entry, Input):
        return None
    facts = case.observed.facts
    proof = f"Its rows turn ordinary once no backward signal passes this input.{case.where}"
    if facts["masked"]:
        return padding(f"This position is padding, and yet the gradient flows through it. {proof}")
    norm, usual = facts.get("embedding_norm"), facts.get("usual_embedding_norm", 0.0)
    if norm is None or not norm < DEAD_EMBEDDING * usual:
        return Cause("layer_explosion", proof, (LAYER_CLIP, DROP))
    text = "Give this token's embedding an ordinary size, or keep the token out of the data. LayerClip contains it."
    return Cause(
        "layer_explosion",
        f"Its embedding has a norm of {number(norm)}, where {number(usual)} is usual, which RMSNorm blows up. {proof}",
        (Option(text, "layer_clip", True), Option(text.partition(" LayerClip")[0])),
    )


def _advantage_outlier(case: Case) -> Cause | None:
    # A group's only right answer stands out too, and is the most useful row there is.
    if case.top != "advantage" or (case.factors["advantage"].value or 0) <= _LARGEST_NORMALIZED:
        return None
    options = (
        Option("Check this sample's reward, and normalize advantages within each group.", "normalize_advantages"),
        Option(_CHANGED_AFTERWARDS, only_if_on="normalize_advantages"),
        Option("Check this sample's reward, and keep rewards within bounds in the reward function."),
    )
    return Cause("advantage_outlier", f"Its advantage is {case.size}.", options)


def _among_impossible(case: Case) -> Cause | None:
    large = case.observed.values.get("advantage", 0) > 1
    return impossible_advantages(case.evidence) if large and case.top in (None, "advantage") else None


def impossible_advantages(evidence: Evidence) -> Cause | None:
    if not evidence.advantage_excess > 1:
        return None
    size = number(evidence.advantage_excess)
    sentence = f"This step's advantages are {size} times the most that the run's way of normalizing them can give."
    return Cause("advantage_outlier", sentence, (Option(_CHANGED_AFTERWARDS),))


def _aggregation_weight(case: Case) -> Cause | None:
    if case.top != "aggregation_weight":
        return None
    return Cause(
        "aggregation_weight",
        f"Each of this response's {case.observed.facts['tokens_in_row']} tokens has the weight {case.size}.",
        (Option("Give every token the same weight, whatever its response's length.", "equal_token_weights"), DROP),
    )


def _other_term(case: Case) -> Cause | None:
    values = case.observed.values
    pulls = {term: values.get(term, 0) for term in ("entropy", "auxiliary")}
    term = max(pulls, key=pulls.__getitem__)
    if case.top == "kl_or_entropy" and pulls[term] > values["kl_or_entropy"] / 2:
        sentence = f"The {term} term gives it a coefficient of {case.size}."
    elif "advantage" not in values and pulls[term] * values.get("aggregation_weight", 0) > values.get("pull", 0) / 2:
        sentence = f"Its gradient comes from the {term} term, with a coefficient of {number(pulls[term])}."
    else:
        return None
    return entropy_bonus(sentence) if term == "entropy" else lower_auxiliary_loss(sentence)


def _kl_term(case: Case) -> Cause | None:
    gap, usual = case.observed.values.get("reference_gap", 0), case.evidence.typical.get("reference_gap", 0)
    if case.top != "kl_or_entropy" or not gap > min(1, _LARGE * usual):
        return None
    return kl_term(f"The KL term gives it a coefficient of {case.size}.", case.host)


def _ratio_explosion(case: Case) -> Cause | None:
    if case.top != "policy_ratio" or case.observed.facts.get("old_log_probs_are_rollout"):
        return None
    options = (_CLOSE_CLIP, lower_rate(case.host, 2, "Take smaller steps, so that the ratio stays near 1."))
    return Cause("ratio_explosion", f"Its policy ratio is {case.size}, and no clip caught it.", options)


def _step_size(case: Case) -> Cause | None:
    return moved_too_far(case.evidence, case.host) if case.top in (None, "advantage", "jacobian") else None


def moved_too_far(evidence: Evidence, host: Host) -> Cause | None:
    if not evidence.policy_kl > 1.5 * too_far():  # one batch varies more than a run does
        return None
    words = "Since this batch was sampled, the policy has moved by a KL divergence of"
    return step_size(words, evidence.policy_kl, too_far(), host, host.rate.warm_up)


def _unsampled(case: Case) -> Cause | None:
    count, length = case.observed.facts.get("unsampled_in_row", 0), case.observed.facts["tokens_in_row"]
    if case.top not in (None, "jacobian", "importance_weight") or count < max(3, length / 10):
        return None
    return unsampled_tokens(f"{count} of this row's {length} tokens look as if the policy had not produced them.")


def _disagreement(case: Case) -> tuple[float, float, float] | None:
    """The log of trainer over rollout probability for the token and for its row, beyond the batch's; and the noise."""
    facts, typical = case.observed.facts, case.evidence.typical
    if case.top not in ("importance_weight", "policy_ratio", "jacobian") or not (
        0 < facts.get("rollout_ratio", 0) < math.inf and 0 < facts["row_rollout_ratio"] < math.inf
    ):
        return None
    usual = math.log(typical.get("row_rollout_ratio", 1))
    token, row = math.log(facts["rollout_ratio"]) - usual, math.log(facts["row_rollout_ratio"]) - usual
    return token, row, 4 * typical.get("mismatch", 0)


def _token_mismatch(case: Case) -> Cause | None:
    if (found := _disagreement(case)) is None:
        return None
    (token, row, noise), facts = found, case.observed.facts
    alone = isinstance(case.observed.entry, Culprit)
    # A weight that is built on the disagreement is proof enough. Otherwise it has to exceed the batch's noise.
    least = max(math.log(_TOKEN_MISMATCH), noise if case.top == "jacobian" else 0)
    # In a blamed row, one token is the reason only if it makes up most of the row's disagreement.
    if abs(token) <= least or not (alone or abs(token) > abs(row) * facts["tokens_in_row"] / 2):
        return None
    which = "this token" if alone else "one token of this row"
    sentence = f"The trainer finds {which} {number(facts['rollout_ratio'])} times as likely as the rollout did."
    options = [Option("Sample in the trainer's precision, and check that the engine has the trainer's weights.")]
    if facts.get("rollout_log_prob_is_infinite"):
        sentence = f"The rollout gave {which} a log-prob of minus infinity, which a token that it sampled cannot have."
        options = [Option("Find where that value comes from: an overflow in the engine, or a placeholder.")]
    weight = case.observed.values.get("importance_weight", 1)
    if case.top == "policy_ratio":  # the old log-probs are the rollout's, so every importance weight would be 1
        options.insert(0, _CLOSE_CLIP)
    elif weight > WEIGHT_CAP or (weight <= 1 and facts["rollout_ratio"] < 1):  # or else a capped weight is no smaller
        options.insert(0, CAP_WEIGHTS)
    return Cause("token_mismatch", f"{sentence} {case.effect}", tuple(options))


def _sequence_mismatch(case: Case) -> Cause | None:
    if (found := _disagreement(case)) is None:
        return None
    (_, row, noise), facts = found, case.observed.facts
    length, usual = facts["tokens_in_row"], case.evidence.typical.get("row_rollout_ratio", 1)
    weighted = case.top != "jacobian"
    if abs(row) <= (math.log(_LARGE) / length if weighted else max(math.log(_ROW_MISMATCH), noise / math.sqrt(length))):
        return None
    mean = f"{facts['row_rollout_ratio']:.4g} in the geometric mean over the row's {length} tokens"
    ratio, (low, high) = facts["row_rollout_ratio"], ROW_BAND
    mask = Option("Mask the rows on which trainer and rollout drift apart.", "mask_drifting_rows")
    helps = {
        mask: low < usual < high and not low <= ratio <= high,  # it would take this row, and not the typical one
        _CLOSE_CLIP: case.top == "policy_ratio",
        CAP_WEIGHTS: case.top == "importance_weight" or ratio < 1,
        DROP: True,
    }
    options = [option for option in helps if helps[option]]
    sentence = f"Trainer probability over rollout probability is {mean}, and {usual:.4g} for the typical row."
    return Cause("sequence_mismatch", f"{sentence} {case.effect}", tuple(options))


def _layer_explosion(case: Case) -> Cause | None:
    ratio = case.observed.facts.get("row_rollout_ratio", 1)
    # Once a task is solved, a batch may have no other row with a gradient. The earlier steps' layers then stand alone.
    alone = case.top is None and "jacobian" not in case.factors
    if not (alone or case.top == "jacobian") or not case.layers or not 1 / _TOKEN_MISMATCH < ratio < _TOKEN_MISMATCH:
        return None
    size = "unusually large" if alone else case.size
    sentence = f"Its weights are ordinary, but the model's gradient for it is {size}.{case.where}"
    return Cause("layer_explosion", sentence, (LAYER_CLIP, DROP))


def _unknown(case: Case) -> Cause:
    if case.top in (None, "advantage"):
        sentence = "No known factor of its gradient is out of the ordinary."
    elif case.top == "kl_or_entropy":
        sentence = f"A term of the loss that GradLoc cannot see gives it a coefficient of {case.size}."
    else:
        gap = " Without rollout log-probs, a mismatch cannot be checked." * ("rollout_ratio" not in case.observed.facts)
        sentence = case.effect + gap
    text = "Read the sample."
    return Cause("unknown", sentence, (Option(f"{text} Meanwhile, step without it.", "on_spike", "drop"), Option(text)))


_TESTS: tuple[Callable[[Case], Cause | None], ...] = (
    *(_nonfinite, _input, _advantage_outlier, _aggregation_weight, _other_term, _kl_term, _ratio_explosion),
    *(_unsampled, _token_mismatch, _sequence_mismatch, _among_impossible, _step_size, _layer_explosion, _unknown),
)

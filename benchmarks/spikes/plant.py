"""Turn a recorded step into what the trigger sees: as it was, and with planted spikes, which are derived, not run."""

import math
from collections import Counter
from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np

from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._diagnose.evidence import Evidence
from gradloc._measure.pieces import LEAST_SLOPE
from gradloc._measure.step_sums import SourceSums, StepSums

KINDS = ("all advantages", "one token's weight", "the backward pass")
SIZES = (10, 100)


@dataclass(frozen=True)
class Seen:
    norm: float
    sums: StepSums
    sweep: Evidence | None  # None if the trace has none


def as_recorded(step, usual_advantage):
    sums = _sums(step, usual_advantage, step["A"], step["c"], np.square(step["layers"][-2:]))
    return Seen(step["norm"], sums, _evidence(step.get("sweep")))


def planted(step, usual_advantage):
    """(kind, size, what is seen), where the norm is `size` times the step's own.

    The gradient is linear in the advantages, in a token's weight and in a factor on the backward pass, so the norms and
    sums are exact. A sweep's shares do not change with the advantages, and fall with that factor. For the token, the
    sweep is taken to give it the whole gradient, which is what would most easily clear it.
    """
    if "token" not in step:
        return
    advantages, cotangents = step["A"].astype(float), step["c"].astype(float)
    last, parts = np.square(step["layers"][-2:]), list(step["token"]["parts"].values())
    own, shared, whole = np.sum(parts, axis=0)
    for size in SIZES:
        norm = size * step["norm"]
        sums = _sums(step, usual_advantage, size * advantages, size * cotangents, size**2 * last)
        yield KINDS[0], size, Seen(norm, sums, _evidence(step.get("sweep")))
        sums = _sums(step, usual_advantage, advantages, cotangents, size**2 * last)
        yield KINDS[2], size, Seen(norm, sums, _evidence(step.get("sweep"), size))
        more = (math.sqrt(shared**2 + own * whole * (size**2 - 1)) - shared) / own
        weighted = cotangents.copy()
        weighted[step["token"]["index"]] *= 1 + more
        # Each of the last two layers is one parameter, which its norm identifies.
        layers = [min(parts, key=lambda part, square=square: abs(part[2] - square)) for square in last]
        sums = _sums(step, usual_advantage, advantages, weighted, [np.dot(p, (more**2, 2 * more, 1)) for p in layers])
        yield KINDS[1], size, Seen(norm, sums, _evidence({"total": 1, "tokens": [1], "kinds": [], "faulty": False}))


def _sums(step, usual, advantages, cotangents, last_layers):
    w, q = step["w"].astype(float), np.maximum(step["q"].astype(float), LEAST_SLOPE)
    size, coefficient, least = np.abs(advantages).astype(float), cotangents / w, NEGLIGIBLE_ADVANTAGE * usual
    capped, estimates = np.minimum(coefficient, usual) * q, (cotangents * q) ** 2
    groups, rewards = Counter(), np.array(step["rewards"])
    for row, advantage in dict(zip(step["row"].tolist(), size.tolist(), strict=True)).items():
        groups[step["groups"][row]] += advantage**2
    terms = {
        "tokens": len(w),
        "rows": len(rewards),
        "weight": w,
        "weight_sq": w**2,
        "active_weight_sq": w**2 * (size > least),
        "usual_sq": capped**2,
        "usual_weighted_sq": (capped * w) ** 2,
        "expected_weighted_sq": (np.minimum(coefficient, np.maximum(size, usual)) * q * w) ** 2,
        "advantage_2": size**2,
        "advantage_4": size**4,
        "estimate_2": estimates,
        "estimate_4": estimates**2,
        "advantage_by_estimate": estimates * size**2,
        "multiplier_by_estimate": estimates * (coefficient / np.maximum(size, least)) ** 2,
        "last_layer_sq": last_layers[1],
        "layer_before_sq": last_layers[0],
        "group_sq": max(groups.values()),
    }
    sums = {each.name: float(np.sum(terms.get(each.name, 0))) for each in fields(StepSums)}
    of_rewards = (float(np.sum(rewards**power)) for power in (0, 2, 4))
    return StepSums(**sums | {"sources": {"": SourceSums(sums["advantage_2"], sums["advantage_4"], *of_rewards)}})


def _evidence(sweep, backward_factor=1):
    if sweep is None:
        return None
    tokens, kinds = ([SimpleNamespace(share=x / backward_factor) for x in sweep[key]] for key in ("tokens", "kinds"))
    profile = SimpleNamespace(total=sweep["total"] / backward_factor, tokens=tokens, facets={"token": kinds})
    return Evidence(profile=profile, faulty_input=sweep["faulty"])

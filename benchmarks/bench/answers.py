"""Plant each kind of fault, and run stock verl, `bisect` and `guided` on the same step."""

import copy
import math
from collections import defaultdict
from dataclasses import asdict, replace

import torch
from support import faults
from support.actor import Setup
from support.trial import blamed_in

from .plan import SEARCHES
from .stage import PRETRAINED, Stage, healthy_case

# The pretrained model's embedding is a small part of its gradient, so it has to shrink further.
_ON_PRETRAINED = {"dead_embedding": {"factor": 1e-4}}
# This fault needs long rows that each have a micro-batch to themselves, and a learnt threshold.
_UNEVEN = {"micro": 1, "rows": 2, "width": 400}
_WARMUP = 3


def on_tiny_model(seed, kinds):
    """Seeds take turns with FSDP1 and FSDP2, and with float32 and bfloat16."""
    setup = Setup(seed=seed, rows=4, strategy=("fsdp", "fsdp2")[seed % 2], dtype=("float32", "bfloat16")[seed // 2 % 2])
    results = _compare(healthy_case(setup, None), {kind: SEARCHES for kind in kinds if kind != "short_response"})
    if "short_response" in kinds:
        results += _compare(healthy_case(replace(setup, **_UNEVEN), None), {"short_response": SEARCHES}, learnt=True)
    return results


def on_pretrained_model(seed, kinds, folder):
    """`kinds` gives the searches to run for each."""
    return _compare(healthy_case(replace(PRETRAINED, seed=seed), folder), kinds)


def _compare(healthy, kinds, *, learnt=False):
    shared = Stage(healthy)
    tau, results = shared.threshold(), []
    for kind, searches in kinds.items():
        case = copy.deepcopy(healthy)
        expected = getattr(faults, kind)(case, **_ON_PRETRAINED.get(kind, {}) if case.setup.pretrained else {})
        stage = Stage(case) if case.alterations else shared
        if case.alterations:
            stage.update()  # a model's first step is slow
        metrics, stock = stage.cast(None, case).timed()
        result = {"kind": kind, "seed": case.setup.seed, "dtype": case.setup.dtype, "stock": stock}
        for search in searches:
            if learnt:
                stage.cast(search, case, grad_norm_threshold="auto", auto_warmup_steps=_WARMUP)
                for _ in range(_WARMUP):
                    stage.update(healthy)
            else:
                stage.cast(search, case, grad_norm_threshold=tau)
            result[search], limit = _search(stage, case)
        result["expected"] = asdict(expected)
        result["confirmed"] = _confirmed(stage, expected, metrics["actor/grad_norm"][0], limit)
        result["ratio"] = metrics["actor/grad_norm"][0] / limit
        results.append(result)
    return results


def _search(stage, case):
    metrics, times = stage.timed()
    records = stage.records()
    path = defaultdict(int)
    for step in records[0]["path"] if records else ():
        path[step["level"]] += step["passes"]
    found = {"found": asdict(blamed_in(case, records)), "passes": int(metrics["gradloc/probes"]), "levels": path}
    return found | times, metrics.get("gradloc/norm_threshold", math.inf)


def _confirmed(stage, expected, norm, limit):
    """Whether the oracle agrees that the fault came out as planted. A spike has to vanish without what is blamed."""
    if (expected.verdict is None) != (norm <= limit):
        return False
    rows = [*expected.rows, *(row for row, _ in expected.inputs)]
    if not (rows or expected.tokens) or (stage.case.alterations and expected.cause == "nonfinite"):
        return True  # nothing to take out, or an activation that no mask takes out
    kept = torch.ones_like(stage.case.batch["response_mask"]).bool()
    for place in [*rows, *expected.tokens]:
        kept[place] = False
    return stage.norm_of(kept) <= limit

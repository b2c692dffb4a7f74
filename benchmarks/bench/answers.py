"""Plant each kind of fault, and run stock verl, `bisect` and `guided` on the same step."""

import copy
import math
from dataclasses import asdict, replace

import torch
from support import faults
from support.actor import Setup
from support.trial import PASSES, blamed_in

from .plan import SEARCHES
from .stage import PRETRAINED, Stage, healthy_case

# The pretrained model's embedding is a small part of its gradient, so it has to shrink further.
_ON_PRETRAINED = {"dead_embedding": {"factor": 1e-4}}
# These need micro-batches of one row. For `short_response` the rows are long, and the threshold is learnt.
_OWN_SETUP = {"three_culprits": {"micro": 1}, "short_response": {"micro": 1, "rows": 2, "width": 400}}
_WARMUP = 3


def three_culprits(case):
    """Three large weights, each in a micro-batch of its own."""
    tokens = tuple((row, case.unsure_position(row)) for row in (0, 1, len(case.batch["input_ids"]) - 1))
    for token in tokens:
        case.batch["advantages"][token] = 1500.0
    return faults.Expected("tokens", "advantage_outlier", tokens=tokens)


def on_tiny_model(seed, kinds):
    """Seeds take turns with FSDP1 and FSDP2, and with float32 and bfloat16."""
    setup = Setup(seed=seed, rows=4, strategy=("fsdp", "fsdp2")[seed % 2], dtype=("float32", "bfloat16")[seed // 2 % 2])
    results = _compare(healthy_case(setup, None), [kind for kind in kinds if kind not in _OWN_SETUP], SEARCHES)
    for kind in filter(_OWN_SETUP.get, kinds):
        results += _compare(healthy_case(replace(setup, **_OWN_SETUP[kind]), None), [kind], SEARCHES)
    return results


def on_pretrained_model(seed, kinds, folder):
    return _compare(healthy_case(replace(PRETRAINED, seed=seed), folder), kinds, ["guided"])


def _compare(healthy, kinds, searches):
    shared = Stage(healthy)
    tau, results = shared.threshold(), []
    for kind in kinds:
        case, plant = copy.deepcopy(healthy), three_culprits if kind == "three_culprits" else getattr(faults, kind)
        expected = plant(case, **_ON_PRETRAINED.get(kind, {}) if case.setup.pretrained else {})
        stage = Stage(case) if case.alterations else shared
        if case.alterations:
            stage.update()  # a model's first step is slow
        metrics, stock = stage.cast(None, case).timed()
        result = {"kind": kind, "seed": case.setup.seed, "dtype": case.setup.dtype, "stock": stock}
        for search in searches:
            if kind == "short_response":
                stage.cast(search, case, grad_norm_threshold="auto", auto_warmup_steps=_WARMUP)
                for _ in range(_WARMUP):
                    stage.update(healthy)
            else:
                stage.cast(search, case, grad_norm_threshold=tau)
            result[search], limit = _search(stage, case)
        result["expected"] = asdict(expected)
        result["confirmed"] = _confirmed(stage, expected, metrics["actor/grad_norm"][0], limit)
        results.append(result)
    return results


def _search(stage, case):
    metrics, times = stage.timed()
    records = stage.records()
    counts = {name: int(metrics[f"gradloc/{name}"]) for name in PASSES}
    found = {"found": asdict(blamed_in(case, records)), "sweeps": sum(each["sweeps"] for each in records), **counts}
    return found | times, metrics.get("gradloc/norm_threshold", math.inf)


def _confirmed(stage, expected, norm, limit):
    """Whether the oracle agrees that the fault came out as planted.

    Without what is planted, the norm has to fall under the limit or, in a collapse, to a tenth.
    """
    if (expected.verdict is None) != (norm <= limit):
        return False
    rows = [*expected.rows, *(row for row, _ in expected.inputs)]
    if not (rows or expected.tokens) or (stage.case.alterations and expected.cause == "nonfinite"):
        return True  # nothing to take out, or an activation that no mask takes out
    kept = torch.ones_like(stage.case.batch["response_mask"]).bool()
    for place in [*rows, *expected.tokens]:
        kept[place] = False
    return stage.norm_of(kept) <= (max(limit, norm / 10) if math.isfinite(norm) else limit)

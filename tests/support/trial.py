"""Plant a fault, train on it, and hold what GradLoc says against the oracle and against stock verl."""

from dataclasses import dataclass, field

import pytest

from support.actor import Run
from support.case import Case
from support.faults import Expected
from support.oracle import Oracle

PASSES = ("probes", "replay_passes", "sweep_passes")
HEADROOM = 4
"""The threshold, as a multiple of the healthy batch's level."""


@dataclass
class Trial:
    expected: Expected
    found: Expected
    records: list
    metrics: dict
    messages: list
    extra_passes: int
    micro_batches: int
    identical: bool | None = None
    profile_total: float | None = None
    oracle: dict = field(default_factory=dict)

    @property
    def record(self):
        return self.records[0]


def planted(setup, fault):
    """The case with its fault, the right answer, and a threshold taken before the fault was planted."""
    case = Case(setup)
    tau = HEADROOM * Oracle(case).level()
    return case, fault(case), tau


def blamed_in(case, records):
    if not records:
        return Expected(None)
    record = records[0]
    return Expected(
        record["verdict"],
        record["cause"],
        tokens=tuple((case.global_row(each), each["position"]) for each in record["culprits"]),
        rows=tuple(case.global_row(each) for each in record["sequences"]),
        inputs=tuple((case.global_row(each), each["position"]) for each in record["inputs"]),
    )


def trial(setup, fault, settings=None, *, updates=1, against_stock=True, then_healthy=False):
    """With `then_healthy`, the updates after the first are on the batch without its fault."""
    case, expected, tau = planted(setup, fault)
    run = Run(case, **{"grad_norm_threshold": tau, **(settings or {})})
    metrics = run.update()
    records, passes = run.records(), run.passes
    normal = len(metrics["rollout_corr/kl"]) if "rollout_corr/kl" in metrics else setup.rows // setup.micro
    result = Trial(expected, blamed_in(case, records), records, metrics, run.messages, passes - normal, normal)
    if against_stock:
        later = [Case(setup) if then_healthy else case] * (updates - 1)
        for each in later:
            result.profile_total = run.update(each).get("gradloc/profile/total")
        ours, stock = run.state(), Run(case, stock=True)
        for each in [case, *later]:
            stock.update(each)
        result.identical = ours == stock.state()
    if records and records[0]["verdict"] in ("tokens", "sequence", "input") and records[0]["cause"] != "nonfinite":
        result.oracle = _second_opinion(case, records[0], result.found)
    return result


def _second_opinion(case, record, found):
    oracle, step = Oracle(case), record["mini_batch"]
    spike = oracle.steps[step]
    tokens = [oracle.gradient(oracle.mask(tokens=[token]), step) for token in found.tokens]
    blamed = oracle.mask(tokens=found.tokens, rows=[*found.rows, *(row for row, _ in found.inputs)])
    remainder = oracle.gradient(~blamed, step)
    size = case.setup.mini or case.setup.rows
    weights = oracle.weights.view(case.setup.data_size, -1, size, case.setup.width)[:, step]
    return {
        "grad_norm": float(spike.norm()),
        "norm_threshold": record["threshold"] * float(weights.norm()),
        "token_grad_norms": [
            float(each.norm() / oracle.weights[at]) for each, at in zip(tokens, found.tokens, strict=True)
        ],
        "shares": [float(each @ spike / (spike @ spike)) for each in tokens],
        "share": float(1 - remainder @ spike / (spike @ spike)),
        "remainder_norm": float(remainder.norm()),
    }


def assert_right(result, *, tolerance=1e-3, norm_tolerance=1e-4):
    """`tolerance` is against the float32 oracle: reduction order in float32, rounding in 16 bits."""
    expected, found = result.expected, result.found
    assert (found.verdict, set(found.tokens), set(found.rows)) == (
        expected.verdict,
        set(expected.tokens),
        set(expected.rows),
    )
    assert set(found.inputs) == set(expected.inputs)
    assert expected.cause in (None, found.cause)
    assert result.identical is not False
    counted = {name: sum(record[name] for record in result.records) for name in PASSES}
    assert counted == {name: result.metrics[f"gradloc/{name}"] for name in PASSES}
    assert result.extra_passes == sum(counted.values())
    verl_norms = result.metrics["actor/grad_norm"]
    ours = result.metrics["gradloc/grad_norm"]
    assert (
        ours == pytest.approx(sum(verl_norms) / len(verl_norms), rel=norm_tolerance, nan_ok=True)
        or found.cause == "nonfinite"
    )
    if result.oracle:
        record, oracle = result.record, result.oracle
        assert record["complete"]
        assert record["grad_norm"] == pytest.approx(oracle["grad_norm"], rel=tolerance)
        assert record["norm_threshold"] == pytest.approx(oracle["norm_threshold"], rel=1e-5)
        assert [each["token_grad_norm"] for each in record["culprits"]] == pytest.approx(
            oracle["token_grad_norms"], rel=tolerance
        )
        assert [each["share"] for each in record["culprits"]] == pytest.approx(oracle["shares"], abs=tolerance)
        assert 1 - record["unexplained_share"] == pytest.approx(oracle["share"], abs=tolerance)
        # A subtracted remainder carries the spike's rounding error, which must stay small against the limit.
        slack = min(tolerance * record["grad_norm"], 0.15 * record["norm_threshold"])
        assert record["remainder_norm"] == pytest.approx(oracle["remainder_norm"], abs=slack)
        quiet = oracle["remainder_norm"] <= oracle["norm_threshold"]
        assert oracle["share"] >= 0.5 and record["remainder_verdict"] == ("quiet" if quiet else "diffuse")
        assert all(norm > record["threshold"] for norm in oracle["token_grad_norms"])

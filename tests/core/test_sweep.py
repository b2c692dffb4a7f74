"""The sweep against a backward pass for each token, the profile that comes of it, and training that stays the same."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.oracle import Oracle
from support.trial import PASSES, trial

from gradloc._tools.report.load import load
from gradloc._watcher.investigation import Investigator

PROFILE_1 = Path(__file__).parents[1] / "fixtures" / "profile-1"
SMALL = Setup(rows=2, micro=1, width=12)


def profiles(run):
    found = [[json.loads(path.read_text()) for path in sorted(run.folder.glob("profile_*.json"))]]
    dist.broadcast_object_list(found)
    return found[0]


def by_label(profile, facet):
    return {each["label"]: each for each in profile["facets"][facet]}


@pytest.mark.parametrize(
    ("setup", "tolerance"),
    [
        (SMALL, 0.002),
        (replace(SMALL, strategy="fsdp", experts=True), 0.002),
        (replace(SMALL, strategy="fsdp", dtype="bfloat16"), 0.015),
        (replace(SMALL, dtype="bfloat16"), 0.015),
        (replace(SMALL, dtype="float16"), 0.005),
    ],
    ids=["float32", "experts", "fsdp, bfloat16", "fsdp2, bfloat16", "float16"],
)
def test_shares_are_those_of_a_backward_pass_for_each_token(ranks, setup, tolerance):
    def both():
        case = Case(setup)
        run, oracle = Run(case, profile_every=1), Oracle(case)
        run.update()
        [profile], whole = (each["profile"] for each in profiles(run)), oracle.steps[0]
        largest = [(case.global_row(each), each["position"]) for each in profile["tokens"][:6]]

        def share(**chosen):
            return float(oracle.gradient(oracle.mask(**chosen)) @ whole / (whole @ whole))

        return profile, [share(tokens=[token]) for token in largest], share(rows=[0, 1]), share(rows=[0, 2])

    profile, shares, first_rank, positive = ranks(2, both)[0]
    assert len(profile["tokens"]) == 16 and profile["total"] == pytest.approx(1, abs=5 * tolerance)
    assert [each["share"] for each in profile["tokens"][:6]] == pytest.approx(shares, abs=tolerance)
    assert by_label(profile, "rank")["0"]["share"] == pytest.approx(first_rank, abs=4 * tolerance)
    assert by_label(profile, "advantage_sign")["positive"]["share"] == pytest.approx(positive, abs=4 * tolerance)
    for facet, labels in profile["facets"].items():
        assert sum(each["share"] for each in labels) == pytest.approx(profile["total"], abs=1e-6), facet
        assert sum(each["token_share"] for each in labels) == pytest.approx(1), facet


def test_the_terms_of_the_loss_get_their_own_shares(ranks):
    def both():
        terms = {"entropy_coeff": 3.0, "use_kl_loss": True, "kl_loss_coef": 40.0, "kl_loss_type": "mse"}
        case = Case(replace(SMALL, config=terms))
        run, whole = Run(case, profile_every=1), Oracle(case).steps[0]
        metrics, shares = run.update(), {}
        for term, off in {"entropy": {"entropy_coeff": 0}, "KL": {"use_kl_loss": False}}.items():
            case.setup = replace(SMALL, config=terms | off)
            shares[term] = float((whole - Oracle(case).steps[0]) @ whole / (whole @ whole))
        return metrics, shares

    metrics, shares = ranks(2, both)[0]
    assert min(shares.values()) > 0.02
    assert {term: metrics[f"gradloc/profile/term/{term}"] for term in shares} == pytest.approx(shares, abs=0.005)


def test_a_diffuse_spike_says_where_the_gradient_lies(ranks):
    def fault(case):
        own_data, heavy = case.own_data, [1, 2, 5, 9, 12, 14]
        case.batch["advantages"][heavy] *= 40

        def with_sources():
            data, first = own_data(), case.setup.data_rank * case.setup.rows
            sources = ["code" if first + row in heavy else "math" for row in range(case.setup.rows)]
            data.non_tensor_batch["data_source"] = np.array(sources, dtype=object)
            return data

        case.own_data = with_sources
        return faults.Expected("diffuse")

    result = ranks(2, trial, Setup(), fault)[0]
    code = by_label(result.record["profile"], "data_source")["code"]
    assert result.identical and result.record["verdict"] == "diffuse" and result.record["probes"] <= 2
    assert code["share"] > 0.98 and 0.3 < code["token_share"] < 0.45
    assert f"comes from the {code['token_share']:.0%} of tokens of data source code" in result.record["explanation"]


def test_shades_are_measured_shares_where_there_was_a_sweep(ranks):
    swept, guessed = (
        ranks(2, lambda fault=fault: trial(Setup(), fault, against_stock=False))[0].record
        for fault in (faults.steep_tokens, faults.token_mismatch)
    )
    assert guessed["profile"] is None and guessed["texts"][0]["shades_source"] == "estimated"
    texts = {(each["rank"], each["row"]): each for each in swept["texts"]}
    for culprit in swept["culprits"]:
        text = texts[culprit["rank"], culprit["row"]]
        assert text["shades_source"] == "measured" and text["shades"][culprit["position"]] == 1


def test_a_culprit_and_a_remainder_over_the_limit_are_two_statements(ranks):
    record = ranks(2, trial, Setup(), faults.culprit_in_a_collapse)[0].record
    assert (record["verdict"], record["remainder_verdict"]) == ("tokens", "diffuse")
    assert (record["profile"]["of"], record["profile"]["total"]) == ("remainder", pytest.approx(1, abs=0.05))
    assert "over the limit too" in record["explanation"]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_bent_sweep_keeps_its_step_above_the_grain_of_the_weights(ranks, seed):
    setup = Setup(seed=seed, rows=4, dtype="bfloat16")
    result = ranks(2, lambda: trial(setup, faults.steep_tokens, against_stock=False))[0]
    assert (set(result.found.tokens), result.record["probes"]) == (set(result.expected.tokens), 5)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_whose_backward_pass_is_wrong_is_named_and_no_token_is_blamed(ranks, rank):
    def one_lane_too_large(_, args):
        if args[0].requires_grad and dist.get_rank() == rank:
            args[0].register_hook(lambda grad: torch.cat([4096 * grad[..., :1], grad[..., 1:]], dim=-1))

    def fault(case):
        case.alterations.append(lambda model: model.lm_head.register_forward_pre_hook(one_lane_too_large))
        return faults.Expected("diffuse", "one_rank")

    result = ranks(2, lambda: trial(Setup(seed=rank, rows=4), fault, against_stock=False))[0]
    assert result.found == result.expected and f"rank {rank}" in result.record["explanation"].lower()
    assert result.record["probes"] <= 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "fault", [faults.backward_only_tokens, faults.hidden_tokens_in_one_row, faults.backward_pass_grows]
)
def test_a_fault_of_the_backward_pass_alone_takes_two_passes_beyond_what_it_blames(ranks, fault, dtype):
    result = ranks(2, lambda: trial(Setup(seed=3, rows=4, dtype=dtype), fault, against_stock=False))[0]
    assert (result.found.verdict, set(result.found.tokens)) == (result.expected.verdict, set(result.expected.tokens))
    assert result.record["probes"] <= len(result.expected.tokens) + 2 and result.record["cause"] != "one_rank"


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_training_is_unchanged_when_a_doubtful_step_is_swept_and_then_searched(ranks, strategy):
    def train(**options):
        case, factors = Case(replace(SMALL, strategy=strategy, dtype="bfloat16")), [1]

        def amplify(_, __, logits):
            if logits.requires_grad:
                logits.register_hook(lambda grad: factors[0] * grad)

        case.alterations.append(lambda model: model.lm_head.register_forward_hook(amplify))
        run = Run(case, **options)
        for factors[0] in [1] * 5 + [4, 1]:
            run.update()
        return run

    def both():
        with mock.patch.object(Investigator, "examine", autospec=True, side_effect=Investigator.examine) as examine:
            run = train(grad_norm_threshold="auto", auto_warmup_steps=4)
        assert examine.call_count == 1
        [record] = run.records()
        extra = run.passes - 7 * 2 - sum(record[name] for name in PASSES)
        return run.state() == train(stock=True).state(), record["global_step"], record["cause"] != "ordinary", extra

    assert ranks(2, both) == [(True, 6, True, 0)] * 2


def test_a_stored_profile_of_version_1_opens_whole():
    run = load(PROFILE_1)
    [stored] = run.profiles
    assert not run.skipped and (stored.record.format_version, stored.record.update) == (1, (1, 0, 0))
    profile, written = stored.record.profile, json.loads(stored.file.read_text())["profile"]
    assert profile.total == pytest.approx(1, abs=0.01) and profile.tokens[0].share == written["tokens"][0]["share"]
    assert {facet: len(labels) for facet, labels in profile.facets.items()} == {
        facet: len(labels) for facet, labels in written["facets"].items()
    }


def test_profile_every_counts_global_steps_and_a_budget_of_zero_means_no_pass(ranks):
    def train():
        run = Run(Case(replace(SMALL, mini=1)), profile_every=2)
        logged = ["gradloc/profile/total" in run.update() for _ in range(4)]
        spiking = Run(Case(SMALL), grad_norm_threshold=1e-3, bisect_budget_steps=0)
        spiking.update()
        return logged, [each["global_step"] for each in profiles(run)], spiking.passes, spiking.records()[0]["reason"]

    assert ranks(2, train)[0] == ([False, True, False, True], [2, 4], 2, "budget")


def failing_in_a_sweep(where, on_ranks):
    """Raise in the third forward pass that builds no graph, when the weights are moved to the second side."""

    @contextlib.contextmanager
    def sabotage(run):
        calls = []

        def fail(*_):
            if not torch.is_grad_enabled():
                calls.append(None)
                if len(calls) == 3 and dist.get_rank() in on_ranks:
                    raise torch.OutOfMemoryError("planted failure")

        with contextlib.ExitStack() as stack:
            if where == "inside":
                layer = next(each for name, each in run.model.named_modules() if name.endswith("mlp"))
                stack.enter_context(layer.register_forward_hook(fail))
            else:
                forward = run.actor._forward_micro_batch
                run.actor._forward_micro_batch = lambda *args, **options: (fail(), forward(*args, **options))[1]
            yield

    return sabotage


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
@pytest.mark.parametrize(("where", "on_ranks"), [("before", [1]), ("inside", [0, 1])])
def test_training_is_unchanged_when_a_sweep_fails_halfway(ranks, strategy, where, on_ranks):
    def train():
        case = Case(replace(SMALL, strategy=strategy, dtype="bfloat16", model={"attention_dropout": 0.1}))
        run = Run(case, grad_norm_threshold=1e-3)
        with failing_in_a_sweep(where, on_ranks)(run):
            for _ in range(2):
                run.update()
        ours, stock = run.state(), Run(case, stock=True)
        for _ in range(2):
            stock.update()
        return ours == stock.state(), [each["reason"] for each in run.records()]

    assert ranks(2, train, timeout=60) == [(True, ["error", None])] * 2

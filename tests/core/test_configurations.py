"""Each actor configuration, against the oracle and for training that is bit for bit stock verl's."""

import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.trial import assert_right, trial

from gradloc._backends.torch_backend import TorchPass
from gradloc._watcher.investigation import Investigator

LOSSES = ["vanilla", "gspo", "sapo", "gpg", "clip_cov", "kl_cov", "geo_mean", "cispo", "bypass_mode"]
AGGREGATIONS = ["seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
DROPOUT = {"attention_dropout": 0.2}
DYNAMIC = {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 150}
TERMS = {"entropy_coeff": 0.05, "use_kl_loss": True, "kl_loss_coef": 0.1}

ON_BOTH = {
    "1 rank": (1, Setup()),
    "3 ranks": (3, Setup(rows=4)),
    "4 ranks": (4, Setup(rows=4)),
    "HSDP 2x2": (4, Setup(rows=4, replicas=2)),
    "Ulysses": (2, Setup(ulysses=2, remove_padding=True)),
    "dropout": (2, Setup(model=DROPOUT)),
    "checkpointing": (2, Setup(checkpointing="plain", model=DROPOUT)),
    "offload between steps": (2, Setup(offload="between steps")),
    "bfloat16": (2, Setup(dtype="bfloat16")),
    "float16": (2, Setup(dtype="float16")),
    "LoRA": (2, Setup(lora=True)),
    "tied embeddings": (2, Setup(model={"tie_word_embeddings": True})),
    "experts": (2, Setup(experts=True)),
}
CONFIGURATIONS = {
    **{
        f"{name}, {strategy}": (size, replace(setup, strategy=strategy))
        for name, (size, setup) in ON_BOTH.items()
        for strategy in ("fsdp", "fsdp2")
    },
    "use_orig_params": (2, Setup(strategy="fsdp", use_orig_params=True)),
    "use_orig_params, 3 ranks, bfloat16": (3, Setup(rows=4, strategy="fsdp", use_orig_params=True, dtype="bfloat16")),
    "use_orig_params, LoRA": (2, Setup(strategy="fsdp", use_orig_params=True, lora=True)),
    "Ulysses 2x2": (4, Setup(rows=4, ulysses=2, remove_padding=True)),
    "remove-padding": (2, Setup(remove_padding=True)),
    "dynamic batch size": (2, Setup(remove_padding=True, config=DYNAMIC)),
    "reentrant checkpointing": (2, Setup(checkpointing="reentrant")),
    "offload policy": (2, Setup(offload="policy")),
    "sdpa": (2, Setup(sdpa=True, model=DROPOUT)),
    "activation offload": (2, Setup(offload="activations", model={"num_hidden_layers": 4})),
    "multi-turn": (2, Setup(multi_turn=True)),
    "entropy and KL": (2, Setup(config=TERMS)),
    "one micro-batch": (2, Setup(micro=8)),
    **{mode: (2, Setup(config={"loss_agg_mode": mode})) for mode in AGGREGATIONS},
}


def two_culprits(case):
    """Advantages, which every loss uses, on the first rank and the last."""
    tokens = tuple((row, case.unsure_position(row)) for row in (1, len(case.batch["input_ids"]) - 2))
    for token in tokens:
        case.batch["advantages"][token] = 600.0
    return faults.Expected("tokens", "advantage_outlier", tokens=tokens)


def check(result, setup):
    assert_right(result, tolerance=1e-3 if setup.dtype == "float32" else 0.02)


def after_a_failed_sweep():
    """Before each profile comes one whose second forward pass fails on the last rank, with the weights moved."""
    examine, forward = Investigator.examine, TorchPass.forward_again

    def twice(investigator):
        calls = itertools.count(1)

        def failing(recorded):
            if next(calls) == 2 and dist.get_rank() == dist.get_world_size() - 1:
                raise torch.OutOfMemoryError("planted failure")
            return forward(recorded)

        with mock.patch.object(TorchPass, "forward_again", failing):
            assert examine(investigator).evidence.profile is None
        return examine(investigator)

    return mock.patch.object(Investigator, "examine", twice)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_configuration(ranks, name):
    size, setup = CONFIGURATIONS[name]

    def train():
        with after_a_failed_sweep():
            return trial(setup, two_culprits, {"profile_every": 1}, updates=2, then_healthy=True)

    results = ranks(size, train)
    check(results[0], setup)
    assert all(result.identical for result in results)
    assert results[0].profile_total == pytest.approx(1, abs=0.01 if setup.dtype == "float32" else 0.1)


@pytest.mark.parametrize("loss", LOSSES)
def test_policy_loss(ranks, loss):
    def fault(case):
        # geo_mean averages the advantages of a row.
        return faults.advantage_outlier(case, 100) if loss == "geo_mean" else two_culprits(case)

    setup = Setup(loss=loss)
    check(ranks(2, trial, setup, fault)[0], setup)


@pytest.mark.parametrize(
    "fault", [faults.dead_embedding_in_prompt, faults.activation_overflow], ids=lambda f: f.__name__
)
@pytest.mark.parametrize(
    "name", ["Ulysses 2x2", "dynamic batch size", "checkpointing, fsdp", "reentrant checkpointing"]
)
def test_input_positions_survive_packing_and_checkpointing(ranks, name, fault):
    size, setup = CONFIGURATIONS[name]
    check(ranks(size, trial, setup, fault)[0], setup)


@pytest.mark.parametrize("name", ["use_orig_params", "HSDP 2x2, fsdp", "experts, fsdp2", "offload policy"])
def test_training_is_unchanged_after_a_search_that_moves_the_spike_to_the_host(ranks, name):
    size, setup = CONFIGURATIONS[name]

    def fault(case):
        expected = two_culprits(case)
        case.batch["advantages"][expected.tokens[0]] *= 100
        return expected

    results = ranks(size, lambda: trial(setup, fault, {"search": "bisect"}, updates=2))
    check(results[0], setup)
    assert all(result.identical for result in results)


@pytest.mark.parametrize("config", [{}, DYNAMIC], ids=["fixed", "dynamic"])
def test_several_mini_batches_and_epochs(ranks, config):
    def fault(case):
        token = (14, case.unsure_position(14))
        case.batch["advantages"][token] = -600.0
        return faults.Expected("tokens", "advantage_outlier", tokens=(token,))

    result = ranks(2, trial, Setup(mini=4, config={"ppo_epochs": 2, **config}), fault)[0]
    assert_right(result, tolerance=0.02)  # the oracle's weights stay put between mini-batches
    assert [(each["global_step"], each["epoch"], each["mini_batch"]) for each in result.records] == [
        (1, 0, 1),
        (1, 1, 1),
    ]
    assert all(each["culprits"][0]["sample"] == {"uid": "prompt-3", "index": 1014} for each in result.records)


def test_the_step_size_pass_leaves_training_unchanged(ranks):
    setup = replace(CONFIGURATIONS["activation offload"][1], model={"num_hidden_layers": 4, **DROPOUT})

    def train(**settings):
        run = Run(Case(setup), **settings)
        return [run.update() for _ in range(2)][-1], run.state(), run.passes

    ours, stock = ranks(2, lambda: (train(spike_detection=True, step_size_pass=True), train(stock=True)))[0]
    assert (ours[1], ours[2]) == (stock[1], 2 * stock[2])


def test_a_routine_float16_overflow_is_no_spike_but_a_nan_or_a_huge_weight_is(ranks):
    def train(fault):
        case = Case(Setup(dtype="float16"))
        expected, run = fault(case), Run(case, grad_norm_threshold=100.0, on_spike="skip")
        run.actor.scaler._init_scale = 2.0**40 if expected.verdict is None else 2.0**16
        before = run.actor.scaler.get_scale()
        norm = run.update()["actor/grad_norm"][0]
        return norm, run.actor.scaler.get_scale() / before, [each["verdict"] for each in run.records()]

    norm, change, verdicts = ranks(2, train, lambda case: faults.Expected(None))[0]
    assert not math.isfinite(norm) and (change, verdicts) == (0.5, [])
    assert ranks(2, train, faults.nan_advantage)[0][1:] == (0.5, ["tokens"])
    assert ranks(2, train, lambda case: faults.token_mismatch(case, 12))[0][1:] == (0.5, ["tokens"])

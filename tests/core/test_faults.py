"""Every kind of fault gets its location, verdict and cause through the patched actor on two ranks."""

from dataclasses import replace

import pytest
import torch
from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.oracle import Oracle
from support.trial import assert_right, blamed_in, planted, trial

SPIKES = [
    faults.token_mismatch,
    faults.sequence_mismatch,
    faults.ratio_explosion,
    faults.open_dual_clip,
    faults.advantage_outlier,
    faults.kl_term,
    faults.nan_advantage,
    faults.infinite_weight,
    faults.nan_under_geo_mean,
    faults.nan_in_padding,
    faults.activation_overflow,
    faults.dead_embedding,
    faults.dead_embedding_in_prompt,
    faults.dead_embedding_in_every_row,
    faults.shallow_amplifier,
    faults.hidden_token,
    faults.steep_tokens,
    faults.culprit_in_a_collapse,
    faults.everything_grows,
    faults.everything_grows_alike,
    faults.glitch,
    faults.nan_glitch,
    faults.several_culprits,
    faults.culprit_beside_cancelling_pair,
    faults.culprit_beside_certain_token,
]
HARMLESS = [faults.clipped_ratio, faults.clamped_kl, faults.cancelling_pair, faults.no_advantages]


def name(fault):
    return fault.__name__


@pytest.mark.parametrize("fault", SPIKES + HARMLESS, ids=name)
def test_the_guided_search_gives_the_right_answer(ranks, fault):
    assert_right(ranks(2, trial, Setup(), fault)[0])


@pytest.mark.parametrize(
    "fault",
    [
        faults.token_mismatch,
        faults.advantage_outlier,
        faults.hidden_token,
        faults.everything_grows,
        faults.glitch,
        faults.culprit_in_a_collapse,
        faults.several_culprits,
        faults.culprit_beside_cancelling_pair,
    ],
    ids=name,
)
def test_bisection_gives_the_same_answer(ranks, fault):
    assert_right(ranks(2, trial, Setup(seed=1, strategy="fsdp"), fault, {"search": "bisect"})[0])


@pytest.mark.parametrize("fault", [faults.small_behind_large, faults.hidden_behind_large], ids=name)
@pytest.mark.parametrize(("strategy", "dtype"), [("fsdp", "bfloat16"), ("fsdp2", "bfloat16"), ("fsdp2", "float32")])
def test_a_small_culprit_is_found_behind_one_ten_thousand_times_larger(ranks, fault, strategy, dtype):
    result = ranks(2, trial, Setup(strategy=strategy, dtype=dtype), fault)[0]
    assert_right(result, tolerance=0.02)
    assert result.record["remainder_norm"] == pytest.approx(result.oracle["remainder_norm"], rel=0.05)


@pytest.mark.parametrize("from_the_end", [1, 2, 40])
def test_an_input_is_found_however_many_earlier_positions_its_signal_leaks_to(ranks, from_the_end):
    def fault(case):
        return faults.shallow_amplifier(case, 5000.0, (1, case.length(1) - from_the_end))

    result = ranks(2, lambda: trial(Setup(rows=2, width=200), fault, against_stock=False))[0]
    assert (result.found, result.extra_passes) == (result.expected, 2)


@pytest.mark.parametrize("fault", [faults.masked_micro_batch, faults.idle_rank], ids=name)
def test_masked_micro_batches_are_survived_with_rollout_log_probs(ranks, fault):
    results = ranks(2, lambda: trial(Setup(), fault, against_stock=False))  # stock verl asserts here
    assert_right(results[0])
    lengths = [{key: len(value) for key, value in each.metrics.items() if isinstance(value, list)} for each in results]
    assert lengths[0] == lengths[1], "verl's reduce_metrics raises on ragged lists"


def test_a_culprit_is_found_beside_an_idle_rank(ranks):
    def fault(case):
        expected = faults.several_culprits(case)
        faults.idle_rank(case)
        return faults.Expected("tokens", tokens=tuple(at for at in expected.tokens if at[0] < case.setup.rows))

    assert_right(ranks(2, lambda: trial(Setup(), fault, against_stock=False))[0])


def test_a_norm_that_overflows_float32_is_still_traced(ranks):
    record = ranks(2, lambda: trial(Setup(), lambda case: faults.token_mismatch(case, 55), against_stock=False))[0]
    assert record.found == record.expected
    assert record.record["grad_norm"] > 1e21


def test_an_overweighted_short_response_is_caught_by_auto(ranks):
    def train():
        case = Case(Setup(rows=2, micro=1, width=400))
        run = Run(case, grad_norm_threshold="auto", auto_warmup_steps=3)
        for _ in range(3):
            run.update()
        expected = faults.short_response(case)
        run.update()
        return expected, blamed_in(case, run.records())

    expected, found = ranks(2, train)[0]
    assert found == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dead_embedding_is_blamed_by_auto_at_a_size_that_a_steep_token_may_have(ranks, dtype):
    def train():
        healthy, case = (Case(Setup(rows=4, dtype=dtype)) for _ in range(2))
        expected = faults.dead_embedding(case)
        run = Run(case, grad_norm_threshold="auto", auto_warmup_steps=4)
        run.optimizer.param_groups[0]["lr"] = 0.0
        norms = [run.update(each)["actor/grad_norm"][0] for each in [healthy] * 5 + [case]]
        return expected, norms[-1] / norms[-2], blamed_in(case, run.records())

    expected, size, found = ranks(2, train)[0]
    assert found == expected and size < 20


def test_advantages_that_are_rounding_noise_mislead_neither_auto_nor_the_cause(ranks):
    def train():
        real, noise, mixed = (Case(Setup(rows=4)) for _ in range(3))
        noise.batch["advantages"] = -0.0074 * noise.batch["response_mask"]
        mixed.batch["advantages"][2:] = noise.batch["advantages"][2:]
        mixed.batch["rollout_log_probs"][0, 3] -= 5
        mixed.batch["rollout_is_weights"][0, 3] = 148.4
        run = Run(real, grad_norm_threshold="auto", auto_warmup_steps=3)
        run.optimizer.param_groups[0]["lr"] = 0.0  # or else the batches' old log-probs go stale, which is a fault too
        for case in [real, noise, noise, noise] * 3 + [real, mixed]:
            run.update(case)
        return [(record["global_step"], record["cause"]) for record in run.records()]

    assert ranks(2, train)[0] == [(14, "token_mismatch")]


def test_a_sequence_weight_that_the_loss_computes_itself_is_not_taken_for_the_kl_term(ranks):
    def fault(case):
        expected = faults.sequence_mismatch(case)
        case.batch["old_log_probs"] = case.batch["rollout_log_probs"]
        del case.batch["rollout_is_weights"]
        correction = {"loss_type": "reinforce", "rollout_is": "sequence", "rollout_is_threshold": 1e9}
        case.setup = replace(case.setup, loss="bypass_mode", correction=correction)
        case.configure(use_rollout_log_probs=True, use_kl_loss=True)
        return expected

    assert_right(ranks(2, trial, Setup(), fault)[0])


def test_a_nonfinite_old_log_prob_gives_a_warning_and_no_spike(ranks):
    result = ranks(2, trial, Setup(), faults.infinite_old_log_prob)[0]
    assert not result.records
    assert any("log-prob" in message for message in result.messages)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (faults.nan_advantage, "advantages"),
        (faults.infinite_weight, "importance_weights"),
        (faults.nan_in_padding, "padding"),
        (faults.activation_overflow, "model.layers.1"),
        (faults.dead_embedding, "explodes in model.embed_tokens."),
        (faults.shallow_amplifier, "model.layers.0"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_explanation_names_the_tensor_or_the_layer(ranks, fault, words):
    result = ranks(2, lambda: trial(Setup(strategy="fsdp"), fault, against_stock=False))[0]
    assert words in result.record["explanation"]
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    assert result.record["layers"]["names"] == names


def test_the_factors_multiply_to_the_token_gradient(ranks):
    result = ranks(2, lambda: trial(Setup(), faults.token_mismatch, against_stock=False))[0]
    culprit = result.record["culprits"][0]
    factors = {name: each["value"] for name, each in culprit["factors"].items()}
    product = factors["advantage"] * factors["policy_ratio"] * factors["importance_weight"] * factors["jacobian"]
    assert product == pytest.approx(culprit["token_grad_norm"], rel=1e-3)
    assert 0.5 < culprit["factors"]["jacobian"]["ratio"] < 2
    assert culprit["sample"]["index"] == 1000 + result.expected.tokens[0][0]
    assert culprit["advice"]["preset"] == "tis"
    [line] = [message for message in result.messages if "spike at step 1" in message]
    assert f"sample {culprit['sample']['index']}" in line and "[[" in line and "% of it" in line


def test_a_record_says_when_rollout_log_probs_are_missing(ranks):
    def fault(case):
        expected = faults.token_mismatch(case)
        del case.batch["rollout_log_probs"]
        return expected

    record = ranks(2, lambda: trial(Setup(), fault, against_stock=False))[0].record
    assert record["cause"] == "unknown"
    setting = "actor_rollout_ref.rollout.calculate_log_probs=True"
    assert record["missing"] == [{"evidence": "rollout_log_probs", "setting": setting}]


def test_the_culprits_are_the_minimal_set_of_a_brute_force_search(ranks):
    def both():
        case, _, tau = planted(Setup(rows=4, width=8), faults.several_culprits)
        run, oracle = Run(case, grad_norm_threshold=tau), Oracle(case)
        run.update()
        tokens = [tuple(at) for at in case.batch["response_mask"].nonzero().tolist()]
        gradients = {at: oracle.gradient(oracle.mask(tokens=[at])) for at in tokens}
        spike = remainder = oracle.steps[0]
        assert torch.dist(sum(gradients.values()), spike) < 1e-5 * spike.norm()
        guilty = []
        while remainder.norm() > tau * oracle.weights.norm() or remainder @ spike > spike @ spike / 2:
            guilty.append(min(set(tokens) - set(guilty), key=lambda at: torch.dist(remainder, gradients[at])))
            remainder = remainder - gradients[guilty[-1]]
        return guilty, blamed_in(case, run.records())

    guilty, found = ranks(2, both)[0]
    assert set(found.tokens) == set(guilty) and len(guilty) == 4


@pytest.mark.parametrize(("budget", "verdict"), [(0, "unattributed"), (3, "tokens")])
def test_a_record_says_what_a_small_budget_left_unexplained(ranks, budget, verdict):
    def search():
        case, expected, tau = planted(Setup(), faults.several_culprits)
        run = Run(case, grad_norm_threshold=tau, bisect_budget_steps=budget)
        run.update()
        return expected, blamed_in(case, run.records()), run.records()[0]

    expected, found, record = ranks(2, search)[0]
    assert (record["verdict"], record["complete"]) == (verdict, False)
    assert record["probes"] <= budget
    assert set(found.tokens) < set(expected.tokens)
    assert record["unexplained_share"] == pytest.approx(1 - sum(each["share"] for each in record["culprits"]))

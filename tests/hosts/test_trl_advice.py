"""Each argument that advice prints for TRL does what its sentence says, on the TRL that is installed.

A test pastes the printed words into `GRPOConfig`, and runs a real trainer's own code on the result. Where advice takes
a measure to be in force, its effect has to be there already.
"""

from collections import defaultdict
from importlib import import_module

import torch
from support.advice import OWN_SETTINGS, assert_each_has_a_test, on_a_rank

from gradloc import Settings
from gradloc._diagnose.advice import Option, advise
from gradloc._diagnose.shared_causes import kl_term
from gradloc.hosts._trl_batch import LOSS_TYPES
from gradloc.hosts._trl_host import TrlHost

CORRECTION, MODE = "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"
CAP, OLD_CAP = "vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"
MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def effects():
    return import_module("support.hosts.trl_effects")


def outcomes(folder, change, cases, check, *may_change):
    """Follows the advice in each case, and gives the names of the cases for each outcome."""
    found = defaultdict(set)
    for name, arguments in cases.items():
        before = effects().Trial(folder, **arguments)
        outcome, after = before.follow(change)
        found[outcome].add(name)
        try:
            if outcome != "words":
                check(before, after)
            before.assert_nothing_else_changes(after, *may_change)
        except AssertionError as error:
            raise AssertionError(f"{name}: {outcome}") from error
    return found


def assert_tighter(before, after, pasted):
    """No coefficient grows; and if anything was pasted, one shrinks."""
    assert (after <= before * (1 + 1e-5)).all()
    assert not pasted or (after < 0.99 * before).any()


def test_every_change_has_a_test_of_its_effect():
    assert_each_has_a_test(TrlHost, globals())


@on_a_rank
def test_close_clip_bounds_large_ratios_and_leaves_ordinary_ones(folder):
    shifts = torch.tensor([-2, -0.1, 0, 0.1, 0.15, 0.2, 1.5, 2.5])[:, None]

    def ratios(trial):
        moved = torch.stack([trial.coefficients(shifts=shifts, advantage=sign)[0] for sign in (1, -1)])
        return (moved / trial.coefficients()[0])[:, effects().MASK]

    def check(before, after):
        old, new = ratios(before), ratios(after)
        assert_tighter(old, new, after is not before)
        ordinary = (shifts.abs() < 0.2).expand_as(effects().MASK)[effects().MASK]
        assert new.max() < 3.001 and torch.allclose(new[:, ordinary], old[:, ordinary])

    cases = {f"wide {loss}": {"loss_type": loss, "epsilon_high": 100.0} for loss in LOSS_TYPES}
    cases |= {"default": {}, "one range": {"epsilon": 100.0}, "cispo": {"loss_type": "cispo", "epsilon_high": 2.0}}
    cases |= {"gspo": {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}}
    cases |= {"closed": {"delta": 2.0}}
    found = outcomes(folder, "close_clip", cases, check)
    assert (found["words"], found["in force"]) == ({"wide sapo", "wide vespo"}, {"cispo", "closed"})


def corrections():
    cases = {f"{mode} {cap}": {MODE: mode, CAP: cap} for mode in MODES for cap in (2.0, 1000.0)}
    cases |= {"off": {CORRECTION: False, MODE: "sequence_mask", CAP: 3.0}, "no cap": {MODE: "token_mask", CAP: None}}
    cases |= {"old name": {MODE: "sequence_mask", OLD_CAP: 1000.0}, "vespo": {"loss_type": "vespo"}}
    return cases | {"top-p": {CORRECTION: False, "top_p": 0.9}, "no vLLM": {"use_vllm": False}}


@on_a_rank
def test_truncate_token_weights_caps_them_and_raises_none_that_were_on(folder):
    gaps = torch.zeros(effects().MASK.shape)
    gaps[2, 0], gaps[3, 0], gaps[4, 0] = 6, -3, 1.2

    def check(before, after):
        old, new = before.weights(gaps), after.weights(gaps)
        assert new.max() < 5.001 and new[3, 0] < 0.9
        if before.args.vllm_importance_sampling_correction:
            assert_tighter(old, new, after is not before)

    found = outcomes(folder, "truncate_token_weights", corrections(), check)
    assert found["words"] == {"vespo", "top-p", "no vLLM"}
    assert found["in force"] == {f"{mode} 2.0" for mode in MODES}


@on_a_rank
def test_weights_by_token_keeps_them_from_vanishing(folder):
    gaps = torch.full(effects().MASK.shape, -1.0)

    def check(before, after):
        assert after.weights(gaps)[effects().MASK].min() > 0.36

    found = outcomes(folder, "weights_by_token", {mode: corrections()[f"{mode} 2.0"] for mode in MODES}, check)
    assert found["pasted"] == {"sequence_truncate", "sequence_mask"}


@on_a_rank
def test_mask_drifting_rows_takes_those_alone_and_lets_none_back_in(folder):
    gaps = torch.tensor([0, 0.002, 0.3, -0.5, 0.08, 0, 0, 0])[:, None].expand(effects().MASK.shape)

    def check(before, after):
        old, new = (trial.weights(gaps).amax(dim=1) for trial in (before, after))
        assert new[2] == 0 and new[3] < 0.01 and (new[[0, 1, 5, 6, 7]] > 0.99).all()
        if before.args.vllm_importance_sampling_correction:
            assert_tighter(old, new, after is not before)

    found = outcomes(folder, "mask_drifting_rows", corrections(), check)
    assert found["in force"] == {"sequence_mask 2.0"}
    assert found["pasted"] == {
        "off",
        "old name",
        "sequence_mask 1000.0",
        "sequence_truncate 2.0",
        "sequence_truncate 1000.0",
    }


@on_a_rank
def test_normalize_advantages_bounds_them_within_each_group(folder):
    def check(before, after):
        assert after.advantages().abs().max() < 2**0.5  # the root of the group's size
        assert after is before or before.advantages().abs().max() > 2**0.5

    cases = {scale: {"scale_rewards": scale} for scale in ("group", "batch", "none", False)}
    cases["per reward"] = {"scale_rewards": "none", "multi_objective_aggregation": "normalize_then_sum"}
    found = outcomes(folder, "normalize_advantages", cases, check, "advantages")
    assert found == {"pasted": {"batch", "none", False}, "in force": {"group"}, "words": {"per reward"}}


@on_a_rank
def test_equal_token_weights_evens_them_and_keeps_the_clip_and_the_scale(folder):
    mask = effects().MASK

    def check(before, after):
        old, new = (trial.coefficients()[0][mask] for trial in (before, after))
        assert new.max() / new.min() < 1.001 and (after is before or old.max() / old.min() > 1.5)
        assert torch.isclose(old.sum(), new.sum())
        clipped = [trial.coefficients(shifts=1.0)[0].any() for trial in (before, after)]
        assert clipped[0] == clipped[1]

    found = outcomes(folder, "equal_token_weights", {loss: {"loss_type": loss} for loss in LOSS_TYPES}, check, "loss")
    assert (found["pasted"], found["words"]) == ({"grpo", "bnpo"}, {"sapo"})


@on_a_rank
def test_no_entropy_bonus_takes_the_term_out_of_the_gradient(folder):
    def check(before, after):
        old, new = before.coefficients(), after.coefficients()
        assert not new[1].any() and not after.trainer._entropy_bonus_enabled and torch.equal(old[0], new[0])
        assert before.trainer._entropy_bonus_enabled == (after is not before)

    cases = {"on": {"entropy_coef": 0.1}, "adaptive": {"use_adaptive_entropy": True}, "off": {}}
    found = outcomes(folder, "no_entropy_bonus", cases, check, "loss")
    assert found == {"pasted": {"on", "adaptive"}, "in force": {"off"}}


@on_a_rank
def test_kl_coefficient_scales_the_term(folder):
    before = effects().Trial(folder, beta=0.04)
    after = before.pasted(advise(kl_term("", before.host).options, before.host).overrides)
    old, new = (trial.coefficients(advantage=0, reference_gap=2)[0][effects().MASK] for trial in (before, after))
    assert old.all() and torch.allclose(10 * new, old)
    before.assert_nothing_else_changes(after)


@on_a_rank
def test_sample_untruncated_reaches_the_sampler(folder):
    def check(before, after):
        old, new = before.sampling(), after.sampling()
        assert new["top_p"] == 1 and not new["top_k"] and not new["min_p"] and new["temperature"] == old["temperature"]
        assert (old != new) == (after is not before)

    cases = {"top-k": {"top_k": 20}, "all": {"top_p": 0.9, "top_k": 20, "min_p": 0.1}, "none": {"min_p": 0.0}}
    cases |= {"keywords": {"generation_kwargs": {"top_p": 0.9}}}
    found = outcomes(folder, "sample_untruncated", cases, check, "sampling")
    assert found == {"pasted": {"top-k", "all"}, "in force": {"none"}, "words": {"keywords"}}


@on_a_rank
def test_same_temperature_gives_the_trainer_the_samplers(folder):
    def check(_, after):
        assert after.trainer.temperature == after.sampling()["temperature"] == 0.7

    cases = {mode: {"temperature": 0.7, "vllm_mode": mode} for mode in ("colocate", "server")}
    found = outcomes(
        folder, "same_temperature", cases | {"keywords": {"generation_kwargs": {"temperature": 0.7}}}, check
    )
    assert found == {"pasted": {"keywords"}, "in force": {"colocate"}, "words": {"server"}}


@on_a_rank
def test_bfloat16_is_what_the_model_then_computes_in(folder):
    outcome, after = effects().Trial(folder, fp16=True).follow("bfloat16")
    trainer = after.trainer
    with trainer.accelerator.autocast():
        assert (outcome, trainer.model(torch.tensor([[5, 6]])).logits.dtype) == ("pasted", torch.bfloat16)
    assert effects().Trial(folder).follow("bfloat16")[0] == "words"


@on_a_rank
def test_replay_routes_is_said_in_words(folder):
    assert effects().Trial(folder).follow("replay_routes")[0] == "words"


def test_gradlocs_own_settings_arrive():
    host = TrlHost("trl", Settings(spike_detection=True))
    for name, value in OWN_SETTINGS.items():
        advice = advise([Option("Do it.", name, value)], host)
        assert advice.text.endswith("the call to attach.")
        assert getattr(eval(f"Settings(spike_detection=True, {', '.join(advice.overrides)})"), name) == value

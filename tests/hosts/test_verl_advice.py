"""Each override that advice prints for verl does what its sentence says, on the verl that is installed.

A test pastes the printed words, and runs verl's own code on the result. Where advice takes a measure to be in force,
its effect has to be there already. Each test ends with the configurations that got overrides, or only words.
"""

import contextlib
import io
import itertools
import math
import os
import sys
from collections import defaultdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from support.advice import OWN_SETTINGS, assert_each_has_a_test, on_a_rank
from support.hosts.scene import Scene
from support.ranks import RankPool

from gradloc._diagnose.advice import Option, advise
from gradloc._diagnose.rate import LearningRate
from gradloc._diagnose.shared_causes import kl_term
from gradloc.hosts._verl_host import PluginHost, VerlHost
from gradloc.hosts._verl_presets import PRESETS
from gradloc.hosts._verl_settings import read_settings

PATCHED = version("verl") == "0.7.0"
ACTOR, ROLLOUT, CORRECTION = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "algorithm.rollout_correction"
LOSS, LOG_PROBS = f"{ACTOR}.policy_loss.loss_mode", f"{ROLLOUT}.calculate_log_probs=True"
WEIGHTS, REJECTION = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_rs"
BYPASS = (LOG_PROBS, f"{CORRECTION}.bypass_mode=True")
ROUTES = f"{ROLLOUT}.enable_rollout_routing_replay"
REPLAY = f"{ACTOR}.router_replay.mode" if PATCHED else f"{ACTOR}.megatron.router_replay.mode"


def effects():
    return import_module("support.hosts.verl_effects")


def outcomes(change, cases, check, *may_change, megatron=False):
    """Follows the advice in each case, and gives the names of the cases for each outcome."""
    verl, found = effects(), defaultdict(set)
    for name, overrides in cases.items():
        before = verl.configured(*overrides, megatron=megatron)
        outcome, after = verl.follow(before, change)
        found[outcome].add(name)
        try:
            if outcome != "words":
                check(before, after)
            verl.assert_nothing_else_changes(before, after, *may_change, *["loss"] * megatron)
        except AssertionError as error:
            raise AssertionError(f"{name}: {outcome}") from error
    return found


def losses(*overrides):
    """Each that verl has. `bypass_mode` is among the corrections."""
    from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY

    needs = {"dro": [f"{ACTOR}.policy_loss.dro_beta=0.1"]}
    of_verl = {name for name, loss in POLICY_LOSS_REGISTRY.items() if loss.__module__.startswith("verl.")}
    names = of_verl - {"bypass_mode"}  # other tests on this rank register losses of their own
    return {name: [f"{LOSS}={name}", *needs.get(name, ()), *overrides] for name in names}


def presets():
    return {f"preset {name}": PRESETS[name] for name in PRESETS if PATCHED}


def assert_tighter(before, after, pasted):
    """No coefficient grows; and if anything was pasted, one shrinks."""
    assert (after <= before * (1 + 1e-5)).all()
    assert not pasted or (after < 0.99 * before).any()


def test_every_change_has_a_test_of_its_effect():
    assert_each_has_a_test(VerlHost if PATCHED else PluginHost, globals())


@on_a_rank
def test_close_clip_bounds_large_ratios_and_widens_nothing():
    verl, shifts = effects(), torch.tensor([-2, -0.1, 0, 0.001, 0.1, 0.2, 1.5, 1.5])[:, None]

    def ratios(config, sign):
        given = {"advantages": torch.full(verl.MASK.shape, float(sign))}
        moved = verl.coefficients(config, old_log_probs=verl.columns()["log_probs"] - shifts, **given)[0]
        return (moved / verl.coefficients(config, **given)[0])[verl.MASK]

    def check(before, after):
        old, new = (torch.stack([ratios(config, 1), ratios(config, -1)]) for config in (before, after))
        assert_tighter(old, new, after is not before)
        one_sided = after.actor_rollout_ref.actor.policy_loss.loss_mode in ("gspo", "clip_cov", "geo_mean")
        assert new[: 2 - one_sided].max() < 3.001

    wide = losses(f"{ACTOR}.clip_ratio_high=100", f"{ACTOR}.clip_ratio_c=100")
    cases = {f"wide {name}": each for name, each in wide.items()} | losses() | presets()
    cases["dapo"] = [f"{ACTOR}.clip_ratio_high=0.28", f"{ACTOR}.clip_ratio_c=10"]
    cases["one range"] = [f"{ACTOR}.clip_ratio_high=null", f"{ACTOR}.clip_ratio=100"]
    found = outcomes("close_clip", cases, check)
    closed = ["vanilla", "gspo", "clip_cov", "geo_mean", "cispo", *["dppo_tv", "dppo_kl"] * (not PATCHED)]
    assert found["pasted"] == {"dapo", "one range", *(f"wide {name}" for name in closed)}
    assert {"gspo", "kl_cov", "wide sapo", *["preset gspo"] * PATCHED} <= found["words"]


def weights(config, gaps):
    """The factor by which a gap between trainer and rollout multiplies each token's coefficient."""
    verl = effects()
    apart = verl.coefficients(config, rollout_log_probs=verl.columns()["log_probs"] - gaps)[0]
    return torch.where(verl.MASK, apart / verl.coefficients(config)[0], 0)


# Under this mode, masking one row leaves the weights of the others as they are.
STEADY = (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1")


@on_a_rank
def test_truncate_token_weights_caps_them_and_raises_none_that_were_on():
    gaps = torch.zeros(effects().MASK.shape)
    gaps[2, 0], gaps[3, 0], gaps[4, 0] = 6, -3, 1.2

    def check(before, after):
        old, new = weights(before, gaps), weights(after, gaps)
        assert new.max() < 5.001 and new[3, 0] < 0.9
        if before.algorithm.rollout_correction.rollout_is and before.actor_rollout_ref.rollout.calculate_log_probs:
            assert_tighter(old, new, after is not before)
        else:
            assert (new[old == 0] == 0).all()  # what was rejected stays so

    def on(level, cap):
        return [LOG_PROBS, f"{WEIGHTS}={level}", f"{WEIGHTS}_threshold={cap}", *STEADY]

    cases = {"off": [], "no log-probs": [f"{WEIGHTS}=token", f"{ROLLOUT}.calculate_log_probs=False"], "bypass": BYPASS}
    cases |= {f"{level} {cap}": on(level, cap) for level in ("token", "sequence") for cap in (2.0, 1000.0)}
    cases |= {name: [*each, *STEADY] for name, each in presets().items()}
    cases |= {name: losses()[name] for name in ("gpg", "cispo", "geo_mean")}
    if not PATCHED:
        cases |= {"band": on("token", "0.5_1000.0"), "narrow band": on("token", "0.5_2.0")}
    found = outcomes("truncate_token_weights", cases, check)
    assert found["words"] == {"bypass"}
    assert found["in force"] == {"token 2.0", "sequence 2.0"} | (
        {"preset tis", "preset icepop"} if PATCHED else {"narrow band"}
    )


@on_a_rank
def test_weights_by_token_keeps_them_from_vanishing():
    gaps = torch.full(effects().MASK.shape, -1.0)

    def check(before, after):
        assert weights(after, gaps)[effects().MASK.bool()].min() > 0.36

    cases = {level: [LOG_PROBS, f"{WEIGHTS}={level}", *STEADY] for level in ("token", "sequence")}
    assert outcomes("weights_by_token", cases, check)["pasted"] == {"sequence"}


@on_a_rank
def test_mask_drifting_rows_takes_those_alone_and_lets_none_back_in():
    drift = torch.tensor([0, 0.002, 0.05, -0.05, -0.002, 0, 0, 0])[:, None].expand(effects().MASK.shape)

    def check(before, after):
        old, new = (weights(config, drift).any(dim=1) for config in (before, after))
        assert new.tolist() == [kept and row not in (2, 3) for row, kept in enumerate(old.tolist())]

    def on(lower, upper):
        if PATCHED:
            return [f"{REJECTION}=geometric", f"{REJECTION}_threshold={upper}", f"{REJECTION}_threshold_lower={lower}"]
        return [f"{REJECTION}=seq_mean_k1", f"{REJECTION}_threshold={lower}_{upper}"]

    cases = {"off": [], "wide": on(0.5, 2.0), "narrow": on(0.999, 1.001), "narrow above": on(0.5, 1.001)}
    cases |= {"one number": [*on(0.5, 2.0)[:1], f"{REJECTION}_threshold=2.0"], "weights": [f"{WEIGHTS}=token"]}
    cases |= {"tokens": [f"{REJECTION}={'token' if PATCHED else 'token_k1'}", f"{REJECTION}_threshold=5.0"]}
    cases |= {"bypass": BYPASS, "top-p": [f"{ROLLOUT}.top_p=0.9"], "top-k": [f"{ROLLOUT}.top_k=20"]}
    cases = {name: [LOG_PROBS, *STEADY, *each] for name, each in (cases | presets()).items()}
    found = outcomes("mask_drifting_rows", cases, check)
    assert found["words"] == {"tokens", "bypass", "top-p", "preset icepop" if PATCHED else "top-k"}
    assert found["in force"] == {"narrow", *["preset seqclip"] * PATCHED}


@on_a_rank
def test_normalize_advantages_bounds_them_and_keeps_the_estimator():
    from verl.trainer.ppo.core_algos import AdvantageEstimator

    verl = effects()

    def check(before, after):
        assert verl.advantages(after).abs().max() < 2.01  # the root of the group's size
        assert after is before or verl.advantages(before).abs().max() > 8
        assert after.algorithm.adv_estimator == before.algorithm.adv_estimator

    cases = {
        (each.value, size): [f"algorithm.adv_estimator={each.value}", f"{ROLLOUT}.n={size}"]
        for each, size in itertools.product(AdvantageEstimator, (1, 4))
    }
    unscaled = {name: [*each, "algorithm.norm_adv_by_std_in_grpo=False"] for name, each in cases.items()}
    found = outcomes("normalize_advantages", unscaled | {"scaled": []}, check, "advantages")
    assert found["pasted"] == {("grpo", 4), ("grpo_passk", 4)}
    assert found["in force"] == {"scaled", ("grpo_vectorized", 4)}


@on_a_rank
def test_equal_token_weights_evens_them_and_leaves_the_critic_alone():
    verl = effects()

    def spread(config):
        each = verl.coefficients(config)[0][verl.MASK]
        return float(each.max() / each.min()), float(each.sum())

    def check(before, after):
        (old, old_total), (new, new_total) = spread(before), spread(after)
        assert new < 1.001 and (after is before or old > 1.5)
        assert after is before or 1 / 3 < new_total / old_total < 3

    uneven, by_width = f"{ACTOR}.loss_agg_mode=seq-mean-token-mean", "seq-mean-token-sum-norm"
    modes = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", by_width, *["token-sum"] * (not PATCHED)]
    cases = {mode: [f"{ACTOR}.loss_agg_mode={mode}"] for mode in modes}
    if PATCHED:  # today's verl has no factor for a micro-batch, however it was made
        cases |= {f"dynamic {mode}": [*each, f"{ACTOR}.use_dynamic_bsz=True"] for mode, each in cases.items()}
    cases |= losses(uneven) | {"critic": [uneven, "algorithm.adv_estimator=gae"]}
    cases |= {"fixed divisor": [f"{ACTOR}.loss_agg_mode={by_width}", f"{ACTOR}.loss_scale_factor=12"]}
    found = outcomes("equal_token_weights", cases, check, "loss")
    dynamic = {f"dynamic {mode}" for mode in modes if mode != "seq-mean-token-sum"}
    assert found["words"] == {"sapo", "geo_mean"} | ({"gspo", *dynamic} if PATCHED else set())
    assert {"critic", "vanilla", "token-mean" if PATCHED else by_width} <= found["pasted"]


@on_a_rank
def test_no_entropy_bonus_takes_the_term_out_of_the_gradient():
    verl = effects()

    def check(before, after):
        old, new = verl.coefficients(before), verl.coefficients(after)
        assert not new[1].any() and old[1].any() == (after is not before) and torch.equal(old[0], new[0])

    found = outcomes("no_entropy_bonus", {"on": [f"{ACTOR}.entropy_coeff=0.1"], "off": []}, check, "loss")
    assert found == {"pasted": {"on"}, "in force": {"off"}}


@on_a_rank
def test_kl_coefficient_scales_the_term_under_each_estimator():
    verl = effects()
    given = {"advantages": torch.zeros(verl.MASK.shape), "ref_log_prob": verl.columns()["log_probs"] + 2}
    for estimator in ("kl", "abs", "mse", "low_var_kl"):
        before = verl.configured(f"{ACTOR}.use_kl_loss=True", f"{ACTOR}.kl_loss_type={estimator}")
        host = verl.host_of(before)
        after = verl.pasted(before, advise(kl_term("", host).options, host).overrides)
        old, new = (verl.coefficients(config, **given)[0][verl.MASK] for config in (before, after))
        assert old.all() and torch.allclose(10 * new, old)
        verl.assert_nothing_else_changes(before, after, "loss")


@on_a_rank
def test_sample_untruncated_reaches_the_request():
    verl = effects()

    def check(before, after):
        old, new = verl.request(before), verl.request(after)
        assert new["top_p"] == 1 and new.get("top_k", 0) <= 0 and new["temperature"] == old["temperature"]
        assert (old != new) == (after is not before)

    cases = {name: [f"{ROLLOUT}.{name}", f"{ROLLOUT}.temperature=0.7"] for name in ("top_p=0.9", "top_k=20", "top_k=0")}
    found = outcomes("sample_untruncated", cases, check, "sampling")
    assert found["pasted"] == {"top_p=0.9", *["top_k=20"] * (not PATCHED)} and not found["words"]


@on_a_rank
def test_same_temperature_asks_for_processed_log_probs_and_keeps_the_temperature():
    verl = effects()

    def check(before, after):
        assert verl.engine(after)["logprobs_mode"] == "processed_logprobs" or verl.request(after)["temperature"] == 1
        assert (verl.engine(before) != verl.engine(after)) == (after is not before)

    raw = f"{ROLLOUT}.logprobs_mode=raw_logprobs"
    cases = {"raw": [raw], "vLLM's default": [f"{ROLLOUT}.logprobs_mode=null"], "processed": []}
    cases |= {"engine's own": [f"+{ROLLOUT}.engine_kwargs.vllm.logprobs_mode=raw_logprobs"]}
    cases |= {"at 1": [raw, f"{ROLLOUT}.temperature=1.0"], "sglang": [raw, f"{ROLLOUT}.name=sglang"]}
    cases = {name: [f"{ROLLOUT}.temperature=0.7", *each] for name, each in cases.items()}
    found = outcomes("same_temperature", cases, check, "engine")
    assert (found["pasted"], found["words"]) == ({"raw", "vLLM's default", "engine's own"}, {"sglang"})


@on_a_rank
def test_rollout_log_probs_are_asked_for_in_the_request():
    def check(_, after):
        assert effects().request(after)["logprobs"]

    cases = {"off": [f"{ROLLOUT}.calculate_log_probs=False"], "on": [LOG_PROBS]}
    assert outcomes("rollout_log_probs", cases, check) == {"pasted": {"off"}, "in force": {"on"}}


def _types_of_a_built_actor(config, model):
    """Those that verl's worker gives to FSDP and to autocast."""
    verl = effects()
    overrides = [f"actor_rollout_ref.model.path={model}", f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=2"]
    overrides += ["++actor_rollout_ref.model.override_config.attn_implementation=sdpa"]
    config = verl.pasted(config, overrides).actor_rollout_ref
    module = import_module(f"verl.workers.{'fsdp_workers' if PATCHED else 'engine_workers'}")
    with contextlib.redirect_stdout(io.StringIO()):
        worker = module.ActorRolloutRefWorker(config, role="actor")
        worker.init_model()
    if PATCHED:
        return {worker.actor_module_fsdp.mixed_precision.param_dtype, worker.actor.param_dtype}
    return {worker.actor.engine.module.mixed_precision.param_dtype, worker.actor.engine._autocast_dtype}


def test_bfloat16_is_what_the_worker_then_computes_in(ranks, tmp_path):
    def build_each():
        import_module("gradloc._tools.demo.cpu_verl" if PATCHED else "support.hosts.on_plugin")
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        verl, model = effects(), Scene().save(tmp_path)

        def check(before, after):
            assert (torch.float16 in _types_of_a_built_actor(before, model)) == (after is not before)
            assert _types_of_a_built_actor(after, model) == {torch.bfloat16}
            was = verl.engine(before)["dtype"]
            assert verl.engine(after)["dtype"] == ("bfloat16" if after is not before and was == "float16" else was)

        plain = f"{ACTOR}.fsdp_config.dtype=float16"
        mixed = f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16"
        cases = {"dtype": [plain], "mixed": [mixed, f"{ROLLOUT}.dtype=float32"]}
        cases |= {"all": [plain, mixed, f"{ROLLOUT}.dtype=float16"]}
        return outcomes("bfloat16", cases, check, "engine", "loss")["pasted"]

    ranks(1, lambda: None)  # so that the ranks below start with verl imported
    with RankPool(mix_devices=True) as own:  # the shims for a worker on CPU would reach other tests
        assert own.run(1, build_each) == [{"mixed", "all", *["dtype"] * PATCHED}]


@contextlib.contextmanager
def installed_vllm(folder, number):
    """Only the record of an installation, which is all that advice reads."""
    record = folder / number / f"vllm-{number}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {number}\n")
    sys.path.insert(0, str(record.parent))
    try:
        yield
    finally:
        sys.path.remove(str(record.parent))


@on_a_rank
def test_rollout_routes_are_asked_only_of_an_engine_that_starts_with_them(folder):
    import verl

    source = Path(verl.__path__[0], "workers/rollout/vllm_rollout/vllm_async_server.py").read_text()
    assert PATCHED or 'if _VLLM_VERSION < version.parse("0.22.0")' in source

    def check(_, after):
        assert after.actor_rollout_ref.rollout.enable_rollout_routing_replay

    cases = {"vllm": [], "sglang": [f"{ROLLOUT}.name=sglang"], "on": [f"{ROUTES}=True"], "R2": [f"{REPLAY}=R2"]}
    for number, engines in {"0.12.0": {"sglang"}, "0.22.0": {"sglang", "vllm"}}.items():
        with installed_vllm(folder, number):
            found = outcomes("rollout_routes", cases, check, megatron=True)
        assert found["pasted"] == (set() if PATCHED else engines) and found["in force"] == {"on"}


@on_a_rank
def test_replay_routes_is_for_megatron_with_the_rollouts_routes():
    """tests/megatron/test_with_advice.py follows it on the real model."""

    def check(_, after):
        actor = effects().actor_of(after)
        assert (actor if PATCHED else actor.engine).router_replay.mode == "R3"
        assert after.actor_rollout_ref.rollout.enable_rollout_routing_replay

    routes = f"{ROUTES}=True"
    cases = {"routes": [routes], "no routes": [], "R2": [f"{REPLAY}=R2"], "R3": [routes, f"{REPLAY}=R3"]}
    found = outcomes("replay_routes", cases, check, megatron=True)
    assert found == {"pasted": {"routes"}, "in force": {"R3"}, "words": {"no routes", "R2"}}
    assert outcomes("replay_routes", {"fsdp": [routes]}, check) == {"words": {"fsdp"}}


@on_a_rank
def test_gradlocs_own_settings_arrive():
    verl = effects()
    for megatron, (name, value) in itertools.product((False, True), OWN_SETTINGS.items()):
        outcome, after = verl.follow(verl.configured(f"{ACTOR}.spike_detection=True", megatron=megatron), name, value)
        assert outcome == "pasted" and getattr(read_settings(after.actor_rollout_ref.actor), name) == value


@on_a_rank
def test_a_preset_is_named_only_where_it_makes_the_same_config():
    verl, named = effects(), []
    starts = [[], [LOG_PROBS, f"{WEIGHTS}=sequence", f"{WEIGHTS}_threshold=100"], [f"{WEIGHTS}=token"]]
    changes = [("truncate_token_weights", None), ("mask_drifting_rows", None), ("layer_clip", True)]
    for start, change in itertools.product(starts, changes):
        config = verl.configured(*start)
        advice = advise([Option("", *change)], verl.host_of(config))
        named.append(advice.preset)
        assert not advice.preset or verl.pasted(config, PRESETS[advice.preset]) == verl.pasted(config, advice.overrides)
    assert named == (["tis", "seqclip", "layerclip", *[None, "seqclip", "layerclip"] * 2] if PATCHED else [None] * 9)


@on_a_rank
def test_a_recipe_that_keeps_its_config_is_told_what_the_advice_assumes():
    verl = effects()
    config = verl.configured(f"{ACTOR}.clip_ratio_c=10")
    host = verl.HOST("verl", read_settings(config.actor_rollout_ref.actor))
    host.read_actor(verl.actor_of(config), LearningRate())
    assert host.overrides("close_clip") == verl.host_of(config).overrides("close_clip") != []
    advice = advise([Option("Cap them.", "truncate_token_weights")], host)
    assert "assumes that it has no rollout correction" in advice.text
    assert math.isclose(weights(verl.pasted(config, advice.overrides), 9.0).max(), 5, rel_tol=1e-5)
    assert not advise([Option("Normalize.", "normalize_advantages")], host).overrides

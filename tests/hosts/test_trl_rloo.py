"""TRL's real `RLOOTrainer`. All faults are planted, and the answers come from a plain model."""

import json

import pytest
import torch
from support.advice import on_a_rank
from support.hosts.scene import GROUP, PROFILING, ROWS, RlooScene, assert_profiled, assert_weighed_right, blamed

from gradloc import Settings
from gradloc._diagnose.advice import Option, advise
from gradloc._diagnose.shared_causes import kl_term
from gradloc.hosts._trl_other_hosts import RlooHost

ONE, TWO, SHARDED = "trl-one-process", "trl-ddp", "trl-fsdp2"
ROUNDING = 1e-3  # float32, summed in another order


def test_a_healthy_step_has_the_oracles_norm_and_threshold_and_costs_no_pass(train):
    scene = RlooScene()
    results = train(TWO, scene, rloo=True)
    (metrics,) = results[0].metrics
    assert (results[0].records, [each.passes for each in results]) == ([], [4, 4])
    assert metrics["gradloc/grad_norm"] == pytest.approx(float(scene.gradient().norm()), rel=ROUNDING)
    assert metrics["gradloc/norm_threshold"] == pytest.approx(scene.norm_threshold(), rel=1e-5)
    assert metrics["gradloc/pipeline/pass_gap"] < 1e-5  # each row has its own old log-probs, after TRL's shuffle


@pytest.mark.parametrize("host", [TWO, pytest.param(SHARDED, marks=pytest.mark.slow)])
def test_the_culprit_is_the_oracles_and_training_is_bit_identical(train, host):
    scene, options = RlooScene().plant_token(11), {"rloo": True, "beta": 0.05, "num_iterations": 2, "steps": 2}
    if host == SHARDED:  # accelerate would shard a reference model only on an accelerator
        options["beta"] = 0.0
    watched, plain = train(host, scene, **options), train(host, scene, None, **options)
    assert [each.state for each in watched] == [each.state for each in plain]
    assert_profiled(train(host, scene, PROFILING, **options), plain)
    assert [message for message in watched[0].messages if "Training goes on" in message] == []
    del watched[0].records[1:]
    assert_weighed_right(scene, watched)
    assert watched[0].records[0]["culprits"][0]["sample"] == {"index": 11 // GROUP}


def test_a_planted_row_is_dropped_and_the_advice_is_rloos(train):
    scene = RlooScene().plant_advantage(9)
    results = train(TWO, scene, {"on_spike": "drop"}, rloo=True)
    (record,), (applied,) = results[0].records, results[0].applied
    assert (record["cause"], blamed(results, record["sequences"])) == ("advantage_outlier", [9])
    assert "reward_clip_range" in record["advice"]["text"] and "GRPOConfig" not in record["advice"]["text"]
    assert applied == pytest.approx(scene.fingerprint_without_faults(), rel=ROUNDING)


def test_a_run_that_stopped_resumes_with_its_state_and_skips(train, tmp_path):
    scene, options = RlooScene().plant_token(4), {"rloo": True, "steps": 3, "folder": tmp_path}
    stopped = train(TWO, scene, {"on_spike": "stop"}, **options)
    resumed = train(TWO, scene, {"on_spike": "skip"}, resume=True, **options)
    assert [each.applied for each in (*stopped, *resumed)] == [[]] * 4
    assert [line["gradloc/spikes_total"] for line in resumed[0].metrics] == [1, 2, 3]


def scored(folder, options):
    """GradLoc's rewards and TRL's advantages for each row, and the log, with a reference that is not the policy."""
    from support.hosts import on_trl

    from gradloc.hosts import _trl_rloo

    def first(prompts, **_):
        return [None if prompt == "3" else 3.0 * (row % GROUP) * int(prompt) for row, prompt in enumerate(prompts)]

    def second(prompts, **_):
        return [float(row % 3) for row in range(len(prompts))]

    class Observed(on_trl.RlooOnScene):
        def compute_loss(self, model, inputs, **options):
            batch = _trl_rloo.describe(self, inputs)
            rows.extend(zip(batch.groups, batch.rewards.tolist(), inputs["advantages"].tolist(), strict=True))
            return super().compute_loss(model, inputs, **options)

    rows = []
    trainer = on_trl.build(RlooScene(), folder, trainer_class=Observed, rewards=[first, second], max_steps=1, **options)
    if trainer.ref_model is not None:
        trainer.ref_model.get_input_embeddings().weight.data.mul_(-1)
    on_trl.attach(trainer)
    trainer.train()
    return rows, trainer.state.log_history[0]


@pytest.mark.parametrize("options", [{}, {"beta": 0.2, "reward_clip_range": (0.5, 4), "reward_weights": [0.5, 2.0]}])
def test_the_rewards_are_those_behind_trls_advantages(ranks, tmp_path, options):
    for rows, logged in ranks(2, scored, tmp_path, options):
        assert len(rows) == ROWS // 2
        for group, reward, advantage in rows:
            together = sum(other for each, other, _ in rows if each == group)
            assert advantage == pytest.approx(reward - (together - reward), abs=1e-4)
        assert logged["gradloc/health/reward"] == pytest.approx(logged["reward"])
        assert logged["gradloc/health/zero_variance_share"] == logged["frac_reward_zero_std"]
        assert not options or abs(logged["kl"]) > 0.1


class Trial:
    """What one set of arguments does in a real trainer."""

    def __init__(self, folder, **arguments):
        from support.hosts import on_trl

        self._folder, self._arguments, self.scene = folder, arguments, RlooScene()
        self.trainer = on_trl.build(self.scene, folder, trainer_class=on_trl.RlooOnScene, **arguments)
        self.host = RlooHost("trl", Settings())
        self.host.read(self.trainer.args)

    def advice(self, change):
        return advise([Option("Do it.", change), Option("In force.", only_if_on=change)], self.host)

    def pasted(self, advice):
        assert advice.overrides and advice.text.endswith("Set this in RLOOConfig.")
        return Trial(self._folder, **self._arguments | eval(f"dict({', '.join(advice.overrides)})"))

    def batch(self):
        self.trainer.model.train()
        return self.trainer._generate_and_score_completions([{"prompt": str(row // GROUP)} for row in range(ROWS)])

    def coefficients(self, ratio=1.0):
        """The loss's derivative by each token's log-prob, over the advantage; and that by its entropy."""
        batch = self.batch()
        mask = batch["completion_mask"]
        outputs = torch.zeros(2, *mask.shape, requires_grad=True)
        self.trainer._get_per_token_logps_and_entropies = lambda *_, **__: (*outputs, None)
        self.trainer.compute_loss(None, batch | {"old_logps": -torch.tensor([ratio] * ROWS).log()}).backward()
        del self.trainer._get_per_token_logps_and_entropies
        advantages = batch["advantages"][:, None].expand_as(mask)[mask > 0]
        return -ROWS * outputs.grad[0][mask > 0] / advantages, outputs.grad[1], advantages


def test_every_measure_has_a_test_of_its_effect():
    tests = [name for name in globals() if name.startswith("test_")]
    assert [change for change in RlooHost.MEASURES if not any(change in name for name in tests)] == []


@on_a_rank
def test_close_clip_cuts_large_ratios_off_and_says_what_it_cannot(folder):
    before = Trial(folder, epsilon_high=100.0)
    after = before.pasted(before.advice("close_clip"))
    (old, _, advantages), (new, _, _) = before.coefficients(5.0), after.coefficients(5.0)
    assert old.min() > 4.99 and not new[advantages > 0].any() and new[advantages < 0].min() > 4.99
    assert torch.equal(before.coefficients(1.2)[0], after.coefficients(1.2)[0])
    assert "whose advantage is negative" in after.advice("close_clip").text


@on_a_rank
def test_equal_token_weights_and_no_entropy_bonus_are_in_force(folder):
    trial = Trial(folder)
    weights, of_entropy, _ = trial.coefficients()
    assert torch.allclose(weights, torch.ones(())) and not of_entropy.any()
    assert {trial.advice(change).text for change in ("equal_token_weights", "no_entropy_bonus")} == {"In force."}


@on_a_rank
def test_normalize_advantages_names_the_setting_that_bounds_them(folder):
    assert "reward_clip_range" in Trial(folder).advice("normalize_advantages").text
    trials = [Trial(folder), Trial(folder, reward_clip_range=(-2, 2))]
    for trial in trials:
        trial.scene.plant_advantage(9)
    free, bounded = (trial.batch()["advantages"].abs().max() for trial in trials)
    assert bounded <= 4 < 100 < free


@on_a_rank
def test_truncate_token_weights_mask_drifting_rows_and_replay_routes_have_no_setting(folder):
    trial = Trial(folder)
    assert not any(
        "importance_sampling" in name or "rout" in name.replace("router", "") for name in vars(trial.trainer.args)
    )
    for change in ("truncate_token_weights", "mask_drifting_rows", "replay_routes"):
        assert not trial.advice(change).overrides and "has no" in trial.advice(change).text


@on_a_rank
def test_a_lower_kl_coefficient_scales_the_penalty(folder):
    before = Trial(folder, beta=0.5)
    after, penalties = before.pasted(advise(kl_term("", before.host).options, before.host)), []
    for trial in (before, after):
        alike = trial.batch()["advantages"]
        trial.trainer.ref_model.get_input_embeddings().weight.data.mul_(-1)
        penalties.append(trial.batch()["advantages"] - alike)
    assert penalties[0].all() and torch.allclose(penalties[0], 10 * penalties[1], atol=1e-4)


@on_a_rank
def test_sample_untruncated_and_same_temperature_reach_the_sampler(folder):
    before = Trial(folder, top_p=0.9, top_k=20, min_p=0.1)
    sampling = before.pasted(before.advice("sample_untruncated")).trainer.generation_config
    assert (
        before.trainer.generation_config.top_k == 20 and sampling.top_p == 1 and not (sampling.top_k or sampling.min_p)
    )
    before = Trial(folder, generation_kwargs={"temperature": 0.7})
    trainer = before.pasted(before.advice("same_temperature")).trainer
    assert before.trainer.temperature != trainer.temperature == trainer.generation_config.temperature == 0.7


@on_a_rank
def test_bfloat16_is_what_the_model_then_computes_in(folder):
    before = Trial(folder, fp16=True)
    trainer = before.pasted(before.advice("bfloat16")).trainer
    with trainer.accelerator.autocast():
        assert trainer.model(torch.tensor([[5, 6]])).logits.dtype == torch.bfloat16


def test_a_reader_of_the_log_gives_advice_for_rloo(train, tmp_path):
    from gradloc._record import Setup
    from gradloc.hosts._known import host_for

    train(ONE, RlooScene(), rloo=True, folder=tmp_path, beta=0.05)
    host = host_for(Setup(**json.loads((tmp_path / "bisect_dump/health.jsonl").read_text())["setup"]))
    advice = advise(kl_term("", host).options, host)
    assert advice.overrides == ["beta=0.005"] and advice.text.endswith("RLOOConfig.")

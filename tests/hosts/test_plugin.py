"""What is particular to the plugin for verl 0.9.1. All faults are planted."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.hosts.scene import GROUP, PROFILING, Scene, assert_profiled, assert_weighed_right, culprits

FSDP1, FSDP2 = "verl-0.9.1-fsdp1", "verl-0.9.1-fsdp2"
ACTOR = "actor_rollout_ref.actor"
NO_SYNC = {"fsdp_config.use_no_sync_for_gradient_accumulation": True}


def faulty(nats=9):
    return Scene().plant_mismatch(11, 4, nats)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_agg_mode": "token-mean", "legacy": True},
        {"loss_agg_mode": "seq-mean-token-sum-norm", "use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 100},
        {"loss_agg_mode": "token-sum", "policy_loss.loss_mode": "sapo"},
        {"ulysses_sequence_parallel_size": 2},
    ],
    ids=["legacy batch", "dynamic batches", "sapo", "ulysses"],
)
def test_each_layout_has_its_weights(train, options):
    scene = faulty()
    assert_weighed_right(scene, train(FSDP2, scene, **options))


@pytest.mark.parametrize("loss", ["gspo", "geo_mean"])
def test_a_sequence_loss_has_its_weights(train, loss):
    scene = Scene()
    scene.advantages[3] *= 300
    for column in (scene.responses, scene.old_log_probs, scene.rollout_log_probs):
        column[3] = column[3][:1]
    scene.tokens = {(3, 0)}
    options = {"loss_agg_mode": "token-mean", "policy_loss.loss_mode": loss}
    assert_weighed_right(scene, train(FSDP2, scene, **options))


VARIANTS = {
    "fsdp1 no_sync": (FSDP1, NO_SYNC | {"fsdp_config.use_orig_params": True}),
    "fsdp2 no_sync": (FSDP2, NO_SYNC | {"entropy_coeff": 0.01, "model.enable_gradient_checkpointing": True}),
    "padded lora": (FSDP2, {"model.use_remove_padding": False, "model.lora_rank": 4}),
    "ulysses": (FSDP2, {"ulysses_sequence_parallel_size": 2}),
    "dynamic batches": (FSDP1, {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 100}),
    "bfloat16": (FSDP1, {"fsdp_config.mixed_precision.param_dtype": "bf16"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_culprit_is_found_and_training_is_bit_identical(train, variant):
    (host, options), scene = VARIANTS[variant], faulty(nats=12)
    watched = train(host, scene, {"step_size_pass": True}, steps=2, **options)
    assert [culprits(watched, record) for record in watched[0].records] == [scene.tokens] * 2
    assert watched[0].metrics[0]["gradloc/grad_norm"] == pytest.approx(watched[0].metrics[0]["grad_norm"][0], rel=1e-4)
    plain = train(host, scene, None, steps=2, **options)
    assert [each.state for each in watched] == [each.state for each in plain]
    assert_profiled(train(host, scene, PROFILING, steps=2, **options), plain)
    assert [message for message in watched[0].messages if "Training goes on" in message] == []


@pytest.mark.parametrize("host", [FSDP1, FSDP2])
def test_drop_under_no_sync(train, host):
    scene = faulty()
    (applied,) = train(host, scene, {"on_spike": "drop"}, **NO_SYNC)[0].applied
    assert applied == pytest.approx(scene.fingerprint_without_faults(), rel=1e-3)


def test_the_loss_scale_is_taken_out(train):
    scene = Scene().plant_advantage(9)
    options = {"fsdp_config.mixed_precision.param_dtype": "fp16"}
    watched = train(FSDP2, scene, **options)
    assert_profiled(train(FSDP2, scene, PROFILING, **options), train(FSDP2, scene, None, **options))
    (record,) = watched[0].records
    assert record["grad_norm"] == pytest.approx(float(scene.gradient().norm()), rel=0.02)


def test_a_row_keeps_its_identity_through_shuffled_mini_batches(train):
    scene = faulty()
    results = train(FSDP2, scene, mini_batch=8, ppo_epochs=2)
    assert [(record["global_step"], record["epoch"]) for record in results[0].records] == [(1, 0), (1, 1)]
    for record in results[0].records:
        assert culprits(results, record) == scene.tokens
        assert record["culprits"][0]["sample"] == {"index": 11 // GROUP, "uid": f"prompt-{11 // GROUP}"}
    assert results[0].metrics[0]["gradloc/spikes"] == 2


def test_stop_applies_nothing_after_the_spike_and_its_state_resumes(train, tmp_path):
    checkpoint = str(tmp_path / "checkpoint")
    stopped = train(FSDP2, faulty(), {"on_spike": "stop"}, ppo_epochs=2, save=checkpoint)
    assert (len(stopped[0].records), stopped[0].applied, stopped[0].metrics[0]["gradloc/stopped"]) == (1, [], 1)
    assert [sum("attached to verl 0.9.1" in line for line in each.messages) for each in stopped] == [1, 0]
    resumed = train(FSDP2, faulty(), load=checkpoint)
    assert (resumed[0].metrics[0]["gradloc/spikes_total"], resumed[0].records[0]["global_step"]) == (2, 2)


@pytest.mark.parametrize("settings", [None, {"spike_detection": False}])
def test_unasked_it_does_nothing(train, settings):
    result = train(FSDP2, faulty(), settings)[0]
    assert (result.messages, result.records, [name for name in result.metrics[0] if "gradloc" in name]) == ([], [], [])


def launcher_errors(*cases):
    """What the check that verl's launcher makes first says to each list of overrides."""
    from support.hosts.on_plugin import composed
    from verl.utils.config import validate_config

    sizes = (f"{ACTOR}.ppo_micro_batch_size_per_gpu=2", "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2")
    errors = []
    for overrides in cases:
        try:
            errors.append(validate_config(composed(*sizes, *overrides), use_reference_policy=False, use_critic=False))
        except Exception as error:
            errors.append(str(error))
    return errors


def test_the_launcher_refuses_other_engines_and_bad_settings(ranks):
    on = f"+{ACTOR}.grad_norm_threshold=auto"
    cases = [["model_engine=veomni", on], [on, f"+{ACTOR}.gradloc.on_spik=drop"], [on]]
    cases.append(["model_engine=megatron", on])
    ((other, misspelt, *fine),) = ranks(1, launcher_errors, *cases)
    assert "strategy is veomni" in other and "Use fsdp, fsdp2 or megatron" in other
    assert "Did you mean on_spike?" in misspelt
    assert fine == [None, None]


def test_the_trainer_refuses_distillation_and_workers_that_have_not_attached(ranks):
    def errors():
        from support.hosts.on_plugin import configured, keys_for
        from verl.trainer.ppo.v1 import get_trainer_cls

        on = keys_for({"grad_norm_threshold": "auto"})
        with pytest.raises(ValueError) as distilling:
            get_trainer_cls("sync")(config=configured(on | {"distillation.enabled": True}))
        trainer = get_trainer_cls("sync")(config=configured(on))
        trainer.global_steps = 1
        trainer.actor_rollout_wg = SimpleNamespace(update_actor=lambda _: {"metrics": {"mfu": [0.0]}})
        with pytest.raises(ValueError) as unattached:
            trainer._update_actor(SimpleNamespace(extra_info={}), metrics={})
        return str(distilling.value), str(unattached.value)

    ((distilling, unattached),) = ranks(1, errors)
    assert "set distillation.enabled=False" in distilling and "workers have not attached" in unattached


def test_an_untested_version_gets_a_warning(ranks, tmp_path):
    def on_another_version():
        import verl
        from support.hosts import on_plugin
        from support.hosts.scene import TAU, Job

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(verl, "__version__", "0.10.0")
            return on_plugin.train(Scene(), Job(tmp_path, {"grad_norm_threshold": TAU}, steps=0)).messages[0]

    warning = ranks(1, on_another_version)[0]
    assert "verl 0.10.0 is untested" in warning and "Tested: verl 0.9.1" in warning


def test_asked_for_but_not_loaded_it_fails():
    code = "from verl.workers.config import FSDPActorConfig; FSDPActorConfig(grad_norm_threshold='auto')"
    environment = os.environ | {"VERL_USE_EXTERNAL_PLUGINS": "none"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert "unexpected keyword argument 'grad_norm_threshold'" in result.stderr


def test_a_warm_up_is_followed(train):
    metrics = train(FSDP2, Scene(), steps=3, **{"optim.lr_warmup_steps": 4})[0].metrics
    assert [each["gradloc/update/warm_up"] for each in metrics[1:]] == pytest.approx([0.25, 0.5])

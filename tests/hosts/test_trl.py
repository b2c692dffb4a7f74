"""What is particular to TRL. All faults are planted."""

import json
import math

import pytest
from support.hosts.scene import GROUP, PROFILING, Scene, assert_profiled, assert_weighed_right, culprits

ONE, TWO = "trl-one-process", "trl-ddp"


def faulty():
    return Scene().plant_mismatch(11, 4)


def test_weights_hold_when_a_generation_feeds_several_steps(train):
    scene = Scene()
    scene.advantages[3] *= 300
    scene.responses[3], scene.old_log_probs[3] = scene.responses[3][:1], scene.old_log_probs[3][:1]
    scene.rollout_log_probs, scene.tokens = scene.old_log_probs, {(3, 0)}
    results = train(ONE, scene, steps=2, loss_type="dapo", gradient_accumulation_steps=4, steps_per_generation=8)
    assert_weighed_right(scene, results)


def test_a_row_keeps_its_identity_over_steps_and_iterations(train):
    scene = faulty()
    results = train(TWO, scene, steps=4, gradient_accumulation_steps=2, steps_per_generation=4, num_iterations=2)
    first, second = results[0].records
    assert culprits(results, first) == culprits(results, second) == scene.tokens
    assert first["culprits"][0]["sample"] == {"index": 11 // GROUP}
    assert (first["epoch"], second["epoch"], second["global_step"] - first["global_step"]) == (0, 1, 2)
    spiking = [line["step"] for line in results[0].metrics if line["gradloc/spikes"]]
    assert spiking == [first["global_step"], second["global_step"]]


VARIANTS = {
    "lora": (TWO, {"lora": True, "gradient_checkpointing": True}),
    "kl and entropy": (ONE, {"beta": 0.1, "entropy_coef": 0.01, "eval_strategy": "steps", "eval_steps": 1}),
    "experts": (TWO, {"experts": True, "router_aux_loss_coef": 0.1, "ddp_find_unused_parameters": True}),
    "bfloat16": (ONE, {"bf16": True}),
    "float16": (ONE, {"scaler": True}),
    "bucket views": (TWO, {"bucket_views": True}),
    "no accumulation": (TWO, {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_culprit_is_found_and_training_is_bit_identical(train, variant):
    (host, options), scene = VARIANTS[variant], Scene().plant_mismatch(11, 4, nats=16 if variant == "lora" else 9)
    watched = train(host, scene, {"step_size_pass": True}, steps=2, **options)
    assert culprits(watched, watched[0].records[0]) == scene.tokens
    assert watched[0].metrics[0]["gradloc/grad_norm"] == pytest.approx(watched[0].metrics[0]["grad_norm"], rel=1e-4)
    plain = train(host, scene, None, steps=2, **options)
    assert [each.state for each in watched] == [each.state for each in plain]
    assert_profiled(train(host, scene, PROFILING, steps=2, **options), plain)
    assert [message for message in watched[0].messages if "Training goes on" in message] == []


def test_drop_keeps_the_auxiliary_loss(train):
    options = {"experts": True, "router_aux_loss_coef": 10.0, "vllm": False}
    silent = Scene()
    silent.advantages[9] = 0
    (dropped,) = train(ONE, Scene().plant_advantage(9), {"on_spike": "drop"}, **options)
    (expected,) = train(ONE, silent, None, **options)
    assert dropped.records[0]["remedy"]["action"] == "dropped"
    assert dropped.applied[0] == pytest.approx(expected.applied[0], rel=1e-3)


def test_skip_logs_the_spike_and_leaves_the_loss_scaler_usable(train):
    options = {"scaler": True, "gradient_accumulation_steps": 4, "steps_per_generation": 8}
    (result,) = train(ONE, faulty(), {"on_spike": "skip"}, steps=4, **options)
    skipped = [line["grad_norm"] for line in result.metrics if line["gradloc/skipped"]]
    assert skipped == pytest.approx([record["grad_norm"] for record in result.records])
    assert (len(skipped), len(result.applied)) == (2, 2)


def test_stop_saves_a_checkpoint_that_resumes_with_its_state(train, tmp_path):
    stopped = train(TWO, faulty(), {"on_spike": "stop"}, steps=3, folder=tmp_path)
    assert [(len(each.metrics), each.applied) for each in stopped] == [(1, [])] * 2
    assert "stopped the run before a spike at step 1" in stopped[0].messages[-1]
    resumed = train(TWO, faulty(), steps=3, folder=tmp_path, resume=str(tmp_path / "checkpoint-1"))
    assert [line["gradloc/spikes_total"] for line in resumed[0].metrics] == [1, 2, 3]
    assert [record["global_step"] for record in resumed[0].records] == [1, 2, 3]


def test_auto_goes_on_after_a_resume_without_a_new_warm_up(train, tmp_path):
    settings = {"grad_norm_threshold": None, "auto_warmup_steps": 3}
    train(ONE, Scene(), settings, steps=3, folder=tmp_path, save_strategy="steps", save_steps=3)
    results = train(ONE, faulty(), settings, steps=4, folder=tmp_path, resume=True)
    assert [(record["global_step"], record["verdict"]) for record in results[0].records] == [(4, "tokens")]


def test_logs_and_records_say_what_is_known(train, tmp_path):
    (result,) = train(ONE, Scene().plant_advantage(9), steps=2, folder=tmp_path, vllm=False, logging_steps=2)
    assert result.records[0]["missing"] == [{"evidence": "rollout_log_probs", "setting": None}]
    (line,) = result.metrics
    assert (line["gradloc/spikes"], line["gradloc/spikes_total"]) == (1, 2)
    assert line["gradloc/health/entropy"] == pytest.approx(line["entropy"])
    assert line["gradloc/health/truncated_share"] == line["completions/clipped_ratio"]
    assert line["gradloc/health/zero_variance_share"] == 0
    health = (tmp_path / "bisect_dump/health.jsonl").read_text().splitlines()
    assert [json.loads(each)["global_step"] for each in health] == [1, 2]
    assert result.messages[0].startswith("GradLoc: attached to trl 1.21.0")


def test_a_token_that_the_sampler_could_not_score_is_no_spike(train):
    scene = Scene()
    scene.rollout_log_probs[2][3] = math.nan
    (result,) = train(ONE, scene)
    assert result.records == [] and math.isfinite(result.metrics[0]["gradloc/discrepancy/std"])


def attaching(folder, change=lambda trainer: None, subclass=lambda base: base, **settings):
    """The error that attaching and training give, or else the messages; and the steps that were taken."""
    from support.hosts import on_trl
    from support.hosts.scene import Job, observing

    trainer = on_trl.build(Scene(), folder, max_steps=1, trainer_class=subclass(on_trl.SceneTrainer))
    with observing(Job(folder)) as result:
        try:
            change(trainer)
            on_trl.attach(trainer, **settings)
            result.messages.append("attach returned")
            trainer.train()
        except (TypeError, ValueError) as error:
            result.messages.append(str(error))
    return "\n".join(result.messages), len(result.applied)


def test_a_remedy_is_refused_with_all_reasons_and_without_one_the_log_is_watched(ranks, tmp_path):
    def change(trainer):  # Liger and these optimizers are not installed, so only the switches are set
        trainer.args.deepspeed, trainer.args.optim, trainer.loss_type = "zero3.json", "lomo", "new"
        trainer.args.use_liger_kernel, trainer.compute_liger_loss = True, None
        trainer.train = lambda: None

    reasons = ("DeepSpeed keeps gradients", "optim=lomo", "loss_type=new", "Liger's fused")
    for settings in ({"on_spike": "drop"}, {"on_spike": "skip"}, {"on_spike": "stop"}, {"layer_clip": True}):
        ((text, _),) = ranks(1, lambda settings=settings: attaching(tmp_path, change, **settings))
        ((name, value),) = settings.items()
        assert all(words in text for words in (f"{name}={value} cannot work without the gradient", *reasons))
        assert "attach returned" not in text
    ((text, _),) = ranks(1, lambda: attaching(tmp_path, change, grad_norm_threshold="auto"))
    assert all(words in text for words in ("watches only the metrics", *reasons, "attach returned"))


def test_a_loss_that_cannot_be_tapped_is_watched_by_its_log_and_refused_a_remedy(ranks, tmp_path):
    def on_its_own(base):
        from support.hosts.on_trl import OwnForward

        return OwnForward

    def twice(base):
        class Twice(base):
            def compute_loss(self, *args, **kwargs):
                return super().compute_loss(*args, **kwargs) + super().compute_loss(*args, **kwargs)

        return Twice

    ((text, steps),) = ranks(1, lambda: attaching(tmp_path, subclass=on_its_own, on_spike="skip"))
    assert "OwnForward calls _get_per_token_logps_and_entropies 0 times" in text and "attach returned" not in text
    ((text, steps),) = ranks(1, lambda: attaching(tmp_path, subclass=twice, on_spike="skip"))
    assert "Twice calls _get_per_token_logps_and_entropies 2 times" in text and steps == 0
    for name, subclass in {"own": on_its_own, "twice": twice}.items():
        ((text, steps),) = ranks(1, attaching, tmp_path / name, lambda _: None, subclass)
        assert (text.count("watches only the metrics"), steps) == (1, 1) and "Training goes on" not in text
        (line,) = map(json.loads, (tmp_path / name / "bisect_dump/health.jsonl").read_text().splitlines())
        assert line["log_only"] and line["metrics"]["grad_norm"] > 0


def test_mistakes_in_the_call_are_named(ranks, tmp_path):
    def mistakes():
        from gradloc.hosts.trl import attach

        calls = [{"grad_norm_treshold": 1}, {"change": attach}, {"change": lambda trainer: attach(trainer.model)}]
        return [attaching(tmp_path, **call)[0] for call in calls]

    ((misspelt, again, wrong),) = ranks(1, mistakes)
    assert "Did you mean grad_norm_threshold?" in misspelt
    assert "attached to this trainer already" in again
    assert "not to LlamaForCausalLM" in wrong


def test_switched_off_it_does_nothing(ranks, tmp_path):
    assert ranks(1, lambda: attaching(tmp_path, spike_detection=False)) == [("attach returned", 1)]
    assert not (tmp_path / "bisect_dump").exists()


@pytest.mark.parametrize(
    ("version", "words", "steps"),
    [
        ("1.9.2", "TRL 1.9.2 is too old, and its losses weigh tokens in another way: run `pip install 'trl>=1.10", 1),
        ("1.14.2", "GradLoc: attached to trl 1.14.2", 1),
        ("1.100.0.dev0", "is untested, and its hooks may have moved. Tested: trl 1.10.0 to 1.21.0", 1),
    ],
)
def test_an_older_version_is_watched_by_its_log_and_a_newer_one_gets_a_warning(ranks, tmp_path, version, words, steps):
    def on_another_version():
        import trl

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trl, "__version__", version)
            return attaching(tmp_path)

    ((text, taken),) = ranks(1, on_another_version)
    assert words in text and taken == steps
    assert ("untested" in text) == ("untested" in words)


def test_a_model_on_several_devices_is_refused_a_remedy(ranks, tmp_path):
    """Without GPUs, the disk and the meta device are the second device."""

    def with_a_device_map(trainer):
        places = {"model": "cpu", "lm_head": "disk"}
        saved = Scene().save(tmp_path / "model")
        trainer.model = type(trainer.model).from_pretrained(saved, device_map=places, offload_folder=tmp_path / "disk")

    def by_hand(trainer):
        trainer.model.model.layers[-1].to("meta")

    for change, devices in ((with_a_device_map, "cpu, disk"), (by_hand, "cpu, meta")):
        ((text, steps),) = ranks(1, lambda change=change: attaching(tmp_path, change, on_spike="drop"))
        assert f"spread over several devices ({devices})" in text and "CUDA_VISIBLE_DEVICES=0" in text
        assert "attach returned" not in text and steps == 0


@pytest.mark.parametrize("options", [{"remove_unused_columns": True}, {"streamed": True}], ids=["columns", "stream"])
def test_without_a_place_in_the_data_set_the_row_is_still_found(train, options):
    scene = faulty()
    results = train(ONE, scene, **options)
    (record,) = results[0].records
    assert (culprits(results, record), record["culprits"][0]["sample"]) == (scene.tokens, {})


def test_a_warm_up_is_followed_and_a_decay_is_not_taken_for_one(train):
    (result,) = train(ONE, Scene(), steps=6, warmup_steps=3, lr_scheduler_type="linear")
    assert [each["gradloc/update/warm_up"] for each in result.metrics[1:6]] == pytest.approx([1 / 3, 2 / 3, 1, 1, 1])

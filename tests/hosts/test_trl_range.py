"""What must hold on every TRL that GradLoc accepts. `make test-hosts` runs this file on the oldest and the newest."""

import os
from pathlib import Path

import pytest
import tomllib
import torch
from support.hosts.scene import GROUP, Scene, assert_weighed_right

from gradloc.hosts._trl_batch import LOSS_TYPES, complete, describe

ONE, TWO = "trl-one-process", "trl-ddp"


def test_the_range_is_the_one_that_is_installed_and_tested(ranks):
    def versions():
        import trl

        from gradloc.hosts._trl_limits import NEWEST, OLDEST

        return OLDEST, NEWEST, trl.__version__

    ((oldest, newest, running),) = ranks(1, versions)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"trl>={oldest}" in project["optional-dependencies"]["trl"]
    assert running == os.environ.get("EXPECTED_TRL", newest)


def first_step(scene, folder, options):
    """The gradient of TRL's loss at each token's log-prob, what GradLoc expects there, and the importance weights.

    The first step is on policy, where every loss gives a token minus its advantage, times its weights.
    """
    from support.hosts.on_trl import SceneTrainer, build

    seen = []

    class Observed(SceneTrainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            batch = describe(self, inputs)
            complete(self, inputs, batch, self.log_probs.detach())
            expected = -batch.advantages * batch.weights * batch.importance_weights
            self.log_probs.register_hook(lambda actual: seen.append((actual, expected, batch.importance_weights)))
            return loss

        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            outputs = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            self.log_probs = outputs[0]
            return outputs

    build(scene, folder, trainer_class=Observed, max_steps=1, **options).train()
    return [torch.cat([each.flatten() for each in column]) for column in zip(*seen, strict=True)]


def assert_same(actual, expected):
    assert expected.count_nonzero() > 50
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)  # float32 log-probs, summed over a sequence


@pytest.mark.parametrize("loss", LOSS_TYPES)
def test_every_token_has_the_weight_that_trl_gives_it(ranks, tmp_path, loss):
    scene = Scene()
    scene.rollout_log_probs = scene.old_log_probs  # vespo's own factor is then 1
    # Two ranks, and a generation that feeds two steps, so that no factor of a divisor is 1.
    options = {"loss_type": loss, "gradient_accumulation_steps": 2, "steps_per_generation": 4}
    options["epsilon_high"] = 5.0  # The oldest TRL's default of 0.2 makes cispo clip even a ratio of 1.
    for actual, expected, _ in ranks(2, first_step, scene, tmp_path, options):
        assert_same(actual, expected)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_vllm_correction_is_the_one_that_trl_applies(ranks, tmp_path, mode):
    scene = Scene().plant_mismatch(3, 4, nats=2).plant_mismatch(8, 1, nats=-2)
    settings = {"mode": mode, "clip_min": 0.5, "clip_max": 3.0}
    options = {f"vllm_importance_sampling_{name}": value for name, value in settings.items()}
    ((actual, expected, corrections),) = ranks(1, first_step, scene, tmp_path, options)
    assert_same(actual, expected)
    assert ({0.5, 3.0} if mode.endswith("truncate") else {0.0}) <= set(corrections.tolist())


def test_a_planted_token_is_found_and_training_is_bit_identical(train):
    scene = Scene().plant_mismatch(11, 4)
    watched, plain = (train(TWO, scene, settings, loss_type="dapo") for settings in ({}, None))
    assert_weighed_right(scene, watched)
    (culprit,) = watched[0].records[0]["culprits"]
    assert (culprit["cause"], culprit["sample"]) == ("token_mismatch", {"index": 11 // GROUP})
    assert [each.state for each in watched] == [each.state for each in plain]
    assert len([message for message in watched[0].messages if "untested" in message or "goes on" in message]) == 0


def test_a_run_that_stopped_resumes_and_drops_the_token(train, tmp_path):
    scene = Scene().plant_mismatch(10, 5)
    (stopped,) = train(ONE, scene, {"on_spike": "stop"}, steps=2, folder=tmp_path)
    (resumed,) = train(ONE, scene, {"on_spike": "drop"}, steps=2, folder=tmp_path, resume=True)
    assert stopped.applied == [] and resumed.metrics[-1]["gradloc/spikes_total"] == 2
    assert resumed.applied == [pytest.approx(scene.fingerprint_without_faults(), rel=1e-3)]

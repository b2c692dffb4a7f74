"""verl 0.9.1's own launcher and trainer, on Ray. Only the rollout is a stand-in, and it plants the fault."""

import json
import re

import pytest
from support.hosts import logged
from support.hosts.launched import ACTOR, launch

pytestmark = pytest.mark.slow
PROMPTS = ["a", "b", "c", "d", "e", "the longest of all prompts", "g", "h"]  # the fault is in the second batch
OVERRIDES = f"""
    data.train_batch_size=4 {ACTOR}.ppo_mini_batch_size=4 trainer.n_gpus_per_node=2 trainer.total_training_steps=4
    trainer.logger=[console,tensorboard,wandb] ++{ACTOR}.gradloc.on_spike=stop
"""


def test_the_trainer_finds_the_token_and_stops_with_a_checkpoint(tmp_path):
    log = launch(tmp_path, "verl.trainer.main_ppo", PROMPTS, OVERRIDES)

    (path,) = (tmp_path / "out/bisect_dump").glob("spike_*.json")
    record = json.loads(path.read_text())
    (culprit,) = record["culprits"]
    assert (record["host"], record["global_step"], record["remedy"]["action"]) == ("verl 0.9.1", 2, "stopped")
    assert (culprit["position"], culprit["cause"]) == (5, "token_mismatch")
    assert (culprit["sample"]["index"], culprit["sample"]["data_source"]) == (5, "letters")
    assert re.findall(r"step:(\d+) .* gradloc/spikes:\D*(?:64\()?(\d)", log) == [("1", "0"), ("2", "1")]
    assert [each.name for each in (tmp_path / "out").glob("global_step_*")] == ["global_step_2"]
    assert (tmp_path / "out/global_step_2/actor/gradloc_state.json").exists()

    assert list(logged.in_tensorboard(tmp_path, "spikes")) == [2] and "gradloc/text" not in log
    for read in (logged.in_tensorboard, logged.in_wandb):
        [[spike]] = read(tmp_path, "spikes").values()
        assert spike.startswith("spike at step 2") and "sample 5 of letters" in spike
        assert read(tmp_path, "conclusion")[1][0].startswith("The run is too young to judge.")


def test_a_failed_run_is_stopped_and_its_last_good_checkpoint_outlives_that(tmp_path):
    """The reward is planted to fall at step 13. One more save would delete the checkpoint of step 12.

    The canned log-probs are not the model's. Unless that is accepted, the run is in trouble from its first step.
    """
    overrides = f"""
        data.train_batch_size=2 {ACTOR}.ppo_mini_batch_size=2 trainer.n_gpus_per_node=1 trainer.total_training_steps=60
        trainer.logger=[console] trainer.save_freq=12 trainer.max_actor_ckpt_to_keep=2 ++{ACTOR}.gradloc.on_failure=stop
        ++{ACTOR}.gradloc.ignore=[temperature_mismatch]
    """
    prompts = [f"p{index}" for index in range(120)]
    log = launch(tmp_path, "verl.trainer.main_ppo", prompts, overrides, lambda index: 0.9 if index < 24 else 0.1)
    saved = sorted(int(each.parent.name.rpartition("_")[2]) for each in tmp_path.glob("out/global_step_*/actor"))
    assert saved[:2] == [12, 24] and 13 + 15 < saved[2] <= 13 + 20
    assert f"stopped the run at step {saved[2]}, as on_failure=stop asks" in log
    assert (
        f"The last good checkpoint is {tmp_path / 'out/global_step_12'}. With trainer.max_actor_ckpt_to_keep=2" in log
    )
    assert "will delete it after 2 more saves, at step 36" in log
    assert re.findall(r"gradloc/state:\D*(?:64\()?(\d)", log)[-1] == "3"

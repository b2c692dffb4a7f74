"""verl 0.9.1's own launcher and trainer, on Ray. Only the rollout is a stand-in, and it plants the fault."""

import json
import re
import sys

import pyarrow
from pyarrow import parquet
from support.hosts import logged

from gradloc._tools.demo import isolation
from gradloc._tools.demo.tiny_model import tiny_model, tiny_tokenizer

ACTOR, ROLLOUT, RAY = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "ray_kwargs.ray_init"
PROMPTS = ["a", "b", "c", "d", "e", "the longest of all prompts", "g", "h"]  # the fault is in the second batch
OVERRIDES = f"""
    {RAY}.num_cpus=16 +{RAY}.num_gpus=2 +{RAY}.include_dashboard=False +{RAY}.object_store_memory=200000000
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1 reward.num_workers=1 {ROLLOUT}.agent.num_workers=1
    reward.custom_reward_function.path=pkg://support.hosts.canned_rollout
    data.train_batch_size=4 data.max_prompt_length=32 data.max_response_length=16 data.shuffle=False
    data.dataloader_num_workers=0 data.filter_overlong_prompts=False
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa actor_rollout_ref.model.use_remove_padding=False
    {ACTOR}.strategy=fsdp2 {ACTOR}.ppo_mini_batch_size=4 {ACTOR}.ppo_micro_batch_size_per_gpu=2
    {ACTOR}.use_torch_compile=False {ACTOR}.fsdp_config.use_torch_compile=False
    {ROLLOUT}.name=canned {ROLLOUT}.n=2 {ROLLOUT}.tensor_model_parallel_size=1 {ROLLOUT}.calculate_log_probs=True
    {ROLLOUT}.log_prob_micro_batch_size_per_gpu=2 algorithm.adv_estimator=grpo
    algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=1e9
    trainer.device=cpu trainer.n_gpus_per_node=2 trainer.logger=[console,tensorboard,wandb]
    trainer.val_before_train=False
    trainer.total_training_steps=4 ++{ACTOR}.grad_norm_threshold=200 ++{ACTOR}.gradloc.on_spike=stop
""".split()
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "support.hosts.canned_rollout",
    "CUDA_VISIBLE_DEVICES": "-1,-2",  # two ids for Ray to hand out, and no device for CUDA
    "RAY_DEDUP_LOGS": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "HYDRA_FULL_ERROR": "1",
}


def test_the_trainer_finds_the_token_and_stops_with_a_checkpoint(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    rows = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": index},
        }
        for index, prompt in enumerate(PROMPTS)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
    paths = {
        "data.train_files": "data.parquet",
        "data.val_files": "data.parquet",
        "actor_rollout_ref.model.path": "model",
        "trainer.default_local_dir": "out",
        "hydra.run.dir": "hydra",
    }
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *OVERRIDES]
    command += [f"{key}='{tmp_path / name}'" for key, name in paths.items()]
    with open(tmp_path / "train.log", "w", buffering=1) as file:
        variables = ENVIRONMENT | logged.environment(tmp_path) | {"HF_DATASETS_CACHE": str(tmp_path)}
        status = isolation.run(command, variables, on_line=file.write, timeout=900)
    log = (tmp_path / "train.log").read_text()
    assert status == 0, log[-6000:]
    assert log.count("GradLoc: attached to verl 0.9.1") == 1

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

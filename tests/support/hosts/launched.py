"""Start one of verl 0.9.1's own launchers on Ray, with a tiny model and the canned rollout."""

import sys

import pyarrow
from pyarrow import parquet

from gradloc._tools.demo import isolation
from gradloc._tools.demo.tiny_model import tiny_model, tiny_tokenizer
from support.hosts import logged

ACTOR, ROLLOUT, RAY = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "ray_kwargs.ray_init"
OVERRIDES = f"""
    {RAY}.num_cpus=48 +{RAY}.num_gpus=2 +{RAY}.include_dashboard=False +{RAY}.object_store_memory=200000000
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1 reward.num_workers=1 {ROLLOUT}.agent.num_workers=1
    reward.custom_reward_function.path=pkg://support.hosts.canned_rollout
    data.max_prompt_length=32 data.max_response_length=16 data.shuffle=False
    data.dataloader_num_workers=0 data.filter_overlong_prompts=False
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa actor_rollout_ref.model.use_remove_padding=False
    {ACTOR}.strategy=fsdp2 {ACTOR}.ppo_micro_batch_size_per_gpu=2
    {ACTOR}.use_torch_compile=False {ACTOR}.fsdp_config.use_torch_compile=False
    {ROLLOUT}.name=canned {ROLLOUT}.n=2 {ROLLOUT}.tensor_model_parallel_size=1 {ROLLOUT}.calculate_log_probs=True
    {ROLLOUT}.log_prob_micro_batch_size_per_gpu=2 algorithm.adv_estimator=grpo
    algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=1e9
    trainer.device=cpu trainer.val_before_train=False ++{ACTOR}.grad_norm_threshold=200
""".split()
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "support.hosts.canned_rollout",
    "CUDA_VISIBLE_DEVICES": "-1,-2",  # two ids for Ray to hand out, and no device for CUDA
    "RAY_DEDUP_LOGS": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "HYDRA_FULL_ERROR": "1",
}


def launch(folder, launcher, prompts, overrides, level=lambda index: ""):
    """Run the module `launcher` to its end, which must be clean, and return what it printed. It saves to `out`."""
    tiny_model().save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    rows = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"ground_truth": str(level(index))},
            "extra_info": {"index": index},
        }
        for index, prompt in enumerate(prompts)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "data.parquet")
    paths = {
        "data.train_files": "data.parquet",
        "data.val_files": "data.parquet",
        "actor_rollout_ref.model.path": "model",
        "trainer.default_local_dir": "out",
        "hydra.run.dir": "hydra",
    }
    command = [sys.executable, "-m", launcher, *OVERRIDES, *overrides.split()]
    command += [f"{key}='{folder / name}'" for key, name in paths.items()]
    with open(folder / "train.log", "w", buffering=1) as file:
        variables = ENVIRONMENT | logged.environment(folder) | {"HF_DATASETS_CACHE": str(folder)}
        status = isolation.run(command, variables, on_line=file.write, timeout=900)
    log = (folder / "train.log").read_text()
    assert status == 0, log[-6000:]
    assert log.count("GradLoc: attached to verl 0.9.1") == 1
    return log

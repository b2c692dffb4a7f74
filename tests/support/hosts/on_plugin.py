"""verl 0.9.1's real worker and FSDP engine, configured through Hydra as its launcher does, without Ray."""

import contextlib
import functools
import gc
import io
import os

import support.hosts.cpu_platform  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from transformers.utils import logging
from verl.utils import tensordict_utils
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import left_right_2_no_padding

from gradloc._tools.demo.cpu_attention import ATTENTION, install_attention
from gradloc.hosts._verl_settings import KEYS
from support.hosts.scene import GROUP, NO_CLIPPING, ROWS, observing, own_rows

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
ON_CPU = {
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2,
    f"{ACTOR}.use_torch_compile": False,
    f"{ACTOR}.fsdp_config.use_torch_compile": False,
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": "fp32",
    f"{MODEL}.override_config.attn_implementation": ATTENTION,
    f"{MODEL}.enable_gradient_checkpointing": False,
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu": 2,
}
install_attention()
logging.disable_progress_bar()
gc.freeze()  # verl collects garbage at each start, and would walk every imported object


def keys_for(settings):
    return {f"{ACTOR}.{name}" if name in KEYS else f"{ACTOR}.gradloc.{name}": value for name, value in settings.items()}


@functools.cache
def composed(*overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))


def configured(values):
    config = composed().copy()
    for key, value in values.items():
        OmegaConf.update(config, key, value, force_add=True)
    return config


def batch_of(scene, rows, *, legacy, **sizes):
    """In the format of verl's trainer, or of its legacy one, where the response's columns are padded."""
    names = {"uid": [f"prompt-{row // GROUP}" for row in rows], "extra_info": [{"index": row // GROUP} for row in rows]}
    columns = scene.padded(rows)
    if not legacy:
        real, answered = columns.pop("attention_mask").bool(), columns["response_mask"].bool()
        masks = {"prompts": columns["prompts"] > 0, "input_ids": real, "position_ids": real, "routed_experts": real}
        columns["loss_mask"] = columns["response_mask"]
        for name, column in list(columns.items()):
            pieces = [row[kept] for row, kept in zip(column, masks.get(name, answered), strict=True)]
            columns[name] = torch.nested.as_nested_tensor(pieces, layout=torch.jagged)
    batch = tensordict_utils.get_tensordict(columns | names, {"temperature": 1.0, **sizes})
    return left_right_2_no_padding(batch) if legacy else batch


def train(scene, job):
    """Options are keys under the actor's config or, with `model.`, the model's."""
    options, rank = dict(job.options), dist.get_rank()
    legacy, mini, save, load = (options.pop(name, None) for name in ("legacy", "mini_batch", "save", "load"))
    launch = {"RANK": rank, "WORLD_SIZE": dist.get_world_size(), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    os.environ.update({name: str(value) for name, value in launch.items()})
    values = ON_CPU | {
        f"{MODEL}.path": scene.save(job.folder / f"model-{rank}"),
        f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean",
        f"{ACTOR}.optim.clip_grad": NO_CLIPPING,
    }
    values |= {f"{ACTOR}.{key}".replace("actor.model.", "model."): value for key, value in options.items()}
    if job.settings is not None:
        values |= keys_for({"bisect_dump_dir": str(job.folder / "bisect_dump"), **job.settings})
    config = configured(values).actor_rollout_ref
    rows = own_rows(config.actor.ulysses_sequence_parallel_size)
    with observing(job) as result, contextlib.redirect_stdout(io.StringIO()):
        torch.manual_seed(0)
        worker = ActorRolloutRefWorker(config, role="actor")
        worker.init_model()
        if worker.actor.engine.scaler is not None:  # verl's own switches itself off without CUDA
            worker.actor.engine.scaler = ShardedGradScaler("cpu", init_scale=1024)
        torch.manual_seed(rows[0])
        if load:
            worker.load_checkpoint(load)
        sizes = {"mini_batch_size": mini or ROWS, "global_batch_size": mini or ROWS, "epochs": config.actor.ppo_epochs}
        how = {"calculate_entropy": config.actor.entropy_coeff != 0, "dataloader_kwargs": {"shuffle": bool(mini)}}
        result.received = rows
        for _ in range(job.steps):
            output = worker.update_actor(batch_of(scene, rows, legacy=legacy, **sizes, **how))
            result.metrics.append(None if output is None else tensordict_utils.get(output, "metrics"))
        if save:
            worker.save_checkpoint(save)
    return result

"""The checks that batches, ranks and token limits fit each other."""

from collections.abc import Iterator
from typing import Any

from gradloc._tools.launch import megatron
from gradloc._tools.launch.rules import divides, is_count


def problems(config: Any) -> Iterator[str]:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    sizes = {
        "--nodes": config.trainer.nnodes,
        "--gpus-per-node": config.trainer.n_gpus_per_node,
        "data.train_batch_size": config.data.train_batch_size,
        "data.max_prompt_length": config.data.max_prompt_length,
        "data.max_response_length": config.data.max_response_length,
        "trainer.total_epochs": config.trainer.total_epochs,
        "actor.ppo_mini_batch_size": actor.ppo_mini_batch_size,
        "actor.ppo_max_token_len_per_gpu": actor.ppo_max_token_len_per_gpu,
        "rollout.n": rollout.n,
        "rollout.agent.num_workers": rollout.agent.num_workers,
        "rollout.tensor_model_parallel_size": rollout.tensor_model_parallel_size,
        "rollout.data_parallel_size": rollout.data_parallel_size,
        "rollout.pipeline_model_parallel_size": rollout.pipeline_model_parallel_size,
    }
    if on_megatron := actor.strategy == "megatron":
        sizes |= megatron.counts(actor)
    else:
        sizes["actor.ulysses_sequence_parallel_size"] = actor.ulysses_sequence_parallel_size
    bad = [
        f"{name} is {size!r}: set it to a whole number, 1 or more" for name, size in sizes.items() if not is_count(size)
    ]
    yield from bad
    if bad:
        return

    gpus, gpus_name = config.trainer.nnodes * config.trainer.n_gpus_per_node, "--nodes times --gpus-per-node"
    batch, mini = config.data.train_batch_size, actor.ppo_mini_batch_size
    engine = rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    yield from divides(mini, "actor.ppo_mini_batch_size", batch, "data.train_batch_size")
    yield from divides(
        rollout.agent.num_workers,
        "rollout.agent.num_workers",
        batch * rollout.n,
        "data.train_batch_size times rollout.n",
    )
    yield from divides(engine, "rollout.tensor_model_parallel_size, with its data and pipeline sizes", gpus, gpus_name)
    # `peers` ranks hold the same rows, and each row is cut into `slices`.
    if on_megatron:
        peers, slices = megatron.peers(actor), actor.megatron.context_parallel_size
        yield from megatron.problems(config, gpus, gpus_name)
    else:
        peers = slices = actor.ulysses_sequence_parallel_size
        yield from divides(peers, "actor.ulysses_sequence_parallel_size", gpus, gpus_name)
        if is_count(actor.fsdp_config.fsdp_size) and actor.fsdp_config.fsdp_size < gpus:
            yield from divides(actor.fsdp_config.fsdp_size, "actor.fsdp_config.fsdp_size", gpus, gpus_name)
    ranks, rows = max(gpus // peers, 1), mini * rollout.n
    yield from divides(ranks, "the number of data-parallel ranks", rows, "actor.ppo_mini_batch_size times rollout.n")

    longest = config.data.max_prompt_length + config.data.max_response_length
    if actor.use_dynamic_bsz:
        if actor.ppo_max_token_len_per_gpu * slices < longest:
            yield f"a row can have {longest} tokens: raise actor.ppo_max_token_len_per_gpu to {-(-longest // slices)}"
    elif not (actor.ppo_micro_batch_size_per_gpu or actor.ppo_micro_batch_size):
        yield "use_dynamic_bsz=False needs a size for micro-batches: set actor.ppo_micro_batch_size_per_gpu"
    elif is_count(actor.ppo_micro_batch_size_per_gpu) and rows % ranks == 0:
        micro = actor.ppo_micro_batch_size_per_gpu
        yield from divides(micro, "actor.ppo_micro_batch_size_per_gpu", rows // ranks, "a rank's rows in a mini-batch")
        if on_megatron and rows // ranks % micro == 0:
            yield from megatron.micro_batch_problems(actor, rows // ranks // micro)
    if config.trainer.nnodes > 1 and config.ray_kwargs.ray_init.get("address") in (None, "local"):
        yield f"{config.trainer.nnodes} nodes need a running Ray cluster: start one, and give --ray-address"

"""TRL's real trainers on a reward that is planted to rise and then fall, and what GradLoc said of them."""

import contextlib
import io
import json
import logging
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import trl
from accelerate import DistributedType, PartialState
from datasets import Dataset

from gradloc._tools.demo.tiny_model import END, tiny_model, tiny_tokenizer
from gradloc.hosts.trl import attach
from support.hosts.on_trl import start_afresh

STEPS, FALL = 40, 24
_COMMON = {
    **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "disable_tqdm": True},
    **{"per_device_train_batch_size": 4, "max_completion_length": 2, "logging_steps": 1, "save_strategy": "no"},
    "max_steps": STEPS,
}


def planted_reward(step, row):
    return (min(step / 12, 1) if step < FALL else 0.1) + 0.05 * random.Random(f"{step} {row}").random()


def _parts():
    prompts = Dataset.from_dict({"prompt": [str(index) for index in range(8)]})
    return {"model": tiny_model(), "processing_class": tiny_tokenizer(), "train_dataset": prompts}


def grpo(folder, evaluation_sets=(), **config):
    def reward(prompts, trainer_state, **_):
        return [
            planted_reward(trainer_state.global_step, row) + 10 * (each == "held") for row, each in enumerate(prompts)
        ]

    sets = {name: Dataset.from_dict({"prompt": [name] * 2}) for name in evaluation_sets}
    args = trl.GRPOConfig(str(folder), **_COMMON | {"num_generations": 2, "per_device_eval_batch_size": 4} | config)
    return trl.GRPOTrainer(args=args, reward_funcs=reward, eval_dataset=sets or None, **_parts())


def grpo_with_a_new_loss(folder, **config):
    """GradLoc does not know the weights of a loss that is no plain string, as it would not know a later version's."""

    class Newer(str):
        def __hash__(self):
            return 0

    trainer = grpo(folder, **config)
    trainer.loss_type = Newer(trainer.loss_type)
    return trainer


def grpo_on_deepspeed(folder, stage, **config):
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # so it uses gloo, and does not first compile collectives of its own
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": stage}}
    # accelerate uses DeepSpeed only without use_cpu, and then finds no backend for a CPU.
    with mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)):
        return grpo(folder, deepspeed=zero, use_cpu=False, optim="adamw_torch", **config)


def distillation(folder, **config):
    args = trl.DistillationConfig(str(folder), **_COMMON | config)
    return trl.DistillationTrainer(args=args, teacher_model=tiny_model(initializer_range=0.2), **_parts())


def asynchronous(folder, **config):
    """There is no server: planted samples fill its queue, and no weights are sent. Attention is not over a tree."""
    from trl.trainer import async_grpo_trainer as module

    options = {name: value for name, value in _COMMON.items() if name != "per_device_train_batch_size"}
    args = trl.AsyncGRPOConfig(str(folder), **options | {"token_budget": 16, "max_staleness": 10**6} | config)
    absent = {"WeightTransferClient": mock.DEFAULT, "AsyncVLLMClient": mock.DEFAULT}
    with mock.patch.multiple(module, **absent, get_peak_flops_per_device=lambda *_: None):  # the last needs a GPU
        trainer = trl.AsyncGRPOTrainer(args=args, reward_funcs=lambda **_: None, **_parts())
    trainer.model.set_attn_implementation("sdpa")
    trainer.rollout_worker.start = lambda: None
    rows = iter(range(10**9))

    def sample(**_):
        row = next(rows)
        return module.RolloutSample(
            prompt=[],
            completion=[],
            input_ids=np.array([END + 2 + row % 8, 7, 8, 9]),
            completion_mask=np.array([0, 0, 1, 1]),
            old_log_probs=np.full(4, -np.log(trainer.model.config.vocab_size), dtype=np.float32),
            sampling_mask=np.zeros(0, dtype=int),
            sampling_mask_counts=np.zeros(4, dtype=int),
            sampler_ids=np.zeros((4, 0), dtype=int),
            sampler_log_probs=np.zeros((4, 0), dtype=np.float32),
            advantage=(-1.0) ** row,
            model_version=trainer.model_version,
            group_id=row // 2,
            metrics={"reward": planted_reward(trainer.state.global_step, row)},
        )

    def nothing_waits():
        raise module.queue.Empty

    trainer.rollout_queue = SimpleNamespace(get=sample, get_nowait=nothing_waits, qsize=lambda: 0)
    return trainer


def run(build, folder, settings=(), resume=None, **config):
    """`build` names a function above. With `settings=None`, GradLoc is not attached."""
    start_afresh()
    torch.manual_seed(0)
    messages, handler = [], logging.Handler()
    handler.emit = lambda entry: messages.append(entry.getMessage())
    logging.getLogger("gradloc").addHandler(handler)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = globals()[build](folder, **config)
            if settings is not None:
                attach(trainer, **dict(settings))
            trainer.train(resume_from_checkpoint=resume)
    finally:
        logging.getLogger("gradloc").removeHandler(handler)
    dist.barrier()
    health = folder / "bisect_dump/health.jsonl"
    return SimpleNamespace(
        messages=messages,
        logged=trainer.state.log_history,
        lines=[json.loads(each) for each in health.read_text().splitlines()] if health.exists() else [],
        weights=[getattr(each, "ds_tensor", each).tolist() for each in trainer.model.parameters()],
        wrapper=type(trainer.model_wrapped).__name__,
    )

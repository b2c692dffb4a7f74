"""The FSDP worker of the installed verl on one rank, with its trainer's own code for saving and resuming, and no Ray.

Importing it puts stand-ins for a GPU into torch, so it needs a process of its own.
"""

import contextlib
import io
import os
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import torch
from hydra import compose, initialize_config_module
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from gradloc._tools.demo.cases.rollout import Sampling, roll_out
from gradloc._tools.demo.cases.tasks import GROUP, PAD, positions
from gradloc._tools.demo.tiny_model import tiny_tokenizer
from support.learning import PROMPTS, SAVE_EVERY, TASK, Learnt

ACTOR, MODEL, ROWS = "actor_rollout_ref.actor", "actor_rollout_ref.model", PROMPTS * GROUP
_COMMON = [
    f"++{ACTOR}.grad_norm_threshold=auto",
    f"{ACTOR}.ppo_mini_batch_size={ROWS // 2}",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu={ROWS // 2}",
    f"{ACTOR}.use_torch_compile=False",
    f"{ACTOR}.fsdp_config.use_torch_compile=False",
    f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32",
    f"+{MODEL}.override_config.attn_implementation=sdpa",
    f"{MODEL}.enable_gradient_checkpointing=False",
    f"{MODEL}.use_remove_padding=False",
    f"actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu={ROWS}",
]


class _Patched:
    hooks = None  # the driver's
    OVERRIDES = [f"{ACTOR}.fsdp_config.dtype=float32"]

    def __init__(self):
        import gradloc._tools.demo.cpu_verl  # noqa: F401

        # isort: split
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer
        from verl.workers.fsdp_workers import ActorRolloutRefWorker

        self.trainer_class, self.worker_class = RayPPOTrainer, ActorRolloutRefWorker

    def parts(self, worker):
        return worker.actor_module_fsdp, worker.actor_optimizer

    def update(self, worker, columns, uids, step):
        from verl import DataProto

        meta = {"temperature": 1.0, "global_token_num": [1]}
        data = DataProto.from_dict(columns, {"uid": np.array(uids, dtype=object)}, meta_info=meta)
        if self.hooks:
            self.hooks.before_update(data, step)
        output = worker.update_actor(data)
        if self.hooks:
            self.hooks.after_update(output)
        return output.meta_info["metrics"]["actor/lr"]


class _Plugin:
    hooks = None
    OVERRIDES = [f"{ACTOR}.strategy=fsdp2", f"++{ACTOR}.bisect_dump_dir=${{trainer.default_local_dir}}/bisect_dump"]

    def __init__(self):
        import support.hosts.cpu_platform  # noqa: F401

        # isort: split
        from verl.trainer.ppo.v1.trainer_base import PPOTrainer
        from verl.workers.engine_workers import ActorRolloutRefWorker

        self.trainer_class, self.worker_class = PPOTrainer, ActorRolloutRefWorker

    def parts(self, worker):
        return worker.actor.engine.module, worker.actor.engine.optimizer

    def update(self, worker, columns, uids, step):
        from verl.utils import tensordict_utils
        from verl.workers.utils.padding import left_right_2_no_padding

        sizes = {"mini_batch_size": ROWS // 2, "global_batch_size": ROWS // 2, "epochs": 1}
        batch = tensordict_utils.get_tensordict(columns | {"uid": uids}, {"temperature": 1.0, **sizes})
        worker.update_actor(left_right_2_no_padding(batch))  # it logs the next step's rate


def learn(folder, steps, overrides):
    host = _Patched() if version("verl") == "0.7.0" else _Plugin()
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    engine, learnt, generator = TASK.model(), Learnt(), torch.Generator().manual_seed(0)
    engine.save_pretrained(folder.parent / "model")
    tiny_tokenizer().save_pretrained(folder.parent / "model")
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [*_COMMON, *host.OVERRIDES, *overrides])
    config.actor_rollout_ref.model.path, config.trainer.default_local_dir = str(folder.parent / "model"), str(folder)
    if isinstance(host, _Patched):
        from gradloc.hosts.verl_actor import TrainerHooks

        host.hooks = TrainerHooks(config)
    with contextlib.redirect_stdout(io.StringIO()):
        worker = host.worker_class(config.actor_rollout_ref, role="actor")
        worker.init_model()
        model, optimizer = host.parts(worker)
        trainer = SimpleNamespace(
            config=config,
            actor_rollout_wg=worker,
            global_steps=0,
            use_critic=False,
            trainer_mode="sync",
            train_dataloader=torch.nn.Identity(),  # its state is empty, since the prompts are drawn at random
            checkpoint_callback=SimpleNamespace(on_save=lambda **_: None),
        )
        host.trainer_class._load_checkpoint(trainer)
        optimizer.register_step_pre_hook(lambda *_: learnt.rates.update({step: optimizer.param_groups[0]["lr"]}))
        for step in range(trainer.global_steps + 1, steps + 1):
            trainer.global_steps = step
            engine.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
            columns = _sample(engine, generator)
            learnt.rewards[step] = float(columns["token_level_scores"].sum(dim=1).mean())
            if (
                rate := host.update(worker, columns, [f"{step}-{row // GROUP}" for row in range(ROWS)], step)
            ) is not None:
                learnt.logged_rates[step] = rate
            learnt.stop_message = host.hooks and host.hooks.stop_message
            if step % SAVE_EVERY == 0 or learnt.stop_message:
                host.trainer_class._save_checkpoint(trainer)
            if learnt.stop_message:
                break
    return learnt


def _sample(engine, generator):
    prompts = TASK.prompts(PROMPTS, generator).repeat_interleave(GROUP, 0)
    rollout = roll_out(engine, TASK, prompts, Sampling(), generator)
    rewards, mask = TASK.reward(prompts, rollout.responses).view(PROMPTS, GROUP), rollout.mask
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    attended = torch.cat([prompts != PAD, mask], dim=1)
    return {
        "prompts": prompts,
        "responses": rollout.responses,
        "input_ids": torch.cat([prompts, rollout.responses], dim=1),
        "attention_mask": attended,
        "position_ids": positions(attended),
        "response_mask": mask,
        "old_log_probs": rollout.log_probs,
        "advantages": advantages.view(-1, 1) * mask,
        "token_level_scores": torch.zeros(mask.shape).scatter_(1, mask.sum(1, keepdim=True) - 1, rewards.view(-1, 1)),
    }

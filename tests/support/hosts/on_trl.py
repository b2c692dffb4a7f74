"""TRL's real `GRPOTrainer` and `RLOOTrainer`. The sampler returns the scene's responses, and stands in for vLLM."""

import contextlib
import io
import os

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from peft import LoraConfig
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.utils import logging
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from gradloc._tools.demo.cpu_trl import stand_in_for_vllm
from gradloc._tools.demo.tiny_model import tiny_tokenizer
from gradloc.hosts.trl import attach
from support.hosts.scene import GROUP, NO_CLIPPING, ROWS, observing

logging.disable_progress_bar()


def _rows(prompts):
    return [int(prompt) * GROUP + place % GROUP for place, prompt in enumerate(prompts)]


class _SceneAdvantages:
    def _generate_and_score_completions(self, examples):
        assert all(example.keys() == {"prompt"} for example in examples), "GradLoc has changed the examples"
        batch, rows = super()._generate_and_score_completions(examples), _rows(each["prompt"] for each in examples)
        self.received.append(rows)
        return batch | {"advantages": self.scene.advantages[rows]}


class SceneTrainer(_SceneAdvantages, GRPOTrainer):
    pass


class RlooOnScene(RLOOTrainer):
    """It takes no `rollout_func`. Its advantages are its own."""

    def _generate(self, prompts):
        ids = [
            [column[row].tolist() for row in _rows(prompts)] for column in (self.scene.prompts, self.scene.responses)
        ]
        return *ids, [""] * len(prompts)


class RlooSceneTrainer(_SceneAdvantages, RlooOnScene):
    pass


class OwnForward(SceneTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(inputs["completion_ids"], labels=inputs["completion_ids"]).loss


def start_afresh():
    """Makes accelerate forget the last trainer, and gives this process's rank and the number of ranks."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if dist.is_initialized():  # accelerate joins the group that exists, but learns of it from these
        launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in launch.items()}, MASTER_ADDR="127.0.0.1")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return rank, size


def build(scene, folder, *, trainer_class=SceneTrainer, vllm=True, rewards=None, **config):
    """`config` holds arguments of `GRPOConfig` or `RLOOConfig`, and these switches."""
    switches = ("lora", "experts", "scaler", "bucket_views", "streamed", "fsdp2")
    lora, experts, scaler, bucket_views, streamed, fsdp2 = (config.pop(name, False) for name in switches)
    rloo, (rank, size) = issubclass(trainer_class, RLOOTrainer), start_afresh()

    def sample(prompts, _):
        columns = {"prompt_ids": scene.prompts, "completion_ids": scene.responses, "logprobs": scene.rollout_log_probs}
        sampled = {name: [column[row].tolist() for row in _rows(prompts)] for name, column in columns.items()}
        return sampled if vllm else sampled | {"logprobs": None}

    def reward(prompts, **_):
        return scene.advantages[_rows(prompts)].tolist()

    defaults = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": ROWS // size // 2,
        "num_generations": GROUP,
        "max_completion_length": 32,
        "max_grad_norm": NO_CLIPPING,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if rloo:
        defaults["beta"] = 0.0
    else:
        defaults |= {"loss_type": "grpo", "vllm_importance_sampling_mode": "token_truncate"}
        defaults["vllm_importance_sampling_clip_max"] = float("inf")
    model = scene.model()
    torch.manual_seed(0)
    if experts:
        fields = {key: value for key, value in model.config.to_dict().items() if key != "model_type"}
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**fields, **sizes))
    if config.get("beta"):  # TRL loads the reference model from disk
        model.config._name_or_path = scene.save(folder / f"model-{rank}")
    dataset = Dataset.from_dict({"prompt": [str(index) for index in range(ROWS // GROUP)]})
    trainer = trainer_class(
        model=model,
        args=(RLOOConfig if rloo else GRPOConfig)(output_dir=str(folder), **defaults | config),
        processing_class=tiny_tokenizer(),
        train_dataset=dataset.to_iterable_dataset() if streamed else dataset,
        eval_dataset=dataset,
        reward_funcs=rewards or reward,
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
        **({} if rloo else {"rollout_func": sample}),
    )
    trainer.scene, trainer.received = scene, []
    if vllm and not rloo:
        stand_in_for_vllm(trainer)
    if scaler:  # accelerate makes one only for an accelerator
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
    if fsdp2:  # accelerate chooses it only for an accelerator, though it runs on gloo
        state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
        state.distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    if bucket_views:
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    return trainer


def train(scene, job):
    options = dict(job.options)
    resume = options.pop("resume", None)
    if options.pop("rloo", False):
        options["trainer_class"] = RlooSceneTrainer
    trainer = build(scene, job.folder, max_steps=job.steps, **options)
    replicas = 1 if options.get("fsdp2") else dist.get_world_size()
    with observing(job, replicas=replicas) as result, contextlib.redirect_stdout(io.StringIO()):
        if job.settings is not None:
            attach(trainer, **job.settings)
        trainer.train(resume_from_checkpoint=resume)
        result.received = trainer.received[0]
        result.metrics = [line for line in trainer.state.log_history if "loss" in line]
    return result

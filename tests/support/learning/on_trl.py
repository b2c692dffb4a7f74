"""TRL's `GRPOTrainer`, with the arguments that a user would write."""

import contextlib
import io

import torch
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from gradloc._tools.demo.cases.rollout import Sampling, roll_out
from gradloc._tools.demo.cases.tasks import END, GROUP, PAD, VOCABULARY
from gradloc.hosts.trl import attach
from support.learning import PROMPTS, SAVE_EVERY, TASK, Learnt


def tokenizer():
    """It spells each of the tasks' tokens as t and its number."""
    core = Tokenizer(models.WordLevel({f"t{number}": number for number in range(VOCABULARY)}, unk_token=f"t{PAD}"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token=f"t{PAD}", eos_token=f"t{END}")


def learn(folder, config, settings, train_arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    learnt, generator, rewards = Learnt(), torch.Generator().manual_seed(0), []

    def sample(prompts, trainer):
        ids = torch.tensor([[int(word[1:]) for word in prompt.split()] for prompt in prompts])
        rollout = roll_out(trainer.model, TASK, ids, Sampling(), generator)
        rewards[:] = TASK.reward(ids, rollout.responses).tolist()
        learnt.rewards[trainer.state.global_step + 1] = sum(rewards) / len(rewards)
        return {
            "prompt_ids": [row[row != PAD].tolist() for row in ids],
            "completion_ids": [
                row[kept > 0].tolist() for row, kept in zip(rollout.responses, rollout.mask, strict=True)
            ],
            "logprobs": None,
        }

    class Rates(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            learnt.rates[state.global_step + 1] = optimizer.param_groups[0]["lr"]

    prompts = [" ".join(f"t{each}" for each in row) for row in TASK.prompts(2000, generator).tolist()]
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": PROMPTS * GROUP,
        "num_generations": GROUP,
        "max_completion_length": TASK.width,
        "lr_scheduler_type": "constant_with_warmup",
        "save_steps": SAVE_EVERY,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = GRPOTrainer(
        model=TASK.model(),
        processing_class=tokenizer(),
        args=GRPOConfig(output_dir=str(folder), **defaults | config),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        reward_funcs=lambda **_: rewards,
        rollout_func=sample,
        callbacks=[Rates()],
    )
    attach(trainer, **settings)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(**train_arguments)
    lines = [line for line in trainer.state.log_history if "learning_rate" in line and line["step"] in learnt.rates]
    learnt.logged_rates = {line["step"]: line["learning_rate"] for line in lines}
    return learnt

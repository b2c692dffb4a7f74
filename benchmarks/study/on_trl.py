"""One job through TRL's `GRPOTrainer`, with the same task, engine and recipe as on verl."""

import tempfile

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from gradloc._tools.demo.cases.rollout import roll_out
from gradloc._tools.demo.cases.tasks import END, GROUP, PAD, TASKS, VOCABULARY
from gradloc.hosts.trl import attach

from .arms import HEALTHY
from .measures import evaluate

# What the recipes' Hydra overrides are called here.
_ARGUMENTS = {"entropy_coeff": "entropy_coef", "temperature": "temperature", "top_p": "top_p"}


def train(job, folder):
    recipe, task = job.recipe(), TASKS[job.task]
    generator, engine, rewards, scores = torch.Generator().manual_seed(job.seed), task.model(), [], []
    skill, rows = {}, task.prompts(recipe.steps * recipe.prompts, generator)
    given = (override.split("=") for override in recipe.config())
    arguments = {_ARGUMENTS[name]: float(value) for key, value in given if (name := key.split(".")[-1]) in _ARGUMENTS}
    arguments["learning_rate"] = recipe.rate * task.learning_rate
    arguments |= eval(f"dict({', '.join(job.advice)})")  # as the user pastes them

    def sample(prompts, trainer):
        if recipe.step in job.evaluated_steps():
            skill[recipe.step] = evaluate(task, trainer.model)
        recipe.step += 1
        if recipe.syncs_engine():
            engine.load_state_dict(trainer.model.state_dict())
        ids = torch.tensor([[int(word[1:]) for word in prompt.split()] for prompt in prompts])
        rollout = roll_out(engine, task, ids, recipe.sampling(trainer.args.temperature, trainer.args.top_p), generator)
        rewards.append(float(task.reward(ids, rollout.responses).mean()))
        scores[:] = recipe.rewards(rollout).tolist()
        kept = rollout.mask.bool()
        return {
            "prompt_ids": [row[row != PAD].tolist() for row in ids],
            "completion_ids": [row[mask].tolist() for row, mask in zip(rollout.responses, kept, strict=True)],
            "logprobs": [row[mask].tolist() for row, mask in zip(rollout.log_probs, kept, strict=True)],
        }

    def right(completions, **_):
        return scores

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=recipe.prompts * GROUP,
            num_generations=GROUP,
            num_iterations=recipe.epochs,
            max_steps=recipe.steps * recipe.epochs,
            max_completion_length=task.width,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=job.seed,
            **arguments,
        )
        trainer = GRPOTrainer(
            model=task.model(),
            processing_class=_tokenizer(),
            args=config,
            train_dataset=Dataset.from_dict(
                {"prompt": [" ".join(f"t{each}" for each in row) for row in rows.tolist()]}
            ),
            reward_funcs=right,
            rollout_func=sample,
        )
        attach(trainer, bisect_dump_dir=folder, on_spike="drop" if job.arm in HEALTHY else "report")
        trainer.train()
    return {"rewards": rewards, "planted": [], "skill": skill | {recipe.steps: evaluate(task, trainer.model)}}


def _tokenizer():
    core = Tokenizer(models.WordLevel({f"t{number}": number for number in range(VOCABULARY)}, unk_token=f"t{PAD}"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token=f"t{PAD}", eos_token=f"t{END}")

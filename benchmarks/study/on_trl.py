"""One job through TRL's `GRPOTrainer`, with the same task, engine and recipe as on verl."""

import random
import tempfile

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from gradloc._tools.demo.cases.rollout import roll_out
from gradloc._tools.demo.cases.skill import evaluate
from gradloc._tools.demo.cases.tasks import END, GROUP, PAD, TASKS, VOCABULARY
from gradloc._tools.report.load import load
from gradloc.hosts.trl import attach

from .arms import HEALTHY

# What the recipes' Hydra overrides are called here.
_ARGUMENTS = {"entropy_coeff": "entropy_coef", "temperature": "temperature", "top_p": "top_p"}
_KINDS, _TRIAL_RATE = ("on TRL, all advantages", "on TRL, inside the model"), 0.4


def train(job, folder):
    """A healthy job runs a second time, with spikes planted at random steps and skipped."""
    if job.arm not in HEALTHY:
        return _train(job, folder, "report") | {"planted": []}
    trained, planter = _train(job, folder, "drop"), Planter(job.seed)
    with tempfile.TemporaryDirectory() as scratch:
        _train(job, scratch, "skip", planter)
        return trained | {"planted": planter.trials(load(scratch).health)}


class Planter:
    """Makes the gradient of random steps after the warm-up ten times what it was.

    They lie at least 5 steps apart: to GradLoc, five such spikes in ten steps are a lasting jump.
    """

    def __init__(self, seed):
        self._draw, self._planted, self._amplify = random.Random(seed), {}, False

    def attach(self, trainer):
        compute_loss = trainer.compute_loss

        def planted(model, inputs, *args, **options):
            warm, learns = "gradloc/threshold" in trainer._metrics["train"], inputs["advantages"].abs().max() > 0.1
            self._amplify = False
            apart = trainer.state.global_step + 1 - max(self._planted, default=0) >= 5
            if warm and learns and apart and self._draw.random() < _TRIAL_RATE:
                unwatched = GRPOTrainer.compute_loss(trainer, model, inputs, *args, **options)
                norm = float(torch.nn.utils.get_total_norm(torch.autograd.grad(unwatched, list(model.parameters()))))
                kind = self._draw.choice(_KINDS)
                self._planted[trainer.state.global_step + 1], self._amplify = (kind, norm), kind == _KINDS[1]
                inputs = inputs if self._amplify else inputs | {"advantages": 10 * inputs["advantages"]}
            return compute_loss(model, inputs, *args, **options)

        def amplified(_, __, output):
            if self._amplify and output.log_probs.requires_grad:  # a sweep's do not
                output.log_probs.register_hook(lambda grad: grad * 10)

        trainer.compute_loss = planted
        trainer.model.register_forward_hook(amplified)

    def trials(self, health):
        steps = {line.global_step: line.steps[0] for line in health}
        return [
            {"kind": kind, "size": steps[number].grad_norm / norm, "caught": steps[number].action != "none"}
            for number, (kind, norm) in self._planted.items()
            if norm
        ]


def _train(job, folder, on_spike, planter=None):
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
            logging_strategy="no",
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
        attach(trainer, bisect_dump_dir=folder, on_spike=on_spike)
        if planter:
            planter.attach(trainer)
        trainer.train()
    return {"rewards": rewards, "skill": skill | {recipe.steps: evaluate(task, trainer.model)}}


def _tokenizer():
    core = Tokenizer(models.WordLevel({f"t{number}": number for number in range(VOCABULARY)}, unk_token=f"t{PAD}"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token=f"t{PAD}", eos_token=f"t{END}")

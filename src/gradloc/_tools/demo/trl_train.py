"""The demo's training script on TRL. Its arguments are MODEL OUT SCRATCH [KEY=VALUE ...], with keys of `GRPOConfig`
or of GradLoc.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
import yaml  # type: ignore[import-untyped]
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from gradloc import Settings
from gradloc._tools.demo import planting, task
from gradloc._tools.demo.cpu_trl import stand_in_for_vllm
from gradloc.hosts.trl import attach

_THRESHOLD = 640.0  # That of run_experiment.sh.
_CONFIG = {
    "use_cpu": True,
    "bf16": False,  # Many CPUs emulate it, slowly.
    "gradient_checkpointing": False,
    "model_init_kwargs": {"dtype": "float32"},
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "num_generations": 4,
    "max_completion_length": 16,
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_importance_sampling_clip_max": 1e9,
    "max_steps": planting.MOST_STEPS,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def sample(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """What vLLM would give: responses, with the log-prob at which each token was sampled."""
    tokenizer, model = trainer.processing_class, trainer.model
    rows = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=True)["input_ids"]
    batch = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt")
    result = model.generate(
        **batch, generation_config=trainer.generation_config, output_scores=True, return_dict_in_generate=True
    )
    responses = result.sequences[:, batch["input_ids"].shape[1] :]
    log_probs = torch.stack(result.scores, dim=1).log_softmax(-1).gather(-1, responses[..., None])[..., 0]
    ends = [(ids + [tokenizer.eos_token_id]).index(tokenizer.eos_token_id) + 1 for ids in responses.tolist()]
    return {
        "prompt_ids": rows,
        "completion_ids": [ids[:end] for ids, end in zip(responses.tolist(), ends, strict=True)],
        "logprobs": [values[:end] for values, end in zip(log_probs.tolist(), ends, strict=True)],
    }


def last_number_is_right(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    numbers = [re.findall(r"\d+", messages[-1]["content"])[-1:] for messages in completions]
    return [float(found == [truth]) for found, truth in zip(numbers, answer, strict=True)]


class _PlantingTrainer(GRPOTrainer):
    def _generate_and_score_completions(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch, step = super()._generate_and_score_completions(examples), self.state.global_step + 1
        log_probs = batch["sampling_per_token_logps"]
        chosen = planting.choose(log_probs, batch["completion_mask"], batch["advantages"] != 0)
        if chosen is not None and planting.is_due(step):
            row, position = chosen
            log_probs[row, position] -= planting.DROP
            token_id = int(batch["completion_ids"][row, position])
            planting.announce(
                global_step=step,
                position=position,
                token_id=token_id,
                token_text=self.processing_class.decode([token_id]),
                index=[question for question, _ in task.problems()].index(examples[row]["prompt"][0]["content"]),
            )
            self.state.max_steps = min(self.state.max_steps, step + 1)
        return batch


class _Progress(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        logs = details["logs"]
        if "reward" in logs:
            print(f"step {state.global_step}: reward {logs['reward']}, grad_norm {logs['grad_norm']}", flush=True)


def main(model: str, out: str, scratch: str, overrides: Sequence[str]) -> None:
    given = {key: _parsed(value) for key, _, value in (override.partition("=") for override in overrides)}
    settings = {field.name: given.pop(field.name) for field in fields(Settings) if field.name in given}
    rows = [{"prompt": [{"role": "user", "content": text}], "answer": answer} for text, answer in task.problems()]
    trainer = _PlantingTrainer(
        model=model,
        args=GRPOConfig(**{"output_dir": scratch} | _CONFIG | given),
        train_dataset=Dataset.from_list(rows),
        reward_funcs=last_number_is_right,
        rollout_func=sample,
        callbacks=[_Progress()],
    )
    stand_in_for_vllm(trainer)
    attach(trainer, **{"grad_norm_threshold": _THRESHOLD, "bisect_dump_dir": f"{out}/bisect_dump"} | settings)
    trainer.train()


def _parsed(text: str) -> Any:
    value = yaml.safe_load(text)
    return float(text) if isinstance(value, str) and re.fullmatch(r"[\d.]+e[-+]?\d+", text) else value


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4:])

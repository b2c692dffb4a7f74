"""What a sound launch is about to do that the user should know: how far it trains, and how much disk it takes."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradloc._tools.launch import model

_HALF_PRECISION = ("bf16", "bfloat16", "fp16", "float16")


def notes(config: Any, rows: int | None, existing_folder: Path) -> Iterator[str]:
    """`rows` is the size of the training data, and `existing_folder` is on the disk of the output."""
    trainer, data = config.trainer, config.data
    steps = None
    if rows:
        rows = min(rows, data.train_max_samples) if data.train_max_samples > 0 else rows
        steps = rows // data.train_batch_size * trainer.total_epochs
        steps = min(steps, trainer.total_training_steps or steps)
    done = _resumed_step(trainer)
    if steps is not None and done >= steps:
        yield (
            f"{trainer.default_local_dir} holds step {done}, and this run ends at step {steps}. To train on, raise "
            "trainer.total_epochs or trainer.total_training_steps. To start again, choose another --output"
        )
        return
    if steps:
        yield f"the run {f'resumes after step {done} and ' if done else ''}ends at step {steps} or before"
    if trainer.save_freq > 0:
        count = -(-steps // trainer.save_freq) - done // trainer.save_freq if steps else None
        yield _disk(config, count, shutil.disk_usage(existing_folder).free)


def _resumed_step(trainer: Any) -> int:
    marker = Path(trainer.default_local_dir, "latest_checkpointed_iteration.txt")
    text = marker.read_text().strip() if trainer.resume_mode == "auto" and marker.is_file() else ""
    return int(text) if text.isdecimal() else 0


def _disk(config: Any, count: int | None, free: int) -> str:
    actor, keep = config.actor_rollout_ref.actor, config.trainer.max_actor_ckpt_to_keep
    # A checkpoint holds the weights and AdamW's two moments of each. Under LoRA the moments are few.
    contents = actor.checkpoint.save_contents
    moments = 2 if "optimizer" in contents and not config.actor_rollout_ref.model.lora_rank else 0
    copies = ("model" in contents) + ("hf_model" in contents) + moments
    if actor.strategy == "megatron":  # Its weights have 16 bits, and its optimizer keeps them in float32 too.
        width = 2 * (copies > moments) + (4 * (1 + moments) if moments else 0)
    else:
        width = copies * (2 if actor.fsdp_config.model_dtype in _HALF_PRECISION else 4)
    if keep and keep > 0:
        count = min(count or keep, keep)
    parameters = model.parameter_count(str(config.actor_rollout_ref.model.path))
    each = _size(width * parameters) if parameters else f"{width} GB for each billion parameters"
    text = f"a checkpoint takes about {each}. "
    if count is None:
        return text + f"One is kept every {config.trainer.save_freq} steps, and {_size(free)} is free"
    need = count * width * (parameters or 0)
    text += f"The run keeps {count}{f', which need {_size(need)}' if need else ''}, and {_size(free)} is free"
    if need > free:
        text += ". That will NOT fit: set trainer.max_actor_ckpt_to_keep=2, raise trainer.save_freq, or move --output"
    return text


def _size(size: int) -> str:
    from tqdm import tqdm  # It comes with verl, and run_experiment.sh may run without GradLoc's own dependencies.

    return str(tqdm.format_sizeof(size, "B"))

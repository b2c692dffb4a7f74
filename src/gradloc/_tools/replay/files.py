"""Find a record, its saved rows and a model folder, or say what is missing. No torch, so that this is quick."""

import os
import shlex
from pathlib import Path

from gradloc._record import Record
from gradloc._storage import ROWS_SUFFIX
from gradloc._tools.replay.result import CannotReplay
from gradloc._tools.report.load import Unreadable, load
from gradloc._tools.report.overview import checkpoints_in

_WEIGHTS = ("model*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin", "adapter_model.*")


def read_record(path: Path) -> Record:
    """A record that has something to replay, and its rows beside it."""
    if path.is_dir():
        raise CannotReplay(f"{path} is a folder. Give one record in it, a file named spike_step*.json.")
    try:
        run = load(path)
        if not run.spikes:
            raise Unreadable(f"{'; '.join(run.skipped) or path}. Give a spike's record, a file named spike_step*.json.")
        record, released = run.spikes[0].record, "sweeps" not in run.spikes[0].stored()
    except Unreadable as error:
        raise CannotReplay(str(error)) from None
    if not record.blamed:
        raise CannotReplay(f"{path} blames no token or row (its verdict is {record.verdict}), so none can be replayed.")
    rows = path.with_suffix(ROWS_SUFFIX)
    if not rows.is_file():
        cure = (
            "The GradLoc that wrote this record did not save them. Resume from a checkpoint before step "
            f"{record.global_step} with this version, and replay the next spike."
            if released
            else "Copy it along with the record. If the run has none, its records reached max_disk_mb, or its log "
            "says why it could not save the rows."
        )
        raise CannotReplay(
            f"{rows} is missing. It holds what the record lacks: the prompt's token ids, the attention mask, the "
            f"log-probs, the loss's derivative for each token, the precision and the temperature. {cure}"
        )
    return record


def which_checkpoint(record: Record) -> str:
    step = record.global_step
    if _stopped(record):
        return f"The run stopped at this spike, so the checkpoint of step {step} holds exactly its weights."
    return f"Use the last checkpoint before step {step}, or else the model that the run began with."


def _stopped(record: Record) -> bool:
    return record.remedy is not None and record.remedy.action == "stopped"


def model_folder(given: str | os.PathLike[str], record: Record) -> Path:
    """The folder that transformers can load: the one given, or its place in a verl checkpoint."""
    path = Path(given).expanduser()
    if not path.is_dir():
        raise CannotReplay(f"{path} is not a folder. Give a model in transformers' format. {which_checkpoint(record)}")
    actor = path / "actor" if (path / "actor").is_dir() else path
    for folder in (path, actor / "huggingface", actor / "model" / "huggingface"):
        if any(next(folder.glob(pattern), None) for pattern in _WEIGHTS):
            return folder
    if saved := checkpoints_in(path):
        earlier = [each.path for each in saved if each.step < record.global_step + _stopped(record)]
        cure = f"Give --model {shlex.quote(str(earlier[-1]))}" if earlier else which_checkpoint(record)
        raise CannotReplay(f"{path} is a folder of checkpoints, not one model. {cure}")
    if actor.name == "huggingface":  # verl puts the config there even when the weights are elsewhere
        actor = actor.parent.parent if actor.parent.name == "model" else actor.parent
    raise CannotReplay(f"{path} holds no weights in transformers' format. {_conversion(actor)}")


def _conversion(folder: Path) -> str:
    merge = f"python -m verl.model_merger merge --local_dir {shlex.quote(str(folder))} --target_dir merged --backend"
    if next(folder.glob("model_world_size_*.pt"), None):
        return f"Merge verl's FSDP shards, then give --model merged: {merge} fsdp"
    if (folder / "dist_ckpt").is_dir() or (folder / "model" / "dist_ckpt").is_dir():
        tied = "adding --tie-word-embedding if the model ties them"
        return f"Merge verl's Megatron shards on a GPU, {tied}, then give --model merged: {merge} megatron"
    if (shards := folder / "pytorch_model_fsdp_0").is_dir():
        return (
            "Merge the FSDP shards, copy the model's config.json to the result, then give --model merged: "
            f"accelerate merge-weights {shlex.quote(str(shards))} merged"
        )
    return "Give a folder that save_pretrained wrote, TRL's checkpoint-N, or verl's global_step_N."

"""Find a record, its saved rows and a model folder, or say what is missing. No torch, so that this is quick."""

import os
import shlex
from pathlib import Path

from gradloc._record import Record
from gradloc._runlog.errors import Unusable
from gradloc._storage import ROWS_SUFFIX
from gradloc._tools.replay.result import CannotReplay
from gradloc._tools.report.checkpoints import checkpoints_in
from gradloc._tools.report.load import load_own

_WEIGHTS = ("model*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin", "adapter_model.*")
_CONFIGS = ("config.json", "adapter_config.json", "lora_adapter/*")
# A repository often holds its weights in several formats. The second is fetched only if it lacks the first.
_HUB_WEIGHTS = (("model*.safetensors", "model.safetensors.index.json", "adapter_model.*"), ("pytorch_model*.bin*",))


def read_record(path: Path) -> Record:
    """A record that has something to replay, and its rows beside it."""
    if path.is_dir():
        raise CannotReplay(f"{path} is a folder. Give one record in it, a file named spike_step*.json.")
    try:
        run = load_own(path)[0]
        if not run.spikes:
            raise Unusable(f"{'; '.join(run.skipped) or path}. Give a spike's record, a file named spike_step*.json.")
        record, released = run.spikes[0].record, "sweeps" not in run.spikes[0].stored()
    except Unusable as error:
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
    """The folder that transformers can load: the one given, its place in a verl checkpoint, or a hub's model."""
    path = Path(given).expanduser()
    if not path.is_dir():
        return _from_hub(given, record)
    actor = path / "actor" if (path / "actor").is_dir() else path
    for folder in (path, actor / "huggingface", actor / "model" / "huggingface"):
        if _has_weights(folder):
            return folder
    if saved := checkpoints_in(path):
        earlier = [each.path for each in saved if each.step < record.global_step + _stopped(record)]
        cure = f"Give --model {shlex.quote(str(earlier[-1]))}" if earlier else which_checkpoint(record)
        raise CannotReplay(f"{path} is a folder of checkpoints, not one model. {cure}")
    if actor.name == "huggingface":  # verl puts the config there even when the weights are elsewhere
        actor = actor.parent.parent if actor.parent.name == "model" else actor.parent
    raise CannotReplay(f"{path} holds no weights in transformers' format. {_conversion(actor)}")


def _has_weights(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _WEIGHTS)


def _from_hub(given: str | os.PathLike[str], record: Record) -> Path:
    """The model's folder in the hub's cache. What can only be a path is not sent to the hub."""
    from huggingface_hub import errors, snapshot_download

    name = os.fspath(given)
    cure = f"Give a model in transformers' format, as a folder or a hub name. {which_checkpoint(record)}"
    no_folder = CannotReplay(f"{name} is not a folder. {cure}")
    if not isinstance(given, str) or os.path.exists(name):
        raise no_folder
    for weights in _HUB_WEIGHTS:
        try:
            folder = Path(snapshot_download(name, allow_patterns=[*_CONFIGS, *weights]))
        except errors.HFValidationError:
            raise no_folder from None
        except Exception as error:  # its HTTP client's own errors come through too, and the client varies by version
            why = (
                "the hub has no such model, or shows it only after `hf auth login`"
                if isinstance(error, errors.RepositoryNotFoundError)
                else f"no model of that name is cached or could be fetched from the hub ({type(error).__name__})"
            )
            raise CannotReplay(f"{name} is not a folder, and {why}. {cure}") from error
        if _has_weights(folder):
            return folder
    raise CannotReplay(f"{name} is not a folder, and no weights were found for the hub's model of that name. {cure}")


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

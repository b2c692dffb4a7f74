"""Which files in a run's folder may be its logs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

# The deepest usual place is outputs/NAME/wandb/run-ID/files/output.log.
_DEPTH = 5
_CHECKPOINT = re.compile(r"checkpoint-\d+|global_step_\d+")
_LOG = re.compile(
    r".*tfevents.*|.*\.(wandb|jsonl|ndjson|csv|tsv|log|out|err|ipynb)|.*\.log\.\d+|.*\.o\d+|stdout|stderr"
    r"|.*(log|out|train|metric|run|console).*\.txt|.*(log|metric|history|trainer_state|stats|reward|curve|progress).*\.json",
    re.IGNORECASE,
)
# GradLoc's own log, the responses that verl and ms-swift save, and W&B's logs about itself.
_OTHER = re.compile(r"health.*\.jsonl|\d+\.jsonl|completions\.jsonl|debug(-\w+)?\.log")
_SKIPPED_FOLDER = re.compile(r"\..*|__pycache__|node_modules|site-packages|unsloth_compiled_cache")


def checkpoint_around(path: Path) -> Path | None:
    """The checkpoint that the path is, or lies in, as `global_step_5/actor/huggingface` does."""
    path = Path(os.path.abspath(path))
    return next((each for each in (path, *path.parents[:2]) if _CHECKPOINT.fullmatch(each.name)), None)


def logs_in(folder: Path) -> list[Path]:
    return [*_walk(folder, _DEPTH), *_of_verl_checkpoints(Path(os.path.abspath(folder)))]


def logs_beside(file: Path) -> list[Path]:
    """The files that a logger's own layout ties to this one. Other neighbours may well be other runs."""
    folder = Path(os.path.abspath(file)).parent
    if "tfevents" in file.name:
        return sorted(file.parent.glob("*tfevents*"))
    if file.suffix == ".wandb":
        return [*folder.parent.glob(f"*run-*/{file.name}"), *folder.glob("files/output.log")]
    if file.name == "output.log" and folder.name == "files":
        return list(folder.parent.glob("*.wandb"))
    return []


def in_order(path: Path) -> list[tuple[int, str]]:
    """Sorts run-9 before run-10."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d+)|(\D+)", str(path))]


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        return
    states = []
    for path in entries:
        if _CHECKPOINT.fullmatch(path.name):
            if os.path.isfile(state := path / "trainer_state.json"):
                states.append(state)
        elif os.path.isdir(path):
            # W&B's latest-run is a link to a folder that is searched anyway.
            if depth and not _SKIPPED_FOLDER.fullmatch(path.name) and path.name != "latest-run":
                yield from _walk(path, depth - 1)
        elif _LOG.fullmatch(path.name) and not _OTHER.fullmatch(path.name) and os.path.isfile(path):
            yield path
    # Each checkpoint repeats the steps of those before it. The newest is not the highest if the folder was used twice.
    if states:
        yield max(states, key=in_order)
        yield max(states, key=lambda state: (state.stat().st_mtime, in_order(state)))


def _of_verl_checkpoints(folder: Path) -> Iterator[Path]:
    """By default verl saves in checkpoints/PROJECT/EXPERIMENT, and logs under the same two names beside that."""
    if folder.parent.parent.name == "checkpoints":
        start, project = folder.parent.parent.parent, folder.parent.name
        yield from filter(os.path.isfile, [start / project / f"{folder.name}.jsonl"])
        yield from _walk(start / "tensorboard_log" / project / folder.name, 0)

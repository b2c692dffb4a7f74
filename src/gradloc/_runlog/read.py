"""Read what a trainer left behind: a file, a checkpoint, or the run's folder."""

import os
from collections.abc import Mapping
from pathlib import Path

from gradloc._runlog.collector import Collector
from gradloc._runlog.errors import NoLog, Unusable
from gradloc._runlog.files import KINDS, VERL_CURE, listed, read_file
from gradloc._runlog.log import RunLog
from gradloc._runlog.same_run import join
from gradloc._runlog.search import checkpoint_around, logs_beside, logs_in
from gradloc._runlog.steps import Run, interval, starts_afresh

# A folder with more possible logs than this is not one run's.
_MOST_FILES = 200
_PLANNED_STEPS = ("trainer.total_training_steps", "max_steps")
# The launches of one run of verl save their checkpoints in one folder.
_CHECKPOINT_FOLDER = "trainer.default_local_dir"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".pkl")
# Supervised training logs these too, and DPO's `rewards/chosen` looks like a part of a reward.
_OF_ANY_TRAINER = {"loss", "grad_norm", "learning_rate", "entropy", "reward_part", "validation"}
# A note names no more files than this.
_NAMED_FILES = 3


def read_log(path: Path, columns: Mapping[str, str] = {}) -> RunLog:
    """The run that the path belongs to, from the trainer's own logs. GradLoc's own files are not read.

    Args:
        columns: the user's `--metric NAME=COLUMN`, by name.

    Raises:
        NoLog: for a folder that holds no trainer's log.
        Unusable: for anything else that cannot be used.
    """
    try:
        Collector(columns)
    except ValueError as error:
        raise Unusable(str(error)) from None
    if not os.path.exists(path):
        raise Unusable(f"{path} does not exist. Give a trainer's log, a checkpoint, or the run's folder.")
    given, files = _where_to_look(path)
    if len(files) > _MOST_FILES:
        if not given:
            raise Unusable(f"{path} holds over {_MOST_FILES} files that may be logs. Give one run's folder or its log.")
        files = []
    start, errors = None, []
    if given:
        try:
            start = read_file(given, columns, asked_for=True)
        except Unusable as error:
            errors.append(Unusable(str(error)))  # The files that belong with it may still do.
    runs = ([start] if start else []) + _read_all(files, given, columns, errors)
    if not runs:
        raise next((error for error in errors if not isinstance(error, NoLog)), None) or _no_log(path, errors)
    if start and not files:
        runs += _earlier_launches(start, columns)
    run, others = join(runs, start)
    if absent := [name for name in columns if name != "step" and name not in run.metrics()]:
        raise Unusable(
            f"{path} has no numbers in a column {columns[absent[0]]!r}. "
            f"The columns that GradLoc does not know are: {listed(run.unknown_columns) or 'none'}."
        )
    _check_that_it_is_rl(run, path)
    run.notes += [f"Not read: {error}" for error in errors if not isinstance(error, NoLog)][:_NAMED_FILES]
    if others and not given:
        names = [str(other.files[0]) for other in others[:_NAMED_FILES]] + ["others"] * (len(others) > _NAMED_FILES)
        run.notes.append(
            f"The folder holds several runs. This is the last, from {run.files[-1]}. "
            f"For another, give its log: {', '.join(names)}."
        )
    return _as_log(run)


def _where_to_look(path: Path) -> tuple[Path | None, list[Path]]:
    """The file that the user means, if it is one, and the files that may hold more of the run."""
    checkpoint = checkpoint_around(path)
    if path.suffix in _WEIGHTS:
        if not checkpoint:
            raise Unusable(f"{path} holds weights or Python objects, which GradLoc never loads. Give the run's folder.")
    elif not path.is_dir():
        if not path.is_file():
            raise Unusable(f"{path} is a pipe or a device. Save the log as a file, and give that.")
        whole_run = checkpoint and path.name == "trainer_state.json"
        return path, logs_in(checkpoint.parent) if checkpoint and whole_run else logs_beside(path)
    if not checkpoint:
        return None, logs_in(path)
    state = checkpoint / "trainer_state.json"
    return state if state.exists() else None, logs_in(checkpoint.parent)


def _read_all(files: list[Path], given: Path | None, columns: Mapping[str, str], errors: list[Unusable]) -> list[Run]:
    runs, seen = [], {given.resolve()} if given else set()
    for file in files:
        if file.resolve() not in seen:
            seen.add(file.resolve())
            try:
                runs.append(read_file(file, columns, asked_for=False))
            except Unusable as error:
                errors.append(error)
    return runs


def _earlier_launches(run: Run, columns: Mapping[str, str]) -> list[Run]:
    """For the console log of a resumed run of verl, those of its neighbours that have the same checkpoints."""
    folder, steps, file = run.config.get(_CHECKPOINT_FOLDER), run.training_steps(), run.files[0]
    if not folder or not steps or starts_afresh(steps):
        return []
    files = [each for each in file.parent.iterdir() if each.suffix == file.suffix and each.is_file()][:_MOST_FILES]
    return [other for other in _read_all(files, file, columns, []) if other.config.get(_CHECKPOINT_FOLDER) == folder]


def _no_log(folder: Path, errors: list[Unusable]) -> NoLog:
    checkpoint = checkpoint_around(folder)
    if any((checkpoint.parent if checkpoint else folder).glob("global_step_*")):
        return NoLog(f"{folder} holds no log, since verl keeps none with its checkpoints. {VERL_CURE}")
    reasons = [str(error) for error in errors if KINDS not in str(error)][:_NAMED_FILES]
    return NoLog(" ".join([f"{folder} holds no trainer's log.", KINDS, *reasons]))


def _check_that_it_is_rl(run: Run, path: Path) -> None:
    families = {name.partition("/")[0] for name in run.metrics()}
    if run.host in ("trl", "ms-swift") and "loss" in families and families <= _OF_ANY_TRAINER:
        raise NoLog(
            f"{path} has no reward, so it looks like the log of supervised or preference training, such as SFT or DPO. "
            "Give the log of an RL run. If this is one, name its reward with --metric reward=COLUMN. "
            f"The columns that GradLoc does not know are: {listed(run.unknown_columns) or 'none'}."
        )


def _as_log(run: Run) -> RunLog:
    candidates = (run.planned_steps, *(run.config.get(name) for name in _PLANNED_STEPS))
    # transformers has -1 for a run that is set in epochs, and a run that was resumed may have been extended.
    steps = run.training_steps()
    planned = next((each for each in candidates if isinstance(each, int) and each >= max(steps, default=1)), None)
    if len(steps) > 1 and steps[0] > 1 + interval(steps):
        run.notes.append(f"The log begins at step {steps[0]}. If another holds the steps before, give their folder.")
    if run.error and planned not in steps[-1:]:
        run.notes.append(f"After its last step the log has an error: {run.error}")
    return RunLog(
        rows=run,
        host=run.host,
        planned_steps=planned,
        config=run.config,
        files=run.files,
        unknown_columns=run.unknown_columns,
        notes=run.notes,
    )

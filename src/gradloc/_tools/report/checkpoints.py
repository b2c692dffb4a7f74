"""The checkpoint to go back to, and how its host is told to resume from it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradloc._record import Advice
from gradloc._runlog.search import checkpoint_around
from gradloc._storage import read_state
from gradloc._tools.launch.overrides import quoted
from gradloc._tools.report.run import Run

_NAME = re.compile(r"(?:global_step_|checkpoint-)(\d+)")
_SAVED_TO = ("trainer.default_local_dir", "output_dir")  # in verl's config, and in that of TRL and ms-swift


@dataclass(frozen=True)
class Checkpoint:
    """A folder that the host saved after `step`."""

    step: int
    path: Path

    @property
    def of_verl(self) -> bool:
        return (self.path / "actor").is_dir()

    @property
    def of_trl(self) -> bool:
        return (self.path / "trainer_state.json").is_file()

    @property
    def is_emptied(self) -> bool:
        """verl's rotation deletes the weights, and leaves the folder with the state of its data loader."""
        return (self.path / "data.pt").is_file() and not self.of_verl

    def is_of(self, run: Run) -> bool:
        """False if GradLoc's state in it shows that another run saved it, or an attempt that was abandoned."""
        for folder in (self.path, self.path / "actor") if run.health else ():
            with suppress(OSError, ValueError, KeyError, TypeError):  # A damaged state shows nothing.
                if state := read_state(folder):
                    line = run.health.at(self.step)
                    attempts = {each.name for each, _ in run.history.attempts()}
                    abandoned = line is not None and state["attempt"] in attempts - {line.attempt}
                    return run.history.owns(state["run"], state["attempt"], self.step) and not abandoned
        return True


@dataclass(frozen=True)
class WayBack:
    """The last good checkpoint, if there is one, and what to paste so that the host starts from the right weights."""

    checkpoint: Checkpoint | None
    advice: Advice
    threat: str = ""  # a sentence, if the host's rotation will delete that checkpoint while the run goes on


def checkpoints_in(*folders: Path) -> list[Checkpoint]:
    """The earliest first."""
    paths = [path for folder in folders for path in folder.glob("[gc]*[-_][0-9]*") if path.is_dir()]
    found = [Checkpoint(int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name))]
    return sorted((each for each in found if not each.is_emptied), key=lambda checkpoint: checkpoint.step)


def checkpoint_at(path: Path) -> Checkpoint | None:
    """The checkpoint that a path names, or lies in."""
    folder = checkpoint_around(path)
    return Checkpoint(int(match[1]), folder) if folder and (match := _NAME.fullmatch(folder.name)) else None


def way_back(run: Run) -> WayBack:
    """A run that is not in trouble needs no way back."""
    conclusion = run.diagnosis.conclusion
    if conclusion.since_step is None or conclusion.cause is None:
        return WayBack(None, Advice())
    good = conclusion.since_step - 1 if conclusion.last_good_step is None else conclusion.last_good_step
    found = next(filter(None, (checkpoints_in(*folders) for folders in _places(run))), [])
    saved = [checkpoint for checkpoint in found if checkpoint.is_of(run)]
    if earlier := [checkpoint for checkpoint in saved if checkpoint.step <= good]:
        return WayBack(earlier[-1], _resume_from(earlier[-1]), _threat(run, saved[len(earlier) - 1 :]))
    if saved:
        return WayBack(None, _start_again(saved[0]))
    none = f"No checkpoint (global_step_N or checkpoint-N) lies beside the {'records' if run.watched else 'log'}."
    if found:
        none = f"Every checkpoint in {found[0].path.parent} was saved by another run, or by an abandoned attempt."
    return WayBack(None, Advice(none if found or conclusion.last_good_step is not None else None))


def _threat(run: Run, saved: list[Checkpoint]) -> str:
    found = run.diagnosis
    if found.over or (rotation := found.host.rotation()) is None:
        return ""
    resumed = any(each.kind == "resume" and each.step > saved[0].step for each in found.events)
    return rotation.threat([each.step for each in saved], before_resume=resumed)


def _places(run: Run) -> Iterator[list[Path]]:
    """Where the run's checkpoints may lie, the likeliest first."""
    folder = run.folder.resolve()
    if run.watched:
        yield [folder.parent, folder]
    files = [file.resolve() for file in run.trainers.files] if run.trainers else []
    yield from ([inside.path.parent] for inside in map(checkpoint_at, (folder, *files)) if inside)
    configured = (Path(str(run.log.config[key])) for key in _SAVED_TO if key in run.log.config)
    yield from ([path] for path in configured if path.is_absolute())
    yield from ([file.parent] for file in files)
    yield from ([file.parents[2]] for file in files if file.parent.parent.name == "runs")  # transformers' TensorBoard
    yield [folder]


def _resume_from(checkpoint: Checkpoint) -> Advice:
    text, path = f"The last good checkpoint is {checkpoint.path}", str(checkpoint.path)
    if checkpoint.of_verl:
        return Advice(
            f"{text}. verl resumes from the latest one by default, so add these overrides too:",
            ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={quoted(path)}"],
        )
    if checkpoint.of_trl:
        argument = f"resume_from_checkpoint={json.dumps(path, ensure_ascii=False)}"
        return Advice(f"{text}. To resume from it, give this to trainer.train():", [argument], syntax="python")
    return Advice(text)


def _start_again(earliest: Checkpoint) -> Advice:
    text = f"Every checkpoint here is from after the trouble began: the earliest is {earliest.path.name}."
    if earliest.of_verl:
        again = "verl would resume from them. Start again in another folder, or add this override to overwrite them:"
        return Advice(f"{text} {again}", ["trainer.resume_mode=disable"])
    return Advice(text)

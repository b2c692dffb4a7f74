"""The checkpoint to go back to, and how its host is told to resume from it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from gradloc._record import Advice, Conclusion
from gradloc._tools.launch.overrides import quoted

_NAME = re.compile(r"(?:global_step_|checkpoint-)(\d+)")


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


@dataclass(frozen=True)
class WayBack:
    """The last good checkpoint, if there is one, and what to paste so that the host starts from the right weights."""

    checkpoint: Checkpoint | None
    advice: Advice


def checkpoints_in(*folders: Path) -> list[Checkpoint]:
    """The earliest first."""
    paths = [path for folder in folders for path in folder.glob("[gc]*[-_][0-9]*") if path.is_dir()]
    found = [Checkpoint(int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name))]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def way_back(records: Path, conclusion: Conclusion) -> WayBack:
    """For the checkpoints in or beside the folder of records. A run that is not in trouble needs no way back."""
    if conclusion.since_step is None:
        return WayBack(None, Advice())
    good = conclusion.since_step - 1 if conclusion.last_good_step is None else conclusion.last_good_step
    saved = checkpoints_in(records.resolve().parent, records.resolve())
    if earlier := [checkpoint for checkpoint in saved if checkpoint.step <= good]:
        return WayBack(earlier[-1], _resume_from(earlier[-1]))
    if saved:
        return WayBack(None, _start_again(saved[0]))
    none = "No checkpoint (global_step_N or checkpoint-N) lies beside the folder of records."
    return WayBack(None, Advice(None if conclusion.last_good_step is None else none))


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

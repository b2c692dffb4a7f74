"""Whether a host that keeps only its latest checkpoints is about to delete the last good one."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rotation:
    """By its `setting`, a host keeps the latest `kept` checkpoints.

    Attributes:
        every: the steps from one save to the next; None if that is not known.
        spares_earlier: it deletes only what it has saved since its last start.
    """

    setting: str
    kept: int
    every: int | None
    spares_earlier: bool = False

    def threat(self, saved: Sequence[int], *, before_resume: bool) -> str:
        """A sentence on the first of the checkpoints of these steps, which are those from it on. It may be empty."""
        if before_resume and self.spares_earlier:
            return ""
        saves = max(self.kept - len(saved) + 1, 1)
        when = "its next save" if saves == 1 else f"{saves} more saves"
        if self.every:
            when += f", at step {(saved[-1] // self.every + saves) * self.every}"
        return f"With {self.setting}, the trainer will delete it after {when}. Copy it elsewhere before then."

"""What a training loop is told about each optimizer step."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What `Watcher.finish_step` found. It is the same on every rank.

    Attributes:
        grad_norm: the gradient's norm before any remedy; NaN if the step was not measured.
        spike: whether that is a spike.
        apply: whether to clip and step. If not, the gradients are None. It is False for a gradient that is not
            finite, unless a loss scaler was given: that skips the step by itself.
        stop: whether to save a checkpoint and end the run, as `on_spike` or `on_failure` asks. `apply` is then False.
        record: the spike's record on the node of rank 0, if one was written.
        measured: False if GradLoc is off, or has failed in this step. The step is then applied if it is finite.
    """

    grad_norm: float
    spike: bool = False
    apply: bool = True
    stop: bool = False
    record: Path | None = None
    measured: bool = True

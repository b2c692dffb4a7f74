"""The object that a training loop talks to."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradloc._backends.recorded import as_outputs, check_shapes
from gradloc._backends.torch_backend import TorchBackend
from gradloc._batch import MicroBatch
from gradloc._diagnose.advice import Host
from gradloc._settings import Settings
from gradloc._watcher.monitor import Monitor
from gradloc._watcher.outcome import Outcome
from gradloc._watcher.targets import number_target

T = TypeVar("T")


class Watcher:
    """Watches one model's gradient. Every rank builds one, and makes the same calls on it.

    Args:
        model: as it is trained, with its FSDP or DDP wrapper. All ranks of the default process group train it.
        tokenizer: anything with `decode(ids)`, for the text in records.
        sequence_group: this rank's sequence-parallel group, whose members hold the same rows.
        host: the name that records give for the training framework.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        *,
        tokenizer: Any = None,
        sequence_group: "dist.ProcessGroup | None" = None,
        host: str = "custom",
    ) -> None:
        if settings.use_configured_lr:
            raise ValueError(
                "use_configured_lr does not work with a Watcher, which does not have your optimizer. Leave it out, "
                "and set the learning rate after you have loaded the optimizer and its scheduler."
            )
        if settings.blame_wanted or settings.blame_unwanted:
            raise ValueError(
                "blame_wanted and blame_unwanted do not work with a Watcher, which cannot call your model by "
                "itself. Leave them out, and give add_target a function that scores those responses."
            )
        backend = TorchBackend(model, sequence_group, finds_bypasses=settings.on_spike == "drop")
        self._monitor = Monitor(backend, Host(host, settings, tokenizer))

    def add_target(self, name: str, objective: Callable[[], Tensor]) -> None:
        """Every `blame_every` steps, measure each token's effect on a number. `gradloc blame` adds the effects up.

        Args:
            name: what `gradloc blame --target` calls it. A target that has this name already is replaced.
            objective: runs the model, and returns one differentiable number, where higher is better. GradLoc calls
                it on every rank within `finish_step`, takes the mean over the ranks, and calls backward itself.

        Raises:
            TypeError: if `name` is no text, or `objective` no function.
        """
        if not (isinstance(name, str) and name and callable(objective)):
            raise TypeError("add_target takes a name, and a function that computes the number anew at each call.")
        self._monitor.add_target(name, number_target(objective))

    def record(self, forward: Callable[[], T], batch: MicroBatch) -> T:
        """Run one micro-batch's forward pass and return its result. Call backward on the loss before the next.

        Args:
            forward: runs the model, and returns the response tokens' log-probs (rows, width), or a tuple that begins
                with them and holds every other output that the loss uses. A probe calls it again, so it must stay
                bound to this micro-batch, as `functools.partial` does and a loop's lambda does not.

        Raises:
            TypeError, ValueError: if `batch` and the result do not fit together. Any other error is `forward`'s own.
        """
        result = self._monitor.record(forward, batch)
        if self._monitor.records:
            check_shapes(batch, as_outputs(result))
        return result

    def finish_step(
        self,
        global_step: int,
        *,
        epoch: int = 0,
        scaler: "torch.amp.GradScaler | None" = None,
        grad_clip: float | None = None,
    ) -> Outcome:
        """Check the gradient, and search it if it is a spike. Call it after the last backward pass, before clipping.

        Args:
            global_step: the number of the batch of rollouts. Several optimizer steps may share one.
            epoch: how many times this batch has been trained on before.
            scaler: in float16 training, the scaler whose factor the gradient still carries.
            grad_clip: the norm at which the loop clips. Until `auto` has learnt a limit, it is all there is to go by.
        """
        if self._monitor.awaits_a_pass:
            raise RuntimeError("finish_step found no micro-batch. Run each forward pass through Watcher.record.")
        return self._monitor.finish_step(global_step, epoch=epoch, scaler=scaler, grad_clip=grad_clip)

    def check_norm(self, norm: Tensor | float) -> None:
        """Optionally, pass on the norm that the loop's own clipping found. GradLoc warns if it has read another."""
        self._monitor.check_norm(norm)

    def finish_batch(self, host_metrics: Mapping[str, float] | None = None) -> dict[str, float]:
        """Close a global step after its last optimizer step: write the health log, and return the metrics to log.

        Args:
            host_metrics: `reward`, `entropy` and `truncated_share`, if the loop has them, the same on every rank.
        """
        return self._monitor.finish_batch(host_metrics)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write what GradLoc has learnt into a checkpoint's folder."""
        self._monitor.save(folder)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Resume from a checkpoint's folder. It is enough that one rank finds the state there."""
        self._monitor.load(folder)

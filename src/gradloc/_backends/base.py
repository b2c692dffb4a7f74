"""What GradLoc needs from a way of training a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradloc._backends.guard import Guard
from gradloc._backends.memory import StepPeak
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.shards import Shard, ShardLayout


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Where this rank stands. Ranks with the same `data_rank` hold the same rows, and are called peers."""

    rank: int = 0
    size: int = 1
    data_rank: int = 0
    data_size: int = 1
    speaks: bool = True
    """Whether this is the one peer that holds the outputs and reports the rows."""
    sequence_slice: int = 0
    """Which slice of the positions this rank's embedding sees."""


@dataclass(frozen=True)
class Replay:
    """A micro-batch to run again."""

    recorded: RecordedPass
    cotangents: Sequence[Tensor | None] | None = None
    """One for each output. None asks for the forward pass alone."""
    blocked: Tensor | None = None
    """The fed positions at which the backward signal is stopped."""
    watch: bool = False
    """Whether to look for non-finite values in each layer."""


@dataclass(frozen=True)
class Objective:
    """A pass that was never recorded. Its number is the sum of `weights` times what `cut` takes from its output."""

    forward: Callable[..., Any]
    """It is called as the backend calls a host's forward pass."""
    cut: Callable[[Any], Tensor]
    weights: Tensor


@dataclass
class Replayed:
    """What a replay saw. Its gradient has been added to the parameters'."""

    outputs: list[Tensor | None] = field(default_factory=list)
    same_inputs: bool = True
    """False if the model was given other tokens, or returned other shapes, than in the recorded pass."""
    embedding_norms: Tensor | None = None
    """At each fed position."""
    signal: Tensor | None = None
    """The norm of the gradient at each of them."""
    nonfinite: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    """By layer and direction, `forward` or `backward`, in the order of the pass: the fed positions that are bad."""


class Bypass(NamedTuple):
    """A way by which gradient has gone around the recorded outputs."""

    of_model: bool  # or else it leads to a tensor outside the model that the recorded passes reach too
    way: str


class BorrowedGraph(RuntimeError):
    """A replay's backward pass would run into a graph that it has not built."""

    def __init__(self) -> None:
        super().__init__(
            "`forward` uses a tensor that was computed from trained weights before it; compute that inside"
        )


class PassFailed(RuntimeError):
    """An error inside a distributed model that could not be unwound. The model is then in an unknown state."""

    @classmethod
    def on(cls, rank: int, error: Exception) -> "PassFailed":
        return cls(
            f"An extra model pass of GradLoc's failed on rank {rank} ({type(error).__name__}: {error}). The model is "
            "left halfway through it, so training on would be wrong. Resume from a checkpoint; bisect_budget_steps=0, "
            "profile_every=0 and step_size_pass=False turn the extra passes off."
        )


class Parked(Protocol):
    """A gradient that is set aside, so that probes can use its place."""

    shard: Shard

    def move_to_host(self) -> None:
        """Free its room on the device."""

    def restore(self) -> None:
        """Make it the parameters' gradient again, bit for bit."""


class Backend(ABC):
    """One rank's part of a model in training. Every rank makes the same calls in the same order.

    Each backend also has a `record`, which runs the host's own passes with hooks, as its way of training allows.
    """

    topology: Topology
    layout: ShardLayout
    """The pieces of the model that this rank owns, and the layers' global names."""
    vocabulary: int | None = None
    guard: Guard
    """Around all of GradLoc's work on the host's own passes."""
    peak: StepPeak

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where the model computes during a step. A rank knows it even if it has recorded nothing."""

    def complete(self, passes: Sequence[RecordedPass], agree: Callable[[], None]) -> None:  # noqa: B027
        """Before a search, give every peer the outputs and cotangents. In a pipeline only the last stage has them."""

    @abstractmethod
    def gradient(self) -> Shard:
        """Views of this rank's pieces of the gradient, averaged over the data ranks."""

    @abstractmethod
    def weights(self) -> Shard:
        """Views of the same pieces of the weights. Call `weights_changed` after writing to them."""

    @abstractmethod
    def weights_changed(self) -> None:
        """Make the next pass use what `weights` holds now."""

    @abstractmethod
    def clear_gradient(self) -> None:
        """Start the next backward pass from zero."""

    @abstractmethod
    def park_gradient(self) -> Parked:
        """Set the gradient aside, and clear its place."""

    def end_probes(self, *, restore: bool) -> None:  # noqa: B027
        """Give back, or else leave as the last replays made them, the gradients that are not the model's own."""

    def begin_step(self) -> None:  # noqa: B027
        """The next recorded pass is the first of an optimizer step."""

    def end_step(self) -> None:  # noqa: B027
        """The step's gradient is complete."""

    def bypass(self) -> Bypass | None:
        """After a replay: how a part of the step's gradient has gone around the recorded outputs, if one has."""
        return None

    @abstractmethod
    def undisturbed(self, *passes: RecordedPass, also: object = None) -> AbstractContextManager[None]:
        """Undo what replays of these passes, and calls of `also`, do to generators, modes, buffers and tensors."""

    @abstractmethod
    def replay(self, replays: Sequence[Replay], agree: Callable[[], None]) -> list[Replayed]:
        """Run micro-batches again: all with a backward pass, or none.

        Args:
            agree: raises if another rank has failed. Call it just before the model's own collectives begin.

        Raises:
            PassFailed: if an error leaves the model in a state from which training cannot go on.
        """

    @abstractmethod
    def differentiate(self, objectives: Sequence[Objective], scale: float, agree: Callable[[], None]) -> None:
        """Make a cleared gradient `scale` times that of the objectives' sum, as a mean over the data ranks.

        It fails as `replay` does.
        """

    @abstractmethod
    def by_position(self, values: Tensor, agree: Callable[[], None]) -> None:
        """Complete, in place, values by input position of which each peer has seen only some."""

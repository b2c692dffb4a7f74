"""The experts that a recorded pass chose, and how they compare with the rollout's. Every backend fills the same record.

A route is the set of experts that one layer's router picks for one position.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradloc._backends.devices import on_device
from gradloc._batch import MicroBatch


@dataclass(frozen=True)
class Choice:
    """What one router chose, for each position that it saw."""

    experts: Tensor  # (positions, experts of a position)
    margins: Tensor  # the worst chosen expert's score minus the best other's; negative if the choice was forced
    expert_count: int


class Routes:
    """This rank's routers in one pass. Nothing here waits for the device.

    A backend calls `keep` for each of its routers and sets `places`. In a replay it takes the experts in `choices`,
    reading them anew each time, since `following_rollout` changes them.
    """

    def __init__(self, batch: MicroBatch) -> None:
        self._batch = batch
        self.layers: list[str] = []
        """The global names of the layers that have a router, in order. A pipeline's stage lists all stages'."""
        self.choices: dict[str, Choice] = {}
        self.places: Tensor | None = None
        """For each position that the routers saw, in their order: its flat index in `input_ids`, or -1 for filler."""

    def keep(self, layer: str, experts: Tensor, scores: Tensor) -> None:
        """Note the experts that a router took, and the scores (..., all experts) that it ranks them by."""
        if layer not in self.layers:
            self.layers.append(layer)
        if layer not in self.choices:  # or else it is being recomputed
            count, experts = scores.shape[-1], experts.reshape(-1, experts.shape[-1])
            margins = _margins(scores.detach().reshape(-1, count).float(), experts.long())
            self.choices[layer] = Choice(compact(experts, count), margins, count)

    @property
    def misfit(self) -> str | None:
        """Why the rollout's routes cannot be compared with these, if there are both."""
        rollout, ids = self._batch.rollout_routes, self._batch.input_ids
        if rollout is None or not self.choices:
            return None
        each = next(iter(self.choices.values())).experts.shape[1]
        fits = rollout.dim() == 4 and rollout.shape[:2] == ids.shape and rollout.shape[3] == each
        if fits and not rollout.is_floating_point() and self._columns(rollout.shape[2]):
            return None
        wanted = (*ids.shape, len(self.layers), each)
        return f"they are {rollout.dtype} of shape {tuple(rollout.shape)}; give integers of shape {wanted}"

    @property
    def comparable(self) -> bool:
        return self._batch.rollout_routes is not None and bool(self._placed()) and self.misfit is None

    def margins(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each layer, by response token: whether this rank saw the position that predicts it, and the margin."""
        if placed := self._placed():
            sources = self._sources()
            for layer, choice in placed.items():
                yield layer, sources >= 0, choice.margins[sources]

    def differences(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each layer, by response token: whether both routes that predict it are known, and whether they differ."""
        if not self.comparable:
            return
        rollout, sources = self._batch.rollout_routes, self._sources()
        assert rollout is not None
        for layer, theirs, known in self._of_rollout(_predicting(rollout, sources.shape[1], 0)):
            known, ours = known & (sources >= 0), self.choices[layer].experts[sources]
            yield layer, known, known & ~(ours[..., None] == theirs[..., None, :]).any(dim=-1).all(dim=-1)

    @contextmanager
    def following_rollout(self) -> Iterator[None]:
        """Inside, a replay takes the rollout's routes wherever they are known."""
        own, rollout = self.choices, self._batch.rollout_routes
        changed = dict(own)
        if self.comparable:
            assert rollout is not None and self.places is not None
            places = self.places.flatten()
            for layer, theirs, known in self._of_rollout(rollout.flatten(0, 1)[places.to(rollout.device)]):
                ours = own[layer].experts
                experts = torch.where((known & (places >= 0))[:, None], theirs.to(ours.dtype), ours)
                changed[layer] = replace(own[layer], experts=experts)
        self.choices = changed
        try:
            yield
        finally:
            self.choices = own

    def _placed(self) -> dict[str, Choice]:
        count = 0 if self.places is None else self.places.numel()
        return {layer: choice for layer, choice in self.choices.items() if count and len(choice.experts) == count}

    def _sources(self) -> Tensor:
        """For each response token, where among the routers' positions the one that predicts it is, or -1."""
        assert self.places is not None
        places, ids = self.places.flatten(), self._batch.input_ids
        # Filler goes to the spare slot 0.
        slots = places.new_full((ids.numel() + 1,), -1)
        slots.scatter_(0, places + 1, torch.arange(len(places), device=places.device))
        return _predicting(slots[1:].view(ids.shape), self._batch.weights.shape[1], -1)

    def _columns(self, count: int) -> dict[str, int]:
        """Where each layer is among the rollout's `count`. Some engines count the dense layers too."""
        if count == len(self.layers):
            return {layer: index for index, layer in enumerate(self.layers)}
        numbers = {layer: int(found[1]) for layer in self.layers if (found := re.search(r"(\d+)$", layer))}
        return numbers if len(numbers) == len(self.layers) and max(numbers.values()) < count else {}

    def _of_rollout(self, rollout: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """From (..., layers, experts of a position): each layer's experts, and whether they are a route at all."""
        assert self.places is not None
        device, columns = self.places.device, self._columns(rollout.shape[-2])
        rollout = on_device(rollout, device)
        reported = rollout.flatten(-2).bool().any(dim=-1)  # hosts fill in zeros where the engine reported nothing
        for layer, choice in self._placed().items():
            theirs = rollout[..., columns[layer], :].int()
            distinct = (theirs[..., None] == theirs[..., None, :]).sum(dim=-1) == 1
            yield layer, theirs, reported & (distinct & (theirs >= 0) & (theirs < choice.expert_count)).all(dim=-1)


def compact(indices: Tensor, count: int) -> Tensor:
    """A copy of indices under `count`, in a narrow type."""
    return indices.to(torch.int16 if count <= 1 << 15 else torch.int32, copy=True)


def _margins(scores: Tensor, experts: Tensor) -> Tensor:
    """Probabilities are turned back into logits, so that it makes no difference where a router has its softmax."""
    probabilities = (scores.amin(dim=1) >= 0) & ((scores.sum(dim=1) - 1).abs() < 0.01)
    worst, best_other = scores.gather(1, experts).amin(dim=1), scores.scatter(1, experts, -math.inf).amax(dim=1)
    return torch.where(probabilities, (worst / best_other.abs()).log(), worst - best_other)


def _predicting(by_input: Tensor, width: int, filler: int) -> Tensor:
    """From values by input position, those at the position before each response token."""
    before = by_input[:, -width - 1 : -1]
    if before.shape[1] == width:
        return before
    return pad(before, (0, 0) * (before.dim() - 2) + (width - before.shape[1], 0), value=filler)

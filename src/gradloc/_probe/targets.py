"""What a step's tokens can be blamed for: a target, and how its gradient is taken. Higher is always better."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradloc._backends.base import Backend, Objective, Replay
from gradloc._backends.recorded import RecordedPass
from gradloc._diagnose.blame import ENTROPY
from gradloc._probe.collectives import Collectives, add
from gradloc._probe.tokens import TokenTable, finite
from gradloc._search.probe import NotTheRecordedPass

Objectives = Callable[[Sequence[RecordedPass], Collectives], Sequence[Objective]]
"""From a step's passes, as a measure of what fits on the device. Every rank must give equally many."""
Trait = Callable[[TokenTable], Tensor]
"""For each token, what a built-in target wants less of."""


@dataclass(frozen=True)
class GivenTarget:
    """One that the user gives. `reaches` is their code, whose side effects are undone."""

    objectives: Objectives
    reaches: object = None

    def differentiate(self, backend: Backend, ranks: Collectives, tables: Sequence[TokenTable], scale: float) -> None:
        backend.differentiate(self.objectives([table.recorded for table in tables], ranks), scale, ranks.agree)


@dataclass(frozen=True)
class BuiltInTarget:
    """The mean of a trait over the policy's own samples. Its gradient is the trait's covariance with theirs.

    A row always agrees with itself. So half of the prompts give the target, and only the others are blamed.
    """

    trait: Trait
    reaches = None

    def differentiate(self, backend: Backend, ranks: Collectives, tables: Sequence[TokenTable], scale: float) -> None:
        salt = sum(ranks.exchange_by_data_rank(sum(int(table.ids.sum()) for table in tables)))
        halves = [torch.tensor([_coin(f"{salt} {each}") for each in table.groups])[:, None] for table in tables]
        masks = [half & (table.weights > 0) for table, half in zip(tables, halves, strict=True)]
        traits = [finite(self.trait(table)) * mask for table, mask in zip(tables, masks, strict=True)]
        # Any centre gives the same gradient on average. The least noisy one weighs each token by the square of
        # its own gradient, which is about 1 - p. The plain mean would be that of the sure tokens, which have none.
        noises = [finite(table.log_probs).expm1().square() * mask for table, mask in zip(tables, masks, strict=True)]
        weighed = [trait * noise for trait, noise in zip(traits, noises, strict=True)]
        own = [sum(float(each.sum()) for each in tensors) for tensors in (weighed, noises, masks)]
        total, noise, count = add(ranks.exchange_by_data_rank(own))
        centre, count, replays = total / (noise or 1), max(count, 1), []
        for table, half, mask, trait in zip(tables, halves, masks, traits, strict=True):
            cotangent = (centre - trait) * mask * scale * backend.topology.data_size / count
            recorded, table.live = table.recorded, table.live & ~half
            others = [None if each is None else torch.zeros_like(each) for each in recorded.cotangents[1:]]
            replays.append(Replay(recorded, [cotangent.to(recorded.log_probs), *others]))
        results = backend.replay(replays, ranks.agree)
        if not all(ranks.exchange(all(each.same_inputs for each in results))):
            raise NotTheRecordedPass


Target = GivenTarget | BuiltInTarget
BUILT_IN = {ENTROPY: BuiltInTarget(lambda table: -table.log_probs)}


def _coin(text: str) -> bool:
    """A checksum's single bits are linear in the text, and would always keep the same prompts together."""
    return zlib.crc32(text.encode()) % 1009 % 2 == 0

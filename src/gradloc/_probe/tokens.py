"""One micro-batch's tokens on this rank, in the search's numbering."""

import math
import zlib
from functools import cached_property

import torch
from torch import Tensor

from gradloc._backends.base import Topology
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import PER_TOKEN_EVIDENCE
from gradloc._probe import signals
from gradloc._search.selection import Selection


class TokenTable:
    """A recorded pass on the host. Tensors are float64, in the units of the averaged, unscaled gradient."""

    def __init__(self, recorded: RecordedPass, topology: Topology, loss_scale: float) -> None:
        self.recorded = recorded
        self.ids = recorded.batch.input_ids.cpu()
        self.weights = on_host(recorded.batch.weights) / topology.data_size
        self.log_probs = on_host(recorded.log_probs)
        self.places = signals.fed_places(recorded, topology.sequence_slice)
        self.start = 0
        """The number of the first live token, once the census has counted the other ranks'."""
        self.signal = torch.zeros(self.ids.shape, dtype=torch.float64)
        """In the layout of `input_ids`, once the census has completed it. It stays zero where it is not known."""
        self.embedding_norms: Tensor | None = None
        """In that layout too, once an extra pass has seen them."""
        self.shares: Tensor | None = None
        """Each token's share, once a sweep has measured it."""

        self.cotangents = {
            index: on_host(each) / (topology.data_size * loss_scale)
            for index, each in enumerate(recorded.cotangents)
            if each is not None
        }
        self.per_token = [index for index, each in self.cotangents.items() if each.shape == self.weights.shape]
        self.cotangent = self.cotangents.get(0, torch.zeros_like(self.weights))
        """That of the log-prob."""
        self.pull = sum((self.cotangents[index].abs() for index in self.per_token), torch.zeros_like(self.weights))
        """The size of all of a token's cotangents."""
        self.live = self.pull != 0
        others = (
            self.cotangents[index].abs() * self.output(index).abs().clamp(max=1) for index in self.per_token if index
        )
        self.estimate = finite(sum(others, self.cotangent.abs() * -self.log_probs.clamp(max=0).expm1()))
        self._numbers = self.live.flatten().cumsum(0).view_as(self.live) - 1

    @property
    def prompt_width(self) -> int:
        return self.ids.shape[1] - self.live.shape[1]

    @cached_property
    def attended(self) -> Tensor:
        mask = self.recorded.batch.attention_mask
        return torch.ones_like(self.ids).bool() if mask is None else mask.cpu().bool()

    @cached_property
    def given(self) -> dict[str, Tensor]:
        """The evidence for each token that the host supplied."""
        tensors = {name: getattr(self.recorded.batch, name) for name in PER_TOKEN_EVIDENCE}
        return {name: on_host(tensor) for name, tensor in tensors.items() if tensor is not None}

    @cached_property
    def groups(self) -> list[str]:
        """For each row, what all responses to its prompt share, on every rank."""
        if (given := self.recorded.batch.groups) is not None and None not in given:
            return [str(each) for each in given]
        pairs = zip(self.ids[:, : self.prompt_width], self.attended[:, : self.prompt_width], strict=True)
        return [str(zlib.crc32(repr(ids[attended].tolist()).encode())) for ids, attended in pairs]

    @cached_property
    def bypassed(self) -> bool:
        """Some set-ups copy the rollout's log-probs into the old ones, or have no old ones."""
        old, rollout = self.given.get("old_log_probs"), self.given.get("rollout_log_probs")
        return rollout is not None and (old is None or torch.equal(old, rollout))

    @cached_property
    def mismatch(self) -> Tensor | None:
        """The log of the trainer's probability over the rollout's."""
        if "rollout_log_probs" not in self.given:
            return None
        return (self.log_probs if self.bypassed else self.given["old_log_probs"]) - self.given["rollout_log_probs"]

    def output(self, index: int) -> Tensor:
        output = self.recorded.outputs[index]
        assert output is not None
        return on_host(output)

    def term_of(self, index: int) -> str:
        """What a further output is to the loss. An entropy is a positive value for each token that the loss rewards."""
        bonus = index in self.per_token and not bool((self.cotangents[index] > 0).any())
        output = self.output(index)  # logits of minus infinity can make an entropy NaN at every token
        return "entropy" if bonus and bool(output.any()) and not output.nansum() < 0 else "auxiliary"

    def policy_cotangent(self) -> Tensor:
        """The part of the log-prob's cotangent that the policy term accounts for. A KL term accounts for the rest."""
        if not {"advantages", "ref_log_probs"} <= self.given.keys():
            return self.cotangent
        plain = finite(self.weights * self.given["advantages"] * self.given.get("importance_weights", 1))
        plain *= math.copysign(1, float((plain * finite(self.cotangent)).sum()))
        # A loss may use the token's ratio, the row's mean one or none, and a clip may have cut a moved token off.
        change = finite(self.log_probs - self.given.get("old_log_probs", self.log_probs)) * (self.weights > 0)
        row = change.sum(1, keepdim=True) / (self.weights > 0).sum(1, keepdim=True).clamp(min=1)
        options = torch.stack([plain * change.exp(), plain * row.exp(), plain, plain * (change.abs() < 1e-4)])
        return options.gather(0, (options - self.cotangent).abs().nan_to_num(math.inf).argmin(0, keepdim=True))[0]

    def mask(self, selection: Selection) -> Tensor:
        """Which of these tokens are selected."""
        edges = torch.tensor([edge - self.start for span in selection for edge in span], dtype=torch.long)
        return self.live & (torch.searchsorted(edges, self._numbers, right=True) % 2 == 1)

    def number(self, row: int, position: int) -> int:
        return self.start + int(self._numbers[row, position])

    def by_input(self, values: Tensor | None) -> Tensor:
        """Values by fed position in the layout of `input_ids`, on the device. Zeros where they are not known."""
        if values is None or self.places is None or values.shape != self.places.shape:
            return torch.zeros(self.ids.shape, device=self.recorded.device)
        return signals.by_input(values.float(), self.places, self.recorded).to(self.recorded.device)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64)


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)

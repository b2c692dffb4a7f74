"""Micro-batches in pieces of a bounded size, and what measures read from a piece: values by token and by row."""

import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass

T = TypeVar("T")

PIECE = 1 << 16
"""Positions at a time. With fewer, calling the operations costs too much; with more, the temporaries do."""
OPENING = 32
"""The first tokens of each response: a sample for measures that would cost too much on every token."""
_PROMPT_END = 96  # the tokens before them that such a measure sees too
# A row's temporaries take as much memory as those of about this many tokens.
_TOKENS_PER_ROW = 8
# In 16 bits a probability above 0.996 reads as 1, but its token still has a gradient.
LEAST_SLOPE = 0.004
_HASHED = 256  # the first tokens of a response. Longer ones hardly ever come twice
_PART = "reward part "
_FIELDS = ("weights", "advantages", "old_log_probs", "rollout_log_probs", "rewards", "filler_rows")


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """All that the sums depend on, apart from the micro-batches."""

    fresh: bool = False
    """No update has been made since the rows were sampled."""
    usual_advantage: float = 1.0
    data_size: int = 1
    vocabulary: int | None = None


@dataclass(frozen=True)
class Block:
    """Whole rows of one width, from one micro-batch or from several. Its tensors are as the host gave them."""

    tensors: dict[str, Tensor]
    """By name, with the rows in the first dimension. What the host did not give is absent."""
    groups: Sequence[Hashable] | None
    sources: Sequence[str]

    @classmethod
    def of(cls, recorded: RecordedPass) -> "Block":
        batch = recorded.batch
        tensors = {name: tensor for name in _FIELDS if (tensor := getattr(batch, name)) is not None}
        tensors["log_probs"] = recorded.log_probs
        prompts, responses = batch.input_ids.tensor_split([batch.input_ids.shape[1] - batch.weights.shape[1]], dim=1)
        tensors["first_ids"], tensors["prompt_hash"] = responses[:, :_HASHED], prompts.sum(dim=1, dtype=prompts.dtype)
        tensors |= {_PART + name: part for name, part in (batch.reward_parts or {}).items() if name}
        start = prompts.shape[1]
        tensors["opening_ids"] = batch.input_ids[:, max(start - _PROMPT_END, 0) : start + OPENING]
        if batch.importance_weights is not None:
            tensors["importance_weights"] = batch.importance_weights
        tensors["last_column"] = (batch.weights if batch.attention_mask is None else batch.attention_mask)[:, -1:]
        tensors |= {f"cotangent {index}": each for index, each in enumerate(recorded.per_token_cotangents())}
        samples = [{}] * len(batch.weights) if batch.samples is None else batch.samples
        tensors["prompt_id"] = torch.tensor([_prompt_id(sample) for sample in samples], device="cpu")
        return cls(tensors, batch.groups, [str(sample.get("data_source", "")) for sample in samples])

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> "Block":
        """Each of them must fit the first."""
        first = blocks[0]
        if len(blocks) == 1:
            return first
        return cls(
            {name: torch.cat([each.tensors[name].detach() for each in blocks]) for name in first.tensors},
            None if first.groups is None else [group for each in blocks for group in each.groups or ()],
            [source for each in blocks for source in each.sources],
        )

    def fits(self, other: "Block") -> bool:
        ours, theirs = (
            {name: (tensor.shape[1:], tensor.dtype, tensor.device) for name, tensor in each.tensors.items()}
            for each in (self, other)
        )
        return ours == theirs and (self.groups is None) == (other.groups is None)

    @property
    def width(self) -> int:
        return self.tensors["weights"].shape[1]

    @property
    def positions(self) -> int:
        return self.tensors["weights"].numel()

    @property
    def device(self) -> torch.device:
        return self.tensors["log_probs"].device

    def split(self, positions: int) -> Iterator["Block"]:
        """Into blocks of at most so many positions, or of a single row."""
        count = max(positions // max(self.width, _TOKENS_PER_ROW), 1)
        for rows in slices(len(self.sources), count):
            tensors = {name: tensor[rows] for name, tensor in self.tensors.items()}
            groups = None if self.groups is None else self.groups[rows]
            yield replace(self, tensors=tensors, groups=groups, sources=self.sources[rows])


class Tokens:
    """One piece of a block, as float64 matrices. Each is computed when it is first used.

    A piece that cuts a row has one more column at each cut, so that a measure can look at a token's neighbours.
    Only the columns `own` are summed.
    """

    def __init__(self, block: Block, conditions: Conditions, loss_scale: Tensor | float, columns: slice) -> None:
        self.conditions, self._block, self._loss_scale = conditions, block, loss_scale
        self.cache: dict[Callable[..., Any], Any] = {}
        start = max(columns.start - 1, 0)
        self._columns, self.own = slice(start, columns.stop + 1), slice(columns.start - start, columns.stop - start)

    def _given(self, name: str) -> Tensor | None:
        tensor = self._block.tensors.get(name)
        return None if tensor is None else on_device(tensor[:, self._columns], self._block.device).double()

    @cached_property
    def weights(self) -> Tensor:
        return on_device(self._block.tensors["weights"][:, self._columns], self._block.device).double()

    @cached_property
    def live(self) -> Tensor:
        """The tokens that are not masked."""
        return self.weights > 0

    @cached_property
    def log_probs(self) -> Tensor:
        """From the recorded pass."""
        return self._block.tensors["log_probs"][:, self._columns].detach().double()

    @cached_property
    def old(self) -> Tensor | None:
        return self._given("old_log_probs")

    @cached_property
    def rollout(self) -> Tensor | None:
        return self._given("rollout_log_probs")

    @cached_property
    def advantages(self) -> Tensor | None:
        return self._given("advantages")

    @cached_property
    def trainer(self) -> Tensor:
        """The trainer's log-probs: the old ones, if there are any."""
        return self.log_probs if self.old is None else self.old

    @cached_property
    def cotangents(self) -> list[Tensor]:
        """Of each output that has one for each token, without the loss scale."""
        given = (self._given(name) for name in self._block.tensors if name.startswith("cotangent"))
        return [each / self._loss_scale for each in given if each is not None]

    @cached_property
    def cotangent_size(self) -> Tensor:
        """The sizes of a token's cotangents, added up."""
        sizes = [each.abs() for each in self.cotangents] or [torch.zeros_like(self.weights)]
        return sum(sizes[1:], sizes[0])

    @cached_property
    def coefficient(self) -> Tensor:
        """The cotangent's size without the weight. In a plain policy gradient that is the advantage's size."""
        return (self.cotangent_size / self.weights).nan_to_num_(1)

    @cached_property
    def advantage_size(self) -> Tensor:
        return self.coefficient if self.advantages is None else self.advantages.abs()

    @cached_property
    def slope(self) -> Tensor:
        """1 - probability, the derivative of a log-prob by its own logit. A token's gradient grows with it."""
        return self.log_probs.clamp(max=0).expm1_().neg_()


def shared(compute: Callable[[Tokens], T]) -> Callable[[Tokens], T]:
    """For values that several measures use: compute them once for each piece."""

    @wraps(compute)
    def cached(tokens: Tokens) -> T:
        if compute not in tokens.cache:
            tokens.cache[compute] = compute(tokens)
        return tokens.cache[compute]

    return cached


class Rows:
    """A block's values by row, as float64 vectors. They are NaN where they are not known."""

    def __init__(self, block: Block, positions: int, conditions: Conditions, loss_scale: Tensor | float = 1.0) -> None:
        self.groups, self.sources, self.width = block.groups, block.sources, block.width
        self._block, self._columns = block, list(slices(block.width, positions))
        self._piece = partial(Tokens, block, conditions, loss_scale)
        self._only = [self._piece(self._columns[0])] if len(self._columns) == 1 else None

    def pieces(self) -> Iterator[Tokens]:
        """Those of a long row are made anew each time, so that only one is in memory."""
        return iter(self._only or map(self._piece, self._columns))

    @cached_property
    def opening(self) -> Tokens:
        """A piece that has at least the first `OPENING` columns."""
        return self._only[0] if self._only and self.width <= 2 * OPENING else self._piece(slice(0, OPENING))

    @property
    def opening_ids(self) -> Tensor:
        """The end of the prompt, and then those columns."""
        return on_device(self._block.tensors["opening_ids"], self._block.device)

    @property
    def has_importance_weights(self) -> bool:
        return "importance_weights" in self._block.tensors

    def sum(self, value: Callable[[Tokens], Tensor | None]) -> Tensor:
        """For each row, the sum of a value over its live tokens."""
        total = self.filled(0)
        for tokens in self.pieces():
            if (values := value(tokens)) is None:
                return self.filled(math.nan)
            total += torch.where(tokens.live, values, 0.0)[:, tokens.own].sum(dim=1)
        return total

    def filled(self, value: float) -> Tensor:
        return torch.full((len(self.sources),), value, dtype=torch.float64, device=self._block.device)

    def _given(self, name: str) -> Tensor | None:
        tensor = self._block.tensors.get(name)
        return None if tensor is None else on_device(tensor, self._block.device)

    @cached_property
    def responses(self) -> Tensor:
        """The rows that are no filler."""
        filler = self._given("filler_rows")
        return (self.filled(0) if filler is None else filler).logical_not()

    @cached_property
    def full(self) -> Tensor:
        """The rows that reach the last column."""
        return on_device(self._block.tensors["last_column"], self._block.device).any(dim=1)

    @cached_property
    def length(self) -> Tensor:
        """The number of live tokens."""
        return sum((tokens.live[:, tokens.own].sum(dim=1) for tokens in self.pieces()), self.filled(0))

    @cached_property
    def reward(self) -> Tensor:
        rewards = self._given("rewards")
        return self.filled(math.nan) if rewards is None else torch.where(self.responses, rewards.double(), math.nan)

    @cached_property
    def parts(self) -> dict[str, Tensor]:
        """The reward's parts, in the order of their names."""
        given = sorted((name, each) for name, each in self._block.tensors.items() if name.startswith(_PART))
        return {name.removeprefix(_PART): on_device(each, self._block.device).double() for name, each in given}

    @property
    def prompt_ids(self) -> Tensor:
        """A checksum of each prompt's identity in the data set; 0 if it has none."""
        return on_device(self._block.tensors["prompt_id"], self._block.device).double()

    @property
    def prompt_hash(self) -> Tensor:
        """The sum of the prompt's token ids, as whole numbers. It is enough to tell whether prompts differ at all."""
        return on_device(self._block.tensors["prompt_hash"], self._block.device).long()

    @property
    def response_hash(self) -> tuple[Tensor, Tensor]:
        """A whole number from each row's first live tokens, and whether those are all that it has."""
        tensors, device = self._block.tensors, self._block.device
        live, ids = on_device(tensors["weights"][:, :_HASHED], device) > 0, on_device(tensors["first_ids"], device)
        terms = (ids.long() + 1).mul_(_hash_factors(device)[: ids.shape[1]]).mul_(live)
        return terms.sum(dim=1), live.sum(dim=1) == self.length

    @cached_property
    def advantage(self) -> Tensor:
        """The mean over the live tokens."""
        return self.sum(lambda tokens: tokens.advantages) / self.length


def _prompt_id(sample: Mapping[str, Any]) -> int:
    identity = sample.get("id", sample.get("index"))
    return 0 if identity is None else zlib.crc32(ascii((sample.get("data_source"), identity)).encode())


@cache
def _hash_factors(device: torch.device) -> Tensor:
    """The same on every rank. Their products with token ids add up to far less than 64 bits."""
    return on_device(torch.tensor([pow(16807, at + 2, 2**31 - 1) for at in range(_HASHED)], device="cpu"), device)


def slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def tiles(shape: Sequence[int], positions: int) -> Iterator[tuple[slice, slice]]:
    """The rows and columns of pieces of a matrix, each of at most so many positions."""
    height, width = shape
    for rows in slices(height, max(positions // max(width, 1), 1)):
        yield from ((rows, columns) for columns in slices(width, positions))


def finite(values: Tensor) -> Tensor:
    """`isfinite` in half the operations."""
    return values.abs() < math.inf

"""Sums over the responses to each prompt, and the metrics that follow from them.

One prompt's responses lie on several ranks and in several mini-batches, and ranks only ever add vectors. So each
prompt hashes to a line of a fixed table. A second hash shows which lines hold more than one prompt; those are left out.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._batch import NEGLIGIBLE_ADVANTAGE
from gradloc._measure.measures import Metrics
from gradloc._measure.pieces import Rows, finite


class Powers(NamedTuple):
    """Of one value, over the responses to a prompt for which it is known."""

    known: float
    total: float
    squares: float

    @property
    def mean(self) -> float:
        return self.total / self.known

    @property
    def variance(self) -> float:
        return max(self.squares - self.total * self.total / self.known, 0.0) / (self.known - 1)

    @property
    def is_flat(self) -> bool:
        return self.variance <= 1e-12 * self.squares / self.known


class Prompt(NamedTuple):
    """A line of the table. D is the change of a response's log-prob."""

    tag: Powers  # the second hash
    reward: Powers
    correct: Powers  # D of the correct responses
    wrong: Powers  # D of the wrong ones
    advantage: Powers
    paired: Powers  # the advantage of the responses that have a reward
    both: Powers  # the reward plus the advantage


# (lines, how many of 64 prompts go there). The thinly used sections still hold lone prompts when a batch has
# thousands, so the table is then a random sample of the batch.
_SECTIONS = ((256, 55), (128, 8), (64, 1))
LINES, TAGS = sum(lines for lines, _ in _SECTIONS), 2**14
# For each of the 64 lots, the first line of its section and the number of lines.
_LOTS = [
    (sum(before for before, _ in _SECTIONS[:index]), lines)
    for index, (lines, lots) in enumerate(_SECTIONS)
    for _ in range(lots)
]
_SHAPE = (LINES, len(Prompt._fields), len(Powers._fields))
SIZE = math.prod(_SHAPE)


class GroupTable:
    """One rank's sums."""

    def __init__(self, device: torch.device) -> None:
        self._table = torch.zeros(_SHAPE, dtype=torch.float64, device=device)

    def add(self, rows: Rows, *, with_changes: bool) -> None:
        """D is the change from the rows' old log-probs."""
        if rows.groups is None:
            return
        device, reward, advantage = self._table.device, rows.reward, rows.advantage
        places = torch.tensor([place(str(group)) for group in rows.groups], device="cpu")
        line, tag = on_device(places, reward.device).unbind(1)
        change = rows.filled(math.nan)
        if with_changes:
            total = rows.sum(lambda tokens: None if tokens.old is None else tokens.log_probs - tokens.old)
            change = torch.where(rows.length > 0, total, change)
        side = torch.where(advantage.isnan(), torch.where(reward <= 0, -1.0, reward), advantage)
        by_name = {
            "tag": tag.double(),
            "reward": reward,
            "correct": torch.where(side > 0, change, math.nan),
            "wrong": torch.where(side < 0, change, math.nan),
            "advantage": advantage,
            "paired": torch.where(finite(reward), advantage, math.nan),
            "both": reward + advantage,
        }
        values = torch.stack([by_name[name] for name in Prompt._fields], dim=1)
        known, values = finite(values).double(), values.nan_to_num(0, 0, 0)
        powers = torch.stack([known, values, values.square()], dim=2)
        self._table.index_add_(0, on_device(line, device), on_device(powers, device))

    def vector(self, *, with_changes: bool) -> Tensor:
        table = self._table.clone()
        for name in () if with_changes else ("correct", "wrong"):
            table[:, Prompt._fields.index(name)].zero_()
        return table.flatten()


def lone_prompts(vector: Sequence[float]) -> list[Prompt]:
    """The lines that hold exactly one prompt, from the sum of all ranks' vectors."""
    prompts, step, width = [], len(Powers._fields), SIZE // _SHAPE[0]
    for start in range(0, SIZE, width):
        count, total, squares = vector[start : start + step]
        if count and count * squares == total * total:  # whole numbers: the test is exact
            prompts.append(Prompt(*(Powers(*vector[at : at + step]) for at in range(start, start + width, step))))
    return prompts


def zero_variance_share(prompts: Sequence[Prompt]) -> float | None:
    """The share of prompts whose responses all got the same reward."""
    flat = [each.reward.is_flat for each in prompts if each.reward.known > 1]
    return fmean(flat) if flat else None


def advantage_agreement(prompts: Sequence[Prompt]) -> float | None:
    """The correlation of reward and advantage within groups, over those whose rewards differ."""
    varied = [each for each in prompts if each.reward.known == each.both.known > 1 and not each.reward.is_flat]
    if not varied:
        return None
    spreads = [(each.reward.variance, each.paired.variance, each.both.variance) for each in varied]
    reward, advantage, both = map(sum, zip(*spreads, strict=True))
    return (both - reward - advantage) / 2 / math.sqrt(reward * advantage) if advantage else 0.0


def is_standard(count: float, squares: float) -> bool:
    """Whether values look divided by either form of their deviation. The epsilon beside it takes a little off."""
    return 0.98 * (count - 1) < squares < 1.01 * count


def advantage_bound(prompts: Sequence[Prompt], epochs: int) -> float | None:
    """The most that a group's squared advantages can add up to: its size, if each is divided by its deviation.

    Infinite for any other estimator, and None if no group has a signal. Each row was counted once in every epoch.
    """
    groups = [Powers(*(power / epochs for power in each.advantage)) for each in prompts]
    groups = [group for group in groups if group.squares > group.known * NEGLIGIBLE_ADVANTAGE**2]
    if not groups:
        return None
    standard = sum(abs(total) < 0.01 * n and is_standard(n, squares) for n, total, squares in groups)
    return max(groups).known if 2 * standard > len(groups) else math.inf


def step_size_metrics(prompts: Sequence[Prompt]) -> Metrics:
    """The terms of `s * dE[D] + s^2 * dVar[D] / 2`, averaged over the prompts that have responses enough for each."""
    pairs = [(each.correct, each.wrong) for each in prompts if each.correct.known and each.wrong.known]
    gaps = [correct.mean - wrong.mean for correct, wrong in pairs]
    spreads = [correct.variance - wrong.variance for correct, wrong in pairs if min(correct.known, wrong.known) > 1]
    first = fmean(gaps) if gaps else None
    second = fmean(spreads) / 2 if spreads else None
    gain = root = None
    if first is not None and second is not None:
        gain = first + second
        root = -first / second if first * second < 0 else None
    return {"first_order": first, "second_order": second, "gain": gain, "root": root, "prompts": float(len(pairs))}


@lru_cache(maxsize=1024)
def place(group: str) -> tuple[int, int]:
    """A prompt's line and its second hash. Python's own `hash` differs from one process to the next."""
    digest = hashlib.blake2b(group.encode(errors="backslashreplace"), digest_size=8).digest()
    rest, tag = divmod(int.from_bytes(digest, "big"), TAGS)
    rest, lot = divmod(rest, len(_LOTS))
    start, lines = _LOTS[lot]
    return start + rest % lines, tag


def lines_of(hashes: Tensor) -> tuple[Tensor, Tensor]:
    """The same for hashes that are on a device."""
    rest = hashes // TAGS
    start, lines = _lots_on(hashes.device).index_select(0, rest % len(_LOTS)).unbind(1)
    return start + rest // len(_LOTS) % lines, (hashes % TAGS).double()


@cache
def _lots_on(device: torch.device) -> Tensor:
    return on_device(torch.tensor(_LOTS, device="cpu"), device)

"""Sums over the responses to each prompt, and the metrics that follow from them.

One prompt's responses lie on several ranks and in several mini-batches, and ranks only ever add vectors. So each
prompt hashes to a line of a fixed table. A second hash shows which lines hold more than one prompt; those are left out.
"""

import hashlib
import math
from collections.abc import Hashable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._batch import NEGLIGIBLE_ADVANTAGE, MicroBatch
from gradloc._measure.token_sums import row_values

# (lines, how many of 64 prompts go there). The thinly used sections still hold lone prompts when a batch has
# thousands, so the table is then a random sample of the batch.
_SECTIONS = ((256, 55), (128, 8), (64, 1))
LINES = sum(lines for lines, _ in _SECTIONS)
# Powers 0, 1 and 2 of: the second hash, the reward, D of correct responses, D of wrong ones, the advantage, and the sum
# of reward and advantage.
SHAPE = (LINES, 6, 3)
SIZE = math.prod(SHAPE)
_SQUARED_ADVANTAGE = 4 * 3 + 2  # its place in a line


def group_sums(seen: Sequence[tuple[MicroBatch, Tensor | None, Tensor]]) -> Tensor:
    """The flat table for (micro-batch, log-probs before an update or None, log-probs after it)."""
    device = seen[0][2].device
    table = torch.zeros(SHAPE, dtype=torch.float64, device=device)
    seen = [item for item in seen if item[0].groups is not None]
    places = [_place(group) for batch, _, _ in seen if batch.groups is not None for group in batch.groups]
    if not places:
        return table.flatten()

    line, tag = on_device(torch.tensor(places), device).unbind(1)
    reward, advantage, change = (torch.cat(column) for column in zip(*(_rows(*item) for item in seen), strict=True))
    side = torch.where(advantage.isnan(), torch.where(reward <= 0, -1.0, reward), advantage)
    correct, wrong = torch.where(side > 0, change, math.nan), torch.where(side < 0, change, math.nan)
    values = torch.stack([tag.double(), reward, correct, wrong, advantage, reward + advantage], dim=1)
    known = values.isfinite()
    values = torch.where(known, values, 0.0)
    return table.index_add_(0, line, torch.stack([known.double(), values, values.square()], dim=2)).flatten()


def lone_prompts(table: Tensor) -> list[list[list[float]]]:
    """The lines of a flat table that hold exactly one prompt."""
    lines = table.view(SHAPE)
    count, total, squares = lines[:, 0].unbind(1)
    return lines[(count > 0) & (count * squares == total * total)].tolist()  # whole numbers: the test is exact


def zero_variance_share(prompts: Sequence[Sequence[Sequence[float]]]) -> float | None:
    """The share of prompts whose responses all got the same reward."""
    rewards = [reward for _, reward, *_ in prompts if reward[0] > 1]
    flat = [_is_flat(reward) for reward in rewards]
    return fmean(flat) if flat else None


def advantage_agreement(prompts: Sequence[Sequence[Sequence[float]]]) -> float | None:
    """The correlation of reward and advantage within groups, over those whose rewards differ."""
    whole = [(reward, advantage, both) for _, reward, _, _, advantage, both in prompts if reward[0] == both[0] > 1]
    spreads = [[_variance(each) for each in group] for group in whole if not _is_flat(group[0])]
    if not spreads:
        return None
    reward, advantage, both = map(sum, zip(*spreads, strict=True))
    return (both - reward - advantage) / 2 / math.sqrt(reward * advantage) if advantage else 0.0


def largest_group(table: Sequence[float]) -> float:
    """The largest sum of squared advantages among the lone prompts of a flat table."""
    count, total, squares, advantages = (table[start :: SIZE // LINES] for start in (0, 1, 2, _SQUARED_ADVANTAGE))
    return max((a for n, t, s, a in zip(count, total, squares, advantages, strict=True) if n * s == t * t), default=0)


def is_standard(count: float, squares: float) -> bool:
    """Whether values look divided by either form of their deviation. The epsilon beside it takes a little off."""
    return 0.98 * (count - 1) < squares < 1.01 * count


def advantage_room(prompts: Sequence[Sequence[Sequence[float]]], epochs: int) -> float | None:
    """The most that a group's squared advantages can add up to: its size, if each is divided by its deviation.

    Infinite for any other estimator, and None if no group has a signal. Each row was counted once in every epoch.
    """
    groups = [[each / epochs for each in powers] for *_, powers, _ in prompts]
    groups = [group for group in groups if group[2] > group[0] * NEGLIGIBLE_ADVANTAGE**2]
    if not groups:
        return None
    standard = sum(abs(total) < 0.01 * n and is_standard(n, squares) for n, total, squares in groups)
    return max(groups)[0] if 2 * standard > len(groups) else math.inf


def step_size_metrics(prompts: Sequence[Sequence[Sequence[float]]]) -> dict[str, float | None]:
    """The terms of `s * dE[D] + s^2 * dVar[D] / 2`, averaged over the prompts that have responses enough for each."""
    pairs = [(correct, wrong) for _, _, correct, wrong, *_ in prompts if correct[0] and wrong[0]]
    gaps = [correct[1] / correct[0] - wrong[1] / wrong[0] for correct, wrong in pairs]
    spreads = [_variance(correct) - _variance(wrong) for correct, wrong in pairs if correct[0] > 1 and wrong[0] > 1]
    first = fmean(gaps) if gaps else None
    second = fmean(spreads) / 2 if spreads else None
    gain = root = None
    if first is not None and second is not None:
        gain = first + second
        root = -first / second if first * second < 0 else None
    return {"first_order": first, "second_order": second, "gain": gain, "root": root, "prompts": float(len(pairs))}


def _is_flat(powers: Sequence[float]) -> bool:
    return _variance(powers) <= 1e-12 * powers[2] / powers[0]


def _variance(powers: Sequence[float]) -> float:
    count, total, squares = powers
    return max(squares - total * total / count, 0.0) / (count - 1)


def _place(group: Hashable) -> tuple[int, int]:
    """A prompt's line and its second hash. Python's own `hash` differs from one process to the next."""
    digest = hashlib.blake2b(str(group).encode(errors="backslashreplace"), digest_size=8).digest()
    rest, tag = divmod(int.from_bytes(digest, "big"), 2**14)
    rest, lot = divmod(rest, 64)
    start = 0
    for lines, lots in _SECTIONS:
        if lot < lots:
            break
        start, lot = start + lines, lot - lots
    return start + rest % lines, tag


def _rows(batch: MicroBatch, before: Tensor | None, after: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its reward, its advantage and D. NaN if unknown."""
    device = after.device
    reward, advantage = row_values(batch, device)
    if before is None:
        return reward, advantage, torch.full_like(reward, math.nan)
    live = on_device(batch.weights, device) > 0
    change = torch.where(live, after.detach().float() - on_device(before, device), 0.0).sum(1)
    return reward, advantage, torch.where(live.any(1), change.double(), math.nan)

"""What comes more than once in a batch: responses, prompts, rewards and advantages. Equal things hash to one line."""

from collections.abc import Sequence
from operator import add

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._measure.group_sums import LINES, TAGS, lines_of, place
from gradloc._measure.measures import Metrics, ratio
from gradloc._measure.pieces import Rows, finite

_BUCKETS = 251  # a prime, so that all bits of a key count
_COUNTED = ("responses", "prompts", "rewards", "advantages")
_WIDTH = 5  # of a line for one response to one prompt: its copies, their tags and squares, their rewards and squares
SIZE = LINES * _WIDTH + len(_COUNTED) * _BUCKETS + 2
_PRIME = 2**31 - 1
_NEIGHBOURS = 8  # the first tokens of a response, whose advantages are compared
_RIGHT_OR_WRONG = 0.45  # two rewards are equal at least about so often, if there are only two values
_NO_TIES = 0.02  # advantages that are made of such rewards alone are equal more often than this


class RepeatTable:
    """One rank's sums, over the responses that are in the loss."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(SIZE, dtype=torch.float64, device=device)

    def add(self, rows: Rows) -> None:
        device, counted = self._sums.device, rows.length > 0
        copies, buckets, neighbours = self._sums.split([LINES * _WIDTH, len(_COUNTED) * _BUCKETS, 2])
        (response, whole), scores = rows.response_hash, torch.stack([rows.reward, rows.advantage])
        keys = torch.cat([torch.stack([response, rows.prompt_hash]), (scores.float() + 0.0).view(torch.int32)])
        places = keys % _BUCKETS + _BUCKETS * torch.arange(len(_COUNTED), device=keys.device)[:, None]
        known = torch.cat([counted.expand(2, -1), counted & finite(scores)]).double()
        buckets.index_add_(0, on_device(places.flatten(), device), on_device(known.flatten(), device))

        if (advantages := rows.opening.advantages) is not None:
            # Where rows were reordered under their masks, advantages drop to 0 within a row. That is no critic.
            first = torch.where(rows.opening.live[:, :_NEIGHBOURS], advantages[:, :_NEIGHBOURS], 0.0)
            pairs = (first[:, 1:] * first[:, :-1]).abs_() > 0
            neighbours += on_device(torch.stack([pairs, pairs & (first[:, 1:] != first[:, :-1])]).sum((1, 2)), device)

        if rows.groups is not None:
            groups = torch.tensor([line * TAGS + tag for line, tag in map(place, map(str, rows.groups))], device="cpu")
            key = (response % _PRIME * 48271 + on_device(groups, response.device) * 69621) % _PRIME
            line, tag = lines_of(key)
            values = torch.stack([rows.filled(1), tag, tag * tag, rows.reward, rows.reward.square()], dim=1)
            values = values.nan_to_num_(0, 0, 0).mul_((counted & whole & finite(rows.reward))[:, None])
            copies.view(LINES, _WIDTH).index_add_(0, on_device(line, device), on_device(values, device))

    def vector(self) -> Tensor:
        return self._sums


class Repeats:
    """All ranks' sums over a global step."""

    def __init__(self) -> None:
        self._sums = [0.0] * SIZE

    def update(self, vector: Sequence[float]) -> None:
        self._sums = list(map(add, self._sums, vector))

    def _equal(self, name: str) -> float | None:
        """The chance that two of them are equal, beyond that of sharing a bucket by accident."""
        start = LINES * _WIDTH + _COUNTED.index(name) * _BUCKETS
        counts = self._sums[start : start + _BUCKETS]
        share = ratio(sum(each * (each - 1) for each in counts), sum(counts) * (sum(counts) - 1))
        return None if share is None else max(share * _BUCKETS - 1, 0) / (_BUCKETS - 1)

    @property
    def responses(self) -> float:
        return sum(self._sums[LINES * _WIDTH :][:_BUCKETS])

    @property
    def has_critic(self) -> bool:
        """Whether the advantages hold more than rewards: they change from token to token, or no two are equal."""
        (pairs, changes), advantages = self._sums[-2:], self._equal("advantages")
        no_ties = advantages is not None and advantages < _NO_TIES and (self._equal("rewards") or 0) > _RIGHT_OR_WRONG
        return 2 * changes > pairs or no_ties

    def metrics(self, reward_deviation: float | None) -> Metrics:
        repeats = spread = 0.0
        for start in range(0, LINES * _WIDTH, _WIDTH):
            if self._sums[start] > 1:
                count, tags, tag_squares, total, squares = self._sums[start : start + _WIDTH]
                if count * tag_squares == tags * tags:  # whole numbers: the test is exact
                    repeats, spread = repeats + count - 1, spread + max(squares - total * total / count, 0)
        responses, prompts = self._equal("responses"), self._equal("prompts") or 0
        # Of the equal pairs of responses, as many as there are equal pairs of prompts may be to one prompt.
        across = None if responses is None or prompts > 0.5 else max(responses - prompts, 0) / (1 - prompts)
        noise = ratio(spread, repeats * (reward_deviation or 0) ** 2)
        return {
            "health/same_response_share": across,
            "health/repeated_responses": None if noise is None else repeats,
            "health/reward_noise_share": noise,
        }

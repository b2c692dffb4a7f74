"""The rewards, their parts and the validation score, in either version of verl."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradloc._log import Log
from gradloc._runlog.metrics import Columns
from gradloc.hosts._wrapping import wrap

FIELDS_KEY, VALIDATION_KEY = "reward_extra_keys", "gradloc_validation"
# What verl's own reward functions return beside a part: the total, the answer that was found, and flags.
_NO_PARTS = ("score", "pred", "overlong", "timeout", "error")
_NAMED_AS_A_REWARD = re.compile("reward|score|acc|correct", re.IGNORECASE)

# The advantages come from the first, which has any KL penalty in it. A batch without that column has no penalty.
_COLUMNS = ("token_level_rewards", "token_level_scores", "rm_scores")


def rewards_in(batch: Any) -> Tensor | None:
    """By token. A row's reward is their sum."""
    return next((batch[name] for name in _COLUMNS if name in batch), None)


class RewardFields:
    """The further fields that a reward function returns beside its `score`. verl knows no weights for them."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def in_columns(self, columns: Mapping[str, Any], named: Sequence[str] | None) -> dict[str, Any]:
        """verl 0.7.0 does not always name them. It then keeps them as numbers, and the data's columns as objects."""
        numeric = (name for name, each in columns.items() if each.dtype != object and each.ndim == 1)
        names = named or {*self._seen, *(name for name in numeric if name != "index" and not name.startswith("__"))}
        return {name: columns[name] for name in names if name in columns}

    def parts(self, fields: Mapping[str, Sequence[Any]], rows: int) -> dict[str, Tensor]:
        """A field that was a number once stays a part, so that it shows when it goes missing."""
        for name, values in fields.items():
            given = [each for each in values if each is not None]
            if name not in _NO_PARTS and (all(map(_is_number, given)) if given else _NAMED_AS_A_REWARD.search(name)):
                self._seen.add(name)
        columns = {name: fields.get(name, [None] * rows) for name in self._seen}
        return {
            name: torch.tensor([float(each) if _is_number(each) else math.nan for each in values], device="cpu")
            for name, values in columns.items()
        }


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


class Validation:
    """Takes the score from what the driver logs. It goes on with the next batch, which the same weights wrote."""

    def __init__(self) -> None:
        from verl.utils.tracking import Tracking

        self._columns, self._score = Columns(), math.nan
        wrap(Tracking, "log", self._log)

    def take(self) -> dict[str, float | None]:
        """What to send with a batch. Each score goes once."""
        score, self._score = self._score, math.nan
        return {VALIDATION_KEY: score if math.isfinite(score) else None}

    def _log(self, log: Callable[..., None], tracking: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        with Log(rank=0).surviving("could not read the validation score"):
            logged = self._columns.values({name: each for name, each in data.items() if name.startswith("val")})
            self._score = logged.get("validation", self._score)
        log(tracking, data, *args, **kwargs)


@functools.cache
def validation() -> Validation:
    """The one of this process."""
    return Validation()

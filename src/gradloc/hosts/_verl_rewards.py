"""Which column of a batch holds the rewards, in either version of verl."""

from typing import Any

from torch import Tensor

# The advantages come from the first, which has any KL penalty in it. A batch without that column has no penalty.
_COLUMNS = ("token_level_rewards", "token_level_scores", "rm_scores")


def rewards_in(batch: Any) -> Tensor | None:
    """By token. A row's reward is their sum."""
    return next((batch[name] for name in _COLUMNS if name in batch), None)

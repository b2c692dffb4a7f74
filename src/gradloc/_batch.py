"""What a host tells GradLoc about one micro-batch."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

PER_TOKEN_EVIDENCE = ("advantages", "old_log_probs", "rollout_log_probs", "importance_weights", "ref_log_probs")

NEGLIGIBLE_ADVANTAGE = 0.1
"""An advantage under this fraction of the usual ones, or of 1 if that is less, counts as none.

Dividing by a group's deviation turns the rounding errors of equal rewards into advantages of up to about 0.06.
"""

MOST_MOVE = 2.0
"""In the size of a batch's move, no log-prob's change counts as more than this.

Half its square is the KL divergence only for a small change. A few tokens of a healthy batch flip from sure to
unlikely, and unbounded they would outweigh all the others.
"""

MOST_UNSAMPLED = 0.05
"""The largest share of a policy's own tokens for which `unsampled` can be true, on average."""


@dataclass(frozen=True, kw_only=True, eq=False)
class MicroBatch:
    """One rank's micro-batch. Only `input_ids` and `weights` are needed; the rest is evidence for causes and warnings.

    Attributes:
        input_ids: (rows, length). The response fills the last `width` columns.
        weights: (rows, width). The factor by which this rank's loss multiplies each token's term: aggregation and
            gradient accumulation together, 0 where masked. GradLoc adds the averaging over ranks.
        attention_mask: (rows, length), 0 at padding.
        advantages: (rows, width).
        old_log_probs: (rows, width), from the trainer before this batch's first update.
        rollout_log_probs: (rows, width), from the engine that sampled the response.
        importance_weights: (rows, width), the rollout correction that multiplies the loss.
        ref_log_probs: (rows, width). Give them only if the loss has a KL term.
        rows: each row's index in the batch that this rank received. By default, rows are counted as they come.
        samples: for each row, JSON values that identify it in the data set.
        groups: for each row, an id that all responses to one prompt share, the same on every rank.
        rewards: (rows,), as the advantages were computed from them; NaN where a row has none.
        reward_parts: for each reward function's name, (rows,): its weighted reward of each row; NaN where it gave none.
        filler_rows: (rows,), true at rows that only fill the batch up to a size. Their `weights` are 0, and they count
            as neither responses nor rewards.
        rollout_routes: (rows, length, layers, experts of a token), on any device. For a mixture of experts, those
            that the engine chose at each position of `input_ids`; all 0, or negative, where it reported none. `layers`
            counts either all layers or those that have experts.
    """

    input_ids: Tensor
    weights: Tensor
    attention_mask: Tensor | None = None
    advantages: Tensor | None = None
    old_log_probs: Tensor | None = None
    rollout_log_probs: Tensor | None = None
    importance_weights: Tensor | None = None
    ref_log_probs: Tensor | None = None
    rows: Sequence[int] | None = None
    samples: Sequence[Mapping[str, Any]] | None = None
    groups: Sequence[Hashable] | None = None
    rewards: Tensor | None = None
    reward_parts: Mapping[str, Tensor] | None = None
    filler_rows: Tensor | None = None
    rollout_routes: Tensor | None = None


def is_filler(log_probs: Tensor, rollout_log_probs: Tensor) -> Tensor:
    """A rollout's log-prob of exactly 0, for a token that the trainer finds unlikely, stands for no log-prob."""
    return (rollout_log_probs == 0) & (log_probs < -1)


def unsampled(log_probs: Tensor, rollout_log_probs: Tensor | None, vocabulary: int) -> Tensor:
    """The tokens that look as if the policy had not produced them: fillers, and those that both sides find impossible.

    All tokens with a probability under x / vocabulary together have less than x.
    """
    impossible = math.log(MOST_UNSAMPLED / vocabulary)
    if rollout_log_probs is None:
        return log_probs < impossible
    return is_filler(log_probs, rollout_log_probs) | ((log_probs < impossible) & ~(rollout_log_probs >= impossible))

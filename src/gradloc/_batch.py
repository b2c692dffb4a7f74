"""What a host tells GradLoc about one micro-batch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

PER_TOKEN_EVIDENCE = ("advantages", "old_log_probs", "rollout_log_probs", "importance_weights", "ref_log_probs")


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
        rewards: (rows,).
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

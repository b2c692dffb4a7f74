"""Planted faults. Each hits one row whose advantage is not zero."""

import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from .task import SPARE, Rollout

KINDS = ("token_mismatch", "advantage_outlier", "dead_embedding")


def pick_row(advantages: Tensor, generator: torch.Generator) -> int | None:
    rows = advantages[:, 0].nonzero().flatten()
    order = torch.rand(len(advantages), generator=generator)  # the same draws, whatever the advantages
    return int(rows[order[rows].argmax()]) if len(rows) else None


@torch.no_grad()
def plant(kind: str, row: int, rollout: Rollout, advantages: Tensor, model: LlamaForCausalLM) -> None:
    """Change the batch, or the model, in place."""
    if kind == "token_mismatch":
        least_sure = torch.where(rollout.mask[row] > 0, rollout.log_probs[row], 0.0).argmin()
        rollout.log_probs[row, least_sure] -= 12
    elif kind == "advantage_outlier":
        advantages[row] = 2000 * advantages[row].sign()
    else:
        # The row names its map with a token whose embedding is a thousandth of the usual one. The rollout engine has
        # the same weights, so the ratios stay at 1.
        embeddings = model.model.embed_tokens.weight
        embeddings[SPARE] = embeddings[rollout.input_ids[row, 0]] / 1000
        rollout.input_ids[row, 0] = SPARE
        ids, length = rollout.input_ids[row], rollout.mask.shape[1]
        log_probs = model(ids[None], use_cache=False).logits[0, -length - 1 : -1].log_softmax(-1)
        rollout.log_probs[row] = log_probs.gather(1, ids[-length:, None])[:, 0]

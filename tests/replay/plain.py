"""Made-up rows, and the oracle: one plain pass over a whole row, with all its logits."""

from types import SimpleNamespace

import torch

from gradloc._saved import Conditions, SavedRow
from gradloc._tools.replay.targets import Target

TEMPERATURE = 0.8
CONDITIONS = Conditions(precision="float32")


def made_up_row(prompt, response, vocabulary, *, masked=(), seed=0):
    generator, columns = torch.Generator().manual_seed(seed), torch.arange(prompt + response)
    answers = (columns >= prompt).float()
    return SavedRow(
        columns=columns,
        response_positions=columns - prompt,
        input_ids=torch.randint(2, vocabulary - 1, columns.shape, generator=generator),
        attention_mask=~torch.isin(columns, torch.tensor(masked)),
        log_probs=-answers,
        weights=answers,
        cotangents=answers * torch.randn(columns.shape, generator=generator),
        entropy_cotangents=answers * torch.randn(columns.shape, generator=generator),
    )


def blamed(*rows, position=None, recorded_norm=1.0):
    """The whole response of each row, or one token of it."""
    parts = [(row, row.weights > 0 if position is None else row.response_positions == position) for row in rows]
    return Target(SimpleNamespace(evidence=None), parts, recorded_norm)


def plain_pass(model, target):
    """The chosen tokens' log-probs. Their gradient is left in the model."""
    scores = []
    for row, chosen in target.parts:
        inputs = {"attention_mask": row.attention_mask[None].long(), "position_ids": row.columns[None]}
        logits = model(row.input_ids[None], **inputs, use_cache=False).logits[0, chosen.nonzero()[:, 0] - 1]
        everything = (logits.float() / TEMPERATURE).log_softmax(-1)
        log_probs = everything.gather(-1, row.input_ids[chosen, None])[:, 0]
        entropy = -(everything.exp() * everything).sum(-1)
        (log_probs * row.cotangents[chosen] + entropy * row.entropy_cotangents[chosen]).sum().backward()
        scores.append(log_probs.detach())
    return torch.cat(scores)

"""A stand-in for an inference engine: it samples from its own copy of the model, and reports log-probs."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn
from transformers import DynamicCache

from gradloc._tools.demo.cases.tasks import PAD, Task, positions


@dataclass
class Rollout:
    prompts: Tensor
    responses: Tensor
    mask: Tensor  # of the responses
    log_probs: Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    reports_raw: bool = False  # whether its log-probs are those before the temperature and top-p
    top_k: int = 0
    repetition_penalty: float = 1.0  # as in vLLM: on the logits of the tokens in the prompt and the response so far


@torch.no_grad()
def roll_out(model: nn.Module, task: Task, prompts: Tensor, sampling: Sampling, generator: Generator) -> Rollout:
    cache, fed, attended = DynamicCache(), prompts, (prompts != PAD).long()
    tokens, scores, masks = list[Tensor](), [], []
    going = torch.ones(len(prompts), 1, dtype=torch.bool)
    for position in range(task.width):
        inputs = {"attention_mask": attended, "position_ids": positions(attended)[:, -fed.shape[1] :]}
        # A collapsed model can overflow. Its samples are then arbitrary, and the run goes on.
        logits = model(fed, past_key_values=cache, **inputs).logits[:, -1].float().nan_to_num(0, 0, 0)
        sampled = (_penalized(logits, [prompts, *tokens], sampling) / sampling.temperature).log_softmax(-1)
        if sampling.top_k:
            least = sampled.topk(sampling.top_k).values[:, -1:]
            sampled = sampled.masked_fill(sampled < least, -torch.inf).log_softmax(-1)
        if sampling.top_p < 1:
            ordered, order = sampled.exp().sort(dim=-1, descending=True)
            beyond = (ordered.cumsum(-1) - ordered >= sampling.top_p).gather(1, order.argsort(-1))
            sampled = sampled.masked_fill(beyond, -torch.inf).log_softmax(-1)
        fed = torch.multinomial(sampled.exp(), 1, generator=generator)
        going = going & (position < task.longest(prompts)[:, None])
        tokens.append(fed * going)
        scores.append((logits.log_softmax(-1) if sampling.reports_raw else sampled).gather(1, fed) * going)
        masks.append(going)
        going, attended = going & (fed != task.end), nn.functional.pad(attended, (0, 1), value=1)
    return Rollout(prompts, torch.cat(tokens, 1), torch.cat(masks, 1).long(), torch.cat(scores, 1))


def _penalized(logits: Tensor, text: list[Tensor], sampling: Sampling) -> Tensor:
    if (penalty := sampling.repetition_penalty) == 1:
        return logits
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, torch.cat(text, 1), True)
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)

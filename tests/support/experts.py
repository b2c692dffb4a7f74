"""A plain Qwen3 mixture, one row at a time: the oracle for routes, and a stand-in for the rollout's engine."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch


@dataclass
class Scored:
    log_probs: torch.Tensor  # (length, vocabulary), of the next token
    routes: torch.Tensor  # (length, layers, experts of a token)
    margins: torch.Tensor  # (length, layers), in logits


@contextlib.contextmanager
def picking(choose):
    """Inside, each `topk` takes the indices that `choose(scores, its own indices)` returns."""
    real = torch.topk

    def topk(scores, k, dim=-1, **options):
        own = real(scores, k, dim, **options)
        indices = choose(scores, own.indices)
        return type(own)((scores.gather(dim, indices), indices))

    with mock.patch.object(torch, "topk", topk):
        yield


@torch.no_grad()
def score(model, ids, flip=None):
    """At `flip`, a position and a layer, the router takes its worst experts in place of its best."""
    routes, margins = [], []

    def choose(probabilities, indices):
        ranked, count = probabilities.log().sort(descending=True), indices.shape[1]
        if flip is not None and flip[1] == len(routes):
            indices[flip[0]] = ranked.indices[flip[0], -count:]
        routes.append(indices.flip(-1))  # an engine's order is its own
        margins.append(ranked.values[:, count - 1] - ranked.values[:, count])
        return indices

    with picking(choose):
        logits = model(ids[None], position_ids=torch.arange(len(ids), device=ids.device)[None], use_cache=False).logits
    return Scored(logits[0].log_softmax(-1).cpu(), torch.stack(routes, 1).cpu(), torch.stack(margins, 1).cpu())


def differing(first, second):
    """(length, layers): whether the sets of experts differ."""
    pairs = zip(first.tolist(), second.tolist(), strict=True)
    return torch.tensor([[set(a) != set(b) for a, b in zip(*pair, strict=True)] for pair in pairs])


def with_other_routers(model, noise=0.02):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            weight.data += noise * torch.randn(weight.shape, generator=generator).to(weight.device)
    return model

"""A small mixture of experts, the task that it learns, and its low-precision copy."""

import torch
from torch import nn

from gradloc._tools.demo.cases.tasks import TASKS, Roads

LAYERS, EXPERTS, CHOSEN, EXPERT_SIZE = 4, 8, 2, 16


class MoeBlock(nn.Module):
    """Qwen3's routing. It runs every expert and weighs the others with 0, which at this size is faster than a loop."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Parameter(0.1 * torch.randn(EXPERTS, width))
        self.gate_up = nn.Parameter(0.1 * torch.randn(2 * EXPERTS * EXPERT_SIZE, width))
        self.down = nn.Parameter(0.1 * torch.randn(width, EXPERTS * EXPERT_SIZE))
        self.forced = None
        """Routes to replay, (rows, positions, CHOSEN). Where they are all 0, the router is free."""
        self.log = None
        """If it is a list, each call adds its routes."""

    def forward(self, hidden):
        logits = nn.functional.linear(hidden, self.router)
        scores = logits.detach()
        if self.forced is not None:
            scores = scores + torch.zeros_like(scores).scatter(-1, self.forced, 1e3) * self.forced.any(-1, keepdim=True)
        routes = scores.topk(CHOSEN, dim=-1).indices
        if self.log is not None:
            self.log.append(routes)
        weights = torch.zeros_like(logits).scatter(-1, routes, logits.gather(-1, routes).softmax(-1))
        gate, up = nn.functional.linear(hidden, self.gate_up).chunk(2, dim=-1)
        inner = (nn.functional.silu(gate) * up).unflatten(-1, (EXPERTS, EXPERT_SIZE)) * weights[..., None]
        return nn.functional.linear(inner.flatten(-2), self.down)


class RoadsOnExperts(Roads):
    name = "roads on experts"

    def untrained(self, layers=LAYERS):
        model = super().untrained(layers)
        for layer in model.model.layers:
            layer.mlp = MoeBlock(self.hidden_size)
        return model


TASK = TASKS[RoadsOnExperts.name] = RoadsOnExperts()


def blocks(model):
    return [layer.mlp for layer in model.model.layers]


def round_weights(model, bits):
    """Round each matrix to signed integers, with a scale for each row."""
    for weight in model.parameters():
        if weight.dim() == 2:
            unit = weight.data.abs().amax(dim=1, keepdim=True) / (2 ** (bits - 1) - 1)
            weight.data.copy_((weight.data / unit).round() * unit)

"""A model and a batch with planted faults, the same for every host, and the plain answer for them."""

import contextlib
import hashlib
import json
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaModel, Qwen3MoeModel

from gradloc._backends.parking import local
from gradloc._tools.demo.tiny_model import END, VOCABULARY, tiny_model, tiny_tokenizer

ROWS, GROUP = 16, 2
TAU = 200.0
"""About ten times the level of the healthy batch."""
NO_CLIPPING = 1e12
PROFILING = {"grad_norm_threshold": None, "spike_detection": False, "profile_every": 1}
_DEAD = END + 1  # a token that no row holds until a fault puts it there


class Scene:
    """Row `r` answers the data set's sample `r // GROUP`. Importance weights are per token, and not truncated."""

    def __init__(self, dead_input=None, **model):
        """`dead_input` is a row and a position in its response, for a planted token whose embedding is almost zero."""
        self._model = model | ({"rms_norm_eps": 1e-14} if dead_input else {})
        generator = torch.Generator().manual_seed(0)

        def text(least, most):
            length = int(torch.randint(least, most, (), generator=generator))
            return torch.randint(_DEAD + 1, VOCABULARY, (length,), generator=generator)

        self.prompts = [prompt for prompt in (text(3, 9) for _ in range(ROWS // GROUP)) for _ in range(GROUP)]
        self.responses = [text(24, 33) for _ in range(ROWS)]
        if dead_input:
            self.responses[dead_input[0]][dead_input[1]] = _DEAD
        self.advantages = (0.5 + torch.rand(ROWS, generator=generator)) * torch.tensor([1, -1] * (ROWS // 2))
        with torch.no_grad():
            model = self.model().eval()
            self.old_log_probs = [self._score(model, row) for row in range(ROWS)]
        self.rollout_log_probs = [old + 0.01 * torch.randn(len(old), generator=generator) for old in self.old_log_probs]
        self.tokens, self.rows = set(), set()

    def model(self):
        model = tiny_model(initializer_range=0.1, **self._model)
        model.get_input_embeddings().weight.data[_DEAD] *= 1e-4
        return model

    def save(self, folder):
        self.model().save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return str(folder)

    def plant_mismatch(self, row, position, nats=9.0):
        self.rollout_log_probs[row][position] -= nats
        self.tokens.add((row, position))
        return self

    def plant_advantage(self, row):
        self.advantages[row] *= 300
        self.rows.add(row)
        return self

    def importance_weights(self, row):
        return (self.old_log_probs[row] - self.rollout_log_probs[row]).exp()

    def padded(self, rows):
        """The batch as verl's padded formats hold it."""
        prompts = pad_sequence([self.prompts[row].flip(0) for row in rows], batch_first=True).flip(1)
        columns = {
            "responses": self.responses,
            "old_log_probs": self.old_log_probs,
            "rollout_log_probs": self.rollout_log_probs,
            "rollout_is_weights": [self.importance_weights(row) for row in range(ROWS)],
        }
        batch = {
            name: pad_sequence([column[row] for row in rows], batch_first=True) for name, column in columns.items()
        }
        ids, mask = torch.cat([prompts, batch["responses"]], dim=1), (batch["responses"] > 0).long()
        return batch | {
            "prompts": prompts,
            "input_ids": ids,
            "attention_mask": (ids > 0).long(),
            "position_ids": ((ids > 0).cumsum(dim=1) - 1).clamp(min=0),
            "response_mask": mask,
            "advantages": self.advantages[rows, None] * mask,
        }

    def _score(self, model, row):
        prompt, response = self.prompts[row], self.responses[row]
        logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(dim=-1).gather(-1, response[:, None])[:, 0]

    def gradient(self, keep=lambda row, position: True):
        """The oracle: one row at a time, on a plain model, with each row's mean counting alike."""
        model = self.model().eval()
        for row in range(ROWS):
            kept = torch.tensor([keep(row, position) for position in range(len(self.responses[row]))])
            if kept.any():
                factors = torch.where(kept, -self.advantages[row] * self.importance_weights(row), 0)
                (self._score(model, row) * factors * self.weight(row)).sum().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()]).double()

    def weight(self, row):
        return 1 / (ROWS * len(self.responses[row]))

    def token_gradient(self, token):
        return self.gradient(lambda *place: place == token)

    def norm_threshold(self):
        return TAU * math.sqrt(sum(len(self.responses[row]) * self.weight(row) ** 2 for row in range(ROWS)))

    def fingerprint_without_faults(self):
        gradient = self.gradient(lambda row, position: row not in self.rows and (row, position) not in self.tokens)
        weights = torch.cat([each.detach().flatten() for each in self.model().parameters()])
        return _fingerprint([(gradient, weights)]).tolist()


class RlooScene(Scene):
    """RLOO adds up a response's tokens, and has no importance weights."""

    def weight(self, row):
        return 1 / ROWS

    def importance_weights(self, row):
        return torch.ones(len(self.responses[row]))

    def plant_token(self, row):
        self.advantages[row] *= 3000
        self.responses[row], self.tokens = self.responses[row][:1], {(row, 0)}
        return self


def _fingerprint(pairs):
    """A gradient's square and three projections. The weights give the directions, so any sharding adds up alike."""
    total = torch.zeros(4, dtype=torch.float64)
    for gradient, weights in pairs:
        gradient, weights = gradient.double().flatten(), weights.detach().double().flatten()
        total += torch.stack([gradient @ gradient, *(gradient @ (weights * k).sin() for k in (1e3, 2e3, 3e3))])
    return total


@dataclass(frozen=True)
class Job:
    folder: Path
    settings: dict | None = None  # GradLoc's, by their plain names. None trains without it.
    steps: int = 1
    options: dict = field(default_factory=dict)  # the host's own


@dataclass
class Result:
    received: list = field(default_factory=list)  # the scene's rows, as this rank got them for its first step
    metrics: list = field(default_factory=list)  # what the host logs for each step
    applied: list = field(default_factory=list)  # a fingerprint of each gradient that reached the optimizer
    records: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    passes: int = 0  # forward passes that build a graph
    state: str = ""  # a digest of this rank's weights, optimizer state and random state


@contextlib.contextmanager
def observing(job, *, replicas=1):
    """Fills a `Result` from outside the host. `replicas` is the number of ranks that hold each weight."""
    result, optimizers, handler = Result(), [], logging.Handler()
    handler.emit = lambda entry: result.messages.append(entry.getMessage())

    def count(module, _):
        result.passes += isinstance(module, LlamaModel | Qwen3MoeModel) and torch.is_grad_enabled()

    def look(optimizer, *_):
        optimizers[:] = [optimizer]
        total = _fingerprint((local(each.grad), local(each)) for each in _weights(optimizer) if each.grad is not None)
        dist.all_reduce(total)
        result.applied.append((total / replicas).tolist())

    logging.getLogger("gradloc").addHandler(handler)
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(count), register_optimizer_step_pre_hook(look):
            yield result
    finally:
        logging.getLogger("gradloc").removeHandler(handler)
    tensors = [torch.get_rng_state()]
    for optimizer in optimizers:
        tensors += [*_weights(optimizer), *(each for state in optimizer.state.values() for each in state.values())]
    data = (local(each).detach().contiguous().flatten().view(torch.uint8).numpy().tobytes() for each in tensors)
    result.state = hashlib.sha256(b"".join(data)).hexdigest()
    dist.barrier()
    result.records = [json.loads(path.read_text()) for path in sorted(job.folder.glob("bisect_dump/spike_*.json"))]


def _weights(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


def own_rows(peers=1):
    count = ROWS * peers // dist.get_world_size()
    first = dist.get_rank() // peers * count
    return list(range(first, first + count))


def blamed(results, entries):
    """The scene's row for each entry of a record."""
    return [results[entry["rank"]].received[entry["row"]] for entry in entries]


def culprits(results, record):
    return set(zip(blamed(results, record["culprits"]), (each["position"] for each in record["culprits"]), strict=True))


def assert_profiled(profiled, plain):
    """Every step was swept, its shares add up, and training is bit for bit that of the host alone."""
    totals = [line["gradloc/profile/total"] for line in profiled[0].metrics]
    assert totals and all(math.isclose(total, 1, abs_tol=0.1) for total in totals), totals
    assert [each.state for each in profiled] == [each.state for each in plain]


def assert_weighed_right(scene, results):
    """Whatever a loss's aggregation, a culprit's gradient over its weight is the same."""
    (record,) = results[0].records
    ((row, position),) = scene.tokens
    assert culprits(results, record) == scene.tokens
    expected = float(scene.token_gradient((row, position)).norm()) / scene.weight(row)
    assert math.isclose(record["culprits"][0]["token_grad_norm"], expected, rel_tol=1e-3)

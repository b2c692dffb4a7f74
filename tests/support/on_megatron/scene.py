"""The hosts' scene on a Qwen3 model, with the oracle for every token's share. Nothing here knows of Megatron."""

import contextlib
import functools
from dataclasses import dataclass, field

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

from gradloc._tools.demo.tiny_model import END, VOCABULARY
from support.hosts.scene import _DEAD, GROUP, ROWS, Scene

EXPERTS = 4


class QwenScene(Scene):
    """A mixture of experts, unless it is `dense`. Its weights lie on bfloat16's grid, so every type can load them."""

    def __init__(self, dead_input=None, *, dense=False, **model):
        self.dense, self.rollout_routes = dense, None
        super().__init__(dead_input, **model)

    def model(self):
        """Its vocabulary can be cut in four."""
        sizes = {"vocab_size": VOCABULARY + 2, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64}
        fields = sizes | {"eos_token_id": END, "initializer_range": 0.1} | self._model
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            if self.dense:
                model = Qwen3ForCausalLM(Qwen3Config(attn_implementation="eager", **fields))
            else:
                fields |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
                fields |= {"norm_topk_prob": True, "experts_implementation": "eager", "attn_implementation": "eager"}
                model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**fields))
        model.get_input_embeddings().weight.data[_DEAD] *= 1e-4
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
        return model

    def ids(self, row):
        return torch.cat([self.prompts[row], self.responses[row]])

    def routing(self, batch):
        """Around the oracle's pass."""
        return contextlib.nullcontext()

    def while_training(self, chunks):
        """Around the step on this scene."""
        return contextlib.nullcontext()

    @functools.cached_property
    def truth(self):
        """The gradient's norm by layer under Megatron's names, and each token's share, by differentiating twice."""
        model, batch = self.model().eval(), self.padded(list(range(ROWS)))
        width, mask = batch["responses"].shape[1], batch["response_mask"]
        with self.routing(batch):
            logits = model(batch["input_ids"], batch["attention_mask"], batch["position_ids"], use_cache=False).logits
        log_probs = logits[:, -width - 1 : -1].log_softmax(-1).gather(-1, batch["responses"][..., None])[..., 0]
        cotangents = -batch["advantages"] * batch["rollout_is_weights"] * mask / (ROWS * mask.sum(1, keepdim=True))
        names, weights = zip(*model.named_parameters(), strict=True)
        ones = torch.ones_like(cotangents, requires_grad=True)
        parts = torch.autograd.grad(log_probs, weights, cotangents * ones, create_graph=True, materialize_grads=True)
        square = sum((part * part.detach()).sum() for part in parts)
        squares = {}
        for name, part in zip(names, parts, strict=True):
            layer = _LAYERS.get(name) or f"decoder.layers.{name.split('.')[2]}"
            squares[layer] = squares.get(layer, 0) + float(part.detach().square().sum())
        shares = torch.autograd.grad(square, ones)[0] / square.detach()
        return {layer: square**0.5 for layer, square in squares.items()}, shares

    def padded(self, rows):
        batch = super().padded(rows)
        if self.rollout_routes is not None:
            routes = torch.zeros(*batch["input_ids"].shape, *self.rollout_routes[0].shape[1:], dtype=torch.uint8)
            routes[batch["attention_mask"].bool()] = torch.cat([self.rollout_routes[row] for row in rows]).byte()
            batch["routed_experts"] = routes
        return batch


_LAYERS = {
    "model.embed_tokens.weight": "embedding.word_embeddings",
    "model.norm.weight": "decoder.final_layernorm",
    "lm_head.weight": "output_layer",
}


@dataclass
class Result:
    data_rank: int
    received: list  # the scene's rows
    metrics: list = field(default_factory=list)
    norms: list = field(default_factory=list)  # Megatron's own, for each step that it applied
    applied: list = field(default_factory=list)  # a fingerprint of those gradients, if no two ranks hold the same part
    records: list = field(default_factory=list)
    profiles: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    passes: int = 0  # through this rank's first chunk, with a graph
    collectives: int = 0  # that GradLoc's own code began
    loss_scale: float = 1.0
    before: str = ""  # a digest of this rank's weights and buffers
    weights: str = ""
    state: str = ""  # and of its optimizer and random generators too


def blamed(results, entries):
    """The scene's row for each entry of a record, whose `rank` is a data rank."""
    received = {each.data_rank: each.received for each in results}
    return [received[entry["rank"]][entry["row"]] for entry in entries]


def places(results, tokens):
    return list(zip(blamed(results, tokens), (each["position"] for each in tokens), strict=True))


def reported(results, step=0):
    """The metrics that verl collects, which are the last stage's."""
    return next(each.metrics[step] for each in reversed(results) if each.metrics[step] is not None)


def assert_unchanged(watched, plain):
    assert all(each.weights != each.before for each in plain)
    assert [each.state for each in watched] == [each.state for each in plain]


def assert_no_complaint(results):
    """GradLoc survives its own errors, with a warning. It also warns if its norm is not Megatron's."""
    assert [line for each in results for line in each.messages if "Training goes on" in line] == []


def assert_like_the_oracle(results, quiet, spike, *, norms, shares, sums):
    assert_no_complaint(results)
    (record,), (profile,) = results[0].records, (each["profile"] for each in results[0].profiles)
    ours = [reported(results, step)["gradloc/grad_norm"] for step in (0, 1)]
    assert [each[0] if isinstance(each, list) else each for each in ours] == pytest.approx(results[0].norms, rel=1e-5)

    layers, truth = spike.truth
    assert (record["verdict"], record["global_step"], record["complete"]) == ("tokens", 2, True)
    assert record["layers"]["names"] == list(layers)
    assert record["layers"]["spike"] == pytest.approx(list(layers.values()), rel=norms)
    assert sorted(places(results, record["culprits"])) == sorted(spike.tokens)
    for token, culprit in zip(places(results, record["culprits"]), record["culprits"], strict=True):
        assert culprit["share"] == pytest.approx(float(truth[token]), abs=norms)
        assert (culprit["cause"], culprit["sample"]["index"]) == ("token_mismatch", token[0] // GROUP)

    truth = quiet.truth[1]
    assert profile["total"] == pytest.approx(1, abs=sums)
    expected = [float(truth[token]) for token in places(results, profile["tokens"])]
    assert [each["share"] for each in profile["tokens"]] == pytest.approx(expected, abs=shares)
    assert expected[0] == pytest.approx(float(truth.max()), abs=2 * shares)
    by_rank = {str(each.data_rank): float(truth[each.received].sum()) for each in results}
    measured = {each["label"]: each["share"] for each in profile["facets"]["rank"]}
    assert measured == pytest.approx(by_rank, abs=sums)

"""transformers' mixtures of experts, which are built differently in its versions 4 and 5."""

import copy
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from support.experts import differing, picking, with_other_routers
from support.hosts.mixture import MODELS, Mixture, mixture
from support.hosts.scene import ROWS

from gradloc import MicroBatch
from gradloc._backends.base import Replay
from gradloc._backends.torch_backend import TorchBackend

IDS = torch.randint(2, 258, (2, 12), generator=torch.Generator().manual_seed(0))


def forward(model, chunks=1, **options):
    outputs = [model(ids, **options) for ids in IDS.chunk(chunks)]
    log_probs = torch.cat([each.logits for each in outputs])[:, :-1].log_softmax(-1).gather(2, IDS[:, 1:, None])[..., 0]
    return [log_probs, outputs[0].aux_loss] if options else [log_probs]


def gradient(model):
    found = torch.cat([(0 * each if each.grad is None else each.grad).flatten() for each in model.parameters()])
    model.zero_grad()
    return found.detach()


def move(model):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(
    ("name", "reentrant", "options"),
    [
        *((name, False, {}) for name in MODELS),
        ("qwen3_moe", True, {}),
        ("qwen3_moe", None, {"output_router_logits": True}),
        ("qwen3_moe", False, {"chunks": 2}),
    ],
    ids=[*MODELS, "reentrant checkpoints", "load-balancing loss", "two calls in one pass"],
)
def test_a_replay_on_moved_weights_takes_the_recorded_experts(name, reentrant, options, monkeypatch):
    model, picks = mixture(name), []
    plain = copy.deepcopy(model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    backend = TorchBackend(model)
    batch = MicroBatch(input_ids=IDS, weights=torch.ones(2, 11))
    outputs, recorded = backend.record(partial(forward, model, **options), batch)
    sum(each.sum() for each in outputs).backward()
    ours = gradient(model)
    move(model)
    [replayed] = backend.replay([Replay(recorded, recorded.cotangents)], lambda: None)

    def oracle(choose):
        with picking(choose):
            monkeypatch.setattr(torch.Tensor, "topk", lambda *args, **options: torch.topk(*args, **options))
            outputs = forward(plain, **options)
        sum(each.sum() for each in outputs).backward()
        return outputs, gradient(plain)

    assert torch.equal(ours, oracle(lambda _, own: picks.append(own) or own)[1])
    move(plain)
    held, free = oracle(lambda *_: picks.pop(0)), oracle(lambda _, own: own)
    torch.testing.assert_close((replayed.outputs, gradient(model)), held, rtol=1e-4, atol=1e-4)
    assert not any(torch.allclose(*pair, rtol=1e-4, atol=1e-4) for pair in zip(held[0], free[0], strict=True))


@pytest.mark.parametrize("layers", [[0, 1], [1]], ids=["all layers", "those with experts"])
def test_the_rollout_may_count_dense_layers_or_not(layers):
    model, picks = mixture("deepseek_v3"), []
    with picking(lambda _, own: picks.append(own) or own):
        forward(model)
    routes = torch.stack([0 * picks[-1], picks[-1]], dim=1).view(2, 12, 2, 2)
    routes[1, 4, 1, 0] = min(set(range(8)) - set(routes[1, 4, 1].tolist()))
    batch = MicroBatch(input_ids=IDS, weights=torch.ones(2, 11), rollout_routes=routes[:, :, layers])
    _, recorded = TorchBackend(model).record(partial(forward, model), batch)
    [(layer, known, differs)] = recorded.routes.differences()
    assert layer == "model.layers.1" and known.all() and differs.nonzero().tolist() == [[1, 4]]


@pytest.mark.skipif(find_spec("trl") is None, reason="tests/core has this for verl 0.7.0")
@pytest.mark.parametrize(("strategy", "legacy"), [("fsdp1", True), ("fsdp2", False)])
def test_the_plugin_compares_routes_and_names_an_expert_in_a_stack(train, strategy, legacy):
    scene = Mixture()
    options = {"legacy": legacy, "model.enable_gradient_checkpointing": True, "ppo_micro_batch_size_per_gpu": 4}
    result = train(f"verl-0.9.1-{strategy}", scene, {"bisect_budget_steps": 2}, **options)[0]
    trainer, engine = scene.model(), with_other_routers(scene.model(), 0.05)
    differs = [
        differing(scene.routes(trainer, row), scene.routes(engine, row))[len(scene.prompts[row]) - 1 : -1]
        for row in range(ROWS)
    ]
    share = result.metrics[0]["gradloc/routing/differing_share"]
    assert 0.05 < share == pytest.approx(float(torch.cat(differs).double().mean()))
    named, whole = dict(trainer.named_parameters()), scene.gradient()
    parts = zip(named, whole.split([each.numel() for each in named.values()]), strict=True)
    own = sum(float(part.view(4, -1)[2].square().sum()) for name, part in parts if "1.mlp.experts." in name)
    expected = {"layer": "model.layers.1", "number": 2, "share": pytest.approx(own / float(whole @ whole), abs=1e-4)}
    assert result.records[0]["expert"] == expected

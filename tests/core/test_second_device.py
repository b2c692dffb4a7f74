"""The core scenarios on a simulated accelerator, against the CPU's answers. All faults are planted.

It shows tensors on the wrong device, and waits. It cannot show what kernels, streams or a real allocator do.
"""

import contextlib
import json
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file
from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.device_ranks import assert_same_answers, second_device_ranks
from support.trial import blamed_in, planted
from torch import nn

import gradloc
from gradloc._backends import devices

SMALL = partial(Setup, rows=4, width=24)
THE_ONE_WAIT = "collectives.py:add_up"


@pytest.fixture(scope="module")
def ranks():
    yield from second_device_ranks(["support.actor"])


def on_second_device(**options):
    return import_module("support.actor_on_device").on_second_device(**options)


def answers(case, updates, **settings):
    run = Run(case, **settings)
    metrics = [run.update() for _ in range(updates)]
    saved = [load_file(path) for path in sorted(run.folder.glob("*.safetensors"))]
    return {
        "metrics": metrics,
        "records": run.records(),
        "saved": [{name: tensor.tolist() for name, tensor in each.items()} for each in saved],
        "warnings": [message for message in run.messages if "Training goes on" in message],
    }


def compare(setup, fault, settings, updates=1, tolerance=1e-3, **device):
    case, expected, tau = planted(setup, fault)
    settings = {"grad_norm_threshold": tau} | settings
    with on_second_device(**device) as books:
        found = answers(case, updates, **settings)
    assert_same_answers(found, answers(case, updates, **settings), tolerance)
    blamed = blamed_in(case, found["records"])
    assert (blamed.verdict, set(blamed.tokens), found["warnings"]) == (expected.verdict, set(expected.tokens), [])
    return found, books.most_pinned, len(books.pinned)


def healthy(case):
    return faults.Expected(None)


SEARCHES = {
    "a token, dropped": (2, SMALL(), faults.token_mismatch, {"on_spike": "drop"}, "dropped"),
    "a token, packed": (2, SMALL(ulysses=2, remove_padding=True), faults.token_mismatch, {}, "none"),
    "a token, by bisection": (1, SMALL(rows=2), faults.kl_term, {"search": "bisect"}, "none"),
    "a row, under FSDP1": (2, SMALL(strategy="fsdp"), faults.advantage_outlier, {"on_spike": "skip"}, "skipped"),
    "an input": (1, SMALL(), faults.dead_embedding, {}, "none"),
    "diffuse, offloaded": (1, SMALL(offload="policy"), faults.everything_grows, {}, "none"),
    "unattributed": (1, SMALL(rows=2), faults.nan_glitch, {}, "skipped"),
    "not finite": (1, SMALL(), faults.activation_overflow, {"on_spike": "drop"}, "skipped"),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_gives_the_answers_of_the_cpu(ranks, name):
    size, setup, fault, settings, action = SEARCHES[name]
    found, most_pinned, _ = ranks(size, compare, setup, fault, settings)[0]
    (record,) = found["records"]
    assert (record["remedy"]["action"], most_pinned) == (action, 0)
    assert len(found["saved"]) == (record["verdict"] in ("tokens", "sequence", "input"))


def test_profiles_layer_clip_and_the_step_size_pass(ranks):
    settings = {"profile_every": 2, "step_size_pass": True, "layer_clip": True, "layer_clip_warmup_steps": 1}
    setup = SMALL(rows=2, config={"entropy_coeff": 0.01})
    found, *_ = ranks(1, compare, setup, healthy, settings | {"layer_clip_alpha": 1.0001}, 2)[0]
    assert found["metrics"][1]["gradloc/profile/total"] == pytest.approx(1, abs=0.01)
    assert "gradloc/in_sample/first_order" in found["metrics"][1]


@pytest.mark.parametrize("on_spike", ["report", "drop"])
def test_a_full_device_parks_gradients_in_pinned_memory_and_releases_it(ranks, on_spike):
    def parking():
        # The remainder is left of a spike some 100,000 times its size, and carries that spike's rounding errors.
        return compare(SMALL(), faults.hidden_behind_large, {"on_spike": on_spike}, tolerance=0.01, free_bytes=0)

    _, most_pinned, still_pinned = ranks(1, parking)[0]
    assert most_pinned > 0 == still_pinned


@pytest.mark.parametrize(
    "setup",
    [SMALL(micro=1), SMALL(micro=4, strategy="fsdp"), SMALL(offload="policy"), SMALL(experts=True)],
    ids=["four micro-batches", "one, under FSDP1", "offloaded", "experts"],
)
def test_a_quiet_step_waits_once(ranks, setup):
    def waits(case, **options):
        with on_second_device() as books:
            run = Run(case, **options)
            run.update()  # until the host's norm has once agreed with GradLoc's, that is read too
            books.waits.clear()
            run.update()
        return books.waits, [message for message in run.messages if "Training goes on" in message]

    def added():
        case = Case(setup)
        del case.batch["rollout_log_probs"]  # the patch's guard on their metrics waits too, switched on or off
        case.batch["token_level_rewards"] = case.batch["advantages"]
        if setup.experts:
            case.batch["routed_experts"] = torch.tensor([0, 1]).repeat(*case.batch["input_ids"].shape, 2, 1)
        ours, warnings = waits(case, grad_norm_threshold="auto", layer_clip=True)
        return ours - waits(case, stock=True)[0], warnings

    assert ranks(1, added) == [({THE_ONE_WAIT: 1}, [])]


def own_loop(folder, dtype=torch.float32, **settings):
    """Two steps under DDP with dropout. The second has a planted token on the last rank."""
    device = import_module("support.second_device").DEVICE
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(50, 16), nn.Dropout(0.1), nn.Linear(16, 50))
    model = nn.parallel.DistributedDataParallel(layers.to(device, dtype))
    watcher = gradloc.Watcher(model, gradloc.Settings(bisect_dump_dir=folder, **settings))
    optimizer, outcomes = torch.optim.SGD(model.parameters(), lr=0.01), []
    torch.manual_seed(dist.get_rank())

    def log_probs(ids):
        return model(ids[:, :-1]).float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    for step in (1, 2):
        ids, advantages = torch.randint(50, (4, 25)).to(device), torch.randn(4, 24)
        if (step, dist.get_rank()) == (2, dist.get_world_size() - 1):
            advantages[3, 7] = 5000
        batch = gradloc.MicroBatch(input_ids=ids, weights=torch.full((4, 24), 1 / 96, device=device))
        (watcher.record(partial(log_probs, ids), batch) * advantages.to(device) * batch.weights).sum().backward()
        outcomes.append((watcher.finish_step(step), watcher.finish_batch()))
        optimizer.step()
        optimizer.zero_grad()
    return outcomes, [each.tolist() for each in (*model.parameters(), torch.sim.get_rng_state())]


def fresh_books():
    return import_module("support.second_device").fresh_books()


def test_in_bfloat16_a_sweep_and_a_search_leave_the_weights_and_the_devices_generator_alone(ranks, tmp_path):
    def train():
        with fresh_books():
            outcomes, state = own_loop(tmp_path, torch.bfloat16, grad_norm_threshold=30.0, profile_every=1)
            return outcomes, state == own_loop(tmp_path, torch.bfloat16)[1]

    ((_, metrics), (spike, _)), unchanged = ranks(2, train)[0]
    assert unchanged and metrics["gradloc/profile/total"] == pytest.approx(1, abs=0.1)
    culprits = json.loads(spike.record.read_text())["culprits"]
    assert [(each["rank"], each["row"], each["position"]) for each in culprits] == [(1, 3, 7)]


def test_a_rank_that_has_recorded_nothing_joins_the_sum_on_its_device(ranks, tmp_path):
    def train():
        broken = mock.patch("gradloc._backends.torch_backend.random_state", side_effect=RuntimeError("planted"))
        with fresh_books(), broken if dist.get_rank() else contextlib.nullcontext():
            return [outcome.measured for outcome, _ in own_loop(tmp_path, grad_norm_threshold=30.0)[0]]

    assert ranks(2, train) == [[False, False]] * 2


TENSOR_FLOAT = {
    "off": "",
    "as transformers sets it": "torch.backends.fp32_precision = 'tf32'",
    "for CUDA's products": "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "allow_tf32": "torch.backends.cuda.matmul.allow_tf32 = True",
    "matmul precision": "torch.set_float32_matmul_precision('high')",
}


@pytest.mark.parametrize("way", TENSOR_FLOAT)
def test_tensor_float_is_seen_however_it_was_turned_on(ranks, tmp_path, way):
    def train():
        with fresh_books(), import_module("support.second_device").restoring_precision():
            exec(TENSOR_FLOAT[way], {"torch": torch})
            seen = [devices.uses_tensor_float(torch.device(name)) for name in ("cuda", "cpu")]
            return seen, own_loop(tmp_path, grad_norm_threshold=30.0)[0][1]

    seen, (outcome, metrics) = ranks(1, train)[0]
    assert seen == [way != "off", False]
    assert metrics["gradloc/pipeline/precision_bits"] == (32 if way == "off" else 16)
    with safe_open(outcome.record.with_suffix(".safetensors"), "pt") as saved:
        assert "float32" in str(saved.metadata()) and "float16" not in str(saved.metadata())

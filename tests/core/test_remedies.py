"""`on_spike` and LayerClip, through the patched actor."""

import contextlib
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.oracle import detach_all_but
from support.trial import PASSES, planted
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from gradloc._backends.parking import local

LAYOUTS = {
    "fsdp": (2, Setup(strategy="fsdp", dtype="bfloat16")),
    "use_orig_params": (2, Setup(strategy="fsdp", use_orig_params=True)),
    "fsdp2": (2, Setup(dtype="bfloat16", model={"attention_dropout": 0.1})),
    "HSDP, fsdp": (4, Setup(rows=4, strategy="fsdp", replicas=2)),
    "HSDP, fsdp2": (4, Setup(rows=4, replicas=2)),
}
HUGE = partial(faults.token_mismatch, nats=7 + math.log(1e8))


def drop(setup, fault):
    case, expected, tau = planted(setup, fault)
    run = Run(case, grad_norm_threshold=tau, on_spike="drop")
    metrics = run.update()
    ours, reference = run.state(), Run(case, stock=True)
    kept = torch.ones_like(case.batch["response_mask"]).bool()
    kept[[*expected.rows, *(row for row, _ in expected.inputs)]] = False
    for token in expected.tokens:
        kept[token] = False
    detach_all_but(reference.actor, case, kept)
    reference.update()
    return ours == reference.state(), metrics, run.records()[0], run.passes


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        *((layout, HUGE) for layout in LAYOUTS),
        ("fsdp", faults.nan_advantage),
        ("fsdp2", faults.nan_in_padding),
        ("fsdp", faults.several_culprits),
        ("fsdp2", faults.advantage_outlier),
        ("fsdp2", faults.dead_embedding_in_prompt),
        ("use_orig_params", faults.culprit_beside_cancelling_pair),
        ("use_orig_params", faults.hidden_behind_large),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", "1e8-fold"),
)
def test_drop_is_bit_for_bit_a_step_with_those_outputs_detached(ranks, layout, fault):
    size, setup = LAYOUTS[layout]
    results = ranks(size, drop, setup, fault)
    assert all(result[0] for result in results)
    _, metrics, record, passes = results[0]
    micro_batches, remedy = setup.rows // setup.micro, record["remedy"]
    assert (remedy["action"], metrics["gradloc/dropped"]) == ("dropped", 1)
    assert remedy["grad_norm"] == pytest.approx(metrics["actor/grad_norm"][0], rel=1e-4)
    assert remedy["passes"] == (0 if record["remainder_method"] == "replayed" else micro_batches)
    assert passes == micro_batches + sum(record[name] for name in PASSES) + remedy["passes"]


def untouched(setup, fault, settings, sabotage=None):
    """One quiet update, so that the optimizer has momentum, and then the spike."""
    case, _, tau = planted(setup, fault)
    run = Run(case, grad_norm_threshold=tau, **settings)
    run.update(Case(setup))
    before = run.state()
    with mock.patch(**sabotage) if sabotage else contextlib.nullcontext():
        metrics = run.update()
    after = run.state()
    return (before["weights"], before["optimizer"]) == (after["weights"], after["optimizer"]), metrics, run.records()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_skip_leaves_weights_and_moments(ranks, layout):
    size, setup = LAYOUTS[layout]
    results = ranks(size, untouched, setup, faults.token_mismatch, {"on_spike": "skip"})
    assert all(result[0] for result in results)
    _, metrics, [record] = results[0]
    assert (record["remedy"]["action"], metrics["gradloc/skipped"]) == ("skipped", 1)
    assert metrics["actor/grad_norm"] == [pytest.approx(record["grad_norm"])]


@pytest.mark.parametrize(
    ("fault", "settings", "sabotage"),
    [
        (faults.everything_grows, {}, None),
        (faults.glitch, {}, None),
        (faults.activation_overflow, {}, None),
        (faults.several_culprits, {"bisect_budget_steps": 3}, None),
        (
            faults.token_mismatch,
            {},
            {"target": "gradloc._trigger.time_budget.TimeBudget.allows", "return_value": False},
        ),
        (faults.token_mismatch, {}, {"target": "gradloc._watcher.investigation.find", "side_effect": RuntimeError}),
        (
            faults.token_mismatch,
            {},
            {"target": "gradloc._probe.prober.ModelProber.replay", "side_effect": RuntimeError},
        ),
    ],
    ids=["diffuse", "glitch", "activation", "budget", "backed off", "failed search", "failed replay"],
)
def test_drop_skips_what_it_cannot_remove(ranks, fault, settings, sabotage):
    results = ranks(2, untouched, Setup(), fault, {"on_spike": "drop", **settings}, sabotage)
    assert all(result[0] for result in results)
    assert results[0][2][0]["remedy"]["action"] == "skipped"


@pytest.mark.parametrize("layout", ["fsdp", "HSDP, fsdp2"])
def test_stop_applies_nothing_more_and_a_recipe_cannot_go_on(ranks, layout):
    def stop(setup):
        case, expected, tau = planted(setup, faults.several_culprits)
        run = Run(case, grad_norm_threshold=tau, on_spike="stop", ppo_epochs=2)
        before, metrics = run.state(), run.update()
        assert (before, len(metrics["actor/grad_norm"]), metrics["gradloc/stopped"]) == (
            run.state() | {"random": before["random"]},
            1,
            1,
        )
        assert not any(isinstance(value, str) for value in metrics.values())
        with pytest.raises(RuntimeError, match=r"stopped the run.*spike_step000001"):
            run.update()
        return run.records()[0]["remedy"]["action"]

    size, setup = LAYOUTS[layout]
    assert ranks(size, stop, setup) == ["stopped"] * size


def layer_norms(run):
    """From the whole, unsharded gradient."""

    def norms(named):
        squares = {}
        for name, grad in named:
            layer = ".".join(name.replace("_fsdp_wrapped_module.", "").split(".")[: 3 if "layers" in name else -1])
            squares[layer] = squares.get(layer, 0) + float(grad.double().square().sum())
        return {layer: math.sqrt(square) for layer, square in squares.items()}

    if not isinstance(run.model, FSDP):
        return norms((name, each.grad.full_tensor()) for name, each in run.model.named_parameters())
    named = []
    for prefix, module in run.model.named_modules():
        if isinstance(module, FSDP):
            flat, shards = module._handle.flat_param, [None] * module.world_size
            dist.all_gather_object(shards, local(flat.grad).cpu(), group=module.process_group)
            sizes = flat._numels_with_padding
            pieces = torch.cat(shards)[: sum(sizes)].split(sizes)
            real = [piece for piece, padding in zip(pieces, flat._is_padding_mask, strict=True) if not padding]
            named += [(f"{prefix}.{name}".lstrip("."), piece) for name, piece in zip(flat._fqns, real, strict=True)]
    return norms(named)


@pytest.mark.parametrize(("layout", "detect"), [*((layout, False) for layout in LAYOUTS), ("fsdp2", True)])
def test_layer_clip_holds_back_the_exploding_layer_alone(ranks, layout, detect):
    def train(setup):
        case, _, tau = planted(setup, faults.dead_embedding_in_prompt)
        settings = {"layer_clip_warmup_steps": 2, "layer_clip_alpha": 3.0, "spike_detection": detect}
        run, seen = Run(case, grad_norm_threshold=tau, layer_clip=True, **settings), []
        hooks, step = run.actor.gradloc, run.actor._optimizer_step
        check = hooks.step
        hooks.step = lambda inner: (seen.append(layer_norms(run)), check(inner))[1]
        run.actor._optimizer_step = lambda: (seen.append(layer_norms(run)), step())[1]
        for _ in range(3):
            run.update(Case(setup))
        metrics = run.update()
        return seen[0], seen[-2], seen[-1], metrics, run.records()

    size, setup = LAYOUTS[layout]
    healthy, before, after, metrics, records = ranks(size, train, setup)[0]
    layer = "model.embed_tokens"
    assert before[layer] > 10 * healthy[layer]
    assert after == before | {layer: pytest.approx(3 * healthy[layer], rel=0.15)}
    assert metrics["gradloc/clipped_layers"] == 1
    assert [record["remedy"]["clipped_layers"] for record in records] == [[layer]] * detect

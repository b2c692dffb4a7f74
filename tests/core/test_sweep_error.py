"""What a sweep says of its own error, against forward-mode differentiation in float32."""

import json
from functools import partial
from unittest import mock

import pytest
import torch

import gradloc
from gradloc._probe.sweep import Sweep
from gradloc._tools.demo.tiny_model import tiny_model

ROWS, WIDTH = 16, 24


def log_probs(call, ids):
    logits = call(ids).logits[:, -WIDTH - 1 : -1].float()
    return logits.log_softmax(-1).gather(-1, ids[:, -WIDTH:, None])[..., 0]


@pytest.mark.parametrize("kind", ["run", "toward"])
@pytest.mark.parametrize(("dtype", "spread"), [(torch.bfloat16, 0.02), (torch.bfloat16, 0.1), (torch.float32, 0.02)])
def test_the_stated_error_is_about_the_true_one_and_a_bent_sweep_is_shortened(tmp_path, kind, dtype, spread):
    torch.manual_seed(1)
    ids, held_out = torch.randint(3, 250, (2, ROWS, WIDTH + 8))
    cotangents = torch.randn(ROWS, 1).expand(-1, WIDTH) / ROWS / WIDTH
    model, plain = (tiny_model(initializer_range=spread, attn_implementation="eager").to(dtype) for _ in range(2))
    settings = gradloc.Settings(bisect_dump_dir=tmp_path, **{"profile_every" if kind == "run" else "blame_every": 1})
    watcher, own, sweeps = gradloc.Watcher(model, settings), getattr(Sweep, kind), []
    watcher.add_target("held out", lambda: log_probs(model, held_out).mean())
    batch = gradloc.MicroBatch(input_ids=ids, weights=torch.full((ROWS, WIDTH), 1 / ROWS / WIDTH))
    (watcher.record(partial(log_probs, model, ids), batch) * cotangents).sum().backward()
    with mock.patch.object(Sweep, kind, lambda *args: sweeps.append(own(*args)) or sweeps[-1]):
        watcher.finish_step(1)
    swept = sweeps[0] if kind == "run" else sweeps[0][0]

    weights = dict(plain.float().named_parameters())
    number = (log_probs(plain, ids) * cotangents).sum() if kind == "run" else -log_probs(plain, held_out).mean()
    along = dict(zip(weights, torch.autograd.grad(number, list(weights.values())), strict=True))
    with torch.no_grad():
        _, slopes = torch.func.jvp(
            lambda values: log_probs(partial(torch.func.functional_call, plain, values), ids), (weights,), (along,)
        )
    exact = cotangents * slopes / ((cotangents * slopes).sum() if kind == "run" else 1)
    error = float((swept.shares[0]["policy"] - exact).norm() / exact.norm())
    assert error < 0.12 and error / 2 < swept.error < max(3 * error, 0.03)
    stored = json.loads(next(tmp_path.glob("blame_*" if kind == "toward" else "profile_*")).read_text())
    assert (stored["profile"]["error"] if kind == "run" else stored["effects"]["sweep_error"]) == swept.error

"""What a replay does on a GPU, and when memory runs out. Both are simulated: the model stays on the CPU."""

import gc
import json
import math
import weakref
from pathlib import Path

import pytest
import torch

import gradloc
from gradloc._cli import main
from gradloc._tools.replay import models, run
from gradloc._tools.replay.passes import Scorer

ROWS = Path(__file__).parents[1] / "fixtures" / "rows-1"
RECORD, MODEL = ROWS / "spike_step000001_epoch0_mini0.json", ROWS / "model"
VARIANTS = [(precision, kernel) for precision in ("float32", "bfloat16") for kernel in ("eager", "sdpa")]


def variants(result):
    return [(each.precision, each.attention) for each in result.culprits[0].variants]


def runs_out(monkeypatch, owner, name, when=lambda *_: True):
    sound = getattr(owner, name)

    def call(*args, **kwargs):
        if when(*args):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 40.50 GiB.")
        return sound(*args, **kwargs)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that cannot be used")
def test_the_default_is_the_gpu_and_one_that_fails_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(ValueError, match="no device 'cuda'"):
        gradloc.replay(RECORD, MODEL)


@pytest.mark.parametrize(("device", "installed"), [("cuda", False), ("cpu", True)])
def test_flash_attention_needs_a_gpu_and_its_package(monkeypatch, device, installed):
    monkeypatch.setattr(models, "is_flash_attn_2_available", lambda: installed)
    assert list(models.kernels("bfloat16", torch.device(device))) == ["eager", "sdpa"]


def test_a_gpu_adds_flash_attention_in_16_bits_and_holds_one_model_at_a_time(monkeypatch):
    load, loaded = models.load_model, []

    def load_on_cpu(folder, precision, attention, device):
        assert device.type == "cuda" and not any(each() for each in loaded)
        model, missing = load(folder, precision, attention.replace("flash_attention_2", "sdpa"), torch.device("cpu"))
        model.cycle = [model]  # as hooks make one
        loaded.append(weakref.ref(model))
        return model, missing

    monkeypatch.setattr(run, "_device", torch.device)
    monkeypatch.setattr(models, "is_flash_attn_2_available", lambda: True)
    monkeypatch.setattr(models, "load_model", load_on_cpu)
    gc.freeze()  # or each collection would walk all that the tests have imported
    try:
        result = gradloc.replay(RECORD, MODEL, device="cuda:0")
    finally:
        gc.unfreeze()
    assert (variants(result), result.warnings) == ([*VARIANTS, ("bfloat16", "flash_attention_2")], [])


def test_a_pass_that_does_not_fit_is_left_out(monkeypatch):
    runs_out(monkeypatch, Scorer, "measure", lambda scorer, *_: scorer.model.config._attn_implementation == "eager")
    result = gradloc.replay(RECORD, MODEL)
    assert (variants(result), result.conclusion, result.weights.state) == (VARIANTS[1::2], "data", "same")
    assert len(result.warnings) == 2 and result.warnings[0].startswith("float32 with eager attention did not run on")
    assert all("does not fit in the memory of" in each for each in result.warnings)


def test_a_pass_that_ran_out_frees_its_tensors_for_the_next(monkeypatch):
    load, outputs, held = models.load_model, [], []

    def fail(_):
        raise torch.OutOfMemoryError

    def watch(_, __, output):
        held.append(sum(each() is not None for each in outputs))
        if output.requires_grad:
            outputs.append(weakref.ref(output))
            output.register_hook(fail)

    def load_failing(*args):
        model, missing = load(*args)
        model.get_input_embeddings().register_forward_hook(watch)
        return model, missing

    monkeypatch.setattr(models, "load_model", load_failing)
    gc.disable()
    try:
        gradloc.replay(RECORD, MODEL, device="cpu")
    finally:
        gc.enable()
    assert len(outputs) == len(VARIANTS) and not any(held)


def test_weights_that_do_not_fit_in_float32_leave_the_other_precision(monkeypatch):
    runs_out(monkeypatch, models, "load_model", lambda _, precision, *__: precision == "float32")
    result = gradloc.replay(RECORD, MODEL)
    assert (variants(result), result.conclusion) == (VARIANTS[2:], "unknown")
    assert "Float32 did not run" in result.explanation


def test_an_ordinary_row_that_does_not_fit_leaves_the_weights_unchecked(monkeypatch):
    runs_out(monkeypatch, Scorer, "log_probs")
    result = gradloc.replay(RECORD, MODEL)
    assert (variants(result), result.conclusion, result.weights.state) == (VARIANTS, "data", "unchecked")


def test_a_blamed_row_that_fits_in_no_variant_is_still_reported(monkeypatch, capsys):
    monkeypatch.setattr(Scorer, "measure", lambda *_: torch.empty(2**60, dtype=torch.uint8))  # a real refusal
    result = gradloc.replay(RECORD, MODEL)
    assert math.isnan(result.culprits[0].grad_norm) and "No variant could run" in str(result)
    assert main(["replay", str(RECORD), "--model", str(MODEL), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert shown["conclusion"] == "unknown" and shown["warnings"][0].endswith("this machine's main memory.")


def test_a_model_that_never_fits_gets_its_cure(monkeypatch):
    runs_out(monkeypatch, models, "load_model")
    with pytest.raises(ValueError, match="does not fit in the memory of .* --device cpu"):
        gradloc.replay(RECORD, MODEL)

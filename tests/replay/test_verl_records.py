"""Faults are planted in verl's real actor on two ranks. Their records are then replayed in this process."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import faults
from support.actor import Run, Setup
from support.case import MARK, Case

import gradloc
from gradloc._cli import main
from gradloc._tools.demo.tiny_model import tiny_model

TAU = 150.0
"""About five times the level of the healthy batch."""
SMALL = {"rows": 4, "width": 24}
DEAD = {"rms_norm_eps": 1e-12}  # what `dead_embedding` sets, but in the config, so that it is saved


def actor_on(case, folder, temperature=1.0):
    own_data = case.own_data

    def with_temperature():
        data = own_data()
        data.meta_info["temperature"] = temperature
        return data

    case.own_data = with_temperature
    return Run(case, grad_norm_threshold=TAU, bisect_dump_dir=str(folder))


@pytest.fixture
def spike(ranks, tmp_path):
    """Trains one step, and returns the paths of its record and of the weights before it."""

    def run(fault, temperature=1.0, **setup):
        def train():
            case = Case(Setup(**SMALL | setup))
            fault(case)
            actor_on(case, tmp_path / "dump", temperature).update()
            if dist.get_rank() == 0:
                model = case.model()
                if case.setup.lora:  # as verl's merger lays it out
                    model.save_pretrained(tmp_path / "model/lora_adapter")
                    model = model.unload()
                model.save_pretrained(tmp_path / "model")

        ranks(2, train)
        (record,) = (tmp_path / "dump").glob("spike_*.json")
        return record, tmp_path / "model"

    return run


def on_both_ranks(case):
    for token in [(0, 0), (7, case.length(7) - 1)]:
        case.batch["rollout_log_probs"][token] -= 7
        case.batch["rollout_is_weights"][token] *= math.exp(7)


@pytest.mark.parametrize(
    ("setup", "tolerance"),
    [
        # In float32 only the order of sums differs. In 16 bits the CPU's kernels round padded rows differently.
        ({"temperature": 0.7, "remove_padding": True, "ulysses": 2, "rows": 8}, 1e-4),
        ({"strategy": "fsdp", "multi_turn": True, "lora": True}, 1e-4),
        ({"dtype": "bfloat16"}, 0.05),
    ],
    ids=["temperature-packed-ulysses", "fsdp1-lora", "bfloat16"],
)
def test_culprits_come_back_with_their_recorded_numbers(spike, capsys, setup, tolerance):
    record, model = spike(on_both_ranks, **setup)
    assert main(["replay", str(record), "--model", str(model), "--json"]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    recorded = json.loads(record.read_text())["culprits"]
    assert len(recorded) == 2
    for ours, theirs in zip(result["culprits"], recorded, strict=True):
        assert all(ours[name] == theirs[name] for name in ("rank", "row", "position", "token_id"))
        assert ours["recorded_token_grad_norm"] == theirs["token_grad_norm"]
        assert ours["token_grad_norm"] == pytest.approx(theirs["token_grad_norm"], rel=tolerance)
        assert ours["log_prob"] == pytest.approx(math.log(theirs["evidence"]["probability"]), abs=2 * tolerance)
        variants = [(each["precision"], each["attention"]) for each in ours["variants"]]
        assert variants == [(each, kernel) for each in ("float32", "bfloat16") for kernel in ("eager", "sdpa")]
    assert (result["conclusion"], result["weights"]["state"], result["warnings"]) == ("data", "same", [])


def test_the_loss_scale_is_taken_out(spike):
    result = gradloc.replay(*spike(lambda case: faults.token_mismatch(case, 6), dtype="float16"))
    (culprit,) = result.culprits
    assert (result.trained_in, culprit.variants[-1].precision, result.conclusion) == ("float16", "float16", "data")
    for each in (culprit.variants[0], culprit.variants[-1]):
        assert each.grad_norm == pytest.approx(culprit.recorded_grad_norm, rel=0.01)


def test_a_row_comes_back_with_its_entropy_term(spike):
    def fault(case):
        case.configure(entropy_coeff=1.0)
        faults.advantage_outlier(case, 100)

    result = gradloc.replay(*spike(fault, temperature=1.3))
    (row,) = result.sequences
    assert row.grad_norm == pytest.approx(row.recorded_grad_norm, rel=1e-5)
    assert result.conclusion == "data" and "advantage" in result.explanation


@pytest.mark.parametrize("fault", [faults.dead_embedding_in_prompt, faults.dead_embedding_in_every_row])
def test_a_dead_embedding_is_in_the_weights(spike, fault):
    result = gradloc.replay(*spike(fault, model=DEAD))
    (found,) = result.inputs
    assert (found.token_id, result.conclusion, result.weights.state) == (MARK, "weights", "same")
    assert found.grad_norm == pytest.approx(found.recorded_grad_norm, rel=1e-3)


def embedding_times(factor):
    def fault(case):
        case.batch["input_ids"][5, case.setup.prompt + 3] = MARK
        case.rescore()
        case.alterations.append(lambda model: model.get_input_embeddings().weight.data[MARK].mul_(factor))

    return fault


@pytest.mark.parametrize(
    ("fault", "dtype", "conclusion", "finite"),
    [
        (faults.nan_advantage, "float32", "data", []),
        (faults.nan_in_padding, "float32", "data", []),
        (embedding_times(math.inf), "float32", "weights", []),
        (embedding_times(1e7), "float16", "numerics", ["bfloat16", "float32"]),
        (faults.activation_overflow, "float32", "unknown", ["bfloat16", "float32"]),  # a hook does it
    ],
    ids=["advantage", "padding", "embedding", "float16-range", "hook"],
)
def test_a_spike_that_is_not_finite(spike, fault, dtype, conclusion, finite):
    result = gradloc.replay(*spike(fault, dtype=dtype))
    first = result.blamed[0]
    assert not math.isfinite(first.recorded_grad_norm)
    assert sorted({each.precision for each in first.variants if 0 < each.grad_norm < math.inf}) == finite
    assert (result.conclusion, result.weights.state) == (conclusion, "same")


def test_a_spike_from_outside_the_checkpoint_is_unknown(spike):
    result = gradloc.replay(*spike(faults.hidden_token))
    (culprit,) = result.culprits
    assert culprit.token_grad_norm == pytest.approx(culprit.recorded_token_grad_norm / 1000, rel=1e-3)
    assert (result.conclusion, result.weights.state) == ("unknown", "same")


def test_other_weights_are_told_from_near_ones(spike, tmp_path):
    record, _ = spike(faults.token_mismatch)
    tiny_model(1, initializer_range=0.1).save_pretrained(tmp_path / "other")
    other = gradloc.replay(record, tmp_path / "other")
    assert (other.weights.state, other.conclusion) == ("different", "unknown")
    assert "Warning: These are not the spike's weights. Use the last checkpoint before step 1" in str(other)

    model, generator = tiny_model(0, initializer_range=0.1), torch.Generator().manual_seed(0)
    for each in model.parameters():
        each.data += 0.003 * torch.randn(each.shape, generator=generator)
    model.save_pretrained(tmp_path / "near")
    near = gradloc.replay(record, tmp_path / "near")
    assert (near.weights.state, near.conclusion, near.warnings) == ("near", "data", [])


@pytest.mark.parametrize(
    ("broken", "rank"), [("gradloc._probe.saving._row", 1), ("gradloc._storage.DumpFolder.write_rows", 0)]
)
def test_a_failure_to_save_on_one_rank_changes_nothing_else(ranks, tmp_path, broken, rank):
    def train():
        case = Case(Setup(**SMALL))
        on_both_ranks(case)
        sound, failing = (actor_on(case, tmp_path / name) for name in ("sound", "failing"))
        sound.update()
        with mock.patch(broken, side_effect=MemoryError) if dist.get_rank() == rank else mock.MagicMock():
            failing.update()
        found = [run.records()[0]["culprits"] for run in (sound, failing)]
        return sound.state() == failing.state(), len(found[0]), found[0] == found[1], failing.messages

    results = ranks(2, train)
    assert [each[:3] for each in results] == [(True, 2, True)] * 2
    assert sum("could not save a spike's rows" in message for message in results[rank][3]) == 1
    assert [Path(each).parent.name for each in tmp_path.glob("*/*.safetensors")] == ["sound"]

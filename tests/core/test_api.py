"""The public API in plain loops: one device, DDP, FSDP1 and FSDP2."""

import contextlib
import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.actor import device, digest, mesh
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import gradloc

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plain_loop.py"


def test_the_example_finds_its_planted_token_and_is_the_one_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE))
    [record] = [json.loads(path.read_text()) for path in tmp_path.glob("bisect_dump/spike_*.json")]
    [culprit] = record["culprits"]
    assert (record["global_step"], culprit["row"], culprit["position"]) == (3, 8 + 2, 5)
    assert (culprit["cause"], record["probes"], record["remedy"]["action"]) == ("advantage_outlier", 1, "dropped")
    assert EXAMPLE.read_text() in (ROOT / "docs" / "api.md").read_text()


class Counting(nn.Module):
    """Keeps a running statistic, as batch norm and some expert routers do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return hidden


WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "DDP, bucket views": partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True),
    "FSDP1": lambda model: FullyShardedDataParallel(model, device_id=device()),
    "FSDP2": lambda model: fully_shard(model, mesh=mesh((dist.get_world_size(),), ("fsdp",))),
}


def train(wrapper, settings, detach=False):
    """Three steps of two micro-batches. The second has a culprit on rank 1."""
    torch.manual_seed(0)
    layers = [nn.Embedding(50, 16), nn.Dropout(0.1), Counting(), nn.Linear(16, 50)]
    model = WRAPPERS[wrapper](nn.Sequential(*layers).to(device()))
    optimizer = torch.optim.AdamW(model.parameters())
    watcher, outcomes = gradloc.Watcher(model, gradloc.Settings(**settings)), []
    torch.manual_seed(dist.get_rank())

    def log_probs(ids):
        return model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    for step in (1, 2, 3):
        for micro_batch in range(2):
            ids, advantages = torch.randint(50, (4, 25)).to(device()), torch.randn(4, 24).to(device())
            if (step, micro_batch, dist.get_rank()) == (2, 0, 1):
                advantages[3, 7] = 0 if detach else 5000
            batch = gradloc.MicroBatch(input_ids=ids, weights=torch.full_like(advantages, 1 / 192))
            with model.no_sync() if wrapper.startswith("DDP") and micro_batch == 0 else contextlib.nullcontext():
                (watcher.record(partial(log_probs, ids), batch) * advantages * batch.weights).sum().backward()
        outcomes.append(watcher.finish_step(step))
        optimizer.step()
        optimizer.zero_grad(set_to_none="views" not in wrapper)
        watcher.finish_batch()
    return digest([*model.parameters(), *model.buffers(), torch.get_rng_state()]), outcomes, list(model.parameters())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_culprit_is_found_and_training_is_unchanged(ranks, wrapper, tmp_path):
    def compare():
        ours, outcomes, _ = train(wrapper, {"grad_norm_threshold": 30.0, "bisect_dump_dir": tmp_path})
        return ours == train(wrapper, {})[0], outcomes

    (first, outcomes), (second, others) = ranks(2, compare)
    assert first and second and outcomes == others
    assert [outcome.spike for outcome in outcomes] == [False, True, False]
    record = json.loads(outcomes[1].record.read_text())
    assert [(each["rank"], each["row"], each["position"]) for each in record["culprits"]] == [(1, 3, 7)]
    assert record["probes"] == 1


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_drop_takes_the_step_without_the_culprit(ranks, wrapper, tmp_path):
    def compare():
        ours = train(wrapper, {"grad_norm_threshold": 30.0, "bisect_dump_dir": tmp_path, "on_spike": "drop"})[2]
        # Not bit for bit: a replay reduces every micro-batch, which `no_sync` does not.
        torch.testing.assert_close(ours, train(wrapper, {}, detach=True)[2], rtol=0, atol=1e-6)
        return True

    assert ranks(2, compare) == [True, True]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"weights": torch.ones(2, 4)}, "shape of the log-probs"),
        ({"advantages": torch.ones(2)}, "shape of `advantages`"),
        ({"input_ids": torch.ones(2, 2)}, "prompt and then the response"),
        ({"rows": [0]}, "`rows` has 1 entries"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(fields, words):
    watcher = gradloc.Watcher(nn.Linear(1, 1), gradloc.Settings(spike_detection=True))
    batch = gradloc.MicroBatch(**{"input_ids": torch.ones(2, 5), "weights": torch.ones(2, 3), **fields})
    with pytest.raises(ValueError, match=words):
        watcher.record(lambda: torch.zeros(2, 3), batch)


def test_a_step_with_no_micro_batch_is_refused():
    with pytest.raises(RuntimeError, match="Watcher.record"):
        gradloc.Watcher(nn.Linear(1, 1), gradloc.Settings(spike_detection=True)).finish_step(1)

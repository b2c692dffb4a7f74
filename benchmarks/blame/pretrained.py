"""On the pretrained model: the effects against an oracle, and one run with a wrong answer key."""

import copy
import json
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradloc
from gradloc._probe.sweep import Sweep
from gradloc._tools.demo.cases.ranks import run_on_ranks
from gradloc._tools.demo.task import pretrained_model
from gradloc._tools.report.effects import on_targets
from gradloc._tools.report.load import load

from ..study.pretrained import Sums
from .arms import WrongKey
from .training import Size, scores

_ROWS, _WIDTH = 2, 20  # on each rank, in the batch and in the target
_TIMEOUT = 1800


def oracle():
    """Two FSDP2 ranks in bfloat16, against a float32 backward pass for each token."""
    with tempfile.TemporaryDirectory() as folder:
        run_on_ranks(2, partial(_against_oracle, Path(folder)), timeout=_TIMEOUT)
        return json.loads(Path(folder, "result.json").read_text())


def _against_oracle(folder):
    torch.manual_seed(rank := dist.get_rank())
    plain = AutoModelForCausalLM.from_pretrained(pretrained_model()).float().eval()
    tokenizer = AutoTokenizer.from_pretrained(pretrained_model())

    def sampled(first, second):
        prompt = torch.tensor([tokenizer.encode(f"Q: What is {first} + {second}? Explain.\nA:")] * _ROWS)
        length = {"min_new_tokens": _WIDTH, "max_new_tokens": _WIDTH}
        return plain.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=True, top_k=0, **length)

    def log_probs(model, ids):
        return scores(model, ids, torch.ones_like(ids), _WIDTH)[0]

    ids, held_out = sampled(17 + rank, 25), sampled(31 + rank, 12)
    weights, advantages = torch.full((_ROWS, _WIDTH), 1 / _ROWS / _WIDTH), torch.tensor([[1.0], [-1.0]])
    model, policy = copy.deepcopy(plain), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    watcher = gradloc.Watcher(model, gradloc.Settings(blame_every=1, bisect_dump_dir=folder))
    watcher.add_target("held out", lambda: log_probs(model, held_out).mean())
    batch = gradloc.MicroBatch(input_ids=ids, weights=weights)
    (-weights * advantages * watcher.record(partial(log_probs, model, ids), batch)).sum().backward()
    toward, sweeps = Sweep.toward, []
    with mock.patch.object(Sweep, "toward", lambda *args: sweeps.append(toward(*args)) or sweeps[-1]):
        watcher.finish_step(1)
    [(swept, _)] = sweeps

    parameters = list(plain.parameters())
    target = torch.autograd.grad(log_probs(plain, held_out).mean() / 2, parameters)
    for each in target:
        dist.all_reduce(each)
    slopes = []
    for output in (each for row in ids for each in log_probs(plain, row[None])[0]):
        own = torch.autograd.grad(output, parameters, retain_graph=True)
        slopes.append(sum(float(a.flatten() @ b.flatten()) for a, b in zip(own, target, strict=True)))
    both = [None, None]
    exact = (weights * advantages / 2).flatten() * torch.tensor(slopes)
    dist.all_gather_object(both, torch.stack([swept.shares[0]["policy"].flatten().float(), exact]))
    measured, exact = both = torch.cat(both, dim=1)
    result = {"tokens": len(exact), "correlation": float(torch.corrcoef(both)[0, 1]), "passes": swept.passes}
    result |= {"error": float((measured - exact).norm() / exact.norm()), "stated error": swept.error}
    if rank == 0:
        Path(folder, "result.json").write_text(json.dumps(result))


class _OneTooMany(WrongKey):
    def by_wrong_key(self, rollout):
        return self.task.reward(rollout.prompts, rollout.responses, off_by=1)


def pretrained():
    size = Size(pool=64, prompts=16, steps=8, held_out=16, scored=8)
    with tempfile.TemporaryDirectory() as folder:
        _OneTooMany(Sums(), 100, size).train(Path(folder))
        target = on_targets(load(folder))["validation"]
    sources = {each.label: [each.effect, each.error] for each in target.facets["data_source"]}
    return {"findings": target.findings(), "effect and error": sources}

"""Spikes that look like the fault of another link: a device, a layer or an attention kernel. All are planted."""

import json
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import gradloc

VOCABULARY, ROWS, PROMPT, WIDTH, MARK = 24, 8, 3, 10, 23


class Loop:
    """Two micro-batches on each rank. A test changes their tensors, or the logits, before `step`."""

    def __init__(self, folder, *, distributed=False, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.1, **sizes))
        self.wrapped = nn.parallel.DistributedDataParallel(self.model) if distributed else self.model
        settings = {"grad_norm_threshold": 20.0, "bisect_dump_dir": folder} | settings
        self.watcher = gradloc.Watcher(self.wrapped, gradloc.Settings(**settings))
        torch.manual_seed(1 + (dist.get_rank() if distributed else 0))
        self.ids = torch.randint(MARK, (2, ROWS, PROMPT + WIDTH))
        self.advantages = torch.randn(2, ROWS, 1).sign().repeat(1, 1, WIDTH)
        self.gaps = torch.zeros(2, ROWS, WIDTH)
        self.on_logits, self.entropy = lambda logits, ids: logits, None

    def forward(self, ids):
        every = self.on_logits(self.wrapped(ids, use_cache=False).logits, ids)[:, PROMPT - 1 : -1].log_softmax(-1)
        log_probs = every.gather(-1, ids[:, PROMPT:, None])[..., 0]
        return (log_probs, self.entropy(every)) if self.entropy else (log_probs,)

    def step(self):
        weights = torch.full((ROWS, WIDTH), 1 / 2 / ROWS / WIDTH)
        for ids, advantages, gaps in zip(self.ids, self.advantages, self.gaps, strict=True):
            with torch.no_grad():
                old = self.forward(ids)[0]
            importance = gaps.clamp(max=20).exp()
            evidence = {"old_log_probs": old, "rollout_log_probs": old - gaps, "importance_weights": importance}
            batch = gradloc.MicroBatch(input_ids=ids, weights=weights, advantages=advantages, **evidence)
            log_probs, *entropy = self.watcher.record(partial(self.forward, ids), batch)
            (-weights * (advantages * importance * log_probs + 0.01 * sum(entropy))).sum().backward()
        outcome = self.watcher.finish_step(1)
        return outcome.record and json.loads(outcome.record.read_text())


def test_a_rollout_log_prob_of_minus_infinity_is_a_token_mismatch(tmp_path):
    loop = Loop(tmp_path)
    loop.gaps[1, 2, 5] = math.inf
    record = loop.step()
    assert [(each["row"], each["position"]) for each in record["culprits"]] == [(ROWS + 2, 5)]
    assert record["cause"] == "token_mismatch" and "minus infinity" in record["explanation"]


@pytest.mark.parametrize(
    "entropy",
    [lambda every: -(every.exp() * every).sum(-1), lambda every: -(every.exp() * every).nansum(-1)],
    ids=["its value", "only its derivative"],
)
@pytest.mark.parametrize("rows", [1, ROWS])
def test_logits_of_minus_infinity_under_an_entropy_bonus_are_traced_to_that_term(tmp_path, entropy, rows):
    loop, banned = Loop(tmp_path), torch.zeros(ROWS, 1, VOCABULARY)
    banned[:rows, :, MARK] = -math.inf
    loop.on_logits, loop.entropy = lambda logits, ids: logits + banned, entropy
    record = loop.step()
    assert record["cause"] == "nonfinite" and "entropy term" in record["explanation"]
    assert "minus infinity" in record["advice"]["text"]


def _nan_forward(logits, marked):
    return logits * torch.where(marked, math.nan, 1)


def _nan_backward(logits, marked, factor=math.nan):
    if logits.requires_grad:
        logits.register_hook(lambda grad: torch.where(marked, grad * factor, grad))
    return logits


def _overflow_backward(logits, marked):
    return _nan_backward(_nan_backward(logits, marked, 1e30), marked, 1e30)


@pytest.mark.parametrize("spoil", [_nan_forward, _nan_backward, _overflow_backward])
def test_a_nan_in_a_row_and_in_its_many_copies_blames_those_rows(tmp_path, spoil):
    loop = Loop(tmp_path, max_culprits=4)
    loop.ids[0, 0, PROMPT + 2] = MARK
    loop.ids[:, :5] = loop.ids[0, 0].clone()
    loop.on_logits = lambda logits, ids: spoil(logits, (ids == MARK)[..., None])
    record = loop.step()
    assert (record["verdict"], record["cause"]) == ("sequence", "nonfinite")
    assert {each["row"] for each in record["sequences"]} == {*range(5), *range(ROWS, ROWS + 5)}


def _flaky_device(folder, wrong_pass):
    loop, passes = Loop(folder, distributed=True), iter(range(10_000))
    lane = torch.where(torch.arange(32) == 3, 4096.0, 1.0)

    def corrupt(_, args, __):
        if dist.get_rank() == 1 and args[0].requires_grad:
            args[0].register_hook(lambda grad: grad * lane if next(passes) % 5 == wrong_pass else grad)

    loop.model.model.layers[1].mlp.down_proj.register_forward_hook(corrupt)
    record = loop.step()
    if dist.get_rank() == 0:
        assert record["cause"] == "one_rank" and "rank 1" in record["explanation"], record["explanation"]


@pytest.mark.parametrize("wrong_pass", [0, 1])
def test_a_rank_is_named_although_only_one_backward_pass_in_five_is_wrong(ranks, tmp_path, wrong_pass):
    ranks(2, _flaky_device, tmp_path, wrong_pass)


def _loud_rows(folder, data):
    loop = Loop(folder, distributed=True)
    if dist.get_rank() == 1:
        loop.on_logits = lambda logits, ids: _nan_backward(logits, torch.tensor(True), 300)
        if data == "one prompt":
            loop.ids[:, :, :PROMPT] = loop.ids[0, 0, :PROMPT].clone()
        if data == "rows that the engine saw otherwise":
            loop.gaps -= 0.5
    record = loop.step()
    if dist.get_rank() == 0:
        assert (record["cause"] == "one_rank") == (data == "sound"), record["explanation"]


@pytest.mark.parametrize("data", ["sound", "one prompt", "rows that the engine saw otherwise"])
def test_a_rank_is_blamed_only_once_its_data_is_ruled_out(ranks, tmp_path, data):
    ranks(2, _loud_rows, tmp_path, data)

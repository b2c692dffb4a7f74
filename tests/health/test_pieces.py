"""How the sums are taken: in bounded pieces, as micro-batches arrive, and by label across ranks."""

import gc
import random
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradloc
from gradloc._measure.labels import LabelTable, read_labels
from gradloc._measure.tally import Tally

PIECE = 1024


class Loop:
    def __init__(self, folder):
        self.model = nn.Embedding(10, 1)
        self.watcher = gradloc.Watcher(self.model, gradloc.Settings(grad_norm_threshold=1e9, bisect_dump_dir=folder))

    def forward(self, ids):
        return -self.model(ids)[..., 0].square()

    def backward(self, rows, width):
        ids, ones = torch.randint(10, (rows, width)), torch.ones(rows, width)
        evidence = {"advantages": ones, "old_log_probs": -ones, "rollout_log_probs": -2 * ones, "attention_mask": ones}
        batch = gradloc.MicroBatch(input_ids=ids, weights=ones, groups=[0] * rows, rewards=ones[:, 0], **evidence)
        self.watcher.record(partial(self.forward, ids), batch).sum().backward()
        return weakref.ref(batch)


class LargestFloat64(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        # The collective's flat vector is left out. It is bounded, but its kept responses vary with the rows.
        if getattr(result, "dtype", None) == torch.float64 and result.dim() > 1:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("gradloc._measure.reduction.PIECE", PIECE)


@pytest.mark.parametrize("shape", [(1, 8 * PIECE), (32, PIECE // 4), (2 * PIECE, 1)], ids=str)
def test_no_temporary_grows_with_a_micro_batch(tmp_path, shape):
    def largest(rows, width):
        loop = Loop(tmp_path)
        with LargestFloat64() as seen:
            loop.backward(rows, width)
            assert loop.watcher.finish_step(1).measured
        return seen.elements

    assert largest(*shape) == largest(1, PIECE)


def test_a_micro_batch_is_summed_once_as_it_arrives_and_small_ones_together(tmp_path):
    loop = Loop(tmp_path)
    with mock.patch.object(Tally, "add", autospec=True, side_effect=Tally.add) as add:
        for step, (width, after_each) in enumerate([(PIECE, [1, 2, 3, 4]), (PIECE // 5, [0, 0, 1, 1])], start=1):
            add.reset_mock()
            blocks = [loop.backward(1, width) and add.call_count / 2 for _ in range(4)]  # the trigger's, and health's
            loop.watcher.finish_step(step)
            assert (blocks, add.call_count / 2) == (after_each, 4 if width == PIECE else 2)
            loop.watcher.finish_batch()


def test_a_finished_step_keeps_no_micro_batch(tmp_path):
    loop = Loop(tmp_path)
    gc.disable()
    try:
        batches = [loop.backward(1, width) for width in (2 * PIECE, 5)]
        loop.watcher.finish_step(1)
        assert [each() for each in batches] == [None, None]
    finally:
        gc.enable()


def added(by_rank, salt):
    vector = 0
    for labels in by_rank:
        table = LabelTable(1, salt, torch.device("cpu"))
        for label, value in labels:
            table.add([label], torch.tensor([[value]], dtype=torch.float64))
        vector += table.vector()
    return {label: sums[0] for label, sums in read_labels(vector.tolist()).items()}


def test_ranks_that_see_different_labels_get_each_labels_sums():
    long = "é" * 50
    found = added([[("math", 1), ("", 2), ("math", 4)], [], [("math", 8), (long + "a", 16), (long + "b", 32)]], 0)
    assert (found.pop("math"), found.pop("")) == (13, 2)
    assert sorted(found.values()) == [16, 32] and all(label.startswith(long[:20]) for label in found)


def test_among_many_labels_none_is_mixed_up_and_none_is_lost_for_good():
    generator, values = random.Random(0), {f"source {index}": index + 1.0 for index in range(50)}
    steps = [added([generator.sample(list(values.items()), 50) for _ in range(2)], salt) for salt in range(6)]
    assert all(total == 2 * values[label] for step in steps for label, total in step.items())
    assert set().union(*steps) == set(values) and sum(map(len, steps)) > 0.85 * 6 * 50

"""However a forward pass gets at its state, extra passes see the recorded draws and leave that state as it was."""

import math
import random
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.small_loop import SmallLoop, gradient
from torch import nn

DATA = [[{"ids": [index]} for index in range(100)] for _ in range(40)]


def a_bound_method(_):
    draw = random.Random(0).random
    return lambda hidden: hidden * (0.5 + draw()), draw


def a_bound_method_of_numpy(_):
    draw = np.random.default_rng(0).random
    return lambda hidden: hidden * (0.5 + draw()), draw


def a_python_generator(_):
    def factors(source):
        while True:
            yield 0.5 + source.random()

    draws = factors(random.Random(0))
    return lambda hidden: hidden * next(draws), draws.__next__


def a_thread_local(_):
    held = threading.local()
    held.source = random.Random(0)
    return lambda hidden: hidden * (0.5 + held.source.random()), held.source.random


def a_forward_hook(model):
    source = random.Random(0)
    model.inner0.register_forward_hook(lambda _, __, output: output * (0.5 + source.random()))
    return torch.clone, source.random


def a_gradient_hook(model):
    source = random.Random(0)
    model.head.weight.register_hook(lambda grad: grad * (0.5 + source.random()))
    return torch.clone, source.random


def one_made_on_first_use(_):
    held = SimpleNamespace(source=None)

    def noisy(hidden):
        held.source = held.source or random.Random(0)
        return hidden * (0.5 + held.source.random())

    return noisy, lambda: held.source.random()


def one_beside_more_data_than_a_walk_reads(_):
    held = SimpleNamespace(data=DATA, inner=SimpleNamespace(sources=[random.Random(0)]))
    return lambda hidden: held.data and hidden * (0.5 + held.inner.sources[0].random()), held.inner.sources[0].random


@pytest.mark.parametrize(
    "way",
    [
        *(a_bound_method, a_bound_method_of_numpy, a_python_generator, a_thread_local, a_forward_hook),
        *(a_gradient_hook, one_made_on_first_use, one_beside_more_data_than_a_walk_reads),
    ],
)
def test_drop_replays_the_draws_of(tmp_path, way):
    def second_step(folder, size):
        loop = SmallLoop(folder, size=size, on_spike="drop")
        loop.on_hidden, draw = way(loop.model)
        spiked, loop.advantages = loop.advantages, torch.ones_like(loop.advantages)
        for step in (1, 2):
            loop.model.zero_grad()
            loop.backward()
            assert not folder or loop.finish(step)[0].apply
            loop.advantages = spiked
        return gradient(loop.model), draw()

    torch.testing.assert_close(second_step(tmp_path, math.nan), second_step(None, 0))


@dataclass(slots=True)
class WithSlots:
    total: torch.Tensor


class Statistics(nn.Module):
    """Each way to keep a number up to date. None changes what the pass returns."""

    of_class = torch.zeros(())

    def __init__(self):
        super().__init__()
        self.steps, self.items, self.slotted = 0, [torch.zeros(())], WithSlots(torch.zeros(()))
        self.plain = SimpleNamespace(mean=0.0, sums=np.zeros(2), counts=np.zeros(2), by_name={"entropy": 0.0})
        self.scripted, self.never_called = torch.jit.script(nn.BatchNorm1d(24)), nn.LazyBatchNorm1d()
        self.register_buffer("queue", torch.zeros(1))
        self.register_buffer("expanded", torch.ones(1).expand(4, 4))

    def forward(self, hidden):
        self.steps += 1
        self.items[0], self.slotted.total = self.items[0] + 1, self.slotted.total + 1
        Statistics.of_class = Statistics.of_class + 1
        self.plain.mean = 0.9 * self.plain.mean + 1
        self.plain.sums += 1
        self.plain.counts[0] += 1
        self.plain.by_name["entropy"] += 1
        self.queue.data = torch.cat([self.queue, torch.ones(1)])
        with torch.no_grad():
            self.scripted(hidden)
        return hidden

    def state(self):
        tensors = [self.items[0], self.slotted.total, self.of_class, self.queue, *self.scripted.buffers()]
        return [self.steps, repr(self.plain), *(each.tolist() for each in tensors)]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("search", [{}, {"size": 1.0, "grad_norm_threshold": 1e-3}], ids=["probes", "sweep"])
def test_no_statistic_keeps_a_trace(tmp_path, search):
    loop = SmallLoop(tmp_path, statistics := Statistics(), **search).backward()
    before, record = statistics.state(), loop.finish()[1]
    assert record["reason"] is None and record["probes"] + record["sweeps"]
    assert statistics.state() == before


def test_what_another_thread_writes_meanwhile_stays(tmp_path):
    shared = SimpleNamespace(temperature=1.0, rewards=np.zeros(2))
    turns = threading.Barrier(2, timeout=30)

    def rollouts():
        turns.wait()
        shared.temperature, shared.rewards[0] = 2.0, 1
        turns.wait()

    def reads(hidden):
        while waits:
            waits.pop()()
        return hidden + 0 * (shared.temperature + shared.rewards[0])

    waits = []
    loop = SmallLoop(tmp_path, reads).backward()
    waits += [turns.wait] * 2
    threading.Thread(target=rollouts).start()
    assert loop.finish()[1]["probes"] and (shared.temperature, shared.rewards[0]) == (2, 1)


@pytest.mark.slow
def test_searches_do_not_use_up_a_compiled_functions_recompilations(tmp_path):
    graphs = []
    compiled = torch.compile(lambda hidden: hidden.sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    loop = SmallLoop(tmp_path, compiled, on_spike="stop")
    for step in (1, 2, 3):
        assert loop.backward().finish(step)[1]["probes"]
        loop.model.zero_grad()
    assert len(graphs) == 1

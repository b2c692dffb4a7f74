"""Extra passes leave no trace in tensors or generators, see the recorded draws, and blame nothing if they cannot."""

import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.small_loop import CULPRIT, WRAPPERS, SmallLoop, flat, gradient, wrapped
from torch import nn
from torch.utils.checkpoint import checkpoint

# With the first a probe finds the culprit. With the second every step is a spike, and is swept.
SEARCHES = {"probes": {}, "sweep": {"size": 1.0, "grad_norm_threshold": 1e-3}}
_GLOBAL = np.random.RandomState()


def a_source(name):
    """A function that draws a seed, from a generator that begins in the same state each time."""
    random.seed(1), np.random.seed(1), _GLOBAL.seed(1)
    held = SimpleNamespace(python=random.Random(1), by_key={"numpy": np.random.default_rng(1)})
    of_torch = torch.Generator().manual_seed(1)
    return {
        "random": lambda: random.randrange(1000),
        "numpy.random": lambda: np.random.randint(1000),
        "an attribute": lambda: held.python.randrange(1000),
        "a dictionary": lambda: held.by_key["numpy"].integers(1000),
        "a global": lambda: _GLOBAL.randint(1000),
        "a closure": lambda: torch.randint(1000, (), generator=of_torch),
    }[name]


def noise(draw, size, where="forward"):
    def noisy(values):
        return values * (1 + size * torch.randn(values.shape, generator=torch.Generator().manual_seed(int(draw()))))

    def in_backward(hidden):
        if hidden.requires_grad:
            hidden.register_hook(noisy)
        return hidden

    return noisy if where == "forward" else in_backward


@pytest.mark.parametrize("name", ["random", "numpy.random", "an attribute", "a dictionary", "a global", "a closure"])
def test_a_replay_sees_the_recorded_draws_and_moves_no_generator(tmp_path, name):
    loop = SmallLoop(tmp_path, noise(draw := a_source(name), 0.5), size=math.nan, on_spike="drop").backward()
    assert loop.finish()[0].apply
    following = [int(draw()) for _ in range(3)]
    oracle = SmallLoop(None, noise(draw := a_source(name), 0.5), size=0).backward()
    assert following == [int(draw()) for _ in range(3)]
    torch.testing.assert_close(gradient(loop.model), gradient(oracle.model))


def test_a_generator_that_no_walk_finds_is_put_back_too(tmp_path):
    generator = torch.Generator()
    hidden_away = itertools.repeat(generator)
    loop = SmallLoop(tmp_path, noise(lambda: torch.randint(9, (), generator=next(hidden_away)), 1e-3)).backward()
    before = generator.get_state()
    assert loop.finish()[1]["probes"] and torch.equal(generator.get_state(), before)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("size", [5e3, 1e8, math.nan])
def test_passes_that_cannot_be_repeated_blame_and_drop_nothing(tmp_path, size, where):
    loop = SmallLoop(tmp_path, noise(itertools.count().__next__, 0.5, where), size=size, on_spike="drop").backward()
    outcome, record = loop.finish()
    assert (outcome.apply, record["reason"], record["culprits"]) == (False, "not_replayable", [])


@pytest.mark.parametrize(("size", "on_spike"), [(5e3, "report"), (math.nan, "drop")])
def test_small_noise_costs_no_pass(tmp_path, size, on_spike):
    def passes(amount):
        loop = SmallLoop(tmp_path, noise(itertools.count().__next__, amount), size=size, on_spike=on_spike)
        outcome, record = loop.backward().finish()
        assert [each["position"] for each in record["culprits"]] == [CULPRIT[2]]
        return record["probes"], record["replay_passes"], record["remedy"]

    assert passes(0.01)[:2] == passes(0)[:2]


class Stateful:
    """Each way in which a forward pass can change a tensor. None of them changes what it returns."""

    def __init__(self):
        self.norm, self.table = nn.BatchNorm1d(24), nn.Embedding(4, 4, max_norm=0.1)
        self.scale, self.hidden_weight = torch.ones(16, requires_grad=True), torch.ones(16, requires_grad=True)
        self.teacher, self.counts, self.in_hook = nn.Parameter(torch.zeros(())), torch.zeros(3), torch.zeros(())
        self.total, self.average, self.swapped = torch.zeros(()), torch.zeros(()), torch.zeros(())
        self.unnamed = itertools.repeat(torch.zeros(()))
        self.scale.register_hook(lambda grad: grad + 0 * self.in_hook.add_(1))

    def __call__(self, hidden):
        with torch.no_grad():
            self.norm(hidden), self.teacher.lerp_(hidden.mean(), 0.1), next(self.unnamed).add_(1)
            self.table.weight.mul_(2), self.table(torch.arange(4))
        self.counts[1] += 1
        torch.add(self.total, 1, out=self.total)
        self.average, self.swapped.data = 0.9 * self.average + 1, self.swapped + 1
        return checkpoint(lambda each: each * self.hidden_weight, hidden * self.scale, use_reentrant=True)

    def state(self):
        plain = [self.teacher, self.counts, self.in_hook, self.total, self.average, self.swapped, next(self.unnamed)]
        return flat([*plain, *self.norm.buffers(), self.table.weight, self.scale.grad, self.hidden_weight.grad])


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("search", SEARCHES)
def test_no_tensor_keeps_a_trace(tmp_path, search):
    loop = SmallLoop(tmp_path, stateful := Stateful(), step_size_pass=True, **SEARCHES[search]).backward()
    before = stateful.state(), gradient(loop.model)
    record = loop.finish()[1]
    loop.watcher.finish_batch()
    assert record["reason"] is None and record["probes"] + record["sweeps"]
    assert torch.equal(stateful.state(), before[0]) and torch.equal(gradient(loop.model), before[1])


def with_a_head(folder, wrapper, settings):
    def train(folder, **settings):
        torch.manual_seed(5)
        head = wrapped(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), wrapper)
        loop, gradients = SmallLoop(folder, head, wrapper=wrapper, **settings), []
        for step in (1, 2):
            loop.backward()
            assert not folder or ((outcome := loop.watcher.finish_step(step)).spike and outcome.apply)
            gradients.append(gradient(loop.model, head))
            loop.update(), torch.optim.SGD(head.parameters(), lr=1e-4).step(), head.zero_grad()
        return flat(gradients)

    size = 0 if "on_spike" in settings else settings.get("size", 5e3)
    ours, oracle = train(folder, **settings), train(None, size=size)
    return float(torch.dist(ours, oracle) / oracle.norm())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_distributed_module_outside_the_watched_one(ranks, tmp_path, wrapper):
    for settings in SEARCHES.values():
        assert ranks(2, with_a_head, tmp_path, wrapper, settings, timeout=60) == [0, 0]
    assert max(ranks(2, with_a_head, tmp_path, wrapper, {"size": math.nan, "on_spike": "drop"}, timeout=60)) < 1e-5


def with_a_borrowed_graph(folder, wrapper):
    def train(folder):
        base = torch.zeros(16, requires_grad=True)
        loop, records = SmallLoop(folder, wrapper=wrapper), []
        loop.ids, loop.advantages = loop.ids[1:], loop.advantages[1:]
        for step in (1, 2):
            loop.on_hidden = base.exp().mul
            loop.backward()
            records += [loop.finish(step)[1]] if folder else []
            loop.update()
        return flat([*loop.model.parameters(), base.grad]), records

    (ours, records), (stock, _) = train(folder), train(None)
    return torch.equal(ours, stock), records


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_forward_that_uses_a_freed_graph_is_told_so_and_trains_on(ranks, tmp_path, wrapper):
    for identical, records in ranks(2, with_a_borrowed_graph, tmp_path, wrapper, timeout=60):
        assert identical and [each["reason"] for each in records] == ["not_replayable"] * 2
        assert "compute that inside" in records[0]["explanation"]

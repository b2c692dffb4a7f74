"""How many model passes each kind of spike takes, over many layouts of a synthetic batch."""

import math
from statistics import median

import pytest
from support import scenes
from support.synthetic import Batch, Layout, investigate


def name(function):
    return function.__name__


def passes(batch, finding):
    """Without one replay of the remainder, which bfloat16 needs behind a spike of over 30 times the limit."""
    replayed = any(step.level == "remainder" for step in finding.path)
    assert batch.bf16 or not replayed
    return finding.passes - replayed * batch.layout.micro_batches


def test_one_culprit_takes_one_pass():
    for seed in range(150):
        batch = scenes.any_batch(seed)
        planted = scenes.one_culprit(batch)
        finding, _ = investigate(batch)
        assert (list(finding.culprits), finding.passes) == (planted, 1), seed


def test_one_culprit_takes_one_pass_among_a_million_tokens_on_1024_ranks():
    batch = Batch(Layout(micro_batches=4, ranks=1024, rows=1, length=280), seed=0, bf16=True, signal=False)
    culprit = batch.weigh_token(29)
    finding, _ = investigate(batch)
    assert batch.size > 10**6
    assert (list(finding.culprits), finding.passes) == ([culprit], 1)


def test_a_larger_weight_on_a_nearly_certain_token_costs_nothing():
    for seed in range(30):
        batch = scenes.any_batch(seed)
        planted = scenes.one_culprit(batch)
        batch.loads[batch.row_of(batch.weigh_token(0.01))] = 10 * batch.loads.max()
        finding, _ = investigate(batch)
        assert (list(finding.culprits), finding.passes) == (planted, 1), seed


@pytest.mark.parametrize("plant", [scenes.several_culprits, scenes.small_culprits], ids=name)
def test_each_culprit_takes_at_most_two_passes(plant):
    counts = set()
    for seed, batch, planted, _ in scenes.clear_spikes(plant, range(60)):
        finding, _ = investigate(batch)
        assert finding.verdict == "tokens" and finding.passes <= 2 * len(planted), seed
        counts.add(len(planted))
    assert 16 in counts


def test_a_small_culprit_behind_a_huge_one_adds_one_replay():
    for seed, batch, _, _ in scenes.clear_spikes(scenes.small_behind_large, range(40)):
        finding, _ = investigate(batch)
        assert finding.passes <= 2 * 2 + batch.layout.micro_batches, seed


def test_one_row_takes_at_most_four_passes():
    cases = list(scenes.clear_spikes(scenes.one_row, range(100), "sequence"))
    assert len(cases) > 40
    for seed, batch, planted, _ in cases:
        finding, _ = investigate(batch)
        assert list(finding.sequences) == planted and passes(batch, finding) <= 4, seed


@pytest.mark.parametrize("plant", [scenes.diffuse, scenes.diffuse_alike], ids=name)
def test_a_diffuse_spike_takes_at_most_eight_passes(plant):
    """Among a few hundred tokens, single ones hold so much of any spike that it can take more to rule them out."""
    cases = [case for case in scenes.clear_spikes(plant, range(100), "diffuse") if case[1].size >= 1000]
    assert len(cases) > 40
    for seed, batch, _, _ in cases:
        finding, _ = investigate(batch)
        assert finding.verdict == "diffuse" and finding.passes <= 8, seed


@pytest.mark.parametrize("signal", [True, False], ids=["with the input signal", "without"])
def test_a_culprit_that_the_weights_do_not_show(signal):
    counts = []
    for seed in range(60):
        batch = scenes.any_batch(seed, signal=signal)
        planted = scenes.hidden_culprit(batch)
        finding, _ = investigate(batch)
        assert list(finding.culprits) == planted and finding.passes <= math.log2(batch.size) + 4, seed
        counts.append(finding.passes)
    assert not signal or median(counts) <= 4


def test_a_bad_input_takes_two_passes():
    for seed in range(40):
        batch = scenes.any_batch(seed, signal=True)
        row, position = batch.break_input(scenes.between(batch, 2, 29))
        finding, _ = investigate(batch)
        assert [inputs for inputs, _ in finding.inputs] == [{row: (position,)}], seed
        assert (finding.verdict, finding.passes) == ("input", 2), seed


def test_a_spike_that_does_not_replay_takes_each_micro_batch_once():
    for seed in range(40):
        batch = scenes.any_batch(seed)
        batch.glitch = scenes.between(batch, 1, 1000) * batch.limit
        finding, _ = investigate(batch)
        assert (finding.verdict, finding.reason, finding.blamed) == ("unattributed", "not_reproducible", ()), seed
        assert finding.passes <= 4 + batch.layout.micro_batches, seed


def test_running_norms_that_point_elsewhere_add_each_micro_batch_once():
    for seed in range(40):
        batch = scenes.any_batch(seed, signal=False)
        planted = scenes.hidden_culprit(batch)
        batch.reorder_growth = lambda growth: growth[1:] + growth[:1]
        finding, _ = investigate(batch)
        assert list(finding.culprits) == planted, seed
        assert finding.passes <= math.log2(batch.size) + 4 + batch.layout.micro_batches, seed


@pytest.mark.parametrize("lie", scenes.LIES, ids=name)
@pytest.mark.parametrize(
    ("plant", "seeds"),
    [
        (scenes.one_culprit, 16),
        (scenes.several_culprits, 4),
        (scenes.one_row, 6),
        (scenes.several_rows, 4),
        (scenes.diffuse, 6),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_prior_gives_the_same_answer_in_at_most_twice_the_passes_of_bisection(plant, seeds, lie):
    first = 1000 * (1 + scenes.LIES.index(lie))
    for seed, batch, _, oracle in scenes.clear_spikes(plant, range(first, first + seeds)):
        lie(batch)
        guided, bisected = (investigate(batch, guided=guided)[0] for guided in (True, False))
        assert oracle.objection(guided) is None and guided.verdict == bisected.verdict, seed
        assert guided.passes <= 2 * bisected.passes, seed

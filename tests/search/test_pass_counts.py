"""How many probes, sweeps and replays each kind of spike takes, over many layouts of a synthetic batch.

A synthetic estimate is the true norm with a random error, so these tests show what the search does with estimates of
that quality, and with wrong ones. How good real estimates are is for the tests on real models.
"""

import pytest
from support import scenes
from support.synthetic import Batch, Layout, begin, investigate, square

FAR_LARGER = [scenes.small_behind_large, scenes.culprit_in_a_collapse, scenes.hidden_culprits]


def name(function):
    return function.__name__


def blamed(finding):
    return len(finding.culprits) + len(finding.sequences)


@pytest.mark.parametrize("plant", [scenes.one_culprit, scenes.several_culprits], ids=name)
def test_each_large_weight_takes_one_pass_and_no_sweep(plant):
    for seed in range(60):
        batch = scenes.any_batch(seed)
        planted = plant(batch)
        finding, prober = investigate(batch)
        assert (set(finding.culprits), prober.passes, prober.sweeps) == (set(planted), len(planted), 0), seed


def test_a_larger_weight_on_a_nearly_certain_token_costs_nothing():
    for seed in range(30):
        batch = scenes.any_batch(seed)
        planted = scenes.one_culprit(batch)
        batch.weigh_token(0.01)
        finding, prober = investigate(batch)
        assert (list(finding.culprits), prober.passes) == (planted, 1), seed


def test_an_ordinary_twin_of_a_culprit_is_not_blamed_with_it():
    for seed in range(10):
        batch = Batch(Layout(2, 2, 1, 8), seed)
        culprit, twin = batch.weigh_token(20), batch.weigh_token(0.2)
        batch.twins.append([culprit, twin])
        finding, prober = investigate(batch)
        assert (list(finding.culprits), prober.passes) == ([culprit], 1), seed


def test_a_budget_that_ends_among_the_guesses_still_gives_a_sweep():
    batch = Batch(Layout(64, 1, 1, 24), seed=0)
    larger, _ = batch.cancel_pair(100)
    batch.shared[larger] *= 1.2
    batch.prior[larger] *= 1.2
    finding, prober = investigate(batch, budget=1)
    assert (finding.reason, prober.sweeps) == ("budget", 1)


@pytest.mark.parametrize("plant", scenes.SPIKES, ids=name)
def test_any_spike_takes_one_sweep_and_two_passes_beyond_what_it_blames(plant):
    for seed, batch, _, _ in scenes.clear_spikes(plant, range(30)):
        finding, prober = investigate(batch)
        assert prober.passes <= blamed(finding) + 2, seed
        assert prober.sweeps <= 1 + (plant in FAR_LARGER), seed


def test_guesses_that_do_not_stand_are_followed_by_a_sweep():
    findings = []
    for seed in range(60):
        batch = Batch(Layout(2, 2, 2, 24), seed, headroom=1.5, signal=False)
        for row in range(3):
            batch.prior[slice(*batch.span(batch.weigh_row(1.2, row)))] *= 5
        findings.append(investigate(batch))
    assert {prober.sweeps for finding, prober in findings if finding.verdict == "diffuse"} == {1}


def test_a_bad_input_takes_two_passes():
    for seed in range(40):
        batch = scenes.any_batch(seed, signal=True)
        row, position = batch.break_input(scenes.between(batch, 2, 29))
        finding, prober = investigate(batch)
        assert [inputs for inputs, _ in finding.inputs] == [{row: (position,)}], seed
        assert (finding.verdict, prober.passes, prober.sweeps) == ("input", 2, 0), seed


def test_a_spike_that_does_not_replay_takes_a_sweep_and_a_replay():
    for seed in range(40):
        batch = scenes.any_batch(seed)
        batch.glitch = scenes.between(batch, 1, 1000) * batch.limit
        finding, prober = investigate(batch)
        assert (finding.verdict, finding.reason, finding.blamed) == ("unattributed", "not_reproducible", ()), seed
        assert prober.passes <= 2 and (prober.sweeps, prober.replays) == (1, 1), seed


@pytest.mark.parametrize("lie", scenes.LIES, ids=name)
@pytest.mark.parametrize(
    "plant",
    [scenes.one_culprit, scenes.several_culprits, scenes.one_row, scenes.several_rows, scenes.diffuse],
    ids=name,
)
def test_a_wrong_estimate_gives_the_same_answer_within_the_same_bound(plant, lie):
    first = 1000 * (1 + scenes.LIES.index(lie))
    for seed, batch, _, oracle in scenes.clear_spikes(plant, range(first, first + 8)):
        lie(batch)
        finding, prober = investigate(batch)
        assert oracle.objection(finding) is None, seed
        assert prober.passes <= blamed(finding) + 2, seed


def test_three_culprits_in_one_short_row_are_blamed_one_by_one():
    for seed in range(10):
        batch = Batch(Layout(4, 2, 2, 7), seed)
        start, stop = max(map(batch.span, range(16)), key=lambda span: span[1] - span[0])
        batch.any_token = iter(range(start, stop)).__next__
        planted = [batch.weigh_token(20) for _ in range(3)]
        finding, prober = investigate(batch)
        assert (sorted(finding.culprits), prober.passes) == (planted, 3), seed


def test_an_estimate_that_is_a_little_too_low_still_saves_the_sweep():
    for seed in range(10):
        batch = Batch(Layout(4, 2, 2, 24), seed)
        culprit = batch.weigh_token(20)
        batch.prior[culprit] = 0
        batch.prior[culprit] = (0.7 * square(batch.prior)) ** 0.5
        finding, prober = investigate(batch)
        assert (list(finding.culprits), prober.passes, prober.sweeps) == ([culprit], 1, 0), seed


def test_a_replay_that_is_barely_off_spends_no_pass_on_the_noise():
    batch = Batch(Layout(4, 2, 2, 24), seed=0)
    batch.noise = 0.003
    search, prober = begin(batch)
    search.replay()
    assert (prober.replays, search.noise) == (1, None)

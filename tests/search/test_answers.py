"""The search against the definition of each verdict, on seeded synthetic spikes."""

import math

import pytest
from support import scenes
from support.synthetic import Batch, Layout, investigate, probe_passes
from support.synthetic_oracle import Oracle

from gradloc._search.selection import holds, select, select_tokens, size, without

SEEDS = 12


def name(function):
    return function.__name__


@pytest.mark.parametrize("plant", scenes.SPIKES, ids=name)
def test_both_searches_agree_with_brute_force(plant):
    cases = list(scenes.clear_spikes(plant, range(SEEDS)))
    assert len(cases) > SEEDS / 2
    for seed, batch, _, oracle in cases:
        for guided in (True, False):
            finding, prober = investigate(batch, guided=guided)
            assert oracle.objection(finding) is None, (seed, guided)
            assert finding.reason is None and probe_passes(finding) == prober.passes


@pytest.mark.parametrize(
    "plant",
    [scenes.several_culprits, scenes.hidden_culprits, scenes.small_behind_large, scenes.culprit_beside_cancelling_pair],
    ids=name,
)
def test_exactly_the_planted_tokens_are_blamed(plant):
    for seed, batch, planted, _ in scenes.clear_spikes(plant, range(100, 100 + SEEDS)):
        assert set(investigate(batch)[0].culprits) == set(planted), seed


@pytest.mark.parametrize("plant", scenes.SPIKES, ids=name)
def test_any_budget_is_kept_and_only_what_a_probe_confirmed_is_blamed(plant):
    """Borderline spikes and wrong priors too: these promises have no exceptions."""
    for seed, budget in enumerate([0, 1, 2, 3, 4, 6, 9, 14, 20, 30, 50, 128], start=200):
        batch = scenes.any_batch(seed, headroom=(1.2, 3)[seed % 2])
        plant(batch)
        if seed % 3 == 0:
            scenes.LIES[seed % len(scenes.LIES)](batch)
        finding, prober = investigate(batch, guided=seed % 4 > 0, budget=budget)
        oracle = Oracle(batch)
        assert probe_passes(finding) == prober.passes <= budget, seed
        assert budget or not (prober.sweeps or prober.replays)
        assert finding.reason is None or not finding.explained
        assert (finding.verdict in ("tokens", "sequence", "input")) == bool(finding.blamed)
        for token in finding.culprits:
            assert select_tokens([token]) in prober.probed, seed
            assert oracle.norms[token] > 0.98 * batch.tau, seed
        for row in finding.sequences:
            assert any(without(each, (batch.span(row),)) == () for each in prober.probed), seed
        blamed = [token for span in finding.blamed for token in range(*span)]
        assert not blamed or oracle.remainder(blamed) < oracle.norm, seed
        assert not finding.explained or oracle.share(blamed) > 0.49, seed
        assert not finding.explained or oracle.remainder(blamed) < 1.02 * batch.limit, seed


def test_twins_that_cancel_only_in_part_are_blamed_together():
    for seed in range(SEEDS):
        batch = Batch(Layout(4, 2, 2, 100), seed)
        pair = batch.cancel_pair(100)
        batch.shared[pair[0]] *= 1.2
        batch.prior[pair[0]] *= 1.2
        finding, _ = investigate(batch)
        assert (set(finding.culprits), finding.remainder_verdict) == (set(pair), "quiet"), seed


def test_a_budget_that_ends_among_the_culprits_keeps_the_confirmed_ones():
    batch = Batch(Layout(4, 2, 2, 100), seed=0)
    largest = [batch.weigh_token(multiple) for multiple in (25, 3, 3, 3)][0]
    finding, _ = investigate(batch, budget=2)
    assert (finding.verdict, finding.reason) == ("tokens", "budget")
    assert largest in finding.culprits


def test_rounding_does_not_pile_up_over_culprits_of_very_different_sizes():
    for seed in range(SEEDS):
        batch = Batch(Layout(4, 2, 2, 100), seed, bf16=True)
        planted = [batch.weigh_token(2000), batch.hide_token(100), batch.hide_token(3)]
        finding, _ = investigate(batch)
        assert set(finding.culprits) == set(planted), seed
        assert finding.remainder.norm == pytest.approx(Oracle(batch).remainder(planted), abs=0.15 * batch.limit)


@pytest.mark.parametrize("guided", [True, False])
def test_passes_that_differ_by_two_percent_do_not_turn_a_culprit_diffuse(guided):
    for seed in range(SEEDS):
        batch = Batch(Layout(4, 2, 2, 100), seed)
        batch.noise, planted = 0.02, batch.weigh_token(scenes.between(batch, 20, 2000))
        finding, _ = investigate(batch, guided=guided)
        assert (list(finding.culprits), finding.remainder_verdict) == ([planted], "quiet"), seed


def test_bisection_takes_the_same_path_whatever_the_estimates():
    for seed in range(SEEDS):
        batch = scenes.any_batch(seed)
        scenes.culprit_beside_cancelling_pair(batch)
        finding, prober = investigate(batch, guided=False)
        batch.prior, batch.twins, batch.signal = batch.prior[::-1], [], False
        assert investigate(batch, guided=False)[1].probed == prober.probed and finding.culprits, seed


def test_a_token_that_is_not_needed_is_not_blamed():
    for seed in range(SEEDS):
        batch = Batch(Layout(2, 2, 2, 100), seed, headroom=5, signal=False)
        batch.weigh_token(0.45)
        culprit = batch.hide_token(1.3)
        assert list(investigate(batch)[0].culprits) == [culprit], seed


def test_sets_of_spans_behave_like_sets_of_tokens():
    random = scenes.any_batch(0).random

    def tokens(selection):
        return {token for span in selection for token in range(*span)}

    for _ in range(200):
        first, second = ([tuple(span) for span in random.integers(0, 40, (6, 2)).tolist()] for _ in range(2))
        left = without(select(first), select(second))
        assert tokens(left) == tokens(first) - tokens(second) == {token for token in range(41) if holds(left, token)}
        assert size(left) == len(tokens(left))
        assert all(before[1] < after[0] for before, after in zip(left, left[1:], strict=False))


def test_a_batch_of_one_token_ends():
    batch = Batch(Layout(1, 1, 1, 1), seed=0)
    token = batch.weigh_token(math.pi)
    assert [list(investigate(batch, guided=guided)[0].culprits) for guided in (True, False)] == [[token], [token]]

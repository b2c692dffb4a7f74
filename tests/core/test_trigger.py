"""The trigger over whole runs of a toy policy, through the public API. All faults here are planted."""

import itertools
import math
import random

import pytest
import torch
from support.toy import ROWS, Toy

from gradloc._cli import main
from gradloc._settings import Settings
from gradloc._trigger.time_budget import TimeBudget


def warmed_up(folder, **settings):
    toy = Toy(folder, **settings)
    assert untouched(toy.run(20))
    return toy


def untouched(outcomes):
    return all(each.apply and not each.spike for each in outcomes)


def longest_loss(outcomes):
    return max(len(list(run)) * (not applied) for applied, run in itertools.groupby(each.apply for each in outcomes))


def test_a_fixed_threshold_is_the_published_rule(tmp_path):
    toy = Toy(tmp_path, grad_norm_threshold=640.0)
    toy.step()
    assert toy.metrics["gradloc/norm_threshold"] == pytest.approx(640 / math.sqrt(ROWS * 12))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nonfinite_norms_are_spikes_from_the_first_step(tmp_path, value):
    toy = Toy(tmp_path)
    assert toy.step(weight=value).spike and toy.metrics["gradloc/nonfinite"] == 1


def test_a_run_whose_nans_are_dropped_is_still_training(tmp_path):
    toy = Toy(tmp_path, always_search=10)
    assert all(each.spike and each.apply for each in toy.run(6, weight=math.nan))
    assert (toy.conclusion()["state"], toy.conclusion()["cause"]) == ("at_risk", "nonfinite")


@pytest.mark.parametrize("kind", ["gain", "advantage", "amplify", "corrupt"])
def test_a_tenfold_spike_is_caught_while_the_level_drifts_and_batches_vary(tmp_path, kind):
    toy, draw = Toy(tmp_path, bisect_budget_steps=0, on_spike="skip"), random.Random(0)
    assert untouched([toy.step(width=width) for width in [4, 12, 48] * 7])
    for index in range(20):
        usual = {"gain": 1.03**index, "width": draw.choice([4, 12, 48])}
        assert untouched(toy.run(2, **usual))
        assert not toy.step(**usual | {kind: 10 * usual.get(kind, 1)}).apply


@pytest.mark.parametrize("kind", ["advantage", "amplify", "corrupt"])
def test_a_tenfold_spike_is_caught_and_nothing_else_where_steep_tokens_make_the_norm_vary_widely(tmp_path, kind):
    toy, draw = Toy(tmp_path, on_spike="skip"), random.Random(0)

    def step(**fault):
        gain = torch.full((ROWS, 2, 1), 1.0)
        gain[draw.randrange(ROWS), 1] = 40 * draw.random() ** 2
        return toy.step(width=2, gain=gain, **fault)

    healthy = [step() for _ in range(40)]
    assert untouched(healthy) and max(each.grad_norm for each in healthy) > 5 * min(each.grad_norm for each in healthy)
    for _ in range(10):
        assert not step(**{kind: 10}).apply and untouched([step(), step()])


def test_last_layers_that_vary_by_nature_are_no_witnesses(tmp_path):
    toy, draw = Toy(tmp_path, on_spike="skip", bisect_budget_steps=0), random.Random(0)
    sizes = [math.exp(draw.gauss(-2, 1)) for _ in range(100)]
    for layer in toy.model[2:]:
        layer.bias.register_hook(lambda grad: grad * sizes[toy.global_step - 1])
    assert untouched([toy.step(gain=draw.choice([1, 1, 2.5])) for _ in sizes])


def test_without_sweeps_the_last_layers_still_show_a_spike_in_a_step_of_few_tokens(tmp_path):
    toy = Toy(tmp_path, on_spike="skip", bisect_budget_steps=0)
    two_rows = {"width": 2, "advantage": torch.zeros(ROWS, 1).index_fill(0, torch.tensor([3, 4]), 1)}
    assert untouched(toy.run(20, **two_rows)) and not toy.step(**two_rows, amplify=10).apply


def test_the_last_layer_alone_is_no_witness(tmp_path):
    toy = warmed_up(tmp_path)
    toy.model[3].bias.register_hook(lambda grad: grad * 7)
    assert untouched(toy.run(3, gain=2))


def test_culprits_do_not_raise_the_threshold(tmp_path):
    toy = warmed_up(tmp_path, always_search=100)
    before = toy.metrics["gradloc/norm_threshold"]
    assert all(each.spike and each.apply for each in toy.run(20, weight=1e4))
    toy.step()
    assert toy.metrics["gradloc/norm_threshold"] == pytest.approx(before, rel=0.5)


def test_each_epoch_is_held_against_its_like(tmp_path):
    toy = Toy(tmp_path)
    toy.run(25, epochs=(2.3, 0.8, 0.3, 0.2))
    assert not any(step["spike"] for line in toy.lines() for step in line["steps"])
    toy.step(epochs=(2.3, 0.8, 0.3, 2.0))
    assert [step["spike"] for step in toy.lines()[-1]["steps"]] == [False, False, False, True]


def test_short_rows_and_long_rows_are_each_held_against_their_like(tmp_path):
    toy = Toy(tmp_path, on_spike="skip", bisect_budget_steps=0)
    short, long = {"width": 4, "gain": 6}, {"width": 48}
    assert untouched([toy.step(**rows) for rows in [short, short, long] * 12])
    assert not toy.step(**long, gain=10).apply
    assert untouched([toy.step(**short)])


@pytest.mark.parametrize("noise", [0.0, 0.007], ids=["no gradient", "rounding noise"])
@pytest.mark.parametrize("earlier", [0, 20], ids=["cold start", "later"])
def test_steps_with_nothing_to_learn_teach_the_threshold_nothing(tmp_path, noise, earlier):
    toy = Toy(tmp_path)
    assert untouched([*toy.run(earlier), *toy.run(40, advantage=noise), *toy.run(20)])
    assert toy.step(gain=10).spike


NO_TIME = {"always_search": 0, "max_time_share": 1e-9}


@pytest.mark.parametrize("settings", [{}, {"search": "bisect"}, NO_TIME, {"bisect_budget_steps": 0}], ids=str)
@pytest.mark.parametrize("kind", ["gain", "advantage"])
def test_a_lasting_jump_that_is_real_becomes_the_new_level_and_is_announced(tmp_path, settings, kind):
    toy = warmed_up(tmp_path, **settings)
    outcomes = [*toy.run(10, **{kind: 10}), *toy.run(15, **{kind: 25})]
    assert 1 <= longest_loss(outcomes) <= 5 and untouched(outcomes[6:])
    assert [rule for _, rule in toy.warnings()].count("level_moved") == 1
    assert toy.step(**{kind: 250}).spike


@pytest.mark.parametrize(
    ("sound", "fault", "settings"),
    [
        (20, {"amplify": 1e4}, {}),
        (20, {"amplify": 10}, {"on_spike": "skip"}),
        (20, {"corrupt": 100}, {"bisect_budget_steps": 0}),
        (3, {"amplify": 100}, {}),
        (0, {"amplify": 1e4}, {}),
    ],
    ids=str,
)
def test_a_level_that_only_the_backward_pass_makes_stays_withheld_at_a_falling_cost(tmp_path, sound, fault, settings):
    toy = Toy(tmp_path, **NO_TIME, **settings)
    toy.run(sound)
    assert not any(each.apply for each in toy.run(40, **fault))
    rules = [rule for _, rule in toy.warnings()]
    assert (toy.conclusion()["state"], rules.count("level_unconfirmed"), rules.count("level_moved")) == ("failed", 1, 0)
    swept = [line["metrics"]["gradloc/sweep_passes"] > 0 for line in toy.lines()[sound:]]
    assert sum(swept) <= 8 and sum(swept[-16:]) == 1
    assert untouched(toy.run(5))


def test_spikes_of_the_backward_pass_are_never_learnt_however_often_they_come(tmp_path):
    toy = warmed_up(tmp_path, **NO_TIME)
    for _ in range(8):
        assert not any(each.apply for each in toy.run(2, amplify=30)) and untouched(toy.run(1))


def test_a_level_that_no_sweep_can_check_is_not_adopted(tmp_path, monkeypatch):
    toy = warmed_up(tmp_path, **NO_TIME)
    monkeypatch.setattr("gradloc._probe.sweep.Sweep.run", None)
    assert not any(each.apply for each in toy.run(8, amplify=100))
    assert "level_unconfirmed" in [rule for _, rule in toy.warnings()]


def test_a_pinned_threshold_holds_and_the_warning_is_repeated_ever_more_rarely(tmp_path):
    toy = Toy(tmp_path, grad_norm_threshold=1e-3, on_spike="skip", bisect_budget_steps=0)
    assert not any(each.apply for each in toy.run(120))
    steps = [step for step, _ in toy.warnings()][-4:]
    gaps = [later - earlier for earlier, later in itertools.pairwise(steps)]
    assert steps[-1] > 100 and gaps[0] < gaps[1] < gaps[2]
    assert (toy.conclusion()["state"], toy.conclusion()["advice"]["overrides"]) == (
        "failed",
        ['grad_norm_threshold="auto"'],
    )


def test_searches_that_are_backed_off_do_not_lose_updates_without_bound(tmp_path):
    toy = warmed_up(tmp_path, always_search=0, max_time_share=1e-9)
    outcomes = toy.run(40, weight=1e4)
    assert all(each.spike for each in outcomes) and 1 <= sum(not each.apply for each in outcomes) <= 5


@pytest.mark.parametrize("on_spike", ["drop", "skip", "stop"])
def test_an_ordinary_step_is_applied_with_no_alarm_and_no_search(tmp_path, on_spike):
    toy = warmed_up(tmp_path, on_spike=on_spike, always_search=1, max_time_share=1e-9)
    steep = torch.ones(ROWS, 12, 1)
    for gain in range(20, 200, 5):  # until one token of an ordinary step has carried its norm just over the limit
        steep[3, 1] = gain
        outcome = toy.step(gain=steep)
        if outcome.grad_norm > toy.metrics["gradloc/norm_threshold"]:
            break
    assert untouched([outcome]) and not outcome.stop and not toy.warnings()
    assert [(each["cause"], each["probes"]) for each in toy.records()] == [("ordinary", 0)]
    toy.step(weight=1e4)
    assert toy.records()[-1]["verdict"] == "tokens"


@pytest.mark.parametrize("on_spike", ["drop", "skip", "stop"])
def test_a_sweep_parts_a_steep_token_from_a_steep_model(tmp_path, on_spike):
    def outcome(folder, steep):
        toy = warmed_up(tmp_path / folder, on_spike=on_spike)
        usual = toy.step().grad_norm
        found = toy.step(inner_gain=steep)
        assert 5.5 < found.grad_norm / usual < 8
        return found, toy.records()[-1]

    one = torch.ones(ROWS, 12, 1)
    one[3, 1] = 110
    found, record = outcome("token", one)
    assert untouched([found]) and (record["cause"], record["remedy"]["action"]) == ("ordinary", "none")
    assert (record["probes"], record["sweeps"], record["profile"]["tokens"][0]["row"]) == (0, 1, 3)
    found, record = outcome("model", 7)
    assert found.spike and not found.apply and record["verdict"] == "diffuse"


@pytest.mark.parametrize("on_spike", ["drop", "skip", "stop"])
def test_a_sweep_parts_repeats_of_a_token_from_a_fault_of_the_same_size(tmp_path, on_spike):
    toy = warmed_up(tmp_path, on_spike=on_spike)
    repeated = toy.step(repeats=6)
    assert untouched([repeated]) and [(each["cause"], each["sweeps"]) for each in toy.records()] == [("ordinary", 1)]
    for fault in ("amplify", "corrupt"):
        found = toy.step(repeats=2, **{fault: 4})
        assert found.spike and not found.apply and found.grad_norm == pytest.approx(repeated.grad_norm, rel=0.6)
    assert len(toy.records()) == 3


def test_the_search_of_a_doubtful_step_builds_on_its_sweep(tmp_path):
    toy = warmed_up(tmp_path)
    passes = []
    toy.model[0].register_forward_hook(lambda _, ids, __: passes.append(ids[0].dim() == 2))
    assert toy.step(inner_gain=7).spike
    [record] = toy.records()
    assert (record["verdict"], record["sweeps"]) == ("diffuse", 1) and record["profile"]["total"] > 0.9
    assert record["sweep_passes"] == toy.metrics["gradloc/sweep_passes"] == 2
    # The toy itself makes two.
    assert sum(passes) == 2 + sum(record[kind] for kind in ("probes", "replay_passes", "sweep_passes"))


def test_a_fault_that_keeps_coming_is_not_swept_beyond_the_time_budget(tmp_path):
    toy = warmed_up(tmp_path, on_spike="report", always_search=0, max_time_share=1e-9)
    swept = []
    for _ in range(6):
        assert toy.step(amplify=6).spike
        swept.append(toy.metrics["gradloc/sweep_passes"] > 0)
        toy.run(2)
    assert swept == [True] + [False] * 5


def test_a_doubtful_step_whose_sweep_fails_is_a_spike_only_with_a_sign_of_a_fault(tmp_path, monkeypatch):
    toy = warmed_up(tmp_path)
    monkeypatch.setattr("gradloc._probe.sweep.Sweep.run", None)
    assert not toy.step(amplify=6).apply
    assert untouched([steep_step(toy, 300)]) and toy.records()[-1]["cause"] == "ordinary"


def lone_answer(rows=ROWS):
    """The sizes of the advantages of a group with one right answer, divided by its deviation."""
    return torch.full((rows, 1), rows**-0.5).index_fill(0, torch.tensor(3), (rows - 1) * rows**-0.5)


@pytest.mark.parametrize("grouped", [True, False], ids=["each group", "the batch"])
def test_advantages_that_their_normalization_cannot_give_are_not_ordinary(tmp_path, grouped):
    """Not one of them is above 4, which a group of 16 can reach, but their squares add up to far too much."""
    toy = warmed_up(tmp_path, grouped=grouped)
    assert untouched([toy.step(advantage=lone_answer()), *toy.run(8)])
    assert toy.step(advantage=3.8).spike
    record = toy.records()[-1]
    assert (record["verdict"], record["cause"]) == ("diffuse", "advantage_outlier")


def test_advantages_that_are_not_normalized_may_grow(tmp_path):
    toy = Toy(tmp_path, grouped=True)
    assert untouched([*toy.run(20, advantage=0.5), toy.step(advantage=1.9)])


@pytest.mark.parametrize("grouped", [True, False], ids=["each group", "the batch"])
def test_impossible_advantages_are_a_spike_even_in_a_step_that_would_have_been_small(tmp_path, grouped):
    toy = warmed_up(tmp_path, grouped=grouped, on_spike="skip")
    usual, small = toy.step().grad_norm, {"amplify": 0.01}
    assert untouched([toy.step(**small)])
    planted = toy.step(**small, advantage=3.5)
    assert planted.grad_norm < usual and not planted.apply
    assert untouched(toy.run(5))


def test_a_run_that_gives_some_groups_more_weight_is_not_held_to_the_others(tmp_path):
    toy = Toy(tmp_path, grouped=4)
    weights = torch.tensor([[5.0]] * 4 + [[1.0]] * 12)
    assert untouched(toy.run(30, advantage=weights))
    assert toy.step(advantage=3 * weights).spike


@pytest.mark.parametrize("grouped", [True, False], ids=["each group", "the batch"])
def test_a_large_groups_only_right_answer_is_ordinary(tmp_path, monkeypatch, grouped):
    monkeypatch.setattr("support.toy.ROWS", 64)
    toy, unnormalized = warmed_up(tmp_path / "known", grouped=grouped), Toy(tmp_path / "unknown", grouped=grouped)
    unnormalized.run(20, advantage=0.9)
    assert unnormalized.step(advantage=lone_answer(64)).spike
    assert untouched([toy.step(advantage=lone_answer(64))])


def steep_step(toy, gain, width=12):
    steep = torch.ones(ROWS, width, 1)
    steep[3, 1] = gain
    return toy.step(gain=steep, width=width)


def test_a_steep_token_is_ordinary_in_a_run_that_has_had_none(tmp_path):
    toy = warmed_up(tmp_path)
    usual, steep = toy.step().grad_norm, steep_step(toy, 300)
    assert untouched([steep]) and steep.grad_norm > 15 * usual


def test_a_steep_row_that_is_alone_in_having_a_gradient_is_explained_by_its_layers(tmp_path):
    toy = warmed_up(tmp_path)
    assert toy.step(advantage=torch.zeros(ROWS, 1).index_fill(0, torch.tensor(3), 1), gain=1000).spike
    record = toy.records()[-1]
    assert [each["row"] for each in record["sequences"]] == [3] and record["cause"] == "layer_explosion"


def test_one_token_may_add_less_to_a_large_batch_whatever_the_run_has_had(tmp_path):
    toy = Toy(tmp_path)
    usual = toy.run(20, width=400)[-1].grad_norm
    assert untouched([steep_step(toy, 300, width=400) for _ in range(6)])
    steep = steep_step(toy, 1500, width=400)
    assert steep.spike and steep.grad_norm < 20 * usual and toy.records()[-1]["verdict"] in ("tokens", "input")


def test_a_token_that_grows_steeper_bit_by_bit_is_blamed_in_the_end(tmp_path):
    toy = warmed_up(tmp_path)
    usual, outcomes = toy.step().grad_norm, []
    for index in range(16):
        toy.run(3)
        outcomes.append(steep_step(toy, 60 * 1.5**index))
    assert 15 < max(each.grad_norm for each in outcomes if not each.spike) / usual < 60
    assert outcomes[-1].spike


@pytest.mark.parametrize("earlier", [0, 3])
def test_a_fault_in_the_warm_up_is_searched_and_not_learnt(tmp_path, earlier):
    toy = Toy(tmp_path)
    toy.run(earlier)
    assert toy.step(weight=1e12 if not earlier else 1e4).spike and toy.records()[0]["verdict"] == "tokens"
    assert untouched(toy.run(20)) and toy.step(gain=10).spike


def test_a_run_that_sits_far_above_the_clip_is_searched_once_and_loses_nothing(tmp_path):
    toy = Toy(tmp_path)
    assert untouched(toy.run(40, gain=100))
    [record] = toy.records()
    assert record["profile"] and record["cause"] == "ordinary" and not toy.warnings()


@pytest.mark.parametrize("clip", [1e-2, 1e-6])
@pytest.mark.parametrize("others", [0, 0.07, 1], ids=["one row alone", "one right answer", "all rows"])
def test_a_small_clip_limit_never_makes_a_sound_step_a_spike(tmp_path, clip, others):
    toy = Toy(tmp_path, on_spike="stop", clip=clip)
    outcomes = toy.run(20, advantage=torch.full((ROWS, 1), float(others)).index_fill(0, torch.tensor(3), 1))
    assert untouched(outcomes) and not any(each.stop for each in outcomes)
    assert [each["cause"] for each in toy.records()] in ([], ["ordinary"])


def test_a_steep_token_in_the_first_step_is_blamed_against_the_rest_of_that_step(tmp_path):
    toy = Toy(tmp_path)
    assert steep_step(toy, 1e5).spike and toy.records()[0]["verdict"] in ("tokens", "input")
    assert untouched(toy.run(20))


@pytest.mark.parametrize(("rise", "state"), [(3, "flat"), (50, "at_risk")])
def test_a_slow_climb_is_noticed_and_profiled_but_a_threefold_rise_is_not(tmp_path, rise, state):
    toy = Toy(tmp_path)
    assert untouched([toy.step(gain=min(1.02**step, rise)) for step in range(170)])
    assert toy.conclusion()["state"] == state
    assert ("Between the profiles" in toy.conclusion()["explanation"]) == bool(toy.warnings()) == (state != "flat")


def test_a_norm_that_stays_level_while_less_is_expected_is_no_climb(tmp_path):
    toy = Toy(tmp_path)
    assert untouched([toy.step(amplify=1.02**step, advantage=1.02**-step) for step in range(170)])
    assert toy.metrics["gradloc/norm_rise"] < 1.5 and not toy.warnings()


def test_overflows_are_routine_until_the_back_off_has_not_cured_them(tmp_path, capsys):
    toy = Toy(tmp_path, on_spike="report", scaler=torch.amp.GradScaler("cpu"))
    assert not any(each.spike for each in [*toy.run(3, amplify=math.inf), *toy.run(5)]) and not toy.warnings()
    assert any(each.spike for each in toy.run(12, amplify=math.inf))
    assert (toy.conclusion()["state"], toy.conclusion()["cause"]) == ("failed", "nonfinite")
    main(["show", str(tmp_path)])
    assert "15 of 20 optimizer steps were not finite" in " ".join(capsys.readouterr().out.split())


def test_a_resumed_run_judges_as_the_whole_one_does(tmp_path):
    def run(folder, resumes):
        toy = warmed_up(folder, on_spike="skip", bisect_budget_steps=0)
        toy.run(3, gain=10)
        toy.watcher.save(folder)
        if resumes:
            with torch.random.fork_rng():
                toy = Toy(folder, on_spike="skip", bisect_budget_steps=0)
            toy.watcher.load(folder)
            toy.global_step = 23
        toy.run(10, gain=10)
        return [(line["steps"], line["conclusion"], line["warnings"]) for line in toy.lines()]

    assert run(tmp_path / "whole", False) == run(tmp_path / "resumed", True)


def test_searches_keep_to_their_share_of_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("gradloc._trigger.time_budget.time.monotonic", lambda: clock[0])
    backoff, searched = TimeBudget(Settings(max_time_share=0.1, always_search=8)), []
    backoff.start()
    for _ in range(1000):
        clock[0] += 1
        searched.append(backoff.allows(worth_it=True))
        if searched[-1]:
            clock[0] += 3
            backoff.charge(3)
    assert all(searched[:8]) and not searched[8] and any(searched[-40:])
    assert 0.09 < 3 * sum(searched) / clock[0] <= 0.1

"""The effects on a target in a loop of the user's own, and what the commands make of them."""

import csv
import json
import math
from collections import Counter, defaultdict
from functools import partial

import pytest
import torch
from support import blamed
from support.blamed import GROUP, HELD_OUT, PROMPT, log_probs, stored, train, true_effects
from support.eventful_run import Words
from support.small_loop import WRAPPERS, flat

import gradloc
from gradloc._cli import main


def blame(folder, capsys, *more):
    capsys.readouterr()
    assert main(["blame", str(folder), "--json", *more]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("wrapper", [None, *WRAPPERS])
def test_each_facet_has_the_oracles_effects_and_errors(ranks, tmp_path, capsys, wrapper):
    ranks(2, lambda: train(tmp_path, wrapper=wrapper)) if wrapper else train(tmp_path)
    exact = defaultdict(Counter)  # by facet and label, and then by prompt
    for batch, effects in true_effects(2 if wrapper else 1):
        centred = {
            name: (each.view(-1, GROUP) - each.view(-1, GROUP).mean(1, keepdim=True)).flatten()
            for name, each in batch.reward_parts.items()
        }
        for row, (group, sample) in enumerate(zip(batch.groups, batch.samples, strict=True)):
            for key in (("data_source", sample["data_source"]), ("sample", sample["id"]), ("term", "policy")):
                exact[key][group] += float(effects[row].sum())
            for name, each in centred.items():
                exact["reward_part", name][group] += float(effects[row].sum() * each[row] / sum(centred.values())[row])
            for token, effect in zip(batch.input_ids[row, PROMPT:].tolist(), effects[row].tolist(), strict=True):
                exact["token", f"<{token}>"][group] += effect
    found = blame(tmp_path, capsys, "--target", "held out")["facets"]
    size = max(abs(sum(each.values())) for each in exact.values())
    for facet in ("data_source", "sample", "term", "reward_part", "token"):
        assert len(found[facet]) == min(sum(key[0] == facet for key in exact), 16)
        for each in found[facet]:
            own = exact[facet, each["label"]].values()
            assert (each["effect"], each["error"]) == pytest.approx((sum(own), math.hypot(*own)), abs=2e-3 * size)
    assert [each["token_share"] for each in found["data_source"]] == [0.5, 0.5]


def noisy(model):
    torch.rand(3)
    return log_probs(model, HELD_OUT).mean()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_is_bit_for_bit_the_same_at_one_backward_pass_and_one_sweep(ranks, tmp_path, wrapper):
    plain = ranks(2, lambda: train(None, 4, wrapper=wrapper))
    watched = ranks(2, lambda: train(tmp_path, 4, wrapper=wrapper, objective=noisy, blame_every=2))
    assert [each[:2] for each in watched] == [each[:2] for each in plain]
    assert watched[0][2] == [True, True, True, False, False] * 2
    assert [each["global_step"] for each in stored(tmp_path)] == [2, 4]


def fails_on_one_rank(model):
    number = log_probs(model, HELD_OUT).mean()
    return number if torch.distributed.get_rank() else 1 / 0


FAILING = {
    "raises": fails_on_one_rank,
    "detached": lambda model: log_probs(model, HELD_OUT).mean().item(),
    "nan": lambda model: log_probs(model, HELD_OUT).mean() * math.nan,
    "part of the model": lambda model: model(HELD_OUT, lambda hidden: hidden.detach()).mean(),
}


@pytest.mark.parametrize(
    ("wrapper", "kind"), [("DDP", kind) for kind in FAILING] + [("FSDP1", "raises"), ("FSDP2", "raises")]
)
def test_an_objective_that_fails_harms_nothing(ranks, tmp_path, wrapper, kind):
    plain = ranks(2, lambda: train(None, 3, wrapper=wrapper))
    watched = ranks(2, lambda: train(tmp_path, 3, wrapper=wrapper, objective=FAILING[kind]))
    assert [each[:2] for each in watched] == [each[:2] for each in plain] and stored(tmp_path) == []


def test_it_is_off_by_default_and_a_wrong_use_gets_its_cure(tmp_path, caplog, capsys):
    assert train(tmp_path, 2, blame_every=0, grad_norm_threshold="auto")[2] == [True, True]
    assert "blame_every is not set" in caplog.text
    assert main(["blame", str(tmp_path)]) == 2 and "Set GradLoc's blame_every" in capsys.readouterr().err
    train(tmp_path / "on", objective=FAILING["detached"])
    assert "no item, detach or no_grad" in caplog.text
    with pytest.raises(ValueError, match="need blame_every"):
        gradloc.Settings(blame_wanted="solutions.jsonl")
    with pytest.raises(ValueError, match="give add_target a function"):
        train(tmp_path, blame_wanted="solutions.jsonl")


@pytest.fixture(scope="module")
def harmed(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("harmed"), 30, tokenizer=Words())
    return folder


def test_a_source_that_works_against_the_target_is_named_everywhere(harmed, capsys, tmp_path):
    found = blame(harmed, capsys)
    assert [each["label"] for each in found["named"] if each["facet"] == "data_source"] == ["bad"]
    (source, *_) = found["facets"]["data_source"]
    said = f"The data source `bad` works against `held out`, in {source['against']} of 30 measured steps."
    assert source["against"] > 20 and found["findings"][0] == said
    assert {each["label"] for each in found["facets"]["sample"][:2]} == {"p1", "p3"}
    worst = found["worst"][0]["kept"]
    row = blamed.rows_of(found["worst"][0]["step"], 0, bad=True).input_ids[worst["row"]].tolist()
    assert worst["prompt"]["text"] + worst["response"]["text"] == Words().decode(row)
    assert blame(harmed, capsys, "--since", "29")["steps"] == [29, 30]

    for command in (["blame"], ["explain"]):
        assert main([*command, str(harmed)]) == 0 and said in " ".join(capsys.readouterr().out.split())
    assert said in json.loads((harmed / "health.jsonl").read_text().splitlines()[-1])["conclusion"]["explanation"]
    assert main(["blame", str(harmed), "--target", "other"]) == 2 and "held out" in capsys.readouterr().err
    for table, ids in {"samples": ["p1", "p3"], "effects": ["p0", "p1", "p2", "p3"]}.items():
        assert main(["export", str(harmed), "--table", table, "--output", str(tmp_path / "table.csv")]) == 0
        with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
            assert sorted(row["id"] for row in csv.DictReader(file)) == ids


def test_nobody_is_named_where_nothing_is_wrong_nor_from_one_step(tmp_path, capsys):
    train(tmp_path / "sound", 30, bad=False)
    train(tmp_path / "short", 1)
    for name in ("sound", "short"):
        found = blame(tmp_path / name, capsys)
        assert found["named"] == [] and found["findings"][0].startswith("Nothing stands out")


def sampling_loop(folder, steps, bonus, **settings):
    """A policy of one token, at first nearly sure of it, under an entropy bonus from step 12 on."""
    torch.manual_seed(0)
    model = torch.nn.Embedding(16, 12)
    model.weight.data[:] = torch.eye(12)[0] * 5
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    watcher = gradloc.Watcher(model, gradloc.Settings(bisect_dump_dir=folder, **settings))

    def forward(ids):
        each = (model(ids[:, :1]) + model.weight.mean(dim=0)).log_softmax(-1).expand(-1, 32, -1)
        return each.gather(-1, ids[:, 1:, None])[..., 0], -(each.exp() * each).sum(-1)

    for step in range(1, steps + 1):
        prompts = torch.arange(16).repeat_interleave(2)[:, None]
        chances = (model(prompts[:, 0]) + model.weight.mean(dim=0)).softmax(-1)
        ids = torch.cat([prompts, torch.multinomial(chances, 32, replacement=True)], dim=1)
        weights, advantages = torch.full((32, 32), 1 / 32**2), torch.randn(32, 1).expand(-1, 32) / 100
        batch = gradloc.MicroBatch(input_ids=ids, weights=weights, advantages=advantages)
        outputs, entropy = watcher.record(partial(forward, ids), batch)
        (-weights * (advantages * outputs + bonus * (step >= 12) * entropy)).sum().backward()
        watcher.finish_step(step)
        optimizer.step()
        optimizer.zero_grad()
        watcher.finish_batch({"entropy": entropy.mean().item()})
    return flat(model.parameters())


def test_a_rise_of_the_entropy_is_blamed_unasked_and_only_then(tmp_path, capsys):
    on = {"grad_norm_threshold": 1e6, "max_time_share": 1}
    weights = sampling_loop(tmp_path / "rising", 45, 1.0, **on)
    assert weights.equal(sampling_loop(tmp_path / "no passes", 45, 1.0, bisect_budget_steps=0, **on))
    found = blame(tmp_path / "rising", capsys, "--target", "entropy")
    assert min(found["steps"]) > 12 and {"facet": "term", "label": "entropy"} in found["named"]
    assert main(["explain", str(tmp_path / "rising"), "--json"]) == 0
    assert "The entropy term of the loss drives the entropy up" in json.loads(capsys.readouterr().out)["explanation"]
    sampling_loop(tmp_path / "calm", 11, 1.0, **on)
    assert stored(tmp_path / "calm") == stored(tmp_path / "no passes") == []

"""Several runs in one folder, written by real watchers."""

import csv
import json
import random
import unicodedata

import pytest
from report.made_up import at, health_line, write_run
from support.toy import Toy

import gradloc
from gradloc._cli import main
from gradloc._tools.report.checkpoints import Checkpoint
from gradloc._tools.report.load import load_runs


def start(folder, checkpoint=None, step=0):
    toy = Toy(folder, grad_norm_threshold=200, on_spike="report")
    if checkpoint:
        toy.watcher.load(checkpoint)
    toy.global_step = step
    return toy


def train(plans, *, at_once):
    """`plans` has each toy's importance weight for each of its steps."""
    turns = [(index, toy, weight) for toy, weights in plans.items() for index, weight in enumerate(weights)]
    for _, toy, weight in sorted(turns, key=lambda turn: turn[0] * at_once):
        toy.step(weight=weight)


def outline(folder):
    """Each run's steps, its spikes that stand, and its rollbacks."""
    return [
        (list(run.steps), [spike.record.global_step for spike in run.alarms], len(run.rollbacks))
        for run in load_runs(folder)
    ]


@pytest.mark.parametrize("at_once", [False, True])
def test_two_runs_in_one_folder_stay_apart_in_every_command(tmp_path, capsys, at_once):
    folder, table = tmp_path / "out", tmp_path / "table.csv"
    train({start(folder): [1, 1e5, 1e5], start(folder): [1, 1e5, 1, 1]}, at_once=at_once)
    assert outline(folder) == [([1, 2, 3, 4], [2], 0), ([1, 2, 3], [2, 3], 0)]
    names = [run.name for run in load_runs(folder)]

    def said(command, *arguments):
        assert main([command, str(folder), *map(str, arguments)]) == 0
        return capsys.readouterr().out

    latest = json.loads(said("explain", "--json"))
    assert [(each["run"], each["last_step"]) for each in (latest, *latest["other_runs"])] == [
        (names[0], 4),
        (names[1], 3),
    ]
    assert json.loads(said("explain", "--json", "--run", names[1]))["last_step"] == 3
    for out in (said("explain"), said("show", "--step", 2), said("report", "--output", tmp_path / "page.html")):
        assert all(name in out for name in names)
    shown = said("show")
    assert "1 spike in 4 logged steps" in shown and "2 spikes in 3 logged steps" in shown and "abandon" not in shown
    assert [each.get("abandoned") for each in json.loads(said("show", "--json"))] == [None] * 3
    said("export", "--table", "metrics", "--output", table)
    rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    assert [(row["run"], row["abandoned"]) for row in rows] == [(names[0], "False")] * 4 + [(names[1], "False")] * 3
    assert main(["explain", str(folder), "--run", "other"]) == 2 and names[1] in capsys.readouterr().err


def test_forks_of_one_checkpoint_share_its_past_and_keep_their_own_checkpoints(tmp_path):
    base = start(tmp_path)
    train({base: [1e5, 1]}, at_once=False)
    base.watcher.save(tmp_path / "checkpoint-2")
    first, second = (start(tmp_path, tmp_path / "checkpoint-2", 2) for _ in range(2))
    train({first: [1e5, 1], second: [1, 1e5]}, at_once=True)
    first.watcher.save(tmp_path / "checkpoint-4")
    train({start(tmp_path, tmp_path / "checkpoint-4", 4): [1]}, at_once=False)
    assert outline(tmp_path) == [([1, 2, 3, 4, 5], [1, 3], 0), ([1, 2, 3, 4], [1, 4], 0)]
    saved = [Checkpoint(step, tmp_path / f"checkpoint-{step}") for step in (2, 4)]
    assert [[each.is_of(run) for each in saved] for run in load_runs(tmp_path)] == [[True, True], [True, False]]


def test_a_resume_is_one_run_and_the_checkpoints_that_it_abandoned_are_not_offered(tmp_path):
    toy = start(tmp_path)
    for step, weight in enumerate([1, 1e5, 1], 1):
        toy.step(weight=weight)
        toy.watcher.save(tmp_path / f"checkpoint-{step}")
    train({start(tmp_path, tmp_path / "checkpoint-1", 1): [1, 1]}, at_once=False)
    assert outline(tmp_path) == [([1, 2, 3], [], 1)]
    (run,) = load_runs(tmp_path)
    assert [Checkpoint(step, tmp_path / f"checkpoint-{step}").is_of(run) for step in (1, 2)] == [True, False]


@pytest.mark.parametrize("seed", range(20))
def test_every_run_shown_is_a_history_that_really_happened(tmp_path, seed):
    """Processes start afresh or from any checkpoint, and take turns. Each line knows the lines that led to it."""
    draw, lines, pasts, running = random.Random(seed), [], {}, []
    for number in range(60):
        if not running or draw.random() < 0.2:
            saved = draw.choice([None, *lines[-15:]])
            origin = {"run": saved["run"], "resumed_from": saved["attempt"]} if saved else {"run": f"r{number}"}
            past = pasts[saved["metrics"]["number"]] if saved else []
            running = [*running[-2:] * draw.randrange(2), (origin | {"attempt": f"a{number}"}, [*past])]
        identity, past = draw.choice(running)
        past.append(number)
        pasts[number] = [*past]
        lines.append(at(number, health_line(len(past)) | identity | {"metrics": {"number": number}}))
    runs = load_runs(write_run(tmp_path, health=lines))
    shown = [[line.metrics["number"] for line in run.health] for run in runs]
    assert all(numbers == pasts[numbers[-1]] for numbers in shown)
    lost = {line.metrics["number"] for run in runs for each in run.rollbacks for line in each.abandoned}
    assert lost.union(*shown) == set(range(60))


def test_escapes_in_a_data_source_reach_no_metric_name_or_output(tmp_path, capsys):

    source, real = "web\x1b]0;x\x07\x1b[2J\n=1\u202e", gradloc.MicroBatch
    toy = Toy(tmp_path / "out", grad_norm_threshold=200, on_spike="report", profile_every=1)
    with pytest.MonkeyPatch.context() as patch:
        samples = [{"index": row, "data_source": source + str(row % 2)} for row in range(16)]
        patch.setattr(gradloc, "MicroBatch", lambda **fields: real(**fields, samples=samples))
        toy.step(weight=1e5)
        toy.step()
    texts = [name for name in toy.metrics if "data_source" in name]
    assert len(texts) == 2
    for arguments in (["explain"], ["show", "--all"], ["show", "--step", "1"], ["report", "--output", tmp_path / "p"]):
        assert main([arguments[0], str(toy.folder), *map(str, arguments[1:])]) == 0
    for table in ("metrics", "samples", "profiles", "culprits"):
        assert main(["export", str(toy.folder), "--table", table, "--output", str(tmp_path / "table.csv")]) == 0
        texts += [cell for row in csv.reader((tmp_path / "table.csv").open(encoding="utf-8-sig")) for cell in row]
    texts += [*capsys.readouterr().out.split("\n"), *(tmp_path / "p").read_text().split("\n")]
    assert [text for text in texts if any(unicodedata.category(c) in ("Cc", "Cf") for c in set(text))] == []

"""A resume, a change of settings and a new data source are events, and trouble that begins at one says so."""

import json
import math
import random

import pytest
from support.curves import alarms, around, diagnosed, together
from support.writer import Writer

from gradloc._cli import main


def test_a_gap_that_jumps_at_a_resume_says_so_live_and_afterwards(tmp_path, capsys):
    first = Writer(tmp_path / "dump").run(12, gap=1e-6)
    first.save(tmp_path)
    run = first.run(2, gap=1e-6).resumed(tmp_path, 12).run(8, gap=0.5)
    found = run.explained(capsys)
    assert [(each["kind"], each["step"]) for each in found["events"]] == [("resume", 13)]
    assert found["since_step"] == 13 and "jumped at the resume, at step 13" in found["explanation"]
    assert found["explanation"] == run.lines()[-1]["conclusion"]["explanation"]


def test_a_resume_with_other_settings_is_listed_and_is_no_warning(tmp_path, capsys):
    first = Writer(tmp_path / "dump").run(4)
    first.save(tmp_path)
    run = first.resumed(tmp_path, 4, on_spike="skip").run(4)
    assert not any(line["warnings"] for line in run.lines())
    assert [each for line in run.lines() for each in line["events"]] == run.explained(capsys)["events"]
    for command in ("explain", "show"):
        main([command, str(run.folder)])
        out = capsys.readouterr().out
        assert "At step 5 the run was resumed" in out and "on_spike changed from report to skip" in out


def test_trouble_long_after_a_resume_is_not_laid_to_it(tmp_path, capsys):
    first = Writer(tmp_path / "dump").run(4)
    first.save(tmp_path)
    found = first.resumed(tmp_path, 4).run(10).run(8, right=0.1).explained(capsys)
    assert found["state"] == "failed" and "the resume" not in found["explanation"]


def test_a_trainers_log_shows_its_resume(tmp_path, capsys):
    rows = [(step, 0.8) for step in range(1, 36)] + [(step, 0.1) for step in range(31, 45)]
    log = tmp_path / "log.csv"
    log.write_text("step,reward\n" + "".join(f"{step},{reward + step % 3 / 100}\n" for step, reward in rows))
    main(["explain", str(log), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert "The reward dropped at the resume, at step 31" in found["explanation"]
    assert found["advice"]["text"].startswith("First compare the resumed run")


def test_a_rate_that_leaves_its_schedule_is_a_change_of_settings():
    rates = [{"learning_rate": 1e-6 if step < 30 else 1e-5} for step in range(50)]
    found = diagnosed(together(around([0.8] * 31 + [0.1] * 19), rates))
    assert [each.step for each in found.events] == [31]
    assert "at the change of settings" in found.conclusion.explanation and "1e-06 to 1e-05" in found.events[0].text


@pytest.mark.parametrize("decay", [lambda done: 1 - done, lambda done: 1 + math.cos(math.pi * done)])
@pytest.mark.parametrize("every", [1, 10])
def test_a_schedule_is_no_change_of_settings(decay, every):
    rates = [min(step / 10, decay(step / 200)) for step in range(every, 201, every)]
    assert not diagnosed([{"learning_rate": 1e-6 * rate} for rate in rates], every).events


def test_a_new_source_is_an_event_and_no_alarm():
    shares = [{"source_share/easy": 1.0}] * 20 + [{"source_share/easy": 0.5, "source_share/hard": 0.5}] * 10
    found = diagnosed(together(around([0.5] * 30), shares))
    assert [(each.kind, each.step) for each in found.events] == [("data_source", 21)]
    assert '"hard"' in found.events[0].text and not alarms(found)


@pytest.mark.parametrize("chance", [0.02, 0.1, 0.3])
def test_a_rare_source_that_was_there_all_along_is_seldom_taken_for_new(chance):
    def run(draw):
        return [{"source_share/usual": 0.9, "source_share/rare": 0.1 * (draw.random() < chance)} for _ in range(100)]

    assert sum(bool(diagnosed(run(random.Random(seed))).events) for seed in range(40)) <= 4

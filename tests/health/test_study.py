"""The study's saved logs: real runs of a tiny model, each with a mistake in its set-up or with none."""

import importlib
from pathlib import Path

# docs/study.md gives the reasons.
MISSED = {("repetition_penalty", 101), ("repetition_penalty", 102), ("repetition_penalty", 103), ("fresh critic", 101)}


def test_each_mistake_gets_its_cause_and_no_sound_run_an_alarm(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    replay = importlib.import_module("benchmarks.study.replay")
    runs = [replay.judged(run) for run in replay.saved()]
    wrong = {
        (run["arm"], run["seed"])
        for run in runs
        if run["conclusion"]["cause"] != run["cause"] or (run["alarmed"] and not run["cause"])
    }
    assert len(runs) > 250 and wrong <= MISSED

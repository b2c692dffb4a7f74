"""What must hold for the conclusion on any log. The logs are made up from seeds."""

import json
import math
import random
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import pytest
from support.curves import NOISES, alarms, batches, diagnosed, ramp, times, together
from support.toy import Toy

from gradloc import Settings
from gradloc._cli import main
from gradloc._diagnose.advice import Host
from gradloc._diagnose.afresh import diagnose
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._diagnose.onset import onset
from gradloc._diagnose.symptoms import SYMPTOMS
from gradloc._diagnose.trend import Trend
from gradloc._names import CauseName, SymptomName
from gradloc._record import HealthLine
from gradloc._runlog.log import Row, RunLog
from gradloc._runlog.metrics import METRICS
from gradloc._storage import encode
from gradloc.hosts._known import host_for

ROOT = Path(__file__).parents[2]


def eventful(seed, count=160):
    """Each series goes through four levels, by jumps and slopes, and lacks some values."""
    draw = random.Random(seed)

    def course(level):
        levels = [level()]
        for _ in range(4):
            goal = level()
            levels += draw.choice([[goal] * (count // 4), ramp(levels[-1], goal, count // 4)])
        return levels[1:]

    series = [batches(course(lambda: draw.choice([0, 0.2, 0.5, 0.9])), seed, prompts=draw.choice([4, 16]))]
    for name, usual in {"entropy": 0.4, "length": 300, "grad_norm": 1, "kl": 0.3, "gap": 0.02}.items():
        series.append(times(course(lambda usual=usual: usual * draw.lognormvariate(0, 0.8)), name, seed=seed))
    steps = together(*series)
    draw.choice(steps)["grad_norm"] = math.nan
    return [{name: value for name, value in step.items() if draw.random() < 0.97} for step in steps]


def test_the_made_up_logs_reach_every_state():
    states = {turn.state for seed in range(6) for turn in diagnosed(eventful(seed)).history}
    assert states == {"too_early", "flat", "healthy", "at_risk", "failed"}


@pytest.mark.parametrize("seed", range(3))
def test_resuming_at_any_step_changes_nothing(seed):
    whole, resumed = (RunDiagnosis(Host("", Settings())) for _ in range(2))
    for step, values in enumerate(eventful(seed), 1):
        state, resumed = json.loads(encode(resumed.state_dict())), RunDiagnosis(Host("", Settings()))
        resumed.load_state_dict(state)
        said = []
        for each in (whole, resumed):
            each.take(Row(step, values))
            said.append((each.conclusion(), each.alert(each.conclusion()), each.passed))
        assert said[0] == said[1]


@pytest.mark.parametrize("seed", range(3))
def test_the_conclusion_at_a_step_depends_on_no_later_step(seed):
    steps = eventful(seed)
    whole = diagnosed(steps).history
    for last in random.Random(seed).sample(range(1, len(steps)), 5):
        assert diagnosed(steps[:last]).history == [turn for turn in whole if turn.step <= last]


@pytest.mark.parametrize(("scale", "shift"), [(100, 0), (0.001, 0), (1, -1), (7, 50)])
def test_scaling_or_shifting_the_rewards_leaves_the_symptoms_and_alarms(scale, shift):
    def told(steps):
        found = diagnosed(steps)
        by_step = [next(turn for turn in found.history[::-1] if turn.step <= step) for step in range(1, len(steps))]
        return (
            [(each.name, each.since_step, each.until_step) for each in found.symptoms],
            [(turn.state, turn.cause) if turn.cause else None for turn in by_step],
        )

    for seed in range(6):
        steps = eventful(seed)
        change = {"reward": lambda value: value * scale + shift, "reward_std": lambda value: value * scale}
        assert told([{name: change.get(name, float)(each) for name, each in step.items()} for step in steps]) == told(
            steps
        )


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.slow
def test_pure_noise_alarms_in_at_most_one_run_of_twenty(kind):
    runs = [diagnosed(NOISES[kind](random.Random(seed), 1000)) for seed in range(100, 120)]
    assert sum(bool(alarms(each)) for each in runs) <= 1


def test_any_numbers_get_a_conclusion_that_can_be_written_as_json():
    odd = [0.0, -1.0, 1.0, 1e-300, 1e300, -1e300, math.nan, math.inf, 0.5, 0.05, 0.95, 200.0]
    names = [
        name + part for name, each in METRICS.items() for part in (["/acc", "/b"] if each.parts == "only" else [""])
    ]
    for seed in range(200):
        draw, rows, step = random.Random(seed), [], 0
        levels = {name: draw.choice(odd) for name in names if draw.random() < 0.6}
        for _ in range(draw.choice([1, 4, 80, 80])):
            step += draw.choice([0, 1, 1, 10])
            levels = {name: draw.choice(odd) if draw.random() < 0.05 else level for name, level in levels.items()}
            line = HealthLine(format_version=1, global_step=step) if seed % 2 else None
            rows.append(Row(step, {name: each for name, each in levels.items() if draw.random() < 0.9}, line))
        json.dumps(asdict(diagnose(RunLog(rows=rows, host="verl"), host_for)) | {"host": None}, allow_nan=False)


def test_the_state_does_not_grow_with_the_run():
    diagnosis, sizes = RunDiagnosis(Host("", Settings())), {}
    for step, values in enumerate(eventful(0) * 25, 1):
        diagnosis.take(Row(step, values))
        if step in (800, 4000):
            sizes[step] = len(encode(diagnosis.state_dict()))
    assert sizes[4000] < 1.1 * sizes[800] < 100_000


def test_reading_the_log_afterwards_gives_what_training_said(tmp_path, capsys):
    toy = Toy(tmp_path, grad_norm_threshold=1e-3, on_spike="skip")
    toy.run(8)
    assert main(["explain", str(tmp_path), "--json"]) == 0
    found, said = json.loads(capsys.readouterr().out), [line["conclusion"] for line in toy.lines()]
    assert said[-1]["state"] == "failed" and said[-1]["advice"]["overrides"] and said[-1].items() <= found.items()
    for turn in found["history"]:
        assert (turn["state"], turn["cause"]) == (said[turn["step"] - 1]["state"], said[turn["step"] - 1]["cause"])


def test_the_log_of_an_earlier_release_gets_its_cause_and_advice(capsys):
    assert main(["explain", str(ROOT / "tests/fixtures/health-1"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], found["cause"]) == ("failed", "step_size") and found["advice"]["overrides"]
    assert [20 <= each["since_step"] <= 24 for each in found["symptoms"] if each["name"] == "reward_fall"] == [True]


def test_a_window_has_the_mean_and_at_least_the_deviation_of_its_values():
    draw, trend, values = random.Random(0), Trend(), []
    for step in range(800):
        values.append(draw.expovariate(1) + step / 100)
        trend.add(step, values[-1])
        for window in trend.fresh:
            own = values[window.start : window.end + 1]
            mean = sum(own) / window.size
            assert window.mean == pytest.approx(mean)
            assert window.noise**2 > 0.999 * sum((each - mean) ** 2 for each in own) / (window.size - 1)


@pytest.mark.parametrize("width", [1, 4])
def test_an_onset_is_exact_without_noise(width):
    for after in ([1.0] * 5, ramp(0, 1, 12)):
        points = [(index * width, level, width) for index, level in enumerate([0.0] * 20 + after)]
        assert onset(points, 0, 1) in (20 * width, 19 * width if width > 1 else 20)


def test_every_symptom_and_cause_is_declared_and_in_the_docs():
    assert set(SYMPTOMS) == set(get_args(SymptomName))
    for page, names in {"symptoms.md": SymptomName, "causes.md": CauseName}.items():
        text = (ROOT / "docs" / page).read_text("utf-8")
        assert [name for name in get_args(names) if f"`{name}`" not in text] == []

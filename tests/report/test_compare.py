import math
import random
from pathlib import Path

import pytest

from gradloc._runlog.log import Row, RunLog
from gradloc._tools.report.compare import parting
from gradloc._tools.report.run import Run


def run(seed, change=lambda step, values: None, steps=range(1, 101)):
    noise, rows = random.Random(seed), []
    for step in steps:
        values = {"reward": noise.gauss(0.5, 0.1), "entropy": noise.gauss(1, 0.03)}
        values |= {"grad_norm": noise.lognormvariate(0, 0.5), "search_seconds": random.random()}
        change(step, values)
        rows.append(Row(step, values))
    return Run(Path(), Path(), log=RunLog(rows=rows))


def collapse(step, values):
    values["entropy"] *= 0.4 if step >= 40 else 1
    values["reward"] *= 0 if step >= 60 else 1


@pytest.mark.parametrize("seed", [0, 1])
def test_runs_part_where_the_first_metric_does_with_one_seed_or_two(seed):
    found = parting(run(0), run(seed, collapse))
    assert found.step == 40
    assert "in entropy" in found.sentences[0]
    assert "reward" in found.sentences[1]


@pytest.mark.parametrize("seed", range(1, 11))
def test_a_noisy_metric_that_differs_from_the_start_is_dated_there_and_named_first(seed):
    def ninefold(step, values):
        collapse(step, values)
        values["grad_norm"] *= 9

    found = parting(run(0), run(seed, ninefold))
    assert found.step <= 2 and "in gradient norm" in found.sentences[0]


def test_noise_alone_parts_no_runs():
    assert [parting(run(0), run(seed)).step for seed in range(40)] == [None] * 40


def test_one_step_that_is_not_finite_parts_them():
    found = parting(run(0), run(1, lambda step, values: step == 7 and values.update(grad_norm=math.nan)))
    assert (found.step, "against NaN" in found.sentences[0]) == (7, True)


def test_runs_with_no_step_in_common_are_not_called_alike():
    assert "cannot be compared" in parting(run(0), run(0, steps=range(200, 210))).sentences[0]

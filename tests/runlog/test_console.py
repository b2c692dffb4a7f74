"""What trainers print, with the oddities of real logs."""

import json
import math
import pprint
from itertools import combinations

import pytest
from support.logs import RAY, bar, read, reward, rewards, series, trl_entry, verl_line, verl_lines

from gradloc._runlog.cells import flat
from gradloc._runlog.errors import Unusable

CONFIG = {
    "actor_rollout_ref": {
        "actor": {"optim": {"betas": [0.9, 0.999], "lr": 1e-6}, "policy": {"a": 1, "b": {}}, "use_kl_loss": False},
        "model": {"path": "Qwen/{odd}: 'name'", "target_modules": None},
    },
    "trainer": {"default_local_dir": "checkpoints/project/experiment", "logger": ["wandb"], "total_epochs": 15},
}


def printed(config):
    return "".join(f"{RAY}{line}\n" for line in pprint.pformat(config).splitlines())


@pytest.mark.parametrize("form", ["{:.3f}", "{}", "np.float64({})"])
@pytest.mark.parametrize(
    "end", ["\n", "\r\n", " [repeated 2x across cluster]\n", "Training Progress:   2%| | 2/90 [\n"]
)
def test_verl_among_colours_prefixes_and_bars(tmp_path, form, end):
    noise = f"{RAY}[score] 1.0 step: 3 reward: 7\n{{'score': 1.0}}\n\r{RAY}Training Progress:   1%|▏ | 1/90 [00:10<?]"
    lines = (noise + verl_line(step, form=form)[:-1] + end for step in range(1, 6))
    log = read(tmp_path, f"{RAY}Total training steps: 90\n" + "".join(lines))
    assert (series(log), log.host, log.planned_steps) == (rewards(range(1, 6)), "verl", 90)
    assert log.unknown_columns == ["training/global_step"]


def test_a_rate_that_is_rounded_away_is_not_zero(tmp_path):
    rounded = read(tmp_path, verl_lines([1, 2]))
    assert not series(rounded, "learning_rate") and "too few decimals" in rounded.notes[0]
    assert series(read(tmp_path, "step:1 - actor/lr:0.0 - critic/score/mean:0.5\n"), "learning_rate") == {1: 0}


def test_nan_counts_except_for_a_kl_that_is_not_in_use(tmp_path):
    lines = [f"step:{at} - actor/kl_loss:{kl} - actor/grad_norm:nan\n" for at, kl in enumerate(["nan", 1, "nan"], 1)]
    log = read(tmp_path, "".join(lines))
    assert list(series(log, "kl")) == [2, 3]
    assert [math.isnan(norm) for norm in series(log, "grad_norm").values()] == [True] * 3


def test_the_config_is_read_although_ray_mixes_lines_in(tmp_path):
    lines = printed(CONFIG).splitlines(keepends=True)
    lines.insert(3, "(WorkerDict pid=7) 'warning': 1,\n")
    assert read(tmp_path, "".join(lines) + verl_lines([1, 2])).config == flat(CONFIG, ".")


def test_verl_without_the_console_logger_is_told_how_to_get_it(tmp_path):
    with pytest.raises(Unusable, match="trainer.logger="):
        read(tmp_path, printed(CONFIG) + "Total training steps: 90\n")


FORMS = {
    "verl 0.2": verl_line,
    "verl 0.7": lambda step: verl_line(step, form="np.float64({})"),
    "trl 4": lambda step: f"{trl_entry(step)}\n",
    "trl 5": lambda step: f"{ {name: str(value) for name, value in trl_entry(step).items()} }\n",
    "pairs": lambda step: f"Step {step}/9 | reward: {reward(step)} | response_length=1234.5 | loss=1.5e-05\n",
    "json lines": lambda step: json.dumps({"step": step} | trl_entry(step)) + "\n",
    "table": lambda step: (
        "step,reward,response_length,loss\n" * (step == 1) + f"{step},{reward(step)},1234.5,1.5e-05\n"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_cut_of_the_last_line_gives_a_wrong_number(tmp_path, form):
    start, last = "".join(map(FORMS[form], [1, 2, 3])), FORMS[form](4)
    whole = {row.step: row.values for row in read(tmp_path, start + last).rows}
    assert list(whole) == [1, 2, 3, 4]
    for length in range(len(last)):
        rows = list(read(tmp_path, start + last[:length]).rows)
        assert [row.values for row in rows[:3]] == [whole[1], whole[2], whole[3]]
        assert all(row.values.items() <= whole[row.step].items() for row in rows), last[:length]


@pytest.mark.parametrize("then", ["\n", "", "2025-03-01 10:00:00,123 INFO worker.py\n"])
def test_a_line_that_was_cut_before_the_run_was_resumed(tmp_path, then):
    cut = verl_line(4).partition("34.5")[0]
    log = read(tmp_path, verl_lines([1, 2, 3]) + cut + then + verl_lines([5, 6]))
    assert series(log) == rewards(range(1, 7))
    assert series(log, "length") == dict.fromkeys([1, 2, 3, 5, 6], 1234.5)


def test_lines_that_wandb_cut(tmp_path):
    def line(step):
        start, end = f"step:{step} - critic/score/mean:{reward(step)} - ", ":1.0 - response_length/mean:12"
        return start + "x" * (4096 - len(start + end)) + end + "\n"

    log = read(tmp_path, line(1) + line(2), "output.log")
    assert (series(log), series(log, "length")) == (rewards([1, 2]), {})


def validation(step, score):
    return f"step:{step} - val-core/gsm8k/acc/mean@1:{score}\n"


def test_a_resume_keeps_the_steps_before_it(tmp_path):
    log = read(tmp_path, verl_lines(range(1, 16)) + validation(10, 0.5) + verl_lines([11, 12], run=1))
    assert series(log) == rewards(range(1, 11)) | rewards([11, 12], run=1)
    assert series(log, "validation") == {10: 0.5}
    assert any("resumed at step 11" in note for note in log.notes)


@pytest.mark.parametrize("every", [1, 5])
def test_a_restart_keeps_nothing(tmp_path, every):
    steps = range(every, 4 * every, every)
    first = "Total training steps: 900\n" + validation(0, 0.1) + verl_lines(range(1, 30))
    log = read(tmp_path, first + verl_lines(steps, run=1))
    assert (series(log), series(log, "validation"), log.planned_steps) == (rewards(steps, run=1), {}, None)
    assert any("2 runs" in note for note in log.notes)


def test_late_validation_and_a_launch_without_steps_end_no_run(tmp_path):
    text = verl_lines([1, 2, 3]) + validation(2, 0.5) + verl_lines([4]) + printed(CONFIG) + validation(0, 0.1)
    log = read(tmp_path, text)
    assert (series(log), series(log, "validation")) == (rewards([1, 2, 3, 4]), {2: 0.5})


def trl_output(steps, total, way, run=0):
    dicts = {step: f"{trl_entry(step, run, per_epoch=total)}\n" for step in steps}
    evaluation = "\n" + bar(0, 8) + bar(8, 8) + "\x1b[A\n"
    if way == "in time":
        return bar(0, total) + "".join(bar(at, total) + evaluation + "\r   \r" + dicts[at] for at in steps)
    if way == "bar lags":
        return "".join(bar(at - at % 3, total) + "\r   \r" + dicts[at] + bar(at, total) for at in steps)
    if way == "on one line":
        return "".join(bar(at, total) + dicts[at] for at in steps)
    if way == "buffered":
        bursts = (steps[at : at + 4] for at in range(0, len(steps), 4))
        return "".join("".join(bar(at, total) for at in burst) + "".join(map(dicts.get, burst)) for burst in bursts)
    return bar(steps[-1], total) + "\n" + "".join(dicts.values())  # W&B keeps the bar's last state.


@pytest.mark.parametrize("way", ["in time", "bar lags", "on one line", "buffered", "wandb"])
@pytest.mark.parametrize("every", [1, 5])
def test_trl_gets_its_steps_from_the_bar_however_that_is_printed(tmp_path, way, every):
    def output(first, last, run):
        return "Map: 100%|██| 7473/7473 [00:01<00:00]\n" + trl_output(steps(first, last), 100, way, run) + "\n"

    def steps(first, last):
        return range(first * every, (last + 1) * every, every)

    log = read(tmp_path, output(1, 12, 0))
    assert (series(log), log.host, log.planned_steps) == (rewards(steps(1, 12)), "trl", 100)
    assert series(read(tmp_path, output(1, 12, 0) + output(1, 8, 1))) == rewards(steps(1, 8), 1)
    resumed = read(tmp_path, output(1, 12, 0) + output(9, 16, 1))
    assert series(resumed) == rewards(steps(1, 8)) | rewards(steps(9, 16), 1)


@pytest.mark.parametrize("steps", [(8, 10), (8, 10, 12), (8, 10, 11), (10, 15, 20)])
def test_a_resumed_runs_bar_may_lag_in_any_way(tmp_path, steps):
    for drawn in combinations(range(steps[0] - 1, steps[-1] + 1), len(steps)):
        if all(earlier <= at <= step for earlier, at, step in zip((0, *steps), drawn, steps, strict=False)):
            lines = (
                f"{bar(at, 20)}\r   \r{trl_entry(step, per_epoch=20)}\n{bar(step, 20)}"
                for at, step in zip(drawn, steps, strict=True)
            )
            assert series(read(tmp_path, bar(0, 20) + "".join(lines) + "\n")) == rewards(steps), drawn


def test_trl_without_a_bar_counts_and_says_so(tmp_path):
    entries = [trl_entry(1), trl_entry(2), {"eval_reward": 0.5, "epoch": 0.01}, trl_entry(3)]
    entries.append({"train_runtime": 9.0, "train_loss": 7.0, "epoch": 0.015})
    log = read(tmp_path, "".join(f"{{'reward': 9, 'answer': 'x'}}\n{entry}\n" for entry in entries))
    assert (series(log), series(log, "validation")) == (rewards([1, 2, 3]), {2: 0.5})
    assert set(series(log, "loss").values()) == {0.01} and "logging_steps" in log.notes[0]


def test_dicts_that_carry_their_step(tmp_path):
    swift = read(tmp_path, "".join(f"{trl_entry(at) | {'global_step/max_steps': f'{at}/50'}}\n" for at in (1, 5, 10)))
    assert (series(swift), swift.host, swift.planned_steps) == (rewards([1, 5, 10]), "ms-swift", 50)
    lines = (f"(PPOTrainer pid=1) INFO ✨ Global step {at}: {{'reward': {reward(at)}, 'kl': 0.1}}\n" for at in (1, 2))
    assert series(read(tmp_path, "".join(lines))) == rewards([1, 2])


def test_the_table_in_a_notebook(tmp_path):
    page = ["<progress value='2' max='250'></progress><table><tr style='x'>\n<th>Step</th><th>Training Loss</th>"]
    page.append("<th>reward</th><th>rewards / format / mean</th></tr>\n")
    page += [f"<tr>\n<td>{at}</td><td>0.000000</td><td>{reward(at):.6f}</td><td>1.5</td></tr>" for at in (1, 2)]
    notebook = {"cells": [{"source": []}, {"outputs": [{"text": ["hello\n"]}, {"data": {"text/html": page}}]}]}
    log = read(tmp_path, json.dumps(notebook), "run.ipynb")
    assert (series(log), log.planned_steps) == (rewards([1, 2]), 250)
    assert series(log, "reward_part/format") == {1: 1.5, 2: 1.5}

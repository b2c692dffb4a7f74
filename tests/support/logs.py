"""Made-up logs in the forms that trainers write."""

import json
import os
import random

from gradloc._runlog.read import read_log

RAY = "\x1b[36m(TaskRunner pid=4242, ip=10.0.0.7)\x1b[0m "


def reward(step, run=0):
    return round(random.Random(f"{run} {step}").uniform(0.1, 0.9), 3)


def rewards(steps, run=0):
    return {step: reward(step, run) for step in steps}


def series(log, name="reward"):
    return {row.step: row.values[name] for row in log.rows if name in row.values}


def write(path, text, age=0):
    """`age` is in hours."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    os.utime(path, (1.7e9 - 3600 * age,) * 2)
    return path


def read(folder, text, name="train.log", **columns):
    return read_log(write(folder / name, text), columns)


def verl_line(step, run=0, form="{:.3f}"):
    values = {
        "actor/grad_norm": 1.5,
        "actor/lr": 1e-6,
        "training/global_step": step,
        "critic/score/mean": reward(step, run),
        "response_length/mean": 1234.5,
        "timing_s/step": 12.0,
    }
    return f"{RAY}step:{step} - " + " - ".join(f"{name}:{form.format(value)}" for name, value in values.items()) + "\n"


def verl_lines(steps, run=0, **options):
    return "".join(verl_line(step, run, **options) for step in steps)


def trl_entry(step, run=0, per_epoch=200):
    return {
        "loss": 0.01,
        "grad_norm": 1.5,
        "completions/mean_length": 200.5,
        "reward": reward(step, run),
        "epoch": step / per_epoch,
    }


def bar(step, total):
    return f"\r{100 * step // total:3}%|█▍        | {step}/{total} [00:10<01:00,  1.00s/it]"


def trainer_state(steps, run=0, every=1):
    history = [trl_entry(step, run) | {"step": step} for step in steps]
    return json.dumps({"global_step": 0, "log_history": history, "logging_steps": every, "max_steps": 200}, indent=2)

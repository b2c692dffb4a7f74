"""log_speed.py [STEPS]: the CPU time and peak memory of reading each kind of log, each in a fresh process.

The logs are made up: 80 numbers a step under verl's names, or 25 under TRL's, of which GradLoc knows 12 and 10.
"""

import json
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

VERL = """critic/score/mean critic/score/min critic/score/max critic/advantages/max critic/advantages/min actor/entropy
actor/grad_norm actor/pg_loss actor/ppo_kl actor/pg_clipfrac response_length/mean response_length/clip_ratio"""
TRL = """loss grad_norm learning_rate reward reward_std entropy kl completions/mean_length completions/clipped_ratio
rewards/format/mean"""
READ = """
import pathlib, resource, sys, time
from gradloc._runlog.read import read_log
steps = sum(1 for _ in read_log(pathlib.Path(sys.argv[1])).rows)
print(f"{steps} steps, {time.process_time():.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")
"""


def numbers(known: str, count: int) -> dict[str, float]:
    names, draws = known.split(), random.Random(0)
    names += [f"timing_per_token_ms/part_{part}" for part in range(count - len(names))]
    return {name: draws.random() for name in names}


def verl_console(steps: range) -> Iterator[str]:
    pairs = " - ".join(f"{name}:np.float64({value})" for name, value in numbers(VERL, 80).items())
    return (f"\x1b[36m(TaskRunner pid=1)\x1b[0m step:{step} - {pairs}\n" for step in steps)


def verl_file(steps: range) -> Iterator[str]:
    data = json.dumps(numbers(VERL, 80))
    return (f'{{"step":{step},"data":{data}}}\n' for step in steps)


def table(steps: range) -> Iterator[str]:
    values = numbers(VERL, 80)
    yield ",".join(["step", *values]) + "\n"
    cells = ",".join(map(str, values.values()))
    yield from (f"{step},{cells}\n" for step in steps)


def trl_console(steps: range) -> Iterator[str]:
    values, last = {name: f"{value:.4g}" for name, value in numbers(TRL, 25).items()}, steps[-1]
    for step in steps:
        bar = f"\r {100 * step // last}%|#   | {step}/{last} [00:10<01:00]"
        yield f"{bar}\r  \r{values | {'epoch': f'{step / last:.4g}'}}\n{bar}"


def trainer_state(steps: range) -> Iterator[str]:
    values = numbers(TRL, 25)
    yield '{"log_history": ['
    yield from ("," * (step > 1) + json.dumps(values | {"step": step}, indent=6) for step in steps)
    yield "]}"


def events(steps: range) -> Iterator[bytes]:
    """Framed here, without checksums, since TensorBoard's writer takes minutes for them."""
    from tensorboard.compat.proto.event_pb2 import Event

    values = [{"value": [{"tag": name, "simple_value": value}]} for name, value in numbers(VERL, 80).items()]
    summaries = [Event(summary=value).SerializeToString() for value in values]
    for step in steps:
        head = Event(step=step).SerializeToString()
        yield b"".join(struct.pack("<Q4x", len(head + each)) + head + each + bytes(4) for each in summaries)


LOGS: dict[str, Callable[[range], Iterator[str] | Iterator[bytes]]] = {
    "verl.log": verl_console,
    "verl.jsonl": verl_file,
    "table.csv": table,
    "trl.log": trl_console,
    "trainer_state.json": trainer_state,
    "events.out.tfevents.1": events,
}

if __name__ == "__main__":
    steps = range(1, int(sys.argv[1] if sys.argv[1:] else 10_000) + 1)
    for name, pieces in LOGS.items():
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, name)).open("wb") as file:
                file.writelines(piece.encode() if isinstance(piece, str) else piece for piece in pieces(steps))
            print(f"{name}: {subprocess.check_output([sys.executable, '-c', READ, path], text=True)}", end="")

"""The engine's mistakes on the real vLLM, in bfloat16, under verl's own trainer. It needs `make setup ENGINE=vllm`.

Starting vLLM is slow, so one run switches the planted faults on and off in phases. Each phase is then judged as a run
of its own, which begins with the sound phase. A finished run in the output folder is only judged again.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradloc._diagnose.afresh import diagnose
from gradloc._runlog.log import Row, RunLog
from gradloc._runlog.metrics import Columns
from gradloc._tools.demo import command, isolation, task, vllm_run
from gradloc._tools.report.load import load
from gradloc.hosts._known import host_for

ROOT = Path(__file__).parents[2]
_TIMEOUT = 1200


@dataclass(frozen=True)
class Phase:
    cause: str | None
    steps: int = 4
    sampling: dict = field(default_factory=dict)
    withheld: bool = False
    cuts_prompts: bool = False
    convert: Callable = lambda name, weight: weight


def _reversed(name, weight):
    return weight.flip(0) if name.endswith("layers.0.mlp.down_proj.weight") else weight


PHASES = {
    "never loaded": Phase("unloaded_engine", withheld=True),
    "sound": Phase(None, steps=6),
    "top-p 0.95": Phase("truncated_sampling", sampling={"top_p": 0.95}),
    "top-k 20": Phase("truncated_sampling", sampling={"top_k": 20}),
    "another temperature": Phase("temperature_mismatch", sampling={"temperature": 1.1}),
    "repetition penalty 1.1": Phase("sampling_penalty", sampling={"repetition_penalty": 1.1}),
    "some prompts cut": Phase("prompt_mismatch", cuts_prompts=True),
    "one matrix reversed": Phase("engine_changed", convert=_reversed),
    "sound again": Phase(None, steps=6),
    "weights withheld": Phase("stale_rollout", steps=10, withheld=True),
}
SCHEDULE = [name for name, phase in PHASES.items() for _ in range(phase.steps)]
_OVERRIDES = (
    *("trainer.n_gpus_per_node=1", f"trainer.total_training_steps={len(SCHEDULE)}", "trainer.total_epochs=100"),
    *("data.train_batch_size=8", "actor_rollout_ref.actor.ppo_mini_batch_size=8", "actor_rollout_ref.rollout.n=8"),
    *("actor_rollout_ref.rollout.dtype=bfloat16", "actor_rollout_ref.actor.optim.lr=1e-4"),
    "actor_rollout_ref.rollout.temperature=1.5",  # The tiny model is sure of most tokens, so nothing would be cut at 1.
    "algorithm.rollout_correction.rollout_is_threshold=2",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=4096",
)


def train(out, scratch):
    (scratch / "host").mkdir()
    (scratch / "phase").write_text(SCHEDULE[0])
    launch = vllm_run.prepare(out, task.tiny_model(scratch / "model"), scratch / "host")
    environment = command.environment(launch, out) | {"PHASE_FILE": str(scratch / "phase")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    modules = environment["VERL_USE_EXTERNAL_MODULES"]
    faults = modules.replace("gradloc._tools.demo.verl_planting", "benchmarks.study.vllm_faults")
    environment["VERL_USE_EXTERNAL_MODULES"] = faults
    with (out / "train.log").open("w", buffering=1) as log:
        if isolation.run([*launch.command, *_OVERRIDES], environment, on_line=log.write, timeout=_TIMEOUT):
            raise SystemExit(f"The run failed; see {log.name}.")


def table(lines):
    by_phase = {name: [line for line, each in zip(lines, SCHEDULE, strict=True) if each == name] for name in PHASES}
    found, sound = ["| Phase | Gap | Expected | Named | At its step |", "| --- " * 5 + "|"], []
    for name, own in by_phase.items():
        columns, expected = Columns(), PHASES[name].cause
        numbered = [replace(line, global_step=step) for step, line in enumerate([*sound, *own], 1)]
        rows = [Row(line.global_step, columns.values(line.metrics), line) for line in numbered]
        result = diagnose(RunLog(rows=rows), host_for)
        cause = result.conclusion.cause
        step = next((turn.step - len(sound) for turn in result.history if cause and turn.cause == cause), "")
        found.append(f"| {name} | {rows[-1].values['gap']:.2g} | {expected} | {cause} | {step} |")
        sound = sound if expected else own
    return "\n".join(found)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study.on_vllm", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "outputs/study-vllm")
    out = parser.parse_args().output.resolve()
    if not (out / "bisect_dump").exists():
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            train(out, Path(scratch))
    lines = load(out / "bisect_dump").health
    if len(lines) != len(SCHEDULE):
        raise SystemExit(f"{out} holds a run that did not finish. Remove it, or name another folder.")
    print(table(lines))


if __name__ == "__main__":
    main()

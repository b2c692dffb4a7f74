"""What each tool says of one log, in common terms."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import rl_doctor

from gradloc._cli import main

_ALARMS = ("at_risk", "failed")
# rldoctor judges a whole log, so it is asked again at this many lengths. Alarms in between are not counted against it.
_LOOKS = 10


@dataclass(frozen=True)
class Said:
    first_alarm: int | None
    ends_healthy: bool
    symptoms: frozenset[str] | None = None  # None for a tool that has other names for them
    fall: int | None = None  # the step from which the reward fell
    stop: int | None = None  # the step at which on_failure=stop would have ended the run
    last_step: int | None = None


def gradloc(path: Path) -> Said | None:
    """None if the log was not read."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        if main(["explain", str(path), "--json"]):
            return None
    said = json.loads(printed.getvalue())
    falls = [each["since_step"] for each in said["symptoms"] if each["name"] == "reward_fall"]
    return Said(
        first_alarm=next((each["step"] for each in said["history"] if each["state"] in _ALARMS), None),
        ends_healthy=said["state"] == "healthy",
        symptoms=frozenset(each["name"] for each in said["symptoms"]),
        fall=falls[-1] if falls else None,
        stop=said["would_stop_at"],
        last_step=said["last_step"],
    )


def rldoctor(path: Path, severity: str) -> Said | None:
    """A finding of this severity, or a higher one, counts as an alarm. A log without one counts as healthy."""
    try:
        run = rl_doctor.load_run(str(path))
    except (ValueError, ImportError):
        return None
    lengths = sorted({max(run.n_steps * look // _LOOKS, 1) for look in range(1, _LOOKS + 1)})
    alarms = [n for n in lengths if rl_doctor.diagnose(_start_of(run, n)).worst >= rl_doctor.Severity[severity]]
    at_end = run.n_steps in alarms
    return Said(int(run.steps[alarms[0] - 1]) if alarms else None, ends_healthy=not at_end)


def _start_of(run: rl_doctor.Run, length: int) -> rl_doctor.Run:
    last = run.steps[length - 1]
    return replace(
        run,
        steps=run.steps[:length],
        series={name: values[:length] for name, values in run.series.items()},
        reward_components={name: values[:length] for name, values in run.reward_components.items()},
        nonfinite_steps={name: [step for step in steps if step <= last] for name, steps in run.nonfinite_steps.items()},
    )

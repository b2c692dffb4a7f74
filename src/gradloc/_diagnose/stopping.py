"""When a failure has outlasted a dip, so that `on_failure=stop` ends the run."""

from gradloc._diagnose import progress
from gradloc._diagnose.judgement import Judgement
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.symptoms import SYMPTOMS
from gradloc._diagnose.trend import SHORTEST

LONGEST_DIP = 16
"""In steps. With the step that carries the stop out, and an onset that is a step or two off, that is within 20."""
_WAITS_UNTIL = "stop_waits_until"


def outlasted_a_dip(run: Run, judgement: Judgement, *, stalled: int | None, stopped: bool) -> bool:
    """Call it for each row. A slow fall is old when it is found, so the state itself has to stand for a while too."""
    if judgement.state != "failed":
        run.totals.pop(_WAITS_UNTIL, None)
        return False
    if stopped:  # Whoever resumes a run that was stopped has changed something, and that gets its chance.
        run.totals[_WAITS_UNTIL] = run.step + LONGEST_DIP
    if run.step < run.totals.setdefault(_WAITS_UNTIL, run.step + PATIENCE):
        return False
    if stalled is not None and run.step - stalled >= LONGEST_DIP:
        return True
    return any(_stays_down(run, run.symptoms[name]) for name in judgement.alarming if SYMPTOMS[name].fails)


def _stays_down(run: Run, fall: Episode) -> bool:
    latest, midway = run[fall.metric].latest(SHORTEST), ((fall.before or 0) + (fall.after or 0)) / 2
    recovers = fall.metric == "reward" and progress.climbing(run)
    return run.step - fall.since >= LONGEST_DIP and max(latest, default=midway) < midway and not recovers

"""What the diagnosis could not check, because the log lacks the evidence, and how to get that."""

from typing import get_args

from gradloc._diagnose.findings import NotChecked
from gradloc._diagnose.intake import ESTIMATED_MOVE, MEASURED_MOVE, WATCHED
from gradloc._diagnose.parts import ARRIVED
from gradloc._diagnose.rules import RULES
from gradloc._diagnose.run import Run
from gradloc._diagnose.symptoms import SYMPTOMS
from gradloc._diagnose.trend import SHORTEST
from gradloc._names import CauseName
from gradloc._runlog.metrics import METRICS, words_for

# For a series that is derived, the metric to ask for.
_SOURCES = {
    MEASURED_MOVE: "policy_shift",
    ESTIMATED_MOVE: "estimated_kl",
    WATCHED: "estimated_kl",
    ARRIVED: "reward_part",
}
_HOW_TO_LOG_PARTS = (
    "each reward function's score: return them in a dict beside `score`, pass `reward_parts` in a loop of your own, "
    "or name their columns with --metric reward_part/NAME=COLUMN"
)


def not_checked(run: Run) -> list[NotChecked]:
    found = []
    for name, symptom in SYMPTOMS.items():
        if name not in run.symptoms and (lack := _lack(run, symptom.needs)):
            found.append(NotChecked(name, lack))
    if 0 < (count := run.curves["validation"].trend.count) < 2 * SHORTEST:
        found = [each for each in found if each.name != "validation_fall"]
        found.append(NotChecked("validation_fall", f"at least {2 * SHORTEST} validation scores; the log has {count}"))
    for name, rule in RULES.items():
        # A rule that has no cause's name is a further sign of a cause that has a rule of its own.
        if name in get_args(CauseName) and name not in run.evidence:
            unwatched = rule.own and WATCHED not in run.series
            if lack := _lack(run, (WATCHED,) if unwatched else rule.needs):
                found.append(NotChecked(name, lack))
    return found


def _lack(run: Run, needs: tuple[str, ...]) -> str | None:
    """What is needed, if none of these metrics is arriving."""
    if any(run[each].values or (each == "validation" and each in run.series) for each in needs):
        return None
    metric, host = _SOURCES.get(needs[0], needs[0]), run.host
    if stopped := next((each for each in needs if each in run.series), None):
        words = words_for(_SOURCES.get(stopped, stopped))
        return f"the {words}, which has not been logged since step {run.series[stopped].steps[-1]}"
    if metric == "reward_part":
        return _HOW_TO_LOG_PARTS
    own = METRICS[metric].own
    if own and WATCHED not in run.series:
        return f"GradLoc in the run: {host.HOW_TO_WATCH}"
    how = host.HOW_TO_LOG.get("gap" if metric.startswith("gap_") else metric) if host.watched or host.KIND else None
    if how is None and not own and WATCHED not in run.series:
        how = f"if the log has it under a name of its own, pass --metric {metric}=COLUMN"
    return f"the {words_for(metric)}" + (f": {how}" if how else "")

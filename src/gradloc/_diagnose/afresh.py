"""Work a run's conclusion out from its whole log, so that today's rules reach old runs and any trainer's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from gradloc._diagnose import telling
from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._diagnose.findings import CauseFound, NotChecked, Symptom, Turn
from gradloc._diagnose.intake import ESTIMATED_MOVE, MEASURED_MOVE
from gradloc._diagnose.rules.update import WORST_MOVE
from gradloc._diagnose.run import Run
from gradloc._diagnose.unchecked import not_checked
from gradloc._diagnose.wording import summary_of
from gradloc._record import Advice, Conclusion, Event, HealthLine, OfOneStep, Record, Setup, SpikeCause
from gradloc._runlog.log import RunLog

MOVE = "move"
"""The name under which `Diagnosis.moves` is drawn."""
_NEAR_THE_END = 0.9  # of the planned steps. A log's last row may well come a few steps before the run's last step


@dataclass(frozen=True)
class Diagnosis:
    """All that `explain` says of a run.

    Attributes:
        symptoms: in order of onset, also those that have passed.
        causes: all for which there is evidence at the end, the run's own first.
        events: the turning points, in the order of their steps.
        ending: the sentences of the explanation that say how the run or its log ends.
        told: for each turn of the `history`, the whole conclusion at that step.
        would_stop_at: the first step at which `on_failure=stop` would have ended the run.
        over: the run has reached its planned end, or GradLoc has stopped it.
        host: as it was set up at the end.
        moves: by step, the KL divergence by which its updates moved the policy, if the cause `step_size` rests on it.
        worst_move: the level of that which the conclusion quotes, if it quotes one.
    """

    conclusion: Conclusion
    symptoms: list[Symptom]
    causes: list[CauseFound]
    events: list[Event]
    history: list[Turn]
    not_checked: list[NotChecked]
    last_step: int | None
    ending: list[str]
    told: list[Conclusion]
    would_stop_at: int | None
    over: bool
    host: Host
    moves: dict[int, float]
    worst_move: float | None


def diagnose(log: RunLog, host_for: Callable[[Setup], Host], stored: Iterable[OfOneStep] = ()) -> Diagnosis:
    """Go through the log once.

    Args:
        stored: the run's spike records and profiles. They stand in where a line does not hold what they found.
    """
    by_step = defaultdict(list)
    for each in stored:
        by_step[each.global_step].append(each)
    diagnosis = RunDiagnosis(host_for(Setup(host=log.host, config=log.config)))
    run, symptoms, history = diagnosis.run, list[Symptom](), list[Turn]()
    rate_key = run.host.NUMBERS.get("learning_rate")
    learns_rate = rate_key is not None and rate_key not in log.config
    last: HealthLine | None = None
    has_setup, events, told, would_stop_at = False, list[Event](), list[Conclusion](), None
    moves: dict[str, dict[int, float]] = {MEASURED_MOVE: {}, ESTIMATED_MOVE: {}}
    for row in log.rows:
        if (line := row.line) is not None:
            if line.setup is not None:
                run.host, has_setup, learns_rate = host_for(line.setup), True, False
            elif not has_setup:
                run.host.watched = True
                row = replace(row, line=_with_findings(line, by_step.get(row.step, ())))
            last = line
        if learns_rate and (rate := row.values.get("learning_rate", 0)) > (run.host.number("learning_rate") or 0):
            run.host.config[rate_key or ""] = rate  # the peak of the schedule so far
        if would_stop_at is None and diagnosis.worth_stopping:
            would_stop_at = row.step
        judgement = diagnosis.take(row)
        for name in moves.keys() & run.series.keys():
            moves[name][run.series[name].steps[-1]] = run.series[name].last
        symptoms += diagnosis.passed
        events += run.turning_points.found
        if not history or (history[-1].state, history[-1].cause) != (judgement.state, judgement.cause):
            history.append(Turn(row.step, judgement.state, judgement.cause))
            told.append(diagnosis.conclusion())

    conclusion = diagnosis.conclusion() if run.row else Conclusion(state="too_early", explanation=_NO_STEP)
    if last and last.conclusion and not has_setup and conclusion.cause and conclusion.cause == last.conclusion.cause:
        conclusion.advice = last.conclusion.advice  # training knew the host's settings, and this log does not
    died = _fatal_spike([each for found in by_step.values() for each in found], last)
    planned = log.planned_steps or run.host.number("last_step") or 0
    if (end := _end_of_log(run, 0 if diagnosis.stopped else planned, died)) is not None:
        conclusion.explanation = f"{conclusion.explanation} {end}"
    if died is not None and conclusion.cause is None:
        step, advice = died.global_step, died.advice or Advice()
        conclusion = replace(conclusion, state="at_risk", cause="unknown", since_step=step, advice=advice)
        conclusion.explanation = end or ""
        history.append(Turn(max(step, run.step), conclusion.state, conclusion.cause))
        told.append(conclusion)
    symptoms += [telling.symptom(run, name, run.symptoms[name]) for name in telling.in_order(run)]
    symptoms.sort(key=lambda each: each.since_step)
    ending = diagnosis.ending() + ([end] if end else [])
    events.sort(key=lambda each: each.step)
    too_far = any(each.cause == "step_size" for each in history) or WORST_MOVE in run.totals
    return Diagnosis(
        conclusion=conclusion,
        symptoms=symptoms,
        causes=diagnosis.causes(),
        events=events,
        history=history,
        not_checked=not_checked(run),
        last_step=run.step if run.row else None,
        ending=ending,
        told=told,
        would_stop_at=would_stop_at,
        over=bool(diagnosis.stopped) or 0 < planned <= run.step,
        host=run.host,
        moves=moves[MEASURED_MOVE] or moves[ESTIMATED_MOVE] if too_far else {},
        worst_move=run.totals.get(WORST_MOVE) if "step_size" in run.evidence else None,
    )


_NO_STEP = "A conclusion needs the run's log, and no step of it was read."


def _with_findings(line: HealthLine, stored: Sequence[OfOneStep]) -> HealthLine:
    searched = [each for each in stored if isinstance(each, Record) and each.reason != "backed_off"]
    causes = [
        SpikeCause(each.cause or "unknown", each.explanation or "", each.advice or Advice())
        for each in searched
        if each.cause != "ordinary"
    ]
    profile = next((summary_of(each.profile) for each in reversed(stored) if each.profile), None)
    return replace(line, spike_causes=line.spike_causes or causes, profile=line.profile or profile)


def _fatal_spike(stored: Sequence[OfOneStep], last: HealthLine | None) -> Record | None:
    """A spike whose search never ended, after the log's last line."""
    records = (each for each in stored if isinstance(each, Record) and each.reason == "interrupted")
    return next((each for each in records if not last or (each.time or "") >= (last.time or "")), None)


def _end_of_log(run: Run, planned: int, died: Record | None) -> str | None:
    """What only a reader can know: that the log ends before the run was meant to."""
    if died is not None:
        return f"The log ends in a spike at step {died.global_step}. {died.explanation or ''}".strip()
    if run.row and run.step < _NEAR_THE_END * planned:
        return f"The log ends at step {run.step:,} of {planned:,} planned: the run is still going, or it ended early."
    return None

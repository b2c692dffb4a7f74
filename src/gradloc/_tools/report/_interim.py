"""The shape of `_diagnose.afresh`, over the diagnosis that it replaces."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._record import Advice, Conclusion, OfOneStep, Record
from gradloc._runlog.log import RunLog
from gradloc._settings import Settings

host_for = None


@dataclass(frozen=True)
class Diagnosis:
    conclusion: Conclusion
    last_step: int | None
    symptoms: list[Any] = field(default_factory=list)
    history: list[Any] = field(default_factory=list)
    not_checked: list[Any] = field(default_factory=list)


def diagnose(log: RunLog, host_for: None, stored: Iterable[OfOneStep]) -> Diagnosis:
    diagnosis, conclusion = RunDiagnosis(Host("", Settings())), Conclusion(state="too_early")
    step, time = None, ""
    for row in log.rows:
        step = row.step
        if row.line:
            conclusion, time = row.line.conclusion or diagnosis.observe(row.line), row.line.time or ""
    for each in stored:
        if isinstance(each, Record) and each.reason == "interrupted" and (each.time or "") >= time:
            said = f"The log ends in a spike at step {each.global_step}. {each.explanation}"
            ended = replace(conclusion, state="at_risk", cause="unknown", since_step=each.global_step, explanation=said)
            return Diagnosis(conclusion if conclusion.cause else replace(ended, advice=each.advice or Advice()), step)
    return Diagnosis(conclusion, step)

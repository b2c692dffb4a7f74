"""What is said of a run as a whole, beside its conclusion. The terminal and the page say the same."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace

from gradloc._diagnose.cause import NO_REASON_FOR_SPIKES
from gradloc._record import Conclusion
from gradloc._tools.report import words
from gradloc._tools.report.run import Run, Spike

_MOST_ROLLBACKS = _MOST_FILES = 3
_MOST_TURNS = 6
_LAST_REWARDS = 5
_LONGEST_LIST = 4  # of checks, of what they need, or of unknown columns with one prefix. A longer one is folded.


@dataclass(frozen=True)
class Story:
    """A diagnosis in the order of reading. No sentence comes twice.

    Attributes:
        lead: for a run that is not in trouble, the whole explanation.
        events: the sentences of the turning points and the symptoms, in order, and then how the run ended.
        cause: for a run in trouble, the evidence for its cause.
    """

    lead: str
    events: list[str]
    cause: str


def story(run: Run) -> Story:
    found = run.diagnosis
    conclusion, rest = found.conclusion, found.conclusion.explanation
    turns = [(each.step, each.text) for each in found.events]
    if len(turns) > _MOST_TURNS:  # A job that is preempted every hour has hundreds.
        more = len(turns) - _MOST_TURNS + 1
        earlier = (
            f"From step {turns[0][0]} to {turns[more - 1][0]} the run had {more:,} turning points, such as resumes."
        )
        turns = [(turns[0][0], earlier), *(each for each in turns[:more] if each[1] in rest), *turns[more:]]
    told = turns + [(each.since_step, each.text) for each in found.symptoms]
    events = [text for _, text in sorted(told, key=lambda each: each[0])] + found.ending
    if conclusion.cause is None:
        return Story(rest, [event for event in events if event not in rest], "")
    for event in events:
        rest = " ".join(part.strip() for part in rest.split(event)).strip()
    return Story("", events, rest or "The log does not show it.")


def largest_spike(run: Run) -> Spike | None:
    """By how far it was over its threshold. One that was not finite is the largest."""

    def excess(spike: Spike) -> float:
        norm = spike.record.grad_norm
        return words.over(norm, spike.record.norm_threshold) or 0 if math.isfinite(norm) else math.inf

    return max(run.alarms, key=excess, default=None)


def about_spike(spike: Spike) -> str:
    record = spike.record
    size = f"had a norm of {words.number(record.grad_norm)}"
    if math.isfinite(excess := words.over(record.grad_norm, record.norm_threshold) or math.nan):
        size = f"was {words.number(excess)} times its threshold"
    return f"The largest spike, at step {record.global_step}, {size}. {words.outcome(record)}".strip()


def headline(run: Run) -> str:
    """A run can be sound as a whole, and still have had a spike."""
    conclusion, spikes = run.diagnosis.conclusion, len(run.alarms) + len(run.unrecorded)
    return words.state(conclusion) + f", but it had {words.count(spikes, 'spike')}" * bool(
        spikes and not conclusion.cause
    )


def how_it_ended(run: Run) -> str:
    """To follow the run's name."""
    conclusion = run.diagnosis.conclusion
    if not run.steps:
        return "has no logged step."
    rewards = deque((row.values["reward"] for row in run.log.rows if "reward" in row.values), maxlen=_LAST_REWARDS)
    reward = f" Its last rewards average {words.number(sum(rewards) / len(rewards))}." if rewards else ""
    state = conclusion.state.replace("_", " ") + (f" ({conclusion.cause})" if conclusion.cause else "")
    return f"ends at step {run.steps[-1]:,} as {state}.{reward}"


def with_known_cause(run: Run, spike: Spike) -> Spike:
    """A spike that was not searched gets the advice for what was wrong with the whole run at its step."""
    record, found = spike.record, run.diagnosis
    if spike.abandoned or words.cause(record) != words.NOT_SEARCHED:
        return spike
    then = [told for turn, told in zip(found.history, found.told, strict=True) if turn.step <= record.global_step]
    for each in (found.conclusion, *then[-1:]):
        if each.cause and each.cause not in NO_REASON_FOR_SPIKES and (each.since_step or 0) <= record.global_step:
            likely = f"The whole run has the cause {each.cause}, which is the likely reason, so the advice is for that."
            explanation = f"{record.explanation or ''} {likely}".strip()
            return replace(spike, record=replace(record, explanation=explanation, advice=each.advice))
    return spike


def last_good_step(conclusion: Conclusion) -> str:
    if conclusion.last_good_step is None:
        return "There is no last good step: the trouble was there from the start."
    return f"The last good step is {conclusion.last_good_step}."


def not_checked(run: Run, *, whole: bool) -> list[str]:
    """What the log lacks, each with the checks that need it. Unless `whole`, long lists are folded."""
    by_cure: dict[str, dict[str, list[str]]] = {"": {}}
    for each in run.diagnosis.not_checked:
        what, _, how = each.needs.rstrip(".").partition(": ")
        how = "" if "--metric" in how else how  # That is said once, with the columns that it could name.
        by_cure.setdefault(how, {}).setdefault(what, []).append(each.name)

    def checks(names: list[str]) -> str:
        return ", ".join(names) if whole or len(names) <= _LONGEST_LIST else f"{len(names)} checks"

    said = []
    for how, lacking in by_cure.items():
        if not whole and len(lacking) >= _LONGEST_LIST:
            needs = f"more metrics ({', '.join(name for names in lacking.values() for name in names)})"
        else:
            needs = "; ".join(f"{what} ({checks(names)})" for what, names in lacking.items())
        said += [f"Needs {needs}{how and ': '}{how}."] if lacking else []
    return said


def reading(run: Run, *, whole: bool) -> list[str]:
    """Which files were read, what the reader had to decide, and the columns that it did not know."""
    files, said = [str(file) for file in run.log.files], []
    if files and run.steps:
        if not whole and len(files) > _MOST_FILES:
            files[_MOST_FILES - 1 :] = [f"{len(files) - _MOST_FILES + 1:,} more files"]
        host = f" ({run.log.host})" if run.log.host else ""
        said.append(f"{words.steps(run.steps[0], run.steps[-1]).capitalize()}, from {', '.join(files)}{host}.")
    said += run.log.notes
    if unknown := run.log.unknown_columns:
        listed = unknown if whole else _folded(unknown)
        said.append(f"Columns that GradLoc does not know, and did not use: {', '.join(listed)}.")
        each = " `gradloc show --all` lists each." if len(listed) < len(unknown) else ""
        said.append(f"If one holds a metric, name it, as in --metric reward=COLUMN.{each}")
    return said


def _folded(columns: list[str]) -> list[str]:
    families = defaultdict(list)
    for column in columns:
        families[column.partition("/")[0]].append(column)
    return [
        entry
        for prefix, names in families.items()
        for entry in (names if len(names) <= _LONGEST_LIST else [f"{prefix}/* ({len(names):,})"])
    ]


def remarks(run: Run) -> list[str]:
    """What the count of spikes leaves out."""
    said = []
    if run.nonfinite:
        where = words.steps(min(run.nonfinite)[0], max(run.nonfinite)[0])
        said.append(f"The gradient was not finite in {words.count(len(run.nonfinite), 'optimizer step')} ({where}).")
    if zero := run.events.zero:
        where = words.steps(zero[0], zero[-1])
        said.append(f"The gradient was zero in {words.count(len(zero), 'optimizer step')} ({where}).")
    if run.ordinary:
        said.append(
            f"Not counted as spikes: {words.count(len(run.ordinary), 'optimizer step')} that GradLoc looked at, "
            "judged ordinary, and let pass."
        )
    if more := run.rollbacks[:-_MOST_ROLLBACKS]:
        said.append(f"The run was rolled back {words.count(len(more), 'time')} before the following.")
    for rollback in run.rollbacks[-_MOST_ROLLBACKS:]:
        lost = words.steps(rollback.abandoned.steps[0], rollback.abandoned.steps[-1])
        said.append(f"The run went back to step {rollback.step}, and abandoned an attempt at {lost}.")
    if undone := sum(spike.abandoned for spike in run.listed):
        said.append(f"Marked as abandoned, and not counted: {words.count(undone, 'spike')}.")
    return said

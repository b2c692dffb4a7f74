"""`gradloc explain`: one conclusion on a run."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gradloc._diagnose.advice import Host
from gradloc._diagnose.conclusion import RunDiagnosis, Symptom
from gradloc._record import Advice, Conclusion, Record
from gradloc._settings import Settings
from gradloc._tools.report import command, words
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.load import Run, Unreadable, load

_STYLES = {"healthy": "bold green", "at_risk": "bold yellow", "failed": "bold red"}
# The lines that a conclusion needs. An older log holds none, and is diagnosed here from its two ends.
_REPLAYED_FIRST, _REPLAYED_LAST = 50, 2000


def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("explain", "Say how a run stands, since when, why, and what to change.")
    parser.add_argument("--json", action="store_true", help="print the conclusion as one JSON object, for scripts")
    arguments = parser.parse_args(argv)
    command.tolerate_any_encoding()
    try:
        run = load(arguments.path, ends=(_REPLAYED_FIRST, _REPLAYED_LAST))
    except Unreadable as error:
        command.complain(str(error))
        return command.BAD_INPUT
    command.name_skipped(run.skipped)
    if not run.health and not run.spikes:
        command.complain(words.summary(run))
        return command.BAD_INPUT
    conclusion = conclusion_of(run)
    resume = way_back(run.folder, conclusion).advice
    if arguments.json:
        print(json.dumps(asdict(conclusion) | {"resume": asdict(resume)}, indent=2))
    else:
        print_conclusion(Console(), conclusion, resume)
    return 0


def conclusion_of(run: Run) -> Conclusion:
    """The one that training reached at its last step, and what a record adds that was written after that."""
    last = run.health[-1] if run.health else None
    conclusion = last.conclusion if last and last.conclusion else _diagnose(run)
    later = [each.record for each in run.alarms if not last or (each.record.time or "") >= (last.time or "")]
    ended = next((each for each in later if each.reason == "interrupted"), None)
    if ended is None or conclusion.cause is not None:
        return conclusion
    return replace(
        conclusion,
        state="at_risk",
        cause="unknown",
        since_step=ended.global_step,
        explanation=f"The log ends in a spike at step {ended.global_step}. {ended.explanation}",
        advice=ended.advice or Advice(),
    )


def print_conclusion(console: Console, conclusion: Conclusion, resume: Advice) -> None:
    """`resume` says where to go back to, and how."""
    state = conclusion.state.replace("_", " ").capitalize()
    since = "" if conclusion.since_step is None else f", since step {conclusion.since_step}"
    console.print(Text(words.safe(f"{state}{since}"), _STYLES.get(conclusion.state, "bold")))
    good = conclusion.last_good_step if conclusion.cause else ""
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    rows = {
        "Cause": conclusion.cause,
        "Why": conclusion.explanation,
        "Last good step": "none: the trouble was there from the start" if good is None else str(good),
        "What to do": conclusion.advice.text,
    }
    for label, value in rows.items():
        if value:
            table.add_row(label, Text(words.safe(value)))
    console.print(table)
    _print_overrides(console, conclusion.advice)
    if resume.text:
        console.print(Text("\n" + words.safe(resume.text)), soft_wrap=True)
    _print_overrides(console, resume)


def _print_overrides(console: Console, advice: Advice) -> None:
    if advice.overrides:  # with no hard line breaks, so that it can be pasted
        console.print(Text("\n  " + " ".join(words.paste(advice)), "bold green"), soft_wrap=True)


def _diagnose(run: Run) -> Conclusion:
    """For a log that holds no conclusion. It has no rewards either, and says nothing of the settings."""
    diagnosis, spikes = RunDiagnosis(Host("", Settings())), defaultdict(list)
    for spike in run.alarms:
        spikes[spike.record.global_step].append(spike.record)
    conclusion = Conclusion(
        state="too_early", explanation="A conclusion needs the health log, and no step of it was read."
    )
    for line in run.health[:_REPLAYED_FIRST] + run.health[_REPLAYED_FIRST:][-_REPLAYED_LAST:]:
        for record in spikes.pop(line.global_step, ()):
            diagnosis.note_spike(line.global_step, _symptom(record))
        conclusion = diagnosis.observe(line)
    if len(run.health) < _REPLAYED_FIRST + _REPLAYED_LAST:
        return conclusion
    scope = f"Only this log's first {_REPLAYED_FIRST} and last {_REPLAYED_LAST:,} steps were judged."
    return replace(conclusion, explanation=f"{conclusion.explanation} {scope}")


def _symptom(record: Record) -> Symptom | None:
    if record.reason == "backed_off":
        return None
    return Symptom(record.cause or "unknown", record.explanation or "", record.advice or Advice())

"""`gradloc explain`: one conclusion on a run."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gradloc._diagnose.judgement import ALARMS
from gradloc._record import STATE_CODES, Conclusion
from gradloc._runlog.errors import Unusable
from gradloc._storage import encode
from gradloc._tools.report import command, responses, words
from gradloc._tools.report.checkpoints import way_back
from gradloc._tools.report.run import Run

_LISTS = ("symptoms", "causes", "events", "history", "not_checked")
_IN_THAT_STATE = 1


@command.reporting_errors
def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("explain", "Say how a run stands, what happened, why, and what to change.")
    parser.add_argument("--json", action="store_true", help="print the conclusion as one JSON object, for scripts")
    fail_on = f"exit with status {_IN_THAT_STATE} if the run is in this state, or in a worse one"
    parser.add_argument("--fail-on", choices=ALARMS, help=fail_on)
    arguments = parser.parse_args(argv)
    runs = command.read_runs(arguments.path, arguments)
    if not runs[0].steps and not runs[0].spikes:
        command.name_skipped(runs)
        raise Unusable(words.summary(runs[0]))
    if arguments.json:
        print(json.dumps(_as_json(runs[0]) | {"other_runs": [_as_json(run) for run in runs[1:]]}, indent=2))
    else:
        from gradloc._tools.report.terminal_conclusion import print_runs  # A script does not wait for rich to load.

        print_runs(runs)
    command.name_skipped(runs)
    state = runs[0].diagnosis.conclusion.state
    return _IN_THAT_STATE if arguments.fail_on and STATE_CODES[state] >= STATE_CODES[arguments.fail_on] else 0


def conclusion_of(run: Run) -> Conclusion:
    return run.diagnosis.conclusion


def _quotes(run: Run) -> dict[str, Any] | None:
    """A reward may be infinite, which strict JSON has no number for."""
    found: dict[str, Any] | None = json.loads(encode(responses.quotes(run)))
    return found


def _as_json(run: Run) -> dict[str, Any]:
    found = run.diagnosis
    return {
        **asdict(found.conclusion),
        "resume": asdict(way_back(run).advice),
        **{name: [asdict(each) for each in getattr(found, name)] for name in _LISTS},
        "last_step": found.last_step,
        "would_stop_at": found.would_stop_at,
        "responses": _quotes(run),
        "run": run.name,
        "files": [str(file) for file in run.log.files],
        "unknown_columns": run.log.unknown_columns,
        "notes": run.log.notes,
    }

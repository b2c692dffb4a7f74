"""What the commands that read a run have in common."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path

from gradloc._runlog import memory
from gradloc._runlog.errors import Unusable
from gradloc._runlog.merge import columns_for
from gradloc._text import printable
from gradloc._tools.report.load import is_run_data, load_runs
from gradloc._tools.report.run import Run

BAD_INPUT = 2

_Main = Callable[[Sequence[str]], int]


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    epilog = (
        "The run may still be going. A damaged file is named on standard error, and the rest is still read. The exit "
        f"status is {BAD_INPUT} if nothing can be read or the output cannot be written."
    )
    parser = argparse.ArgumentParser(prog=f"gradloc {command}", description=description, epilog=epilog)
    parser.add_argument(
        "path",
        metavar="PATH",
        type=Path,
        help="the run's folder, a checkpoint, any trainer's log, GradLoc's bisect_dump_dir, or one record",
    )
    parser.add_argument(
        "--metric",
        metavar="NAME=COLUMN",
        type=_named_column,
        action="append",
        default=[],
        help="say which metric a column of the log holds, as in reward=my_score; it may be given several times",
    )
    parser.add_argument("--run", metavar="ID", help="of several runs in one folder, only this one")
    return parser


def read_runs(path: Path, arguments: argparse.Namespace) -> list[Run]:
    """The runs at a path that the arguments ask for, the latest first."""
    runs = load_runs(path.expanduser(), dict(arguments.metric))
    if arguments.run is None or path is not arguments.path:
        return runs
    if chosen := [run for run in runs if run.name == arguments.run]:
        return chosen
    raise Unusable(f"{path} holds no run {arguments.run}. Its runs are: {', '.join(run.name for run in runs)}.")


def reporting_errors(main: _Main) -> _Main:
    """Give a message and an exit status where a log cannot be used, or does not fit in memory."""

    @wraps(main)
    def guarded(argv: Sequence[str]) -> int:
        tolerate_any_encoding()
        try:
            status = main(argv)
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # The reader, such as `head`, has had enough. Keep Python's last flush quiet too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except Unusable as error:
            complain(str(error))
            return BAD_INPUT
        except MemoryError:
            pass  # What was read is freed only when the error is.
        complain(
            f"This run is too large for the {memory.limit() / 2**20:,.0f} MiB of memory that this process may use. "
            "Raise that limit, or give a copy of the log's end, such as `tail -n 100000` makes."
        )
        return BAD_INPUT

    return guarded


def tolerate_any_encoding() -> None:
    """Spell out a character that the terminal's encoding lacks, instead of failing on it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def name_skipped(runs: Iterable[Run]) -> None:
    for entry in dict.fromkeys(entry for run in runs for entry in run.skipped):
        complain(f"Skipped {entry}.")


def refuse_own_data(output: Path, runs: Sequence[Run], example: str) -> None:
    """Raises Unusable if writing `output` would replace or pass for a part of a run."""
    inputs = {file.resolve() for run in runs for file in (run.path, *run.log.files)}
    if is_run_data(output) or is_run_data(output.resolve()) or output.resolve() in inputs:
        raise Unusable(f"The output {output} names the run's own data. Give --output another name, such as {example}.")


def _named_column(text: str) -> tuple[str, str]:
    name, _, column = text.partition("=")
    if not column:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COLUMN, as in reward=my_score")
    try:
        columns_for({name: column})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name, column

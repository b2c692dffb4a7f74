"""What the commands that read a run have in common."""

import argparse
import io
import sys
from collections.abc import Iterable
from pathlib import Path

from gradloc._text import printable
from gradloc._tools.report.load import is_run_data

BAD_INPUT = 2


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    epilog = (
        "The run may still be going. A damaged file is named on standard error, and the rest is still read. The exit "
        f"status is {BAD_INPUT} if nothing can be read or the output cannot be written."
    )
    parser = argparse.ArgumentParser(prog=f"gradloc {command}", description=description, epilog=epilog)
    parser.add_argument(
        "path", metavar="DIR", type=Path, help="the run's bisect_dump_dir, its checkpoint folder, or one record"
    )
    return parser


def tolerate_any_encoding() -> None:
    """Spell out a character that the terminal's encoding lacks, instead of failing on it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def name_skipped(skipped: Iterable[str]) -> None:
    for entry in skipped:
        complain(f"Skipped {entry}.")


def refuse_own_data(output: Path, inputs: Iterable[Path], example: str) -> bool:
    """Complain, and return true, if writing `output` would replace or pass for a part of a run."""
    own = is_run_data(output) or is_run_data(output.resolve()) or output.resolve() in map(Path.resolve, inputs)
    if own:
        complain(f"--output {output} names the run's own data. Give another name, such as {example}.")
    return own

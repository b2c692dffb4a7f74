"""What `gradloc show` and `gradloc report` have in common."""

import argparse
import io
import sys
from collections.abc import Iterable
from pathlib import Path

from gradloc._text import printable

BAD_INPUT = 2


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"gradloc {command}", description=description)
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

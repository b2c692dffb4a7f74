"""`gradloc prepare-data`: questions and answers in, verl's training and validation files out."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gradloc._datafiles.prompts import INSTRUCTION
from gradloc._datafiles.rows import ANSWER_COLUMNS, ID_COLUMNS, QUESTION_COLUMNS, DataError
from gradloc._text import printable

_DETAILS = f"""\
JSON may be an array of rows, {{"data": [...]}}, a list for each column, or what
pandas writes. CSV may have commas, tabs, semicolons or | between its cells, and
a title above its header. Several sheets, or several lists in one JSON object,
are splits. Text is UTF-8, or UTF-16 as Windows saves it. The text of an .xlsx
file is held in memory, and a formula gives its saved value.

Columns are chosen by each source's first 2,000 rows. Letter case, spaces,
hyphens and underscores in their names do not matter, and a dot reaches into a
nested object. A question is text, or chat messages that end with the user's.
--id-column '' keeps no id.

The held-out questions are the same on every run, and repeats of a question stay
on one side. --exclude names a row by its id, or else by its index.

The default instruction is left out where a question already says where its
answer goes. One of your own is always added. The default is:
  {INSTRUCTION}
"""


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    options.question_column = list(filter(None, options.question_column)) or QUESTION_COLUMNS
    options.answer_column = list(filter(None, options.answer_column)) or ANSWER_COLUMNS
    options.val = list(filter(None, options.val))
    try:
        from gradloc._tools.data.prepare import prepare  # `--help` works without pyarrow.

        prepare(options)
    except (DataError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except ImportError as error:
        print(f"error: {error}; run `pip install pyarrow datasets openpyxl math-verify`", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradloc prepare-data",
        description="Write train.parquet and val.parquet for verl, with the data source math_verify.",
        epilog=_DETAILS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "source",
        nargs="+",
        help="a JSON Lines, JSON, CSV, TSV, .xlsx or parquet file, gzipped or not, or a data set's hub name or folder",
    )
    add("--output", type=Path, default=Path("data"), metavar="DIR", help="default: data")
    for kind, usual in (("question", QUESTION_COLUMNS), ("answer", ANSWER_COLUMNS), ("id", ID_COLUMNS)):
        text = f"may be repeated for sources that differ; default: the first of {', '.join(usual)}"
        add(f"--{kind}-column", action="append", default=[], metavar="NAME", help=text)
    add("--subset", metavar="NAME", help="the data set's subset, if it has several")
    add("--split", metavar="NAME", help="the split or sheet to train on; default: train, or the only one")
    validation = parser.add_mutually_exclusive_group().add_argument
    validation("--val", action="append", default=[], metavar="SOURCE", help="validate on this; may be repeated")
    validation("--val-split", metavar="NAME", help="validate on another split of the same data set")
    validation("--val-size", type=int, metavar="N", help="questions to hold out; default: 5%%, from 1 to 500")
    add("--instruction", default=INSTRUCTION, metavar="TEXT", help="added after each question; '' adds nothing")
    blocked = "do not train on the rows in this table, from `gradloc export --table samples`; may be repeated"
    add("--exclude", action="append", default=[], metavar="FILE", help=blocked)
    add("--skip-invalid", action="store_true", help="leave out rows with no usable question or answer")
    add("--overwrite", action="store_true", help="replace the files in the output folder")
    return parser

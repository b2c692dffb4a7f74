"""`gradloc export`: one table of a run, as CSV or parquet."""

import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from gradloc._runlog.errors import Unusable
from gradloc._text import printable
from gradloc._tools.report import command, glossary, overview, tables, words

_BATCH = 4_000
_DESCRIPTION = (
    "Write one table of a run as CSV or parquet. In CSV, text that a spreadsheet would run or convert gets an "
    "apostrophe before it. Parquet holds it as it is."
)


@command.reporting_errors
def main(argv: Sequence[str]) -> int:
    parser = command.parser_for("export", _DESCRIPTION)
    rows_of = "; ".join(f"{name}: a row for {meaning}" for name, meaning in glossary.TABLES.items())
    parser.add_argument("--table", required=True, choices=list(tables.TABLES), help=rows_of)
    parser.add_argument("--output", type=Path, metavar="FILE", help="a .csv or .parquet file (default: TABLE.csv)")
    arguments = parser.parse_args(argv)
    output: Path = (arguments.output or Path(f"{arguments.table}.csv")).expanduser()
    write = {".csv": _write_csv, ".parquet": _write_parquet}.get(output.suffix.lower())
    runs = command.read_runs(arguments.path, arguments)
    command.refuse_own_data(output, runs, f"exported_{arguments.table}.csv")
    if write is None:
        raise Unusable(f"--output {output} does not say which format to write. End its name with .csv or .parquet.")
    if runs[0].is_empty:
        command.name_skipped(runs)
        raise Unusable(words.summary(runs[0]))
    if arguments.table != "metrics" and not any(run.watched for run in runs):
        raise Unusable(
            f"The table {arguments.table} comes from GradLoc's own records, and {arguments.path} has none. "
            "A trainer's log gives --table metrics."
        )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # An earlier file of this name stays whole until the new one is.
        with tempfile.TemporaryDirectory(prefix=".gradloc-", dir=output.parent) as scratch:
            rows = write(tables.of_runs(arguments.table, runs), Path(scratch, output.name))
            Path(scratch, output.name).replace(output)
    except ImportError:
        raise Unusable("Parquet needs pyarrow. Run `pip install pyarrow`, or give --output a .csv file.") from None
    except OSError as error:
        raise Unusable(f"Cannot write {output}: {error.strerror}. Give --output a file in a writable folder.") from None
    command.name_skipped(runs)
    several = f", of {len(runs):,} runs, which the column `run` tells apart," if runs[1:] else ""
    print(printable(f"Wrote {words.count(rows, 'row')}{several} to {output}"))
    for run in (run for run in runs if run.trainers or run.log.notes):
        for line in overview.reading(run, whole=False):
            command.complain(line)
    if arguments.table == "samples" and not rows and any(spike.record.blamed for run in runs for spike in run.spikes):
        command.complain("The records name no sample: the host gave GradLoc no id or index for its rows.")
    return 0


def _write_csv(table: tables.Table, path: Path) -> int:
    with path.open("w", encoding=tables.CSV_ENCODING, newline="") as file:
        return tables.write_csv(table, file)


def _write_parquet(table: tables.Table, path: Path) -> int:
    import pyarrow
    from pyarrow import parquet

    kinds = {int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_(), str: pyarrow.string()}
    schema = pyarrow.schema([(words.safe(name), kinds[kind]) for name, kind in table.columns.items()])
    rows, written = iter(table.rows), 0
    with parquet.ParquetWriter(path, schema) as writer:
        while batch := list(islice(rows, _BATCH)):
            columns = [[_encodable(row.get(name)) for row in batch] for name in table.columns]
            writer.write_batch(pyarrow.record_batch(columns, schema=schema))
            written += len(batch)
    return written


def _encodable(cell: Any) -> Any:
    """Half of a surrogate pair is valid in JSON, and not in parquet."""
    return cell.encode(errors="backslashreplace").decode() if type(cell) is str else cell

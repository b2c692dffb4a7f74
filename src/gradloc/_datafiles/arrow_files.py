"""Rows from parquet files and Arrow tables."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
import pyarrow
from pyarrow import parquet

from gradloc._datafiles.rows import DataError, Rows

BATCH = 256
_NARROW = {pyarrow.float16(): numpy.float16, pyarrow.float32(): numpy.float32}


def parquet_rows(path: Path, name: str) -> Rows:
    try:
        # Without a buffer, pyarrow reads a whole row group, which may be the whole file.
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from batch_rows(
                batch
                for group in range(file.num_row_groups)
                for batch in file.iter_batches(BATCH, row_groups=[group], use_threads=False)
            )
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{name} is a damaged parquet file ({error}); get it again") from None


def batch_rows(batches: Iterable[Any]) -> Rows:
    number = 0
    for batch in batches:
        narrow = [field for field in batch.schema if "float" in str(field.type)]
        for row in batch.to_pylist():
            yield f"row {number}", row | {field.name: _as_stored(row[field.name], field.type) for field in narrow}
            number += 1


def _as_stored(value: Any, kind: Any) -> Any:
    """Python widens a float32, so that 1234.1 prints as 1234.0999755859375. NumPy's own types print as written."""
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {field.name: _as_stored(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and len(value) == 1 and hasattr(kind, "value_type"):
        return [_as_stored(value[0], kind.value_type)]
    return _NARROW[kind](value) if value is not None and kind in _NARROW else value

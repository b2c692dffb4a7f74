"""Keep samples on disk until all are known, then divide them between verl's two files."""

import hashlib
import json
import os
import shutil
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy
import pyarrow
from pyarrow import parquet

from gradloc._datafiles.rows import DataError
from gradloc._tools.data.convert import Sample


def _schema(with_ids: bool) -> Any:
    text = pyarrow.string()
    extra = [("index", pyarrow.int64()), ("source", text), *([("id", text)] if with_ids else [])]
    return pyarrow.schema(
        {
            "data_source": text,
            "prompt": pyarrow.list_(pyarrow.struct({"content": text, "role": text})),
            "ability": text,
            "reward_model": pyarrow.struct({"ground_truth": text, "style": text}),
            "extra_info": pyarrow.struct(extra),
            "place": text,
        }
    )


def _row(sample: Sample) -> dict[str, Any]:
    return {
        "data_source": "math_verify",  # verl chooses the reward function by this column.
        "prompt": sample.prompt,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": sample.truth},
        "extra_info": {"index": sample.index, "source": sample.source, "id": sample.id},
        "place": sample.place,
    }


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


class Spool:
    """All samples in order, in a scratch file. Memory holds a 64-bit hash of each one's prompt and answer."""

    def __init__(self, path: Path, batches: Iterable[list[Sample]], with_ids: bool) -> None:
        self._path, self._schema = path, _schema(with_ids)
        questions, truths = array("Q"), array("Q")
        with pyarrow.OSFile(str(path), "wb") as file, pyarrow.ipc.new_stream(file, self._schema) as stream:
            for batch in filter(None, batches):
                stream.write_batch(pyarrow.RecordBatch.from_pylist(list(map(_row, batch)), self._schema))
                questions.extend(_digest(json.dumps(sample.prompt)) for sample in batch)
                truths.extend(_digest(sample.truth) for sample in batch)
        self.questions, self.truths = numpy.asarray(questions), numpy.asarray(truths)

    def select(self, chosen: numpy.ndarray) -> Iterator[Any]:
        """Arrow batches of the rows for which `chosen` is true."""
        start = 0
        with pyarrow.OSFile(str(self._path)) as file:
            for batch in pyarrow.ipc.open_stream(file):
                mask, start = chosen[start : start + len(batch)], start + len(batch)
                if mask.any():
                    yield batch.filter(mask)

    def write(self, chosen: numpy.ndarray, path: Path) -> None:
        schema = self._schema.remove(self._schema.get_field_index("place"))
        # Each batch is a row group. They must be small: pyarrow cannot read a nested column whose group passes 2 GB.
        with parquet.ParquetWriter(path, schema) as writer:
            for batch in self.select(chosen):
                writer.write_batch(batch.select(schema.names))


def hold_out(questions: numpy.ndarray, size: int | None) -> numpy.ndarray:
    """Choose by a hash of the question: the same on every run, and repeats of a question stay on one side."""
    distinct = numpy.unique(questions)
    size = min(max(len(distinct) // 20, 1), 500) if size is None else size
    if not 0 < size < len(distinct):
        raise DataError(
            f"cannot hold out {size} of {len(distinct)} distinct questions, as training and validation each need "
            "one; change --val-size, or give --val"
        )
    return questions < distinct[size]


def publish(drafts: Sequence[Path], outputs: Sequence[Path]) -> None:
    """Move all the drafts into place, or none."""
    outputs[0].parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for draft, output in zip(drafts, outputs, strict=True):
            if output.exists():
                shutil.copymode(output, draft)
                os.replace(output, draft.with_suffix(".old"))
                undo.callback(os.replace, draft.with_suffix(".old"), output)
            os.replace(draft, output)
            undo.callback(output.unlink)
        undo.pop_all()

"""The steps of `gradloc prepare-data`, in order."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy

from gradloc._datafiles.rows import ID_COLUMNS, DataError, Source
from gradloc._datafiles.sources import Opener
from gradloc._text import printable
from gradloc._tools.data import convert, output
from gradloc._tools.data.blocklist import Blocklist
from gradloc._tools.data.conflicts import conflicts
from gradloc._tools.data.reward import Checker


def prepare(options: argparse.Namespace) -> None:
    folder = options.output.expanduser()
    outputs = [folder / name for name in ("train.parquet", "val.parquet")]
    _check_paths(options, outputs)
    # Scratch files are as large as the data. Beside the output they can be renamed, and /tmp may be memory.
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise DataError(f"{nearest} is not a folder; choose another --output")
    with tempfile.TemporaryDirectory(prefix=".gradloc-", dir=nearest) as name:
        scratch, checker = Path(name), Checker()
        train, val = _open(options, Opener(options.question_column, scratch))
        blocklist = Blocklist(options.exclude, [source.name for source in train], scratch)
        spool, held, named = _read(options, train, val, checker, blocklist, scratch)
        blocklist.check()
        # Rows are left out after the validation rows are chosen, so that those stay what they were.
        kept = ~held & ~named
        if not kept.any():
            raise DataError("--exclude names every training row; remove some of its lines")
        shared = len(numpy.intersect1d(spool.questions[held], spool.questions[kept]))
        if shared:
            convert.warn(f"{shared} validation questions are also in the training data")
        for line in conflicts(spool, checker):
            convert.warn(line)
        drafts = [scratch / path.name for path in outputs]
        for chosen, draft in zip((kept, held), drafts, strict=True):
            spool.write(chosen, draft)
        output.publish(drafts, outputs)
    if options.exclude:
        print(f"left out {(named & ~held).sum()} training rows that --exclude names")
    for chosen, path in zip((kept, held), outputs, strict=True):
        print(printable(f"wrote {chosen.sum()} rows to {path}"))


def _check_paths(options: argparse.Namespace, outputs: Sequence[Path]) -> None:
    train, val = ([Path(name).expanduser().resolve() for name in names] for names in (options.source, options.val))
    for paths in (train, val):
        if twice := next((path for path in paths if paths.count(path) > 1), None):
            raise DataError(f"{twice.name} is given twice; name each source once")
    for path in filter(Path.exists, outputs):
        if path.resolve() in train + val:
            raise DataError(f"{path} is also the input; choose another --output")
        if path.is_dir():
            raise DataError(f"{path} is a folder; choose another --output")
        if not options.overwrite:
            raise DataError(f"{path} exists; pass --overwrite, or choose another --output")


def _open(options: argparse.Namespace, opener: Opener) -> list[list[Source]]:
    if options.val_split:
        return opener.open(options.source, options.subset, options.split, options.val_split)
    return opener.open(options.source, options.subset, options.split) + opener.open(options.val, None, None)


def _read(
    options: argparse.Namespace,
    train: list[Source],
    val: list[Source],
    checker: Checker,
    blocklist: Blocklist,
    scratch: Path,
) -> tuple[output.Spool, numpy.ndarray, numpy.ndarray]:
    """All samples, which of them are for validation, and which the blocklist names."""
    ids = [name for name in options.id_column or ID_COLUMNS if name]
    # Every source's columns are settled first, so that a mistake in the last does not cost reading the others.
    columns = {
        source: convert.choose_columns(source, options.question_column, options.answer_column, ids)
        for source in train + val
    }
    with_ids = any(each.id for each in columns.values())
    if ids and options.id_column and not with_ids:
        raise DataError(f"no source has values under {' or '.join(ids)}; check --id-column")
    converter = convert.Converter(options.instruction, options.skip_invalid, checker)
    training_rows, named = 0, bytearray()

    def batches() -> Iterator[list[convert.Sample]]:
        nonlocal training_rows
        for position, source in enumerate(train + val):
            for batch in converter.batches(source, columns[source]):
                training_rows += len(batch) if position < len(train) else 0
                named.extend(map(blocklist.names, batch))
                yield batch

    spool = output.Spool(scratch / "samples", batches(), with_ids)
    if val:
        held = numpy.arange(len(spool.questions)) >= training_rows
    else:
        held = output.hold_out(spool.questions, options.val_size)
    return spool, held, numpy.frombuffer(named, dtype=bool)

"""From a name on the command line to rows: which reader takes a file, and which files make up a data set."""

import gzip
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from gradloc._datafiles import arrow_files, spreadsheets
from gradloc._datafiles.json_files import JsonFile
from gradloc._datafiles.rows import DataError, Reader, Rows, Source
from gradloc._datafiles.text_files import open_text

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv|txt|xlsx?|gz|zip|zst)$", re.IGNORECASE)
_READABLE_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv)(\.gz)?$", re.IGNORECASE)
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel file; save it as .xlsx with no password, or as CSV",
    b"\x28\xb5\x2f\xfd": "is packed with zstd; unpack it first",
    b"\xfd7zX": "is packed with xz; unpack it first",
    b"BZh9": "is packed with bzip2; unpack it first",
}


@dataclass(frozen=True)
class Opener:
    """Opens sources. `questions` are the names of the question's column, by which a header is known."""

    questions: Sequence[str]
    scratch: Path

    def open(self, names: Sequence[str], subset: str | None, *splits: str | None) -> list[list[Source]]:
        """For each split, its sources. Files that have no splits go with the first, which is the one to train on."""
        found: list[list[Source]] = [[] for _ in splits]
        any_data_set = any_splits = False
        for name in names:
            path = Path(name).expanduser()
            if name and path.exists() and not path.is_dir():
                parts = self._file(path, name)
                if len(parts) == 1:
                    found[0].append(Source(name, *parts.values()))
                    continue
                pick: Callable[[str], Reader] = parts.__getitem__
                known = list(parts)
            else:
                known, pick = self._data_set(path, name, subset)
                any_data_set = True
            any_splits = True
            for sources, split in zip(found, splits, strict=True):
                split = split or (known[0] if len(known) == 1 else "train")
                if split not in known:
                    raise DataError(f"{name} has no split '{split}'; for --split, choose among {', '.join(known)}")
                sources.append(Source(f"{name}[{split}]", pick(split)))
        if (subset and not any_data_set) or (any(splits) and not any_splits):
            raise DataError(f"{names[0]} is a file and has no subsets or splits; for a validation file use --val")
        return found

    def _file(self, path: Path, name: str) -> dict[str, Reader]:
        if not path.is_file():  # A pipe can be read only once.
            with path.open("rb") as pipe:
                return self._file(self._copy(pipe), name)
        with path.open("rb") as file:
            start = file.read(4)
        if start.startswith(b"\x1f\x8b"):
            try:
                with gzip.open(path) as packed:
                    unpacked = self._copy(packed)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise DataError(f"{name} is a damaged gzip file ({error}); get it again") from None
            return self._file(unpacked, name)
        if start in _UNREAD:
            raise DataError(f"{name} {_UNREAD[start]}")
        if start == b"PAR1":
            return {"": partial(arrow_files.parquet_rows, path, name)}
        if start == b"PK\x03\x04":
            return spreadsheets.sheets(path, name, self.questions)
        with open_text(path, name) as text:
            is_json = _JSON_NAME.search(name) or _JSON_START.match(text.read(4096))
        if is_json:
            return JsonFile(path, name).parts(self.questions)
        return {"": spreadsheets.delimited(path, name, self.questions)}

    def _copy(self, stream: IO[bytes] | gzip.GzipFile) -> Path:
        copy = self.scratch / uuid.uuid4().hex
        with copy.open("wb") as file:
            shutil.copyfileobj(stream, file)
        return copy

    def _data_set(self, path: Path, name: str, subset: str | None) -> tuple[list[str], Callable[[str], Reader]]:
        """`datasets` finds and fetches the files. They are read here, since its readers turn 0101 into 101."""
        if not name or not (path.is_dir() or (_HUB_NAME.fullmatch(name) and not _FILE_NAME.search(name))):
            raise DataError(f"'{name}' does not exist; give a file, a data set's folder, or a hub name as owner/name")

        import datasets

        with _loading(name):
            config = datasets.load_dataset_builder(str(path), subset).config
        files = {str(split): list(listed) for split, listed in (config.data_files or {}).items()}
        # A data set's card may say how its files are to be read, and only `datasets` follows that.
        described = any(getattr(config, option, None) for option in ("field", "names", "column_names"))
        if described or not files or not all(_READABLE_NAME.search(file) for each in files.values() for file in each):
            with _loading(name):
                loaded = datasets.load_dataset(str(path), subset)
            return list(map(str, loaded)), lambda split: partial(_loaded_rows, loaded[split])

        def pick(split: str) -> Reader:
            with _loading(name):
                fetched = datasets.DownloadManager().download(files[split])
            readers = []
            for file, local in zip(files[split], fetched, strict=True):
                parts = self._file(Path(local), file)
                if len(parts) > 1:
                    raise DataError(f"{file} holds several lists of rows; give it as a source of its own")
                readers += [(Path(file).name, rows) for rows in parts.values()]
            return lambda: ((f"{file}, {place}", row) for file, rows in readers for place, row in rows())

        return list(files), pick


def _loaded_rows(data_set: Any) -> Rows:
    return arrow_files.batch_rows(data_set.with_format("arrow").iter(arrow_files.BATCH))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library raises many kinds, from the network to the file format.
        reason = " ".join(str(error.__cause__ or error).split())
        raise DataError(f"{name} is no file, nor a data set that loads: {reason}; check it and --subset") from None

"""The file `run-ID.wandb`, in which W&B keeps all that a run logged, online or offline."""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gradloc._runlog.cells import flat
from gradloc._runlog.collector import Collector
from gradloc._runlog.entries import Entries
from gradloc._runlog.errors import Unusable, missing_library

# The records are W&B's, and its library decodes them. It no longer has a Python reader for the framing around them,
# which is that of LevelDB's log: blocks of chunks, each with a checksum, a length and which part of a record it is.
_MAGIC = b":W&B"
_FILE_HEAD_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEAD = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def read_run(path: Path, into: Collector) -> None:
    try:
        from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]  # It is generated.
    except ImportError:
        raise missing_library(path, "W&B", "wandb") from None
    entries, config = Entries(into), dict[str, Any]()
    with path.open("rb") as file:
        if not _MAGIC.startswith(file.read(len(_MAGIC))):
            raise Unusable(f"{path} is not a run file of W&B. Give the run's folder, wandb/run-DATE-ID.")
        for record in map(Record.FromString, _records(file, path, into)):
            kind = record.WhichOneof("record_type")
            if kind == "history":
                logged = {item.key or "/".join(item.nested_key): item.value_json for item in record.history.item}
                into.time = float(logged.get("_timestamp", into.time))
                # W&B writes the columns in any order, and entries are read fastest if they repeat theirs.
                entry = {column: logged[column].strip('"') for column in sorted(logged)}
                entries.add({"_step": record.history.step.num} | entry)
            elif kind in ("run", "config"):
                config |= _settings((record.run.config if kind == "run" else record.config).update)
    entries.close()
    into.launch.config = {name: value for name, value in config.items() if not name.startswith("_wandb")}


def _settings(items: Iterable[Any]) -> dict[str, Any]:
    return flat({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}, ".")


def _records(file: BinaryIO, path: Path, into: Collector) -> Iterator[bytes]:
    file.seek(0)
    at, parts = _FILE_HEAD_BYTES, []
    while block := file.read(_BLOCK_BYTES):
        while at + _CHUNK_HEAD.size <= len(block):
            checksum, length, part = _CHUNK_HEAD.unpack_from(block, at)
            at += _CHUNK_HEAD.size + length
            if at > len(block) or not part:  # The rest has not been written yet.
                return
            parts.append(block[at - length : at])
            if zlib.crc32(parts[-1], zlib.crc32(bytes([part]))) != checksum:
                into.notes.append(f"{path.name} is damaged. The steps before the damage are read.")
                return
            if part in (_WHOLE, _LAST):
                yield b"".join(parts)
                parts = []
        at = 0

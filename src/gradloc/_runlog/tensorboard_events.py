"""TensorBoard's event files."""

import json
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from gradloc._runlog.cells import flat
from gradloc._runlog.collector import Collector
from gradloc._runlog.errors import missing_library

# A record is its length, a checksum, the event and another checksum.
_HEAD = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
# No event is longer than this, since protobuf could not hold it.
_LONGEST = 1 << 31
# transformers saves its settings as text under this tag.
_SETTINGS = "args/text_summary"


def read_events(path: Path, into: Collector) -> None:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError:
        raise missing_library(path, "TensorBoard", "tensorboard") from None
    step, logged = 0, dict[str, float]()
    with path.open("rb") as file:
        try:
            for event in map(Event.FromString, _records(file)):
                for value in event.summary.value:
                    tag = value.tag
                    # Each number is an event of its own.
                    if event.step != step or tag in logged:
                        into.add(step, logged)
                        step, logged, into.time = event.step, {}, event.wall_time
                    if value.HasField("simple_value"):
                        logged[tag] = value.simple_value
                    elif value.HasField("tensor"):
                        logged |= _from_tensor(tag, value.tensor, into)
        except DecodeError:
            into.notes.append(f"{path.name} is damaged after step {step}. The steps up to there are read.")
    into.add(step, logged)


def _records(file: BinaryIO) -> Iterator[bytes]:
    """TensorBoard's own loader works out each checksum in Python, which takes most of the time."""
    while len(head := file.read(_HEAD.size)) == _HEAD.size and 0 < (length := _HEAD.unpack(head)[0]) < _LONGEST:
        record = file.read(length + _CHECKSUM_BYTES)
        if len(record) < length + _CHECKSUM_BYTES:
            return
        yield record[:length]


def _from_tensor(tag: str, tensor: Any, into: Collector) -> dict[str, float]:
    if tag == _SETTINGS:
        with suppress(ValueError, IndexError, AttributeError):
            into.launch.config = flat(json.loads(tensor.string_val[0]), ".")
            into.host = "trl"
    if tensor.string_val or tensor.tensor_shape.dim:
        return {}
    from tensorboard.util.tensor_util import make_ndarray

    return {tag: float(make_ndarray(tensor))}

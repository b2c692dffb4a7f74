"""Decode one thing that GradLoc stored: a record, a profile or a line of the health log."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from gradloc._record import FORMAT_VERSION, Versioned
from gradloc._runlog.errors import Unusable

_Format = TypeVar("_Format", bound=Versioned)


def read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from error


def decode(data: bytes, kind: type[_Format]) -> _Format:
    """Raises Unusable, with words that follow the file's name."""
    try:
        try:
            value = _parse(data, kind)
        except msgspec.ValidationError:
            _check_version(_parse(data, Versioned))  # A newer format may give a field another shape.
            raise
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Unusable(f"damaged ({error})") from error
    _check_version(value)
    return value


def _parse(data: bytes, kind: type[_Format]) -> _Format:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # msgspec refuses half of a surrogate pair, which JSON allows and a data set can hold.
        return msgspec.convert(json.loads(data), kind, strict=False)


def _check_version(value: Versioned) -> None:
    if value.format_version > FORMAT_VERSION:
        raise Unusable(
            f"from a newer format (version {value.format_version}; this GradLoc reads up to {FORMAT_VERSION}). "
            "Upgrade gradloc to read it"
        )

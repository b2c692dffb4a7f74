"""Sums by label, in a vector of a fixed size that ranks can add although they see different labels.

A label hashes to one line in each section of a table, and writes its own name there beside its sums. A line that holds
a single label gives both back. A label that shares all of its lines is left out of that step: about 1 in 200 if a step
has 20 labels, and 1 in 12 if it has 50. The hash changes with each step, so none is left out for good.
"""

import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from gradloc._backends.devices import on_device

_SECTIONS, _SECTION_LINES = 4, 64
_LINES = _SECTIONS * _SECTION_LINES
_NAME_BYTES = 64
# A name travels as whole numbers of 32 bits, whose sums over two million ranks are still exact in float64.
_WORDS = struct.Struct(f"<{_NAME_BYTES // 4}I")
_HEADER = 2 + _NAME_BYTES // 4  # how often a name was written to the line, its checksum, and the name


class LabelTable:
    """One rank's sums. `salt` must be the same on all ranks."""

    def __init__(self, width: int, salt: int, device: torch.device) -> None:
        self._table = torch.zeros(_LINES, _HEADER + width, dtype=torch.float64, device=device)
        self._salt, self._lines = salt, dict[str, list[int]]()

    @staticmethod
    def size(width: int) -> int:
        return _LINES * (_HEADER + width)

    def add(self, labels: Sequence[str], sums: Tensor) -> None:
        """`sums` has a line for each of `labels`."""
        if new := [label for label in dict.fromkeys(labels) if label not in self._lines]:
            names = [_encoded(label) for label in new]
            self._lines |= {label: _lines_of(name, self._salt) for label, name in zip(new, names, strict=True)}
            headers = [[1, _checksum(name), *_WORDS.unpack(name)] for name in names]
            self._add(self._table[:, :_HEADER], new, torch.tensor(headers, dtype=torch.float64, device="cpu"))
        self._add(self._table[:, _HEADER:], labels, sums)

    def vector(self) -> Tensor:
        return self._table.flatten()

    def _add(self, columns: Tensor, labels: Sequence[str], values: Tensor) -> None:
        lines = torch.tensor([line for label in labels for line in self._lines[label]], device="cpu")
        values = on_device(values, columns.device)[:, None].expand(-1, _SECTIONS, -1).flatten(0, 1)
        columns.index_add_(0, on_device(lines, columns.device), values)


def read_labels(vector: Sequence[float]) -> dict[str, Sequence[float]]:
    """Each label's sums, from the sum of all ranks' vectors."""
    found, width = dict[str, Sequence[float]](), len(vector) // _LINES
    for start in range(0, len(vector), width):
        if vector[start]:
            count, checksum, *words = vector[start : start + _HEADER]
            name = _WORDS.pack(*(int(word / count) for word in words))
            if checksum == count * _checksum(name):
                found[name.rstrip(b"\0").decode(errors="ignore")] = vector[start + _HEADER : start + width]
    return dict(sorted(found.items()))


def checksum(label: str) -> int:
    """The same for a label and for the name under which `read_labels` gives it, unless that cut a character in two."""
    return _checksum(_encoded(label))


def _encoded(label: str) -> bytes:
    """A name that is too long is cut, and ends in a hash that keeps it apart from others."""
    name = label.encode(errors="backslashreplace")
    if len(name) > _NAME_BYTES:
        ending = f"...{_checksum(name):08x}".encode()
        name = name[: _NAME_BYTES - len(ending)] + ending
    return name.ljust(_NAME_BYTES, b"\0")


def _checksum(name: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(name, digest_size=4).digest(), "little")


def _lines_of(name: bytes, salt: int) -> list[int]:
    digest = hashlib.blake2b(b"%d %b" % (salt, name), digest_size=_SECTIONS).digest()
    return [section * _SECTION_LINES + byte % _SECTION_LINES for section, byte in enumerate(digest)]

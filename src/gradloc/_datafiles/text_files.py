"""Open a text file, and name the line that cannot be decoded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gradloc._datafiles.rows import DataError


@contextmanager
def open_text(path: Path, name: str) -> Iterator[TextIO]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        with path.open(encoding=encoding) as text:
            yield text
    except UnicodeDecodeError:
        with path.open(encoding=encoding, errors="replace") as text:
            line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
        raise DataError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None

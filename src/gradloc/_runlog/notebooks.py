"""The outputs of a Jupyter notebook, in which transformers draws a table instead of printing."""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from gradloc._runlog.collector import Collector
from gradloc._runlog.console import read_console
from gradloc._runlog.errors import Unusable
from gradloc._runlog.tables import add_table

_ROW = re.compile(r"<tr\b.*?</tr>", re.DOTALL)
_CELL = re.compile(r"<t[hd]\b[^>]*>([^<]*)</t[hd]>")
_PROGRESS = re.compile(r"<progress value='\d+' max='(\d+)'")


def read_notebook(text: TextIO, path: Path, into: Collector) -> Collector:
    try:
        outputs = [output for cell in json.load(text)["cells"] for output in cell.get("outputs", [])]
        pages = ["".join(output.get("data", {}).get("text/html", "")) for output in outputs]
        printed = "".join("".join(output.get("text", "")) for output in outputs)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Unusable(f"{path} is no notebook, or is damaged. Save it again from Jupyter, with its outputs.") from None
    for page in pages:
        if (progress := _PROGRESS.search(page)) and (header := next(rows := _rows(page), None)):
            into.new_launch()
            add_table(header, ((cells, True) for cells in rows), path, into)
            into.launch.planned_steps = int(progress[1])
    if not into.has_steps:
        return read_console(printed.splitlines(keepends=True), into.fresh())
    into.host, into.rounded, into.sortable = "trl", True, False
    return into


def _rows(page: str) -> Iterator[list[str]]:
    return ([html.unescape(cell) for cell in _CELL.findall(row)] for row in _ROW.findall(page))

"""Rows from CSV, TSV and Excel files. Text stays text: nothing is guessed to be a number or a date."""

import csv
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from gradloc._datafiles.rows import DataError, Reader, Rows, has_column, plain_name
from gradloc._datafiles.text_files import open_text

# A title and notes may stand above the header.
_HEADER_WITHIN = 30
_LONGEST_CELL = 1 << 24
_TEXT_FORMULA = re.compile(r'="([^"]*)"')

_Grid = Callable[[], Iterator[tuple[str, list[Any]]]]


class RegionalText(str):
    """A cell of a file with semicolons, which spreadsheets write where the comma is the decimal mark."""


def delimited(path: Path, name: str, questions: Sequence[str]) -> Reader:
    """The separator is the one under which the header holds the question's column."""
    csv.field_size_limit(_LONGEST_CELL)
    grids = [partial(_lines, path, name, separator) for separator in ",\t;|"]
    grid = max(grids, key=lambda grid: _header(grid, questions)[0])
    return partial(_rows, grid, name, questions)


def sheets(path: Path, name: str, questions: Sequence[str]) -> dict[str, Reader]:
    """A reader for each visible sheet that has the question's column."""
    with _workbook(path, name) as book:
        titles = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    grids = {title: partial(_cells, path, name, title) for title in titles}
    scores = {title: _header(grid, questions)[0] for title, grid in grids.items()}
    chosen = [title for title in titles if scores[title][0]] or sorted(titles, key=scores.__getitem__)[-1:]
    return {title: partial(_rows, grids[title], name, questions) for title in chosen}


def _header(grid: _Grid, questions: Sequence[str]) -> tuple[tuple[bool, int], int]:
    """How well the likeliest header fits, and its position. Failing the question's column, the widest row is taken."""
    best = (False, 0), 0
    with suppress(DataError):  # It is raised again if this grid is the one to be read.
        for position, (_, cells) in enumerate(islice(grid(), _HEADER_WITHIN)):
            names = [str(value) for value in cells if value is not None]
            fit = has_column(names, questions), len(names)
            if fit > (True, 1):  # That name alone may be a title, so a wider header is still looked for.
                return fit, position
            if fit > best[0]:
                best = fit, position
    return best


def _rows(grid: _Grid, name: str, questions: Sequence[str]) -> Rows:
    lines = islice(grid(), _header(grid, questions)[1], None)
    _, header = next(lines, ("", []))
    names = ["" if value is None else str(value).strip() for value in header]
    plain = [plain_name(column) for column in names]
    twice = {
        column: DataError(f"two columns are called '{column}': rename one")
        for column, key in zip(names, plain, strict=True)
        if key and plain.count(key) > 1
    }
    for place, cells in lines:
        if len(cells) > len(names) and place.startswith("line"):
            yield place, DataError(f"it has {len(cells)} cells under {len(names)} columns: quote text with separators")
        elif cells != header:  # Files that were joined end to end repeat their header.
            yield place, {column: value for column, value in zip(names, cells, strict=False) if column} | twice


def _trimmed(cells: list[Any]) -> list[Any]:
    cells = [None if isinstance(value, str) and not value.strip() else value for value in cells]
    while cells and cells[-1] is None:
        cells.pop()
    return cells


def _lines(path: Path, name: str, separator: str) -> Iterator[tuple[str, list[Any]]]:
    kind = RegionalText if separator == ";" else str
    with open_text(path, name) as file:
        reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), 1
        try:
            for texts in reader:
                # ="0101" is how an export keeps a spreadsheet from reading text as a number.
                texts = [formula[1] if (formula := _TEXT_FORMULA.fullmatch(text)) else text for text in texts]
                if cells := _trimmed([kind(text.strip(" ")) for text in texts]):
                    yield f"line {line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{name}, line {line}: not CSV or TSV ({error}); "
                "put a cell that holds quotation marks in quotation marks, and double those inside it"
            ) from None


@contextmanager
def _workbook(path: Path, name: str) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles and other parts that are not read.
    try:
        with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            yield book
    except Exception as error:  # The library passes on whatever its zip and XML readers raise.
        raise DataError(f"{name} is no .xlsx workbook, or is damaged ({error}); unpack it, or save it again") from None


def _cells(path: Path, name: str, title: str) -> Iterator[tuple[str, list[Any]]]:
    from openpyxl.utils.escape import unescape

    def value(cell: Any) -> Any:
        if isinstance(cell.value, str):
            return unescape(cell.value).replace("\r\n", "\n").strip(" ")
        if type(cell.value) is not int:
            return cell.value
        if abs(cell.value) >= 10**15:  # Excel holds every number as a float, however the file spells it.
            return float(cell.value)
        return f"{cell.value:0{len(cell.number_format)}}" if re.fullmatch("00+", cell.number_format) else cell.value

    with _workbook(path, name) as book:
        sheet = book[title]
        sheet.reset_dimensions()  # Some programs state too small a size, which would drop rows.
        for number, row in enumerate(sheet.iter_rows(), 1):
            if cells := _trimmed([value(cell) for cell in row]):
                yield f"row {number}", cells

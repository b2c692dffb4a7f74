"""Contents for the files that the tests give to `prepare-data`, and a view of what it wrote."""

import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet

ROWS = [{"question": f"Café: what is {n} + {n}?\u2028Go.", "answer": 2 * n} for n in range(40)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows, schema=None):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), sink)
    return sink.getvalue().to_pybytes()


def workbook(formats=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for place, number_format in formats:
            sheet[place].number_format = number_format
    book.save(file)
    return file.getvalue()


def by_index(result):
    assert not isinstance(result, str), result
    train, val = result
    return {
        row["extra_info"]["index"]: (row["prompt"][-1]["content"], row["reward_model"]["ground_truth"])
        for row in train + val
    }

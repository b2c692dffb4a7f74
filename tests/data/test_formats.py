import datetime
import gzip
import json
import os
import tracemalloc

import pandas
import pyarrow
import pytest
from data.data_files import by_index, lines, parquet, workbook

from gradloc._cli import main
from gradloc._datafiles import json_files, prompts
from gradloc._tools.data import convert

ANSWERS = ["0101", "12345678901234567890123456", r"\frac{1}{3}", "1.50", "-7"]
TABLE = [
    {"id": f"00{n}", "question": f'Café {n}; "a, b"\nor\tc?', "answer": answer} for n, answer in enumerate(ANSWERS)
]
FRAME = pandas.DataFrame(TABLE)
GRID = [list(TABLE[0]), *(list(row.values()) for row in TABLE)]
CSV = FRAME.to_csv(index=False)
FILES = {
    "plain.csv": CSV,
    "with_index.csv": FRAME.to_csv(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "titled.csv": "Sums, week 3\n,,\n" + CSV.replace("id,question,answer", "ID, Question , Final Answer") + ",,\n\n",
    "joined.csv": FRAME[:2].to_csv(index=False) + FRAME[2:].to_csv(index=False),
    "guarded.csv": CSV.replace("0101", '="0101"'),
    "padded.csv": CSV.replace('?",', '? ", '),
    "plain.tsv": FRAME.to_csv(index=False, sep="\t"),
    "unicode.txt": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "plain.xlsx": workbook(Sheet=GRID),
    "titled.xlsx": workbook(Notes=[["Read", "me"]], Sums=[["Week 3"], [], *([None, *row] for row in GRID)]),
    "lines.jsonl": lines(TABLE),
    "array.json": json.dumps([row | {"score": float("nan")} for row in TABLE], indent=1),
    "wrapped.json": json.dumps({"version": 1.25, "authors": [{"name": "x"}], "data": TABLE}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "split", "index", "table")},
    "plain.parquet": parquet(TABLE),
}


def assert_is_the_table(result):
    assert by_index(result) == {n: (row["question"], row["answer"]) for n, row in enumerate(TABLE)}
    assert all(row["extra_info"]["id"] == f"00{row['extra_info']['index']}" for rows in result for row in rows)


@pytest.mark.parametrize("name", FILES)
def test_every_format_keeps_text_as_text_gzipped_or_not(prepare, name):
    content = FILES[name] if isinstance(FILES[name], bytes) else FILES[name].encode()
    assert_is_the_table(prepare(content, "--instruction", "", source=name))
    assert_is_the_table(prepare(gzip.compress(content), "--instruction", "", "--overwrite", source=f"{name}.gz"))


@pytest.mark.parametrize("name", [name for name in FILES if ".json" in name])
def test_a_block_of_json_may_end_anywhere(tmp_path, monkeypatch, name):
    def read():
        (rows,) = json_files.JsonFile(tmp_path / name, name).parts(["question"]).values()
        return repr(list(rows()))

    (tmp_path / name).write_text(FILES[name], encoding="utf-8")
    whole = read()
    for size in range(1, 60):
        monkeypatch.setattr(json_files, "_BLOCK", size)
        assert read() == whole


@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl"])
def test_a_data_sets_folder_keeps_text_as_text(prepare, tmp_path, offline, name):
    (tmp_path / "sums").mkdir()
    (tmp_path / "sums" / f"train_{name}").write_text(FILES[name], encoding="utf-8")
    assert_is_the_table(prepare(None, "--instruction", "", source="sums"))


def test_a_data_set_in_a_format_that_only_datasets_reads(prepare, tmp_path, offline):
    (tmp_path / "sums").mkdir()
    table = pyarrow.Table.from_pylist(TABLE)
    with pyarrow.ipc.new_stream(str(tmp_path / "sums/train.arrow"), table.schema) as stream:
        stream.write_table(table)
    assert_is_the_table(prepare(None, "--instruction", "", source="sums"))


def test_a_pipe(prepare):
    reading, writing = os.pipe()
    os.write(writing, CSV.encode())
    os.close(writing)
    assert_is_the_table(prepare(None, "--instruction", "", source=f"/dev/fd/{reading}"))
    os.close(reading)


@pytest.mark.parametrize(
    "content", [workbook(A=GRID[:4], B=GRID[:1] + GRID[4:]), json.dumps({"A": TABLE[:3], "B": TABLE[3:]})], ids=range(2)
)
def test_sheets_and_lists_are_splits(prepare, content):
    assert "choose among A, B" in prepare(content)
    train, val = prepare(content, "--split", "A", "--val-split", "B")
    assert [row["extra_info"]["source"] for row in train + val] == ["in.jsonl[A]"] * 3 + ["in.jsonl[B]"] * 2


def test_one_row_of_lists_is_not_taken_for_columns(prepare):
    row = {"prompt": [{"role": "user", "content": "Q"}], "answer": ["5"]}
    assert by_index(prepare(json.dumps(row), "--val", "in.jsonl", "--instruction", "")) == {0: ("Q", "5")}


def test_numbers_in_a_workbook_are_read_as_they_show(prepare):
    content = workbook([("B2", "0000")], Sheet=[["question", "answer"], ["A", 101], ["B", 1234.1], ["C", 1e-7]])
    assert [truth for _, (_, truth) in sorted(by_index(prepare(content)).items())] == ["0101", "1234.1", "0.0000001"]


def test_a_float32_is_read_as_it_was_written(prepare):
    schema = pyarrow.schema({"question": pyarrow.string(), "a": pyarrow.struct({"b": pyarrow.float32()})})
    rows = [{"question": str(value), "a": {"b": value}} for value in (1234.1, 1e-7, 3.0, 123456789.0)]
    assert "row 3: the answer 123456792.0 was stored as a float" in prepare(
        parquet(rows, schema), "--answer-column", "a.b"
    )
    result = by_index(prepare(None, "--answer-column", "a.b", "--skip-invalid"))
    assert [result[n][1] for n in range(3)] == ["1234.1", "0.0000001", "3"]


HEAD = ["question", "answer"]
BAD = {
    "comma.csv": ("question,answer\nA,1\nAdd 1, 2,3\n", "line 3: it has 3 cells under 2 columns"),
    "quote.csv": ('question,answer\nA,1\n"B,2\nC,3\n', "line 3: not CSV"),
    "twice.csv": ("question,answer,Answer\nA,1,2\n", "two columns are called"),
    "decimal.csv": ("question;answer\nA;1\nB;1,234\n", "line 3: in a file with semicolons"),
    "columns.csv": ("Title\nq;a\nA;1\n", "--question-column one of: q, a"),
    "header.csv": ("question,answer\n", "no rows"),
    "ansi.csv": ("question,answer\nA,1\nCafé,2\n".encode("cp1252"), "line 3: not UTF-8"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-9], "damaged gzip"),
    "cut.xlsx": (FILES["plain.xlsx"][:-99], "damaged"),
    "old.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "save it as .xlsx"),
    "date.xlsx": (workbook(Sheet=[HEAD, ["A", datetime.date(2024, 1, 2)]]), "is a date"),
    "long.xlsx": (workbook(Sheet=[HEAD, ["A", 12345678901234567890123456]]), "has lost digits"),
    "error.xlsx": (workbook(Sheet=[HEAD, ["A", "#DIV/0!"]]), "row 2: the answer is missing"),
    "chat.csv": ("prompt,answer\n\"[{'role': 'user', 'content': 'Q'}]\",1\n", "messages saved as text"),
    "uneven.json": ('{"question": {"0": "A", "1": "B"}, "answer": {"1": 2, "0": 1}}', "order of their labels"),
    "cut.json": (FILES["wrapped.json"][:-2], "ends too early"),
    "escape.jsonl": (r'{"question": "A", "answer": "\sqrt{2}"}', "write each backslash twice"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_file_that_cannot_be_read_rightly_is_refused_with_the_cause(prepare, name):
    content, expected = BAD[name]
    assert expected in prepare(content, source=name)


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "columns.json", "in.csv.gz", "in.parquet"])
def test_memory_does_not_hold_the_rows(tmp_path, monkeypatch, name):
    """Neither Python nor Arrow ever holds more than a small part of 16 MB of questions."""
    frame = pandas.DataFrame({"question": [os.urandom(8000).hex() for _ in range(1000)], "answer": range(1000)})
    path = tmp_path / name
    {
        "in.jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "in.json": lambda: frame.to_json(path, orient="table"),
        "columns.json": lambda: frame.to_json(path),
        "in.csv.gz": lambda: frame.to_csv(path, compression={"method": "gzip", "compresslevel": 0}),
        "in.parquet": lambda: frame.to_parquet(path, use_dictionary=False, write_batch_size=10),
    }[name]()
    monkeypatch.setattr(convert, "_BATCH", 10)
    monkeypatch.setattr(json_files, "_BLOCK", 1 << 16)
    monkeypatch.setattr("gradloc._datafiles.arrow_files.BATCH", 10)
    in_arrow, before, messages = [], pyarrow.total_allocated_bytes(), prompts.messages

    def noting(question):
        in_arrow.append(pyarrow.total_allocated_bytes() - before)
        return messages(question)

    monkeypatch.setattr(prompts, "messages", noting)
    tracemalloc.start()
    try:
        assert main(["prepare-data", str(path), "--output", str(tmp_path / "out")]) == 0
        in_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(in_arrow) == 1000
    assert max(in_python, *in_arrow) < 8e6

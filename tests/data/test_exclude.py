"""`--exclude`, from a run's records to the next run's data."""

import json
from pathlib import Path

import pytest
from report.made_up import blamed_token, full, write_run

from gradloc._cli import main
from gradloc.hosts._verl_settings import sample_in

IDS = ["007", "7", "=A1", "-3", "'x", "'y", "答", "2024-01", "q", "r"]


def questions(with_ids=True, start=0):
    rows = ({"question": f"What is {n} + 1?", "answer": n + 1} for n in range(start, start + len(IDS)))
    return "".join(
        json.dumps(row | ({"id": name} if with_ids else {})) + "\n" for row, name in zip(rows, IDS, strict=True)
    )


@pytest.mark.parametrize(("table", "with_ids"), [("bad.csv", True), ("bad.parquet", True), ("bad.csv", False)])
def test_blamed_samples_leave_the_training_data_and_validation_stays(prepare, table, with_ids):
    train, val = prepare(questions(with_ids))
    blamed = [row for row in train[:8] if row["extra_info"]["index"] != 1]
    columns = {name: [row[name] for row in blamed] for name in ("data_source", "extra_info")}
    culprits = [blamed_token(["a"], 0, sample=sample_in(columns, row)) for row in range(len(blamed))]
    write_run(Path("run"), [full(culprits=culprits)])
    assert main(["export", "run", "--table", "samples", "--output", table]) == 0
    kept, same = prepare(None, "--exclude", table, "--overwrite")
    assert (kept, same, prepare.warnings) == ([row for row in train if row not in blamed], val, "")


def test_a_line_names_a_row_of_one_source(prepare):
    Path("other.jsonl").write_text(questions(start=50))
    Path("val.jsonl").write_text(questions(start=90))

    def run(table):
        Path("bad.csv").write_text(table)
        return prepare(questions(), "other.jsonl", "--val", "val.jsonl", "--exclude", "bad.csv", "--overwrite")

    train, val = run("Data Source;ID;Index\r\n/old/place/other.jsonl;q;\r\nin.jsonl;;0\r\nin.jsonl;gone;\r\n")
    left = {(row["extra_info"]["source"], row["extra_info"]["id"]) for row in train}
    assert (len(left), len(val)) == (18, 10) and not left & {("other.jsonl", "q"), ("in.jsonl", "007")}
    assert "1 of 3 lines of --exclude name no row; the first is bad.csv, line 4 (id gone)" in prepare.warnings
    assert len(run("data_source,id,index\n")[0]) == 20
    assert "id q is in in.jsonl and other.jsonl" in run("id\nq\n")
    assert "counts the rows of 'math_verify', which is not among" in run("data_source,index\nmath_verify,3\n")
    assert "no row of the sources is named" in run("id\ngone\n")
    assert "has no id and no index" in run("global_step,reward\n1,0.5\n")
    assert "is not a file" in prepare(None, "--exclude", "absent.csv", "--overwrite")


@pytest.mark.parametrize("table", ["Bad rows, from Monday\n\nid\ne\u0301\n", "id,index\n,9.0\n"])
def test_a_table_as_people_save_it(prepare, table):
    Path("val.jsonl").write_text(questions(start=90))
    Path("bad.csv").write_text(table, encoding="utf-8")
    train, _ = prepare(questions().replace('"r"', '"\\u00e9"'), "--val", "val.jsonl", "--exclude", "bad.csv")
    assert (sorted(row["extra_info"]["index"] for row in train), prepare.warnings) == (list(range(9)), "")


def test_an_empty_table_is_not_passed_over_in_silence(prepare):
    Path("bad.csv").touch()
    prepare(questions(), "--exclude", "bad.csv")
    assert "bad.csv has no rows" in prepare.warnings

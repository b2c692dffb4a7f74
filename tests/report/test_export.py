import csv
import math

import pytest
from pyarrow import parquet
from report.made_up import (
    MARKUP,
    blamed_token,
    dying_run,
    full,
    rolled_back,
    shared_inputs,
    write_run,
)

from gradloc._cli import main


@pytest.fixture
def export(tmp_path):
    def run(table, suffix=".csv"):
        output = tmp_path / f"out/{table}{suffix}"
        assert main(["export", str(tmp_path), "--table", table, "--output", str(output)]) == 0
        if suffix == ".parquet":
            return parquet.read_table(output).to_pylist()
        with output.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return run


def test_each_table_has_the_same_rows_in_both_formats(tmp_path, export):
    dying_run(tmp_path)
    for table, rows in {"culprits": 3, "samples": 1, "metrics": 60, "profiles": 12 * 49, "recurring": 5}.items():
        text, typed = export(table), export(table, ".parquet")
        assert (len(text), len(typed), list(text[0])) == (rows, rows, list(typed[0]))
    sample = {"data_source": "arithmetic", "index": 41, "spikes": 3, "first_step": 12, "last_step": 36}
    assert export("samples", ".parquet")[0].items() >= sample.items()
    assert math.isnan(export("metrics", ".parquet")[57]["gradloc/grad_norm"])
    assert "-0.05" in [row["share"] for row in export("profiles")]


def test_text_stays_text_in_a_spreadsheet_and_is_exact_in_parquet(tmp_path, export):
    changed = ["=1+1", " +A1", "-x", "@SUM(A1)", "007", "1/2", "1e5", "3.10", " 12", "TRUE", "'=1"]
    kept = ["12", "'s", "a=b", 'say "a, b"', "答案"]
    texts = [*changed, *kept, "\t=1\n"]
    culprits = [blamed_token(texts, position, sample={"id": text}) for position, text in enumerate(texts)]
    write_run(tmp_path, [full(culprits=[*culprits, blamed_token([MARKUP], 0)])])
    expected = [*(f"'{text}" for text in changed), *kept, "\\t=1\\n"]
    assert [(row["token_text"], row["id"]) for row in export("culprits")][:-1] == [(text, text) for text in expected]
    exact = [row["token_text"] for row in export("culprits", ".parquet")]
    assert exact == [*texts, MARKUP.replace("\ud800", "\\ud800")]


def test_nothing_is_counted_twice(tmp_path, export):
    records, health = rolled_back()
    write_run(tmp_path, [*records, shared_inputs(8, step=1)], health)
    inputs = [(row["share"], row["joint_share"]) for row in export("culprits") if row["kind"] == "input"]
    assert inputs == [("", "0.825")] * 8
    assert [(row["spikes"], row["abandoned_spikes"]) for row in export("samples")] == [("3", "4")]
    assert [row["global_step"] for row in export("metrics") if row["abandoned"] == "False"] == list("12345")


def test_bad_paths_are_refused_and_nothing_is_lost(tmp_path, capsys):
    write_run(tmp_path, [full()])
    (tmp_path / "old.csv").write_text("kept")
    (tmp_path / "empty.csv").mkdir()
    before = sorted(tmp_path.rglob("*"))
    for folder, output, message in [
        (".", "spike_0.json", "the run's own data"),
        (".", "table.xlsx", ".csv or .parquet"),
        (".", "empty.csv", "Cannot write"),
        ("absent", "old.csv", "does not exist"),
        ("empty.csv", "old.csv", "No records"),
    ]:
        assert main(["export", str(tmp_path / folder), "--table", "samples", "--output", str(tmp_path / output)]) == 2
        assert message in capsys.readouterr().err
    assert (sorted(tmp_path.rglob("*")), (tmp_path / "old.csv").read_text()) == (before, "kept")

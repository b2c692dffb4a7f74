import json

import pyarrow
import pyarrow.parquet
import pytest

from gradloc._cli import main

ROWS = [{"question": f"Café: what is {n} + {n}?\u2028Go.", "answer": 2 * n} for n in range(40)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    """Run the command on some content; return the training and validation rows, or the error."""
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments, source="in.jsonl"):
        if content is not None:
            (tmp_path / source).write_bytes(content if isinstance(content, bytes) else content.encode())
        before = {path: path.read_bytes() for path in tmp_path.glob("data/*")}
        capsys.readouterr()
        if main(["prepare-data", source, *arguments]):
            assert {path: path.read_bytes() for path in tmp_path.glob("data/*")} == before
            (error,) = capsys.readouterr().err.splitlines()
            return error
        return [pyarrow.parquet.read_table(f"data/{name}.parquet").to_pylist() for name in ("train", "val")]

    return run


def by_index(result):
    train, val = result
    return {
        row["extra_info"]["index"]: (row["prompt"][-1]["content"], row["reward_model"]["ground_truth"])
        for row in train + val
    }


def parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "content",
    [
        lines(ROWS),
        lines(ROWS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lines(ROWS).encode("utf-16"),
        json.dumps(ROWS, indent=2),
        lines({"Problem": row["question"], "Solution": f"So \\boxed{{{row['answer']}}}."} for row in ROWS),
        parquet(ROWS),
        parquet(
            [
                {"prompt": [{"role": "user", "content": row["question"]}], "reward_model": {"ground_truth": 2.0 * n}}
                for n, row in enumerate(ROWS)
            ]
        ),
    ],
    ids=["plain", "notepad", "powershell", "array", "other columns", "parquet", "verl's own"],
)
def test_every_row_leads_back_to_its_source(prepare, content):
    result = prepare(content, "--instruction", "")
    assert [len(rows) for rows in result] == [38, 2]
    assert by_index(result) == {n: (row["question"], str(row["answer"])) for n, row in enumerate(ROWS)}


def test_verl_loads_and_scores_the_files(prepare, patched_verl, tmp_path, monkeypatch):
    import datasets
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset
    from verl.utils.reward_score import default_compute_score

    offline(datasets, monkeypatch, tmp_path)
    prepare(lines({"question": f"Question {n}", "answer": 1e-7} for n in range(3)))
    row = RLHFDataset("data/train.parquet", None, OmegaConf.create({"filter_overlong_prompts": False}))[1]
    assert row["raw_prompt"][0]["content"].startswith(f"Question {row['index']}\n\n")
    assert "\\boxed{}" in row["raw_prompt"][0]["content"]
    assert default_compute_score(row["data_source"], r"\boxed{10^{-7}}", row["reward_model"]["ground_truth"]) == 1.0


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("0", "0"),
        ("100.0", "100"),
        ("12345678901234567890.123456789", "12345678901234567890.123456789"),
        ('" 007 "', "007"),
        ('["x^2"]', "x^2"),
        (r'"48/2 = 24 in May.\n#### 1,072"', "1,072"),
        (r'"Hence $\\boxed{\\left\\{\\frac{1}{2}\\right.}$."', r"\left\{\frac{1}{2}\right."),
    ],
)
def test_answers(prepare, written, expected):
    assert by_index(prepare(f'{{"question": "Q", "answer": {written}}}\n' + lines(ROWS)))[0][1] == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Q"}, "answer is missing"),
        ({"question": " ", "answer": 1}, "blank"),
        ({"question": "Q", "answer": float("nan")}, "nan"),
        ({"question": "Q", "answer": [1, 2]}, "not one text or number"),
        ({"question": "Q", "answer": r"\boxed{1} or \boxed{2}"}, "several"),
        ({"question": "Q", "answer": "We add the two numbers and then see that it is 4"}, "worked solution"),
        ({"question": [{"role": "assistant", "content": "4"}], "answer": 4}, "not the user's"),
        ({"question": "\ud800", "answer": 4}, "surrogate"),
        ("text", "question is missing"),
    ],
)
def test_a_bad_row_is_named_and_skipped_only_on_request(prepare, row, expected):
    content = lines(ROWS[:2]) + "\n" + json.dumps(row) + "\n" + lines(ROWS[2:4])
    error = prepare(content)
    assert "line 4" in error and expected in error
    assert sorted(by_index(prepare(content, "--skip-invalid"))) == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("content", "arguments", "expected"),
    [
        (None, [], "does not exist"),
        ("", [], "no rows"),
        ("question,answer\n", [], "line 1: not JSON"),
        (lines(ROWS)[:-5], [], "line 40: not JSON"),
        ('{"question": "Café"}'.encode("cp1252"), [], "UTF-8"),
        (parquet(ROWS)[:-9], [], "damaged"),
        (lines([{"q": "Q", "a": 1}]), [], "--question-column one of: q, a"),
        (lines(ROWS[:1]), [], "cannot hold out"),
        (lines(ROWS), ["--val-size", "40"], "cannot hold out"),
        (lines(ROWS), ["--val-split", "test"], "use --val"),
    ],
    ids=range(10),
)
def test_bad_input(prepare, content, arguments, expected):
    assert expected in prepare(content, *arguments)


def test_repeated_questions_stay_on_one_side_and_runs_agree(prepare):
    train, val = prepare(lines(ROWS * 3), "--val-size", "10")
    assert len(val) == 30
    assert not {str(row["prompt"]) for row in train} & {str(row["prompt"]) for row in val}
    assert prepare(None, "--val-size", "10", "--overwrite") == [train, val]


def test_nothing_is_overwritten_unasked(prepare):
    prepare(lines(ROWS))
    assert "--overwrite" in prepare(lines(ROWS[:5]))
    assert "also the input" in prepare(None, "--overwrite", source="data/train.parquet")


def test_a_validation_file(prepare, tmp_path):
    (tmp_path / "held.jsonl").write_text(lines(ROWS[30:]), encoding="utf-8")
    train, val = prepare(lines(ROWS[:30]), "--val", "held.jsonl")
    assert len(train) == 30
    assert [row["extra_info"] for row in val] == [{"index": n, "source": "held.jsonl"} for n in range(10)]


def offline(datasets, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_a_data_set_with_splits(prepare, tmp_path, monkeypatch):
    import datasets

    offline(datasets, monkeypatch, tmp_path)
    (tmp_path / "owner/sums").mkdir(parents=True)
    for split, rows in (("train", ROWS[:30]), ("test", ROWS[30:])):
        (tmp_path / f"owner/sums/{split}.parquet").write_bytes(parquet(rows))
    train, val = prepare(None, "--val-split", "test", source="owner/sums")
    assert (len(train), len(val), val[0]["extra_info"]["source"]) == (30, 10, "owner/sums[test]")
    assert "choose among train, test" in prepare(None, "--overwrite", "--split", "dev", source="owner/sums")
    assert "nor a data set that loads" in prepare(None, "--overwrite", source="owner/absent")

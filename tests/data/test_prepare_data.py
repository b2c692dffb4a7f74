import json
import os

import pytest
from data.data_files import ROWS, by_index, lines, parquet

from gradloc.hosts._verl_settings import sample_in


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


def test_verl_loads_and_scores_the_files(prepare, patched_verl, offline):
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
    from verl.utils.reward_score import default_compute_score

    prepare(lines({"question": f"Question {n}", "answer": 1e-7, "id": f"0{n}"} for n in range(3)))
    row = RLHFDataset("data/train.parquet", None, OmegaConf.create({"filter_overlong_prompts": False}))[1]
    assert row["raw_prompt"][0]["content"].startswith(f"Question {row['index']}\n\n")
    assert "\\boxed{}" in row["raw_prompt"][0]["content"]
    assert default_compute_score(row["data_source"], r"\boxed{10^{-7}}", row["reward_model"]["ground_truth"]) == 1.0
    sample = sample_in(collate_fn([row]), 0)
    assert sample == {"index": row["index"], "id": f"0{row['index']}", "data_source": "in.jsonl"}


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


def test_a_data_set_with_splits(prepare, tmp_path, offline):
    (tmp_path / "owner/sums").mkdir(parents=True)
    for split, rows in (("train", ROWS[:30]), ("test", ROWS[30:])):
        (tmp_path / f"owner/sums/{split}.parquet").write_bytes(parquet(rows))
    train, val = prepare(None, "--val-split", "test", source="owner/sums")
    assert (len(train), len(val), val[0]["extra_info"]["source"]) == (30, 10, "owner/sums[test]")
    assert "choose among train, test" in prepare(None, "--overwrite", "--split", "dev", source="owner/sums")
    assert "nor a data set that loads" in prepare(None, "--overwrite", source="owner/absent")


def test_several_sources_stay_distinguishable(prepare, tmp_path):
    (tmp_path / "b.csv").write_text("Key,Task,Answer\n007,One?,1\n,Two?,2\n")
    (tmp_path / "c.parquet").write_bytes(parquet([{"task": "Three?", "answer": 3, "key": 9.0}]))
    names = ["--question-column", "question", "--question-column", "task", "--id-column", "key"]
    train, val = prepare(lines(ROWS[:1]), *names, "b.csv", "--val", "c.parquet")
    assert {row["data_source"] for row in train + val} == {"math_verify"}
    columns = {name: [row[name] for row in train + val] for name in ("data_source", "extra_info")}
    assert [sample_in(columns, row) for row in range(4)] == [
        {"data_source": "in.jsonl", "index": 0},
        {"data_source": "b.csv", "index": 0, "id": "007"},
        {"data_source": "b.csv", "index": 1},
        {"data_source": "c.parquet", "index": 0, "id": "9"},
    ]
    assert "given twice" in prepare(None, "./in.jsonl", "--overwrite")
    assert "check --id-column" in prepare(None, "--id-column", "key", "--overwrite")


def test_data_that_names_no_source_keeps_verls():
    columns = {"data_source": ["openai/gsm8k"], "uid": ["u"], "extra_info": [{"index": 3, "source": None}]}
    assert sample_in(columns, 0) == {"data_source": "openai/gsm8k", "uid": "u", "index": 3}


def test_a_prompt_that_says_how_to_answer_gets_no_second_instruction(prepare):
    told = [
        "The last line of your response should be of the form Answer: $Answer (without quotes).\n\nWhat is 1 + 1?",
        'What is 1 + 1? End with "Answer: ...".',
        "Question: What is 1 + 1?\nAnswer:",
        'Think step by step and output the final answer after "####".',
        "Put the result in <answer> </answer> tags.",
        r"Put it in \boxed{}.",
        r"End with \boxed{your answer}.",
        [{"role": "system", "content": r"Use \boxed{}."}, {"role": "user", "content": "What is 1 + 1?"}],
    ]
    untold = ["Express your answer as a common fraction.", r"Let $\boxed{N}$ be N + 1.", "Answer: what is 1 + 1?"]
    content = lines({"question": question, "answer": 2} for question in told + untold)
    result = by_index(prepare(content))
    assert [n for n in sorted(result) if "Work through" in result[n][0]] == [len(told) + n for n in range(len(untold))]
    asked = by_index(prepare(content, "--overwrite", "--instruction", "Be brief."))
    assert all(question.endswith("\n\nBe brief.") for question, _ in asked.values())


def test_conflicting_answers_are_reported_and_equal_ones_are_not(prepare, tmp_path):
    pairs = [("A", "0.5"), ("B", "1"), ("A", r"\frac{1}{2}"), ("B", "1"), ("C", "07"), ("C", "7")]
    (tmp_path / "more.csv").write_text("question,answer\nD,4\nB,2\nB,3\n")
    train, val = prepare(lines({"question": question, "answer": answer} for question, answer in pairs), "more.csv")
    assert len(train + val) == 9
    assert prepare.warnings.splitlines() == [
        "warning: 1 questions are repeated with conflicting answers; all their rows are kept",
        "warning: in.jsonl, line 2 has 1, and more.csv, line 3 has 2",
    ]


def test_a_failure_while_replacing_leaves_the_old_pair(prepare, monkeypatch):
    prepare(lines(ROWS))
    replace = os.replace

    def failing(source, target):
        if os.path.basename(source) == os.path.basename(target) == "val.parquet":
            raise OSError("No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    assert "No space left" in prepare(lines(ROWS[:9]), "--overwrite")

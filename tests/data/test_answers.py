"""Ground truths, against the reward in a patched verl."""

import runpy

import pytest
from data.data_files import ROWS, by_index, lines
from hypothesis import given, settings
from hypothesis import strategies as st

from gradloc._tools.data import reward

REWARD = "verl/utils/reward_score/math_verify.py"
# An answer as it was saved, and a right response.
MENDED = {
    "1e-07": "10^{-7}",
    "2.5e3": "2500",
    "1E+05": "100000",
    "The answer is 5": "5",
    r"So the final answer is: $\frac{1}{2}$.": "0.5",
    "**Answer:** -3": "-3",
    "**5**": "5",
    "5.": "5",
    "(3,4)": "(3, 4)",
    "(0,100)": "(0, 100)",
    "90°": r"90^\circ",
    "\u20135": "-5",
    "１２": "12",
    "5\u200b": "5",
    "1\u202f234": "1234",
    "2½": "2.5",
    "x² + √2": r"x^2+\sqrt{2}",
    "5 apples": "5",
    r"\frac{1}{2} pq": r"\frac{pq}{2}",
    "ab + bc + 2": "2+ab+bc",
    "1 or 2": "1, 2",
    "2e - 1": "-1+2e",
    "\\boxed{x +\n1}": "1+x",
    "Half of it.\n#### 72\n": "72",
    "A stray \f here does no harm: \\boxed{4}": "4",
}


@pytest.fixture(scope="module")
def score(patched_verl):
    compute_score = runpy.run_path(str(patched_verl / REWARD))["compute_score"]
    return lambda response, truth: compute_score(f"So it is \\boxed{{{response}}}.", truth)


def with_answers(*answers):
    return lines({"question": f"Q{n}", "answer": answer} for n, answer in enumerate(answers))


def test_the_check_runs_the_code_that_training_runs(patched_verl):
    licence, found, rest = (patched_verl / REWARD).read_bytes().partition(reward.reward_source())
    assert b"def compute_score" in found and not rest
    assert all(line.startswith(b"#") for line in licence.splitlines())


def test_the_right_response_earns_the_reward(prepare, score):
    result = by_index(prepare(with_answers(*MENDED)))
    assert [saved for n, (saved, right) in enumerate(MENDED.items()) if score(right, result[n][1]) != 1] == []
    assert prepare.warnings == ""


def test_a_percent_sign_is_spelled_as_a_response_spells_it(prepare, score):
    assert score(r"50\%", by_index(prepare(with_answers("50%", 1)))[0][1]) == 1


@settings(max_examples=100, deadline=None, derandomize=True)
@given(truth=st.from_regex(reward.PLAIN, fullmatch=True))
def test_answers_that_skip_the_check_would_pass_it(score, truth):
    assert score(truth, truth) == 1


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("\frac{1}{2}", r"U+000C, because \frac was written with one backslash: in JSON, write \\frac"),
        ("\theta", r"\theta was written with one backslash"),
        ("2 \times 3", r"\times was"),
        ("x \neq 3", r"\neq was"),
        ("\\left(1\right)", r"\right was"),
        ("So \boxed{5}", r"\boxed was"),
        ("So \\boxed{\frac12}", r"\frac was"),
        ("5\0", "U+0000"),
        ("5\n6", "line break"),
        (r"\text{}", "scores 0 even against itself"),
        ("It is 5", "so that 5 scores 0"),
        (r"We get \frac{1}{2}", "as variables"),
        ("12 red marbles", "so that 12 scores 0"),
        ("2e-1", "write 0.2, or 2e - 1"),
        ("1.23457E+25", "as a spreadsheet rounds it"),
        ("1 234", "misreads"),
        ("7-", "write -7"),
        ("(7)", "write -7 for a negative amount, or 7"),
        ("($1,234.50)", "write -1,234.50"),
        ("(2.5%)", "write -2.5"),
        ("（7）", "write -7"),
        ("(1,200)", "or (1, 200) for several numbers"),
        ("1.234,5", "misreads"),
        ("02-Jan", "is a date"),
        ("N/A", "stands for no value"),
    ],
)
def test_an_answer_that_a_right_response_would_miss_is_refused(prepare, answer, expected):
    error = prepare(with_answers(1, answer, 2))
    assert "line 2" in error and expected in error


def test_doubtful_rows_are_kept_and_counted(prepare):
    result = prepare(
        with_answers("€5", "1,5", "2**3") + lines({"question": q, "answer": 1} for q in ("\frac12", "Q\0"))
    )
    assert len(by_index(result)) == 5
    literal, comma, question = prepare.warnings.splitlines()
    assert "2 rows" in literal and "only the same spelling" in literal and "line 1: €5" in literal
    assert "1 rows" in comma and "line 2: 1,5" in comma
    assert "2 rows" in question and "one backslash" in question and "line 4" in question


def test_an_answer_that_takes_too_long_is_cut_off(prepare, monkeypatch):
    monkeypatch.setattr(reward, "TIMEOUT", 0.5)
    endless = "+".join(f"|x_{n}-|y|" for n in range(400))
    assert "line 2: the reward takes over 0.5 s" in prepare(with_answers(1, endless, 2))


def test_each_distinct_answer_is_scored_once_and_a_plain_one_never(prepare, monkeypatch):
    asked, original = [], reward._score
    monkeypatch.setattr(reward, "_score", lambda *pair: asked.append(pair) or original(*pair))
    monkeypatch.setattr("gradloc._tools.data.convert._BATCH", 7)
    assert len(by_index(prepare(with_answers(*["x+1", "0.5", "-12"] * 20)))) == 60
    assert asked == [("x+1", "x+1")]


def test_without_math_verify_the_unchecked_answers_are_counted(prepare, monkeypatch):
    monkeypatch.setattr(reward, "find_spec", lambda name: None)
    assert len(by_index(prepare(lines(ROWS) + with_answers("x")))) == 41
    assert "1 rows have an answer that was not checked" in prepare.warnings

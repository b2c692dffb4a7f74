import json
import os
import subprocess
import sys
import unicodedata

import pytest
from report.made_up import (
    MARKUP_AS_TEXT,
    OVERRIDES,
    every_kind,
    full,
    health_line,
    minimal,
    with_markup,
    write_run,
)

from gradloc._cli import main
from gradloc._tools.report.show import print_record


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments, status=0, columns=400):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert main(["show", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def test_the_table_has_a_row_for_each_spike(tmp_path, show):
    out = show(write_run(tmp_path, *every_kind()), columns=80).out
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert rows[0] == "8 spikes in 40 logged steps (1 without a record here), 1 warning."
    assert '12 0/0 412 8 tokens token_mismatch " of" +2' in rows
    assert "12 0/1 412 8 sequence advantage_outlier rank 1, row 2" in rows
    assert "22 0/0 NaN 8 tokens nonfinite <padding>" in rows
    assert "31 0/0 412 8 unattributed backed_off –" in rows
    assert "step 5 Trainer and rollout are drifting apart." in rows


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (7, ["12 apples⟦ ,⟧ so 4", "162,755 times as likely", "importance weight", "the likeliest token", "index 41"]),
        (12, ["mini-batch 0", "3 tokens caused", "mini-batch 1", "1 whole response caused"]),
        (18, ['explodes at the input token " many"', "How⟦ many⟧ apples"]),
        (22, ["⟦<padding>⟧", "response position 90 (padding)", "NaN"]),
        (27, ["No small set", "Everything grew together.", "set rollout.calculate_log_probs=True"]),
        (31, ["searches backed off"]),
    ],
)
def test_a_step_in_full(tmp_path, show, step, expected):
    out = show(write_run(tmp_path, *every_kind()), "--step", step).out
    assert [text for text in expected if text not in out] == []


def test_overrides_stay_on_one_line_in_a_narrow_terminal(tmp_path, show):
    out = show(write_run(tmp_path, [full(positions=(2, 9))]), "--step", 3, columns=40).out
    assert [line.strip() for line in out.splitlines()].count(" ".join(OVERRIDES)) == 1


def test_a_character_split_over_tokens_is_marked_whole(tmp_path, show):
    out = show(write_run(tmp_path, [full(tokens=["答", "", "", "案", "是"], positions=[1])]), "--step", 3).out
    assert "答⟦案⟧是" in out
    assert "<77: part of a character>" in out


def test_a_minimal_record_shows_from_its_path(tmp_path, show, capsys):
    file = write_run(tmp_path, [minimal(complete=False)]) / "spike_0.json"
    out = show(file).out
    assert 'The token " so" caused this spike' in out
    assert "ended early" in out
    assert "None" not in out
    print_record(file)
    assert capsys.readouterr().out == out


def test_damaged_texts_leave_the_rest_of_the_record(tmp_path, show):
    out = show(write_run(tmp_path, [full(texts=[{"tokens": 1}])]), "--step", 3).out
    assert "The texts in spike_0.json are left out: damaged" in out
    assert "apples⟦ ,⟧ so" in out


def test_markup_and_control_characters_stay_text(tmp_path, show):
    records, health = every_kind()
    folder = write_run(tmp_path / "a\x1bb", with_markup([records[0], *records[2:]]), with_markup(health))
    (folder / "spike_\x1b[2J.json").write_text("{")
    for arguments in ([], *(["--step", step] for step in (7, 12, 18, 22, 27, 31))):
        out, err = show(folder, *arguments, columns=900)
        assert MARKUP_AS_TEXT in out
        assert {c for c in out + err if unicodedata.category(c).startswith("C")} == {"\n"}


def test_json_gives_the_records_as_stored_and_nothing_else(tmp_path, show):
    records = [with_markup(full(2, grad_norm="nan")), minimal(4, future=[1])]
    write_run(tmp_path, [*records, {"format_version": 9}])
    out, err = show(tmp_path, "--json")
    assert json.loads(out) == [{"file": f"spike_{index}.json", **record} for index, record in enumerate(records)]
    assert out.isascii()
    assert "spike_2.json: from a newer format" in err
    assert [record["global_step"] for record in json.loads(show(tmp_path, "--json", "--step", 4).out)] == [4]


def test_folders_without_spikes(tmp_path, show):
    assert "grad_norm_threshold" in show(tmp_path).out
    assert json.loads(show(tmp_path, "--json").out) == []
    assert "does not exist" in show(tmp_path / "absent", status=2).err
    assert "spike_0.json: damaged" in show(write_run(tmp_path / "bad", [[]]), status=2).err
    assert show(write_run(tmp_path, health=[health_line(1)])).out == "No spikes in 1 logged step.\n"


def test_a_step_without_a_record_says_where_to_look(tmp_path, show):
    write_run(tmp_path, *every_kind())
    assert "nearest steps with one: 7, 12, 18" in show(tmp_path, "--step", 8, status=1).err
    assert "Step 35 spiked" in show(tmp_path, "--step", 35, status=1).err


def test_the_commands_load_nothing_heavy_and_survive_an_ascii_terminal(tmp_path):
    write_run(tmp_path, [full(tokens=["答", "案"], positions=[1])])
    script = """
import sys
from gradloc._cli import main
assert main(["show", ".", "--step", "3"]) == 0
assert not {"jinja2", "plotly"} & set(sys.modules)
assert main(["report", "."]) == 0
assert not {"torch", "numpy", "verl"} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\\u6848" in done.stdout
    assert (tmp_path / "gradloc_report.html").is_file()
